/* Turns messages into objects. A message may come from any program, so every length is checked. */
#include "python/ext/codec/codec.h"
#include "python/ext/common/arrays.h"
#include "python/ext/common/loans.h"

struct item_reader {
    const char *start, *next, *end;
    PyObject *backing;
};

static void *raise_damaged(void)
{
    return PyErr_Format(PyExc_ValueError, "the message is not one that this tenshm can read");
}

static inline const char *take(struct item_reader *reader, uint64_t size)
{
    if (size > (uint64_t)(reader->end - reader->next))
        return raise_damaged();
    reader->next += size;
    return reader->next - size;
}

static inline bool take_word(struct item_reader *reader, void *out)
{
    const char *word = take(reader, 8);
    return word && memcpy(out, word, 8);
}

static inline bool take_count(struct item_reader *reader, uint64_t *count)
{
    const char *first = take(reader, 1);
    return first && ((*count = (uint8_t)*first) < LONG_COUNT || take_word(reader, count));
}

static PyObject *take_string(struct item_reader *reader, enum item item)
{
    uint64_t size;
    const char *data = take_count(reader, &size) ? take(reader, size) : NULL;
    if (!data)
        return NULL;
    return item == ITEM_TEXT ? PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, NULL)
                             : PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
}

static PyObject *take_array(struct item_reader *reader)
{
    const uint8_t *head = (const uint8_t *)take(reader, 2);
    if (!head)
        return NULL;
    struct tenshm_array array = {.dtype = head[0], .ndim = head[1]};
    if (!dtype_format(array.dtype) || array.ndim > TENSHM_MAX_DIMS)
        return raise_damaged();
    for (unsigned i = 0; i < array.ndim; i++)
        if (!take_count(reader, &array.shape[i]))
            return NULL;
    uint64_t size = tenshm_array_bytes(&array), position = reader->next - reader->start;
    if ((size >= LARGE_ITEM && !take(reader, -position % ITEM_ALIGNMENT)) ||
        !(array.data = (void *)take(reader, size)))
        return NULL;
    if (reader->backing && size >= LARGE_ITEM)
        return array_over(&array, reader->backing, (char *)array.data - reader->start);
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

static PyObject *take_scalar(struct item_reader *reader)
{
    OWNED PyObject *array = take_array(reader);
    OWNED PyObject *no_index = PyTuple_New(0);
    return array ? PyObject_GetItem(array, no_index) : NULL;
}

// NOLINTBEGIN(misc-no-recursion): MAX_DEPTH bounds it
static PyObject *take_item(struct item_reader *reader, unsigned depth);

static PyObject *take_container(struct item_reader *reader, enum item item, unsigned depth)
{
    uint64_t count;
    if (!take_count(reader, &count))
        return NULL;
    if (depth >= MAX_DEPTH || count > (uint64_t)(reader->end - reader->next))
        return raise_damaged();
    OWNED PyObject *container = item == ITEM_DICT    ? PyDict_New()
                                : item == ITEM_TUPLE ? PyTuple_New((Py_ssize_t)count)
                                                     : PyList_New((Py_ssize_t)count);
    for (Py_ssize_t i = 0; container && i < (Py_ssize_t)count; i++) {
        OWNED PyObject *first = take_item(reader, depth + 1);
        if (!first)
            return NULL;
        if (item == ITEM_DICT) {
            OWNED PyObject *value = take_item(reader, depth + 1);
            if (!value || PyDict_SetItem(container, first, value) < 0)
                return NULL;
        } else if ((item == ITEM_TUPLE ? PyTuple_SetItem : PyList_SetItem)(container, i,
                                                                           TSM_TAKE(first)) < 0) {
            return NULL;
        }
    }
    return TSM_TAKE(container);
}

static PyObject *take_item(struct item_reader *reader, unsigned depth)
{
    const char *item = take(reader, 1);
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
        return take_word(reader, &integer) ? PyLong_FromLong(integer) : NULL;
    case ITEM_FLOAT:
        return take_word(reader, &real) ? PyFloat_FromDouble(real) : NULL;
    case ITEM_TEXT:
    case ITEM_BYTES:
        return take_string(reader, *item);
    case ITEM_TUPLE:
    case ITEM_LIST:
    case ITEM_DICT:
        return take_container(reader, *item, depth);
    case ITEM_ARRAY:
        return take_array(reader);
    case ITEM_SCALAR:
        return take_scalar(reader);
    default:
        return raise_damaged();
    }
}
// NOLINTEND(misc-no-recursion)

PyObject *decode_plain(const void *data, size_t size, uint64_t tag, PyObject *backing)
{
    struct item_reader reader = {data, data, (const char *)data + size, backing};
    int64_t integer;
    switch (tag) {
    case TENSHM_TAG_INT64:
        return take_word(&reader, &integer) ? PyLong_FromLong(integer) : NULL;
    case TAG_TEXT:
        return PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, NULL);
    case TAG_PLAIN:
    case TAG_SPLIT:
    case TAG_PACKED:
    case TAG_LENDING:
        return take_item(&reader, 0);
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

void end_loans(PyObject *packed, uint64_t tag)
{
    if (!packed || tag != TAG_LENDING)
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *loans = PyTuple_GetItem(packed, 0);
    Py_XDECREF(loans ? redeem_loans(NULL, loans) : NULL);
    PyErr_Restore(type, error, traceback);
}
