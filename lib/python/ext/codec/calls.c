#include "python/ext/codec/calls.h"

#include <pthread.h>

#include "python/ext/common/errors.h"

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
    row->count = 2;
    return true;
}

/* Asking Python for this would slow down each call. */
static PyObject *ledger_name;

static void forget_ledger_name(void)
{
    ledger_name = NULL;
}

static bool learn_ledger_name(void)
{
    static PyObject *own_ledger;
    static bool follows_forks;
    if (!follows_forks && pthread_atfork(NULL, NULL, forget_ledger_name) != 0)
        return PyErr_NoMemory();
    follows_forks = true;
    if (!import_attribute("tenshm._pickled", "own_ledger", &own_ledger))
        return false;
    OWNED PyObject *ledger = PyObject_CallNoArgs(own_ledger);
    OWNED PyObject *name = ledger ? PyObject_GetAttrString(ledger, "name") : NULL;
    if (name && !ledger_name) /* Another thread may have been quicker. */
        ledger_name = PyUnicode_AsUTF8String(name);
    return name && ledger_name;
}

bool object_row_add_ledger(struct object_row *row)
{
    if (!ledger_name && !learn_ledger_name())
        return false;
    row->arrays[row->count++] = (struct tenshm_array){
        "ledger", TENSHM_U8, 2, {1, Py_SIZE(ledger_name)}, PyBytes_AsString(ledger_name)};
    return true;
}

static bool is_one_row(const struct tenshm_array *array, enum tenshm_dtype dtype, unsigned ndim)
{
    return array->dtype == dtype && array->ndim == ndim && array->shape[0] == 1;
}

static bool read_tag(const struct tenshm_array *arrays, size_t count, uint64_t *tag)
{
    if (count > 3 || !is_one_row(&arrays[0], TENSHM_U8, 2) ||
        (count > 1 && !is_one_row(&arrays[1], TENSHM_U64, 1)) ||
        (count > 2 && !is_one_row(&arrays[2], TENSHM_U8, 2)))
        return false;
    *tag = count > 1 ? *(const uint64_t *)arrays[1].data : TAG_BYTES;
    return true;
}

PyObject *object_row_ledger(const struct tenshm_array *arrays, size_t count)
{
    return count > 2 ? PyBytes_FromStringAndSize(arrays[2].data, (Py_ssize_t)arrays[2].shape[1])
                     : PyBytes_FromString("");
}

PyObject *object_row_decode(const struct tenshm_array *arrays, size_t count, PyObject *form)
{
    uint64_t tag;
    if (!read_tag(arrays, count, &tag))
        return PyErr_Format(PyExc_TypeError,
                            "the server takes objects; from C, send bytes as one row of U8");
    OWNED PyObject *plain = decode_plain(arrays->data, arrays->shape[1], tag, NULL);
    return unpack(form, plain, tag);
}

bool object_row_end_loans(const struct tenshm_array *arrays, size_t count)
{
    uint64_t tag;
    if (!read_tag(arrays, count, &tag) || tag != TAG_LENDING)
        return false;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    OWNED PyObject *plain = decode_plain(arrays->data, arrays->shape[1], tag, NULL);
    end_loans(plain, tag);
    PyErr_Restore(type, error, traceback);
    return true;
}
