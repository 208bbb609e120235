/* Turns objects into messages. */
#include "python/ext/codec/codec.h"
#include "python/ext/common/arrays.h"

/* Past these, pickle does better: it writes what is repeated once. */
#define MAX_ITEMS 4096
#define MAX_SHARED 64
#define SHORT_STRING 64

enum mode {
    VALUE,
    PACKED,   /* From _pack(), and so plain whatever its size. */
    KEY,      /* Only what equals nothing of another form. */
    STAND_IN, /* From _stand_in(). */
};

/* Each put_ function gives false, perhaps with no exception set, for what it cannot encode. */
struct encoder {
    struct message *message;
    enum mode mode;
    unsigned items, shared_count;
    PyObject *shared[MAX_SHARED];
};

PyObject *call_hook(PyObject *channel, enum hook hook, PyObject *argument)
{
    static const char *const texts[] = {
        [HOOK_SPLIT] = "_split",   [HOOK_JOIN] = "_join",         [HOOK_PACK] = "_pack",
        [HOOK_UNPACK] = "_unpack", [HOOK_STAND_IN] = "_stand_in", [HOOK_LABEL] = "_label",
    };
    static PyObject *names[TSM_COUNT(texts)]; /* Only an interned name is looked up in a cache. */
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

static bool put_contents(struct encoder *encoder, PyObject *owner, const void *data, size_t size)
{
    struct message *message = encoder->message;
    if (size < LARGE_ITEM || encoder->mode >= KEY)
        return put_raw(message, data, size);
    size_t count = message->large_count;
    if ((count & (count - 1)) == 0) {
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

/* An object that is met twice must arrive as one object, which takes pickle. */
static bool is_first_meeting(struct encoder *encoder, PyObject *object)
{
    if (encoder->mode != VALUE || Py_REFCNT(object) == 1)
        return true;
    for (unsigned i = 0; i < encoder->shared_count; i++)
        if (encoder->shared[i] == object)
            return false;
    if (encoder->shared_count == MAX_SHARED)
        return false;
    encoder->shared[encoder->shared_count++] = object;
    return true;
}

/* The contents of a str or of bytes. NULL for a str with lone surrogates. */
static const char *contents_of(PyObject *string, size_t *size)
{
    char *data;
    if (PyBytes_CheckExact(string))
        PyBytes_AsStringAndSize(string, &data, (Py_ssize_t *)size);
    else if (!(data = (char *)PyUnicode_AsUTF8AndSize(string, (Py_ssize_t *)size)))
        PyErr_Clear();
    return data;
}

static bool put_string(struct encoder *encoder, PyObject *string, enum item item)
{
    size_t size;
    const char *data = contents_of(string, &size);
    return data && (size <= SHORT_STRING || is_first_meeting(encoder, string)) &&
           put_byte(encoder->message, item) && put_count(encoder->message, size) &&
           put_contents(encoder, string, data, size);
}

static bool put_integer(struct message *message, PyObject *object)
{
    int overflow;
    int64_t value = PyLong_AsLongAndOverflow(object, &overflow);
    return !overflow && put_raw(message, &value, sizeof(value));
}

static bool put_float(struct encoder *encoder, double value)
{
    /* A whole number equals an int, and NaN equals nothing. */
    return (encoder->mode != KEY || (!isnan(value) && value != trunc(value))) &&
           put_byte(encoder->message, ITEM_FLOAT) &&
           put_raw(encoder->message, &value, sizeof(value));
}

/* Which item a type of NumPy's is, or 0. */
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

static bool put_array(struct encoder *encoder, PyObject *array, enum item item)
{
    static const char padding[ITEM_ALIGNMENT];
    struct message *message = encoder->message;
    TSM_CLEANUP(PyBuffer_Release) Py_buffer buffer = {0};
    if (PyObject_GetBuffer(array, &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return false;
    }
    enum tenshm_dtype dtype = buffer_dtype(&buffer);
    bool fine = dtype && buffer.ndim <= TENSHM_MAX_DIMS && is_first_meeting(encoder, array) &&
                put_raw(message, (uint8_t[]){item, dtype, buffer.ndim}, 3);
    for (int i = 0; fine && i < buffer.ndim; i++)
        fine = put_count(message, buffer.shape[i]);
    if (fine && buffer.len >= LARGE_ITEM)
        fine = put_raw(message, padding, -message->size % ITEM_ALIGNMENT);
    return fine && put_contents(encoder, array, buffer.buf, buffer.len);
}

// NOLINTBEGIN(misc-no-recursion): MAX_DEPTH bounds it
static bool put_item(struct encoder *encoder, PyObject *object, unsigned depth);

static bool put_container(struct encoder *encoder, PyObject *object, enum item item, unsigned depth)
{
    Py_ssize_t count = item == ITEM_DICT ? PyDict_Size(object) : Py_SIZE(object);
    if (encoder->mode == VALUE && (encoder->items += tsm_min(count, MAX_ITEMS)) >= MAX_ITEMS)
        return false;
    bool fine = depth < MAX_DEPTH &&
                ((item == ITEM_TUPLE && !count) || is_first_meeting(encoder, object)) &&
                put_byte(encoder->message, item) && put_count(encoder->message, count);
    PyObject *key, *value;
    for (Py_ssize_t i = 0, position = 0; fine && i < count; i++) {
        if (item == ITEM_DICT)
            fine =
                PyDict_Next(object, &position, &key, &value) && put_item(encoder, key, depth + 1);
        else
            fine = (value = (item == ITEM_TUPLE ? PyTuple_GetItem : PyList_GetItem)(object, i));
        fine = fine && put_item(encoder, value, depth + 1);
    }
    return fine;
}

static bool put_item(struct encoder *encoder, PyObject *object, unsigned depth)
{
    PyTypeObject *type = Py_TYPE(object);
    if (type == &PyLong_Type)
        return put_byte(encoder->message, ITEM_INTEGER) && put_integer(encoder->message, object);
    if (type == &PyUnicode_Type)
        return put_string(encoder, object, ITEM_TEXT);
    if (type == &PyFloat_Type)
        return put_float(encoder, PyFloat_AsDouble(object));
    if (type == &PyTuple_Type)
        return put_container(encoder, object, ITEM_TUPLE, depth);
    if (type == &PyBytes_Type)
        return put_string(encoder, object, ITEM_BYTES);
    if (object == Py_None)
        return put_byte(encoder->message, ITEM_NONE);
    if (encoder->mode == KEY)
        return false;
    if (type == &PyBool_Type)
        return put_byte(encoder->message, object == Py_True ? ITEM_TRUE : ITEM_FALSE);
    if (type == &PyList_Type || type == &PyDict_Type)
        return put_container(encoder, object, type == &PyList_Type ? ITEM_LIST : ITEM_DICT, depth);
    enum item item = numpy_item(type);
    return item && put_array(encoder, object, item);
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

    struct encoder encoder;
    encoder.message = message;
    encoder.mode = mode;
    encoder.items = encoder.shared_count = 0;
    if ((mode < KEY || put_byte(message, KEY_MARK)) && put_item(&encoder, object, 0) &&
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
    OWNED PyObject *pair = call_hook(dict, HOOK_STAND_IN, key);
    PyObject *plain = pair ? PyTuple_GetItem(pair, 0) : NULL;
    if (plain && encode(message, plain, STAND_IN, TAG_PLAIN))
        message->packed = TSM_TAKE(pair);
    else if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "a key may be nested at most %d deep", MAX_DEPTH);
    return message->packed;
}
