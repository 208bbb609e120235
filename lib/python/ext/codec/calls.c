#include "python/ext/codec/calls.h"

void object_row_release(struct object_row *row)
{
    PyMem_Free(row->joined);
    message_release(&row->message);
}

bool object_row_encode(struct object_row *row, PyObject *form, PyObject *object)
{
    struct message *message = &row->message;
    if (!encode_object(message, form, object))
        return false;
    void *data = (void *)message->pieces->data;
    if (message->count > 1) {
        char *to = data = row->joined = PyMem_Malloc(message->size);
        if (!to) {
            end_loans(message->packed, message->tag);
            return PyErr_NoMemory();
        }
        for (size_t i = 0; i < message->count; i++)
            to = mempcpy(to, message->pieces[i].data, message->pieces[i].size);
    }
    row->arrays[0] = (struct tenshm_array){"bytes", TENSHM_U8, 2, {1, message->size}, data};
    row->arrays[1] = (struct tenshm_array){"tag", TENSHM_U64, 1, {1}, &message->tag};
    return true;
}

static bool is_one_row(const struct tenshm_array *array, enum tenshm_dtype dtype, unsigned ndim)
{
    return array->dtype == dtype && array->ndim == ndim && array->shape[0] == 1;
}

PyObject *object_row_decode(const struct tenshm_array *arrays, size_t count, PyObject *form,
                            bool is_answer)
{
    if (count > 2 || !is_one_row(&arrays[0], TENSHM_U8, 2) ||
        (count == 2 && !is_one_row(&arrays[1], TENSHM_U64, 1)))
        return PyErr_Format(PyExc_TypeError,
                            "the server takes objects; from C, send bytes as one row of U8");
    uint64_t tag = count == 2 ? *(const uint64_t *)arrays[1].data : TAG_BYTES;
    OWNED PyObject *plain = decode_plain(arrays->data, arrays->shape[1], tag, NULL);
    PyObject *object = unpack(form, plain, tag);
    if (is_answer)
        end_loans(plain, tag);
    return object;
}
