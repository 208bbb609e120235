/* Turns objects into messages. */
#include "python/ext/codec/codec.h"
#include "python/ext/common/arrays.h"

/*
 * An object with more items than this, or with more parts that something else also refers to, is
 * left to pickle, which writes a repeated part only once. Short strings are simply repeated.
 */
#define MAX_ITEMS 4096
#define MAX_SHARED 64
#define SHORT_STRING 64

enum mode {
    VALUE,         /* An object of the user's. */
    PACKED,        /* The result of _pack(), which has no limit on its items. */
    KEY,           /* A dict key. It is refused if a key with other bytes could equal it. */
    CANONICAL_KEY, /* The result of _canonical_key(). */
};

/* Each put_ function gives false, perhaps with no exception set, for what it cannot encode. */
struct item_writer {
    struct message *message;
    enum mode mode;
    unsigned items, shared_count;
    PyObject *shared[MAX_SHARED];
};

PyObject *call_hook(PyObject *channel, enum hook hook, PyObject *argument)
{
    static const char *const texts[] = {
        [HOOK_SPLIT] = "_split",
        [HOOK_JOIN] = "_join",
        [HOOK_PACK] = "_pack",
        [HOOK_UNPACK] = "_unpack",
        [HOOK_CANONICAL_KEY] = "_canonical_key",
        [HOOK_LABEL] = "_label",
    };
    static PyObject *names[TSM_COUNT(texts)]; /* Python's method cache needs interned names. */
    if (PyErr_Occurred() ||
        (!names[hook] && !(names[hook] = PyUnicode_InternFromString(texts[hook]))))
        return NULL;
    return PyObject_CallMethodObjArgs(channel, names[hook], argument, NULL);
}

void message_init(struct message *message)
{
    memset(message, 0, offsetof(struct message, first_bytes));
    message->bytes = message->first_bytes;
    message->capacity = sizeof(message->first_bytes);
}

void message_release(struct message *message)
{
    for (size_t i = 0; i < message->large_count; i++)
        Py_DECREF(message->large[i].owner);
    if (message->large) {
        PyMem_Free(message->large);
        PyMem_Free((void *)message->pieces);
    }
    if (message->bytes != message->first_bytes)
        PyMem_Free(message->bytes);
    Py_XDECREF(message->packed);
}

static bool grow(struct message *message, size_t more)
{
    size_t capacity = 2 * (message->length + more);
    char *bytes = PyMem_Malloc(capacity);
    if (!bytes)
        return PyErr_NoMemory();
    memcpy(bytes, message->bytes, message->length);
    if (message->bytes != message->first_bytes)
        PyMem_Free(message->bytes);
    message->bytes = bytes;
    message->capacity = capacity;
    return true;
}

static inline bool put_raw(struct message *message, const void *data, size_t size)
{
    if (size > message->capacity - message->length && !grow(message, size))
        return false;
    memcpy(message->bytes + message->length, data, size);
    message->length += size;
    message->size += size;
    return true;
}

static inline bool put_byte(struct message *message, uint8_t byte)
{
    return put_raw(message, &byte, 1);
}

static inline bool put_count(struct message *message, uint64_t count)
{
    return count < LONG_COUNT ? put_byte(message, count)
                              : put_byte(message, LONG_COUNT) && put_raw(message, &count, 8);
}

static bool put_contents(struct item_writer *writer, PyObject *owner, const void *data, size_t size)
{
    struct message *message = writer->message;
    if (size < LARGE_ITEM || writer->mode >= KEY)
        return put_raw(message, data, size);
    size_t count = message->large_count;
    if ((count & (count - 1)) == 0) { /* The list grows at 0 and at each power of two. */
        void *large = PyMem_Realloc(message->large, (2 * count + 1) * sizeof(*message->large));
        if (!large)
            return PyErr_NoMemory();
        message->large = large;
    }
    message->large[message->large_count++] =
        (struct large_item){message->length, {data, size}, Py_NewRef(owner)};
    message->size += size;
    return true;
}

/* An object that appears twice must arrive as one object, and only pickle can do that. */
static bool is_first_reference(struct item_writer *writer, PyObject *object)
{
    if (writer->mode != VALUE || Py_REFCNT(object) == 1)
        return true;
    for (unsigned i = 0; i < writer->shared_count; i++)
        if (writer->shared[i] == object)
            return false;
    if (writer->shared_count == MAX_SHARED)
        return false;
    writer->shared[writer->shared_count++] = object;
    return true;
}

/* Give the contents of a str or of bytes, or NULL with no exception for lone surrogates. */
static const char *contents_of(PyObject *string, size_t *size)
{
    char *data;
    if (PyBytes_CheckExact(string))
        PyBytes_AsStringAndSize(string, &data, (Py_ssize_t *)size);
    else if (!(data = (char *)PyUnicode_AsUTF8AndSize(string, (Py_ssize_t *)size)))
        PyErr_Clear();
    return data;
}

static bool put_string(struct item_writer *writer, PyObject *string, enum item item)
{
    size_t size;
    const char *data = contents_of(string, &size);
    return data && (size <= SHORT_STRING || is_first_reference(writer, string)) &&
           put_byte(writer->message, item) && put_count(writer->message, size) &&
           put_contents(writer, string, data, size);
}

static bool put_integer(struct message *message, PyObject *object)
{
    int overflow;
    int64_t value = PyLong_AsLongAndOverflow(object, &overflow);
    return !overflow && put_raw(message, &value, sizeof(value));
}

static bool put_float(struct item_writer *writer, double value)
{
    /* As a key, a whole number must match the equal int, and NaN must match nothing. */
    return (writer->mode != KEY || (!isnan(value) && value != trunc(value))) &&
           put_byte(writer->message, ITEM_FLOAT) && put_raw(writer->message, &value, sizeof(value));
}

/* Give ITEM_ARRAY or ITEM_SCALAR for NumPy's common types, and 0 for any other type. */
static enum item numpy_item(PyTypeObject *type)
{
    static const char *const names[] = {"ndarray", "float32", "float64", "int64", "int32",
                                        "bool_",   "uint8",   "float16", "int16", "int8"};
    static PyObject *types[TSM_COUNT(names)];
    for (size_t i = 0; i < TSM_COUNT(names); i++) {
        if (!types[i]) {
            OWNED PyObject *numpy = PyImport_ImportModule("numpy");
            if (!numpy || !(types[i] = PyObject_GetAttrString(numpy, names[i])))
                return 0;
        }
        if (types[i] == (PyObject *)type)
            return i ? ITEM_SCALAR : ITEM_ARRAY;
    }
    return 0;
}

/*
 * Get an array's buffer and give its dtype, or 0 if only pickle can send it. NumPy is slow to write
 * out a buffer's format, so the dtype objects that have been seen are remembered.
 */
static enum tenshm_dtype get_buffer(PyObject *array, Py_buffer *buffer)
{
    static PyObject *name, *seen[TENSHM_F64 + 1];
    if (!name && !(name = PyUnicode_InternFromString("dtype")))
        return 0;
    OWNED PyObject *object = PyObject_GetAttr(array, name);
    enum tenshm_dtype dtype = TENSHM_F64;
    while (dtype && seen[dtype] != object)
        dtype--;
    if (!object ||
        PyObject_GetBuffer(array, buffer, PyBUF_C_CONTIGUOUS | (dtype ? 0 : PyBUF_FORMAT)) < 0) {
        PyErr_Clear();
        return 0;
    }
    if (dtype)
        return dtype;
    OWNED PyObject *metadata = PyObject_GetAttrString(object, "metadata"); /* No format has it. */
    dtype = metadata == Py_None ? buffer_dtype(buffer) : 0;
    if (dtype && dtype < TSM_COUNT(seen)) {
        Py_XDECREF(seen[dtype]);
        seen[dtype] = TSM_TAKE(object);
    }
    return dtype;
}

static bool put_array(struct item_writer *writer, PyObject *array, enum item item)
{
    static const char padding[ITEM_ALIGNMENT];
    struct message *message = writer->message;
    TSM_CLEANUP(PyBuffer_Release) Py_buffer buffer = {0};
    enum tenshm_dtype dtype = get_buffer(array, &buffer);
    bool ok = dtype && buffer.ndim <= TENSHM_MAX_DIMS && is_first_reference(writer, array) &&
              put_raw(message, (uint8_t[]){item, dtype, buffer.ndim}, 3);
    for (int i = 0; ok && i < buffer.ndim; i++)
        ok = put_count(message, buffer.shape[i]);
    if (ok && buffer.len >= LARGE_ITEM)
        ok = put_raw(message, padding, -message->size % ITEM_ALIGNMENT);
    return ok && put_contents(writer, array, buffer.buf, buffer.len);
}

// NOLINTBEGIN(misc-no-recursion): MAX_DEPTH bounds it
static bool put_item(struct item_writer *writer, PyObject *object, unsigned depth);

static bool put_container(struct item_writer *writer, PyObject *object, enum item item,
                          unsigned depth)
{
    Py_ssize_t count = item == ITEM_DICT ? PyDict_Size(object) : Py_SIZE(object);
    if (writer->mode == VALUE && (writer->items += tsm_min(count, MAX_ITEMS)) >= MAX_ITEMS)
        return false;
    bool ok = depth < MAX_DEPTH &&
              ((item == ITEM_TUPLE && !count) || is_first_reference(writer, object)) &&
              put_byte(writer->message, item) && put_count(writer->message, count);
    PyObject *key, *value;
    for (Py_ssize_t i = 0, position = 0; ok && i < count; i++) {
        if (item == ITEM_DICT)
            ok = PyDict_Next(object, &position, &key, &value) && put_item(writer, key, depth + 1);
        else
            ok = (value = (item == ITEM_TUPLE ? PyTuple_GetItem : PyList_GetItem)(object, i));
        ok = ok && put_item(writer, value, depth + 1);
    }
    return ok;
}

static bool put_item(struct item_writer *writer, PyObject *object, unsigned depth)
{
    PyTypeObject *type = Py_TYPE(object);
    if (type == &PyLong_Type)
        return put_byte(writer->message, ITEM_INTEGER) && put_integer(writer->message, object);
    if (type == &PyUnicode_Type)
        return put_string(writer, object, ITEM_TEXT);
    if (type == &PyFloat_Type)
        return put_float(writer, PyFloat_AsDouble(object));
    if (type == &PyTuple_Type)
        return put_container(writer, object, ITEM_TUPLE, depth);
    if (type == &PyBytes_Type)
        return put_string(writer, object, ITEM_BYTES);
    if (object == Py_None)
        return put_byte(writer->message, ITEM_NONE);
    if (writer->mode == KEY)
        return false;
    if (type == &PyBool_Type)
        return put_byte(writer->message, object == Py_True ? ITEM_TRUE : ITEM_FALSE);
    if (type == &PyList_Type || type == &PyDict_Type)
        return put_container(writer, object, type == &PyList_Type ? ITEM_LIST : ITEM_DICT, depth);
    enum item item = numpy_item(type);
    return item && put_array(writer, object, item);
}
// NOLINTEND(misc-no-recursion)

static bool set_only_piece(struct message *message, uint64_t tag, const void *data, size_t size)
{
    message->tag = tag;
    message->only_piece = (struct tenshm_bytes){data, size};
    message->pieces = &message->only_piece;
    message->count = 1;
    message->size = size;
    return true;
}

static bool set_pieces(struct message *message, uint64_t tag)
{
    if (!message->large)
        return set_only_piece(message, tag, message->bytes, message->length);
    struct tenshm_bytes *pieces = PyMem_Malloc((2 * message->large_count + 1) * sizeof(*pieces));
    if (!pieces)
        return PyErr_NoMemory();
    size_t start = 0, count = 0;
    for (size_t i = 0; i < message->large_count; i++) {
        const struct large_item *large = &message->large[i];
        pieces[count++] = (struct tenshm_bytes){message->bytes + start, large->position - start};
        pieces[count++] = large->contents;
        start = large->position;
    }
    pieces[count++] = (struct tenshm_bytes){message->bytes + start, message->length - start};
    message->tag = tag;
    message->pieces = pieces;
    message->count = count;
    return true;
}

/* On failure the message is empty again. */
static bool encode(struct message *message, PyObject *object, enum mode mode, uint64_t tag)
{
    if (PyUnicode_CheckExact(object) || (mode == VALUE && PyBytes_CheckExact(object))) {
        size_t size;
        const char *data = contents_of(object, &size);
        tag = PyBytes_CheckExact(object) ? TAG_BYTES : TAG_TEXT;
        return data && set_only_piece(message, tag, data, size);
    }
    if (mode == VALUE && PyLong_CheckExact(object))
        return put_integer(message, object) && set_pieces(message, TENSHM_TAG_INT64);

    struct item_writer writer;
    writer.message = message;
    writer.mode = mode;
    writer.items = writer.shared_count = 0;
    if ((mode < KEY || put_byte(message, KEY_MARK)) && put_item(&writer, object, 0) &&
        set_pieces(message, tag))
        return true;
    message_release(message);
    message_init(message);
    return false;
}

bool encode_plain(struct message *message, PyObject *object)
{
    return encode(message, object, VALUE, TAG_PLAIN);
}

static bool encode_split(struct message *message, PyObject *channel, PyObject *object)
{
    OWNED PyObject *parts = call_hook(channel, HOOK_SPLIT, object);
    if (!parts || parts == Py_None || !encode(message, parts, VALUE, TAG_SPLIT))
        return false;
    message->packed = TSM_TAKE(parts);
    return true;
}

bool encode_object(struct message *message, PyObject *channel, PyObject *object)
{
    if (encode_plain(message, object) || encode_split(message, channel, object))
        return true;
    OWNED PyObject *packed = call_hook(channel, HOOK_PACK, object);
    PyObject *loans = packed ? PyTuple_GetItem(packed, 0) : NULL;
    if (!loans ||
        !encode(message, packed, PACKED, PyObject_IsTrue(loans) ? TAG_LENDING : TAG_PACKED))
        return false;
    message->packed = TSM_TAKE(packed);
    return true;
}

bool encode_key(struct message *message, PyObject *dict, PyObject *key)
{
    if (encode(message, key, KEY, TAG_PLAIN))
        return true;
    OWNED PyObject *pair = call_hook(dict, HOOK_CANONICAL_KEY, key);
    PyObject *plain = pair ? PyTuple_GetItem(pair, 0) : NULL;
    if (plain && encode(message, plain, CANONICAL_KEY, TAG_PLAIN))
        message->packed = TSM_TAKE(pair);
    else if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "a key may be nested at most %d deep", MAX_DEPTH);
    return message->packed;
}
