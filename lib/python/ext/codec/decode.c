/* Turns messages into objects. A message may come from any program, so every length is checked. */
#include "python/ext/codec/codec.h"
#include "python/ext/common/arrays.h"
#include "python/ext/common/loans.h"

struct decoder {
    const char *start, *next, *end;
    PyObject *backing;
};

static void *damaged(void)
{
    return PyErr_Format(PyExc_ValueError, "the message is not one that this tenshm can read");
}

static inline const char *take(struct decoder *decoder, uint64_t size)
{
    if (size > (uint64_t)(decoder->end - decoder->next))
        return damaged();
    decoder->next += size;
    return decoder->next - size;
}

static inline bool take_word(struct decoder *decoder, void *out)
{
    const char *word = take(decoder, 8);
    return word && memcpy(out, word, 8);
}

static inline bool take_count(struct decoder *decoder, uint64_t *count)
{
    const char *first = take(decoder, 1);
    return first && ((*count = (uint8_t)*first) < LONG_COUNT || take_word(decoder, count));
}

static PyObject *take_string(struct decoder *decoder, enum item item)
{
    uint64_t size;
    const char *data = take_count(decoder, &size) ? take(decoder, size) : NULL;
    if (!data)
        return NULL;
    return item == ITEM_TEXT ? PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, NULL)
                             : PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
}

static PyObject *take_array(struct decoder *decoder)
{
    const uint8_t *head = (const uint8_t *)take(decoder, 2);
    if (!head)
        return NULL;
    struct tenshm_array array = {.dtype = head[0], .ndim = head[1]};
    if (!dtype_format(array.dtype) || array.ndim > TENSHM_MAX_DIMS)
        return damaged();
    for (unsigned i = 0; i < array.ndim; i++)
        if (!take_count(decoder, &array.shape[i]))
            return NULL;
    uint64_t size = tenshm_array_bytes(&array), position = decoder->next - decoder->start;
    if ((size >= LARGE_ITEM && !take(decoder, -position % ITEM_ALIGNMENT)) ||
        !(array.data = (void *)take(decoder, size)))
        return NULL;
    if (decoder->backing && size >= LARGE_ITEM)
        return array_over(&array, decoder->backing, (char *)array.data - decoder->start);
    void *to;
    PyObject *copy = array_allocate(&array, &to);
    if (!copy)
        return NULL;
    PyThreadState *thread = size >= HUGE_COPY ? PyEval_SaveThread() : NULL;
    memcpy(to, array.data, size);
    if (thread)
        PyEval_RestoreThread(thread);
    return copy;
}

static PyObject *take_scalar(struct decoder *decoder)
{
    OWNED PyObject *array = take_array(decoder);
    OWNED PyObject *no_index = PyTuple_New(0);
    return array ? PyObject_GetItem(array, no_index) : NULL;
}

// NOLINTBEGIN(misc-no-recursion): MAX_DEPTH bounds it
static PyObject *take_item(struct decoder *decoder, unsigned depth);

static PyObject *take_container(struct decoder *decoder, enum item item, unsigned depth)
{
    uint64_t count;
    if (!take_count(decoder, &count))
        return NULL;
    if (depth >= MAX_DEPTH || count > (uint64_t)(decoder->end - decoder->next))
        return damaged();
    OWNED PyObject *container = item == ITEM_DICT    ? PyDict_New()
                                : item == ITEM_TUPLE ? PyTuple_New((Py_ssize_t)count)
                                                     : PyList_New((Py_ssize_t)count);
    for (Py_ssize_t i = 0; container && i < (Py_ssize_t)count; i++) {
        OWNED PyObject *first = take_item(decoder, depth + 1);
        if (!first)
            return NULL;
        if (item == ITEM_DICT) {
            OWNED PyObject *value = take_item(decoder, depth + 1);
            if (!value || PyDict_SetItem(container, first, value) < 0)
                return NULL;
        } else if ((item == ITEM_TUPLE ? PyTuple_SetItem : PyList_SetItem)(container, i,
                                                                           TSM_TAKE(first)) < 0) {
            return NULL;
        }
    }
    return TSM_TAKE(container);
}

static PyObject *take_item(struct decoder *decoder, unsigned depth)
{
    const char *item = take(decoder, 1);
    if (!item)
        return NULL;
    int64_t integer;
    double real;
    switch (*item) {
    case ITEM_NONE:
        return Py_NewRef(Py_None);
    case ITEM_FALSE:
    case ITEM_TRUE:
        return PyBool_FromLong(*item == ITEM_TRUE);
    case ITEM_INTEGER:
        return take_word(decoder, &integer) ? PyLong_FromLong(integer) : NULL;
    case ITEM_FLOAT:
        return take_word(decoder, &real) ? PyFloat_FromDouble(real) : NULL;
    case ITEM_TEXT:
    case ITEM_BYTES:
        return take_string(decoder, *item);
    case ITEM_TUPLE:
    case ITEM_LIST:
    case ITEM_DICT:
        return take_container(decoder, *item, depth);
    case ITEM_ARRAY:
        return take_array(decoder);
    case ITEM_SCALAR:
        return take_scalar(decoder);
    default:
        return damaged();
    }
}
// NOLINTEND(misc-no-recursion)

PyObject *decode_plain(const void *data, size_t size, uint64_t tag, PyObject *backing)
{
    struct decoder decoder = {data, data, (const char *)data + size, backing};
    int64_t integer;
    switch (tag) {
    case TENSHM_TAG_INT64:
        return take_word(&decoder, &integer) ? PyLong_FromLong(integer) : NULL;
    case TAG_TEXT:
        return PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, NULL);
    case TAG_PLAIN:
    case TAG_SPLIT:
    case TAG_PACKED:
    case TAG_LENDING:
        return take_item(&decoder, 0);
    default:
        return PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
    }
}

PyObject *unpack(PyObject *channel, PyObject *plain, uint64_t tag)
{
    if (plain && (tag == TAG_PACKED || tag == TAG_LENDING))
        return call_hook(channel, HOOK_UNPACK, plain);
    return plain && tag == TAG_SPLIT ? call_hook(channel, HOOK_JOIN, plain) : Py_XNewRef(plain);
}

PyObject *decode_key(PyObject *dict, const struct tenshm_entry *entry)
{
    const uint8_t *key = entry->key.data;
    if (entry->label.size)
        return PyObject_CallMethod(dict, "_unlabel", "y#", entry->label.data, entry->label.size);
    if (entry->key.size && *key == KEY_MARK)
        return decode_plain(key + 1, entry->key.size - 1, TAG_PLAIN, NULL);
    return PyUnicode_DecodeUTF8(entry->key.data, (Py_ssize_t)entry->key.size, "surrogateescape");
}

void settle(PyObject *packed, uint64_t tag)
{
    if (!packed || tag != TAG_LENDING)
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *loans = PyTuple_GetItem(packed, 0);
    Py_XDECREF(loans ? redeem_loans(NULL, loans) : NULL);
    PyErr_Restore(type, error, traceback);
}
