/* tenshm._core.Dict, the base of tenshm.Dict. It encodes keys and values for the library's dict. */
#include "python/ext/codec/codec.h"
#include "python/ext/common/arrays.h"
#include "python/ext/common/handle.h"

/*
 * Where an entry is read to. A small one goes on the stack. A large one goes into the NumPy array
 * `backing`, and the arrays in its value are then views of that, which saves a second copy.
 */
struct read_buffer {
    struct tenshm_entry entry;
    void *buffer;
    size_t capacity;
    PyObject *backing;
    _Alignas(ITEM_ALIGNMENT) char small[8 * LARGE_ITEM];
};

static void read_buffer_release(struct read_buffer *reading)
{
    Py_XDECREF(reading->backing);
}

#define READ_BUFFER(name)                                                                          \
    TSM_CLEANUP(read_buffer_release) struct read_buffer name;                                      \
    (name).buffer = (name).small, (name).capacity = sizeof((name).small), (name).backing = NULL

/* If `*code` says that the buffer was too small, enlarge it and return true: read again. */
static bool grow_if_too_small(struct read_buffer *reading, int *code)
{
    if (*code != -EMSGSIZE)
        return false;
    struct tenshm_array like = {.dtype = TENSHM_U8, .ndim = 1, .shape = {reading->entry.needed}};
    Py_XDECREF(reading->backing);
    reading->backing = array_allocate(&like, &reading->buffer);
    reading->capacity = reading->entry.needed;
    *code = RAISED;
    return reading->backing;
}

static PyObject *plain_value(const struct read_buffer *reading)
{
    const struct tenshm_entry *entry = &reading->entry;
    return decode_plain(reading->buffer, entry->size, entry->tag, reading->backing);
}

static PyObject *value_of(PyObject *self, const struct read_buffer *reading, bool removed)
{
    OWNED PyObject *plain = plain_value(reading);
    PyObject *value = unpack(self, plain, reading->entry.tag);
    if (removed)
        end_loans(plain, reading->entry.tag);
    return value;
}

static int look_up(struct handle *handle, const struct message *key, double timeout,
                   struct read_buffer *to)
{
    const struct tenshm_bytes *bytes = key->pieces;
    int code;
    do
        code = TRY_THEN_WAIT(handle, timeout, -ENOENT,
                             tenshm_dict_get(handle->pointer, bytes->data, bytes->size, to->buffer,
                                             to->capacity, SLICE, &to->entry));
    while (grow_if_too_small(to, &code));
    return code;
}

/* Look a key up without copying its value. This fills in the entry's tag, size and version. */
static int probe(struct handle *handle, const struct message *key, struct tenshm_entry *entry)
{
    char nothing;
    int code = tenshm_dict_get(handle->pointer, key->pieces->data, key->pieces->size, &nothing, 0,
                               0, entry);
    return code == -EMSGSIZE ? 0 : code;
}

/*
 * Give the plain data of a key's value if that has loans, and otherwise None. Whoever replaces or
 * removes the value passes this to end_old_loans().
 */
static PyObject *value_with_loans(struct handle *handle, const struct message *key)
{
    READ_BUFFER(old);
    if (probe(handle, key, &old.entry) < 0 || old.entry.tag != TAG_LENDING)
        return Py_NewRef(Py_None);
    int code = look_up(handle, key, 0, &old);
    if (code == 0 && old.entry.tag == TAG_LENDING)
        return plain_value(&old);
    return code == RAISED ? NULL : Py_NewRef(Py_None);
}

static void end_old_loans(PyObject *plain)
{
    end_loans(plain, plain == Py_None ? TAG_PLAIN : TAG_LENDING);
}

/* An item to store, and the objects that its key, label and cursor point into. */
struct new_item {
    struct tenshm_item item;
    struct tenshm_cursor cursor;
    PyObject *label;
    struct message name;
};

static void new_item_release(struct new_item *item)
{
    Py_XDECREF(item->label);
    message_release(&item->name);
}

#define NEW_ITEM(variable)                                                                         \
    TSM_CLEANUP(new_item_release) struct new_item variable;                                        \
    (variable).item = (struct tenshm_item){0}, (variable).label = NULL,                            \
    message_init(&(variable).name)

/* Read a cursor that _canonical_keys() returned. Empty bytes mean the start of the dict. */
static bool read_cursor(PyObject *bytes, struct tenshm_cursor *out)
{
    *out = (struct tenshm_cursor){.keys_only = true};
    if (PyBytes_Size(bytes) == sizeof(out->place))
        memcpy(out->place, PyBytes_AsString(bytes), sizeof(out->place));
    return !PyErr_Occurred();
}

static bool set_item_key(PyObject *self, PyObject *key, struct new_item *to)
{
    if (!encode_key(&to->name, self, key))
        return false;
    to->item.key = *to->name.pieces;
    if (!to->name.packed)
        return true;
    PyObject *cursor = PyTuple_GetItem(to->name.packed, 1);
    if (cursor != Py_None) {
        if (!cursor || !read_cursor(cursor, &to->cursor))
            return false;
        to->item.labels_seen = &to->cursor;
    }
    to->label = call_hook(self, HOOK_LABEL, key);
    return to->label && PyArg_Parse(to->label, "y#", &to->item.label.data, &to->item.label.size);
}

static int try_store(struct handle *handle, PyObject *key, const struct message *value,
                     uint64_t expected)
{
    NEW_ITEM(new);
    OWNED PyObject *old =
        set_item_key(&handle->ob_base, key, &new) ? value_with_loans(handle, &new.name) : NULL;
    if (!old)
        return RAISED;
    new.item.pieces = value->pieces;
    new.item.count = value->count;
    new.item.tag = value->tag;
    int code = TRY_THEN_WAIT(handle, INFINITY, -ETIMEDOUT,
                             tenshm_dict_swap(handle->pointer, &new.item, expected, SLICE));
    if (code == 0)
        end_old_loans(old);
    return code;
}

/* Store a value and give True, or give False if the key's version is not `expected`. */
static PyObject *store(PyObject *self, PyObject *key, PyObject *value, uint64_t expected)
{
    ENTER(self);
    MESSAGE(message);
    if (!encode_object(&message, self, value))
        return NULL;
    int code;
    do
        code = try_store(handle, key, &message, expected);
    while (code == -ESTALE); /* A key that may equal this one has just been inserted. */
    PyObject *result = code == 0 || code == -EAGAIN ? PyBool_FromLong(!code) : raise_code(code);
    if (code < 0)
        end_loans(message.packed, message.tag);
    return result;
}

static PyObject *raise_for_key(int code, PyObject *key)
{
    if (code != -ENOENT)
        return raise_code(code);
    OWNED PyObject *args = PyTuple_Pack(1, key);
    if (args)
        PyErr_SetObject(PyExc_KeyError, args);
    return NULL;
}

static PyObject *delete_key(PyObject *self, PyObject *key)
{
    ENTER(self);
    MESSAGE(name);
    OWNED PyObject *old = encode_key(&name, self, key) ? value_with_loans(handle, &name) : NULL;
    if (!old)
        return NULL;
    int code = TRY_THEN_WAIT(handle, INFINITY, -ETIMEDOUT,
                             tenshm_dict_delete(handle->pointer, name.pieces->data,
                                                name.pieces->size, TENSHM_ANY_VERSION, SLICE));
    if (code < 0)
        return raise_for_key(code, key);
    end_old_loans(old);
    return Py_NewRef(Py_None);
}

/*
 * Give a key's value, and its version if `version` is not NULL. For a missing key, leave `*version`
 * alone and give `fallback`, or raise KeyError if that is NULL.
 */
static PyObject *fetch(PyObject *self, PyObject *key, PyObject *fallback, double timeout,
                       uint64_t *version)
{
    ENTER(self);
    MESSAGE(name);
    READ_BUFFER(found);
    int code = encode_key(&name, self, key) ? look_up(handle, &name, timeout, &found) : RAISED;
    if (code < 0)
        return code == -ENOENT && fallback ? Py_NewRef(fallback) : raise_for_key(code, key);
    if (version)
        *version = found.entry.version;
    return value_of(self, &found, false);
}

static PyObject *dict_subscript(PyObject *self, PyObject *key)
{
    return fetch(self, key, NULL, 0, NULL);
}

static int dict_assign(PyObject *self, PyObject *key, PyObject *value)
{
    OWNED PyObject *result =
        value ? store(self, key, value, TENSHM_ANY_VERSION) : delete_key(self, key);
    return result ? 0 : -1;
}

static int dict_contains(PyObject *self, PyObject *key)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    MESSAGE(name);
    struct tenshm_entry entry = {0};
    int code = handle && encode_key(&name, self, key) ? probe(handle, &name, &entry) : RAISED;
    if (code == 0 || code == -ENOENT)
        return code == 0;
    raise_code(code);
    return -1;
}

static Py_ssize_t dict_length(PyObject *self)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    uint64_t length;
    int code = handle ? tenshm_dict_length(handle->pointer, &length) : RAISED;
    if (code == 0)
        return (Py_ssize_t)length;
    raise_code(code);
    return -1;
}

static PyObject *dict_get(PyObject *self, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords)
{
    static const char *const names[] = {"key", "default", NULL};
    PyObject *values[] = {NULL, Py_None};
    return parse_fast("get", names, 1, args, count, keywords, values)
               ? fetch(self, values[0], values[1], 0, NULL)
               : NULL;
}

static PyObject *dict_read(PyObject *self, PyObject *args)
{
    PyObject *key, *fallback;
    double timeout = 0;
    uint64_t version = TENSHM_ABSENT;
    if (!PyArg_ParseTuple(args, "OO|O&", &key, &fallback, convert_timeout, &timeout))
        return NULL;
    PyObject *value = fetch(self, key, fallback, timeout, &version);
    return Py_BuildValue("Nk", value, version);
}

static PyObject *dict_swap(PyObject *self, PyObject *args)
{
    PyObject *key, *value;
    uint64_t expected;
    return PyArg_ParseTuple(args, "OOk", &key, &value, &expected)
               ? store(self, key, value, expected)
               : NULL;
}

/*
 * Add to an integer and give the sum. Give None, so that Python does it the slow way, if the value
 * or the sum is not a 64-bit integer, or if a key that may equal this one has just been inserted.
 */
static PyObject *dict_add(PyObject *self, PyObject *args)
{
    ENTER(self);
    NEW_ITEM(new);
    PyObject *key;
    int64_t amount, sum;
    if (!PyArg_ParseTuple(args, "Ol", &key, &amount) || !set_item_key(self, key, &new))
        return NULL;
    int code = TRY_THEN_WAIT(handle, INFINITY, -ETIMEDOUT,
                             tenshm_dict_add(handle->pointer, &new.item, amount, SLICE, &sum));
    if (code == -EDOM || code == -ERANGE || code == -ESTALE)
        return Py_NewRef(Py_None);
    return code < 0 ? raise_code(code) : PyLong_FromLong(sum);
}

static PyObject *dict_pop(PyObject *self, PyObject *args)
{
    ENTER(self);
    MESSAGE(name);
    READ_BUFFER(found);
    PyObject *key, *fallback = NULL;
    if (!PyArg_UnpackTuple(args, "pop", 1, 2, &key, &fallback) || !encode_key(&name, self, key))
        return NULL;
    int code;
    do
        code = TRY_THEN_WAIT(handle, INFINITY, -ETIMEDOUT,
                             tenshm_dict_pop(handle->pointer, name.pieces->data, name.pieces->size,
                                             found.buffer, found.capacity, SLICE, &found.entry));
    while (grow_if_too_small(&found, &code));
    if (code < 0)
        return code == -ENOENT && fallback ? Py_NewRef(fallback) : raise_for_key(code, key);
    return value_of(self, &found, true);
}

static PyObject *pair_of(PyObject *self, const struct read_buffer *reading, bool removed)
{
    OWNED PyObject *key = decode_key(self, &reading->entry);
    return key ? Py_BuildValue("ON", key, value_of(self, reading, removed)) : NULL;
}

static PyObject *dict_popitem(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    READ_BUFFER(found);
    int code;
    do
        code = TRY_THEN_WAIT(handle, INFINITY, -ETIMEDOUT,
                             tenshm_dict_pop_last(handle->pointer, found.buffer, found.capacity,
                                                  SLICE, &found.entry));
    while (grow_if_too_small(&found, &code));
    if (code == -ENOENT)
        return PyErr_Format(PyExc_KeyError, "popitem(): dictionary is empty");
    return code < 0 ? raise_code(code) : pair_of(self, &found, true);
}

enum listing { KEYS, ITEMS, VALUES_WITH_LOANS, CANONICAL_KEYS };

static PyObject *list_item(struct handle *handle, enum listing listing, struct read_buffer *found)
{
    switch (listing) {
    case ITEMS:
        return pair_of(&handle->ob_base, found, false);
    case VALUES_WITH_LOANS:
        return value_with_loans(handle, &(struct message){.pieces = &found->entry.key});
    case CANONICAL_KEYS:
        return decode_key(&handle->ob_base, &(struct tenshm_entry){.key = found->entry.key});
    default:
        return decode_key(&handle->ob_base, &found->entry);
    }
}

static PyObject *list_entries(PyObject *self, enum listing listing, struct tenshm_cursor *cursor)
{
    ENTER(self);
    cursor->keys_only = listing != ITEMS;
    OWNED PyObject *list = PyList_New(0);
    while (list) {
        READ_BUFFER(found);
        int code;
        do
            code = tenshm_dict_next(handle->pointer, cursor, found.buffer, found.capacity,
                                    &found.entry);
        while (grow_if_too_small(&found, &code));
        if (code < 0)
            return code == -ENOENT ? TSM_TAKE(list) : raise_code(code);
        if ((listing == VALUES_WITH_LOANS && found.entry.tag != TAG_LENDING) ||
            (listing == CANONICAL_KEYS && !found.entry.label.size))
            continue;
        OWNED PyObject *item = list_item(handle, listing, &found);
        if (!item || PyList_Append(list, item) < 0)
            break;
    }
    return NULL;
}

static PyObject *dict_keys(PyObject *self, PyObject *Py_UNUSED(args))
{
    return list_entries(self, KEYS, &(struct tenshm_cursor){0});
}

static PyObject *dict_items(PyObject *self, PyObject *Py_UNUSED(args))
{
    return list_entries(self, ITEMS, &(struct tenshm_cursor){0});
}

/* Give the canonical forms of the labelled keys that lie after a cursor, and the new cursor. */
static PyObject *dict_canonical_keys(PyObject *self, PyObject *after)
{
    struct tenshm_cursor cursor;
    PyObject *list =
        read_cursor(after, &cursor) ? list_entries(self, CANONICAL_KEYS, &cursor) : NULL;
    return Py_BuildValue("Ny#", list, cursor.place, sizeof(cursor.place));
}

static PyObject *dict_clear(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    OWNED PyObject *old = list_entries(self, VALUES_WITH_LOANS, &(struct tenshm_cursor){0});
    int code = old ? WAIT(handle, INFINITY, -ETIMEDOUT, tenshm_dict_clear(handle->pointer, SLICE))
                   : RAISED;
    for (Py_ssize_t i = 0; code == 0 && i < PyList_Size(old); i++)
        end_old_loans(PyList_GetItem(old, i));
    return none_or_raise(code);
}

DEFINE_HANDLE(dict, NULL)

static PyObject *dict_create(PyObject *type, PyObject *args)
{
    const char *name;
    unsigned flags;
    if (!PyArg_ParseTuple(args, "zI", &name, &flags))
        return NULL;
    struct tenshm_dict *dict = NULL;
    int code = WITHOUT_GIL(tenshm_dict_create(name, flags, &dict));
    return wrap(type, code, dict);
}

static PyMethodDef methods[] = {
    {"_create", dict_create, METH_VARARGS | METH_CLASS},
    {"_open", open_by_name, METH_VARARGS | METH_CLASS},
    {"get", METHOD(dict_get), METH_FASTCALL | METH_KEYWORDS, "A copy of a value, or `default`."},
    {"pop", dict_pop, METH_VARARGS, "Remove a key and give its value, atomically."},
    {"popitem", dict_popitem, METH_NOARGS, "Remove the newest key, and give it with its value."},
    {"keys", dict_keys, METH_NOARGS, "A list of the keys, in the order of their insertion."},
    {"items", dict_items, METH_NOARGS, "A list of the keys, each with a copy of its value."},
    {"clear", dict_clear, METH_NOARGS, "Remove every key, atomically."},
    {"_canonical_keys", dict_canonical_keys, METH_O},
    {"_read", dict_read, METH_VARARGS},
    {"_swap", dict_swap, METH_VARARGS},
    {"_add", dict_add, METH_VARARGS},
    {NULL},
};

bool dict_init(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_mp_subscript, dict_subscript}, {Py_mp_ass_subscript, dict_assign},
        {Py_mp_length, dict_length},       {Py_sq_contains, dict_contains},
        {Py_tp_methods, methods},          {0},
    };
    PyType_Spec spec = {"tenshm._core.Dict", 0, 0, SUBTYPE_FLAGS, slots};
    return add_type(module, &spec, handle_type);
}
