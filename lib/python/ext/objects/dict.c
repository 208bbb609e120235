/* tenshm._core.Dict, the base of tenshm.Dict. It encodes keys and values for the library's dict. */
#include "python/ext/objects/dict-batch.h"

/* ---- Keys ---------------------------------------------------------------------------------- */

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

static PyObject *raise_for_key(int code, PyObject *key)
{
    if (code != -ENOENT)
        return raise_code(code);
    OWNED PyObject *args = PyTuple_Pack(1, key);
    if (args)
        PyErr_SetObject(PyExc_KeyError, args);
    return NULL;
}

/* ---- Reading one key ----------------------------------------------------------------------- */

/* Whether a key has been written or removed since it had `version`. */
static bool has_changed(struct handle *handle, struct tenshm_bytes key, uint64_t version)
{
    struct tenshm_entry entry = {0};
    int code = probe(handle, key, &entry);
    return code == -ENOENT || (code == 0 && entry.version != version);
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
    if (!encode_key(&name, self, key))
        return NULL;
    for (;;) {
        int code = look_up(handle, *name.pieces, timeout, &found);
        if (code < 0)
            return code == -ENOENT && fallback ? Py_NewRef(fallback) : raise_for_key(code, key);
        PyObject *value = value_of(self, &found, false);
        if (value && version)
            *version = found.entry.version;
        /* Whoever replaces a value ends its loans, so its handles may no longer open. */
        if (value || found.entry.tag != TAG_LENDING || !PyErr_ExceptionMatches(PyExc_OSError) ||
            !has_changed(handle, *name.pieces, found.entry.version))
            return value;
        PyErr_Clear();
    }
}

static PyObject *dict_subscript(PyObject *self, PyObject *key)
{
    return fetch(self, key, NULL, 0, NULL);
}

static int dict_contains(PyObject *self, PyObject *key)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    MESSAGE(name);
    struct tenshm_entry entry = {0};
    int code =
        handle && encode_key(&name, self, key) ? probe(handle, *name.pieces, &entry) : RAISED;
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

/* _read(key, default, timeout=0) gives the value and its version. */
static PyObject *dict_read(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    static const char *const names[] = {"key", "default", "timeout", NULL};
    PyObject *values[] = {NULL, NULL, NULL};
    double timeout = 0;
    uint64_t version = TENSHM_ABSENT;
    if (!parse_fast("_read", names, 2, args, count, NULL, values) ||
        (values[2] && !convert_timeout(values[2], &timeout)))
        return NULL;
    OWNED PyObject *value = fetch(self, values[0], values[1], timeout, &version);
    OWNED PyObject *number = value ? PyLong_FromUnsignedLong(version) : NULL;
    return number ? PyTuple_Pack(2, value, number) : NULL;
}

/* ---- Writing one key ----------------------------------------------------------------------- */

/* A value to store, or NULL to remove the key, if its version is `expected`. */
struct key_change {
    PyObject *key;
    const struct message *value;
    uint64_t expected;
    double timeout;
};

static int write_item(struct handle *handle, const struct tenshm_item *item, uint64_t expected,
                      double timeout)
{
    if (item->pieces)
        return tenshm_dict_swap(handle->pointer, item, expected, timeout);
    return tenshm_dict_delete(handle->pointer, item->key.data, item->key.size, expected, timeout);
}

/* Write over any value that has no loans, or give -EAGAIN. This needs no GIL. */
static int write_unless_lending(struct handle *handle, const struct tenshm_item *item,
                                double timeout)
{
    int code = tenshm_dict_lock(handle->pointer, timeout);
    if (code < 0)
        return code;
    struct tenshm_entry entry = {0};
    bool is_lending = probe(handle, item->key, &entry) == 0 && entry.tag == TAG_LENDING;
    code = is_lending ? -EAGAIN : write_item(handle, item, TENSHM_ANY_VERSION, 0);
    tenshm_dict_unlock(handle->pointer);
    return code;
}

/* This never writes over a value whose loans it has not read, and gives -EAGAIN instead. */
static int try_change(struct handle *handle, const struct key_change *change)
{
    NEW_ITEM(new);
    OWNED PyObject *lending = NULL;
    uint64_t version;
    if (!set_item_key(&handle->ob_base, change->key, &new))
        return RAISED;
    bool is_conditional = change->expected != TENSHM_ANY_VERSION;
    int code = find_loans(handle, new.item.key, &version, &lending);
    if (code < 0 || (is_conditional && version != change->expected))
        return code < 0 ? code : -EAGAIN;
    if (change->value) {
        new.item.pieces = change->value->pieces;
        new.item.count = change->value->count;
        new.item.tag = change->value->tag;
    }
    code = write_item(handle, &new.item, version, 0);
    if ((code == -ETIMEDOUT || code == -EAGAIN) && !is_conditional && !lending)
        return WAIT(handle, change->timeout, -ETIMEDOUT,
                    write_unless_lending(handle, &new.item, SLICE));
    if (code == -ETIMEDOUT)
        code = WAIT(handle, change->timeout, -ETIMEDOUT,
                    write_item(handle, &new.item, version, SLICE));
    if (code == 0 && lending)
        end_loans(lending, TAG_LENDING);
    return code;
}

static int change_under_lock(struct handle *handle, const struct key_change *change)
{
    LOCK_DICT(handle, RAISED);
    return try_change(handle, change);
}

static int change_key(struct handle *handle, const struct key_change *change)
{
    int code = try_change(handle, change);
    /* -ESTALE says that a key that may equal this one has just been inserted. */
    while (code == -ESTALE || (code == -EAGAIN && change->expected == TENSHM_ANY_VERSION))
        code = change_under_lock(handle, change);
    return code;
}

/* Store a value and give True. Give False if the version is another, and None if time ran out. */
static PyObject *store(PyObject *self, PyObject *key, PyObject *value, uint64_t expected,
                       double timeout)
{
    ENTER(self);
    MESSAGE(message);
    if (!encode_object(&message, self, value))
        return NULL;
    int code = change_key(handle, &(struct key_change){key, &message, expected, timeout});
    if (code == 0)
        return Py_NewRef(Py_True);
    PyObject *result = code == -EAGAIN      ? Py_NewRef(Py_False)
                       : code == -ETIMEDOUT ? Py_NewRef(Py_None)
                                            : raise_code(code);
    end_loans(message.packed, message.tag);
    return result;
}

static PyObject *delete_key(PyObject *self, PyObject *key)
{
    ENTER(self);
    int code = change_key(handle, &(struct key_change){key, NULL, TENSHM_ANY_VERSION, INFINITY});
    return code < 0 ? raise_for_key(code, key) : Py_NewRef(Py_None);
}

static int dict_assign(PyObject *self, PyObject *key, PyObject *value)
{
    OWNED PyObject *result =
        value ? store(self, key, value, TENSHM_ANY_VERSION, INFINITY) : delete_key(self, key);
    return result ? 0 : -1;
}

/* _swap(key, value, version, timeout=None) */
static PyObject *dict_swap(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    static const char *const names[] = {"key", "value", "version", "timeout", NULL};
    PyObject *values[] = {NULL, NULL, NULL, Py_None};
    double timeout;
    if (!parse_fast("_swap", names, 3, args, count, NULL, values) ||
        !convert_timeout(values[3], &timeout))
        return NULL;
    uint64_t expected = PyLong_AsUnsignedLong(values[2]);
    return PyErr_Occurred() ? NULL : store(self, values[0], values[1], expected, timeout);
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
    if (code < 0)
        return raise_code(code);
    OWNED PyObject *value = value_of(self, &found, true);
    return value ? Py_BuildValue("NO", decode_key(self, &found.entry), value) : NULL;
}

/* ---- Many keys at once --------------------------------------------------------------------- */

/* Read the entry after a cursor. Gives -ENOENT at the end. */
static int read_next(struct handle *handle, struct tenshm_cursor *cursor, struct read_buffer *to)
{
    int code;
    do
        code = tenshm_dict_next(handle->pointer, cursor, to->buffer, to->capacity, &to->entry);
    while (code == -EMSGSIZE && grow_if_too_small(to, &code));
    return code;
}

static bool append_key(PyObject *list, PyObject *self, const struct tenshm_entry *entry)
{
    OWNED PyObject *key = decode_key(self, entry);
    return key && PyList_Append(list, key) == 0;
}

/* Read the keys and the values that the dict has at one moment. Either may be NULL. */
static bool read_all(PyObject *self, PyObject *keys, struct value_list *values)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    if (!handle)
        return false;
    LOCK_DICT(handle, false);
    for (struct tenshm_cursor cursor = {.keys_only = !values};;) {
        READ_BUFFER(found);
        int code = read_next(handle, &cursor, &found);
        if (code < 0)
            return code == -ENOENT || raise_code(code);
        if ((keys && !append_key(keys, self, &found.entry)) ||
            (values && !value_list_append(values, self, &found)))
            return false;
    }
}

static PyObject *dict_keys(PyObject *self, PyObject *Py_UNUSED(args))
{
    OWNED PyObject *keys = PyList_New(0);
    return keys && read_all(self, keys, NULL) ? TSM_TAKE(keys) : NULL;
}

static PyObject *dict_values(PyObject *self, PyObject *Py_UNUSED(args))
{
    VALUE_LIST(values);
    return read_all(self, NULL, &values) ? value_list_finish(&values, self) : NULL;
}

static PyObject *dict_keys_and_values(PyObject *self, PyObject *Py_UNUSED(args))
{
    OWNED PyObject *keys = PyList_New(0);
    VALUE_LIST(values);
    return keys && read_all(self, keys, &values)
               ? Py_BuildValue("ON", keys, value_list_finish(&values, self))
               : NULL;
}

/* Give the canonical forms of the labelled keys that lie after a cursor, and the new cursor. */
static PyObject *dict_canonical_keys(PyObject *self, PyObject *after)
{
    ENTER(self);
    struct tenshm_cursor cursor;
    OWNED PyObject *keys = read_cursor(after, &cursor) ? PyList_New(0) : NULL;
    while (keys) {
        READ_BUFFER(found);
        int code = read_next(handle, &cursor, &found);
        if (code < 0)
            return code == -ENOENT ? Py_BuildValue("Oy#", keys, cursor.place, sizeof(cursor.place))
                                   : raise_code(code);
        if (found.entry.label.size &&
            !append_key(keys, self, &(struct tenshm_entry){.key = found.entry.key}))
            break;
    }
    return NULL;
}

static int try_update(struct handle *handle, PyObject *items)
{
    BATCH(batch, handle);
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(items, &position, &key, &value);) {
        NEW_ITEM(new);
        if (!set_item_key(&handle->ob_base, key, &new) || !batch_add(&batch, &new.item, value))
            return RAISED;
    }
    LOCK_DICT(handle, RAISED);
    for (size_t i = 0; i < batch.count; i++)
        if (!batch_drop(&batch, batch.items[i].key))
            return RAISED;
    return batch_commit(&batch, NULL, 0);
}

static int update_under_lock(struct handle *handle, PyObject *items)
{
    LOCK_DICT(handle, RAISED);
    return try_update(handle, items);
}

/* _update(items) takes an ordinary dict that nothing else refers to. */
static PyObject *dict_update(PyObject *self, PyObject *items)
{
    ENTER(self);
    int code = try_update(handle, items);
    while (code == -ESTALE)
        code = update_under_lock(handle, items);
    return none_or_raise(code);
}

static PyObject *dict_clear(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    BATCH(batch, handle);
    LOCK_DICT(handle, NULL);
    for (struct tenshm_cursor cursor = {.keys_only = true};;) {
        READ_BUFFER(found);
        int code = read_next(handle, &cursor, &found);
        if (code == -ENOENT)
            break;
        if (code < 0)
            return raise_code(code);
        if (found.entry.tag == TAG_LENDING && !batch_drop(&batch, found.entry.key))
            return NULL;
    }
    int code = tenshm_dict_clear(handle->pointer, 0);
    return none_or_raise(code < 0 ? code : batch_commit(&batch, NULL, 0));
}

/* ---- For locks and events ------------------------------------------------------------------ */

/* _wait(key, version, timeout) gives whether the key got another version in time. */
static PyObject *dict_wait(PyObject *self, PyObject *args)
{
    ENTER(self);
    struct tenshm_bytes key;
    uint64_t version;
    double timeout;
    if (!PyArg_ParseTuple(args, "s#kO&", &key.data, &key.size, &version, convert_timeout, &timeout))
        return NULL;
    int code = WAIT(handle, timeout, -ETIMEDOUT,
                    tenshm_dict_wait(handle->pointer, key.data, key.size, version, SLICE));
    return code == 0 || code == -ETIMEDOUT ? PyBool_FromLong(!code) : raise_code(code);
}

static PyObject *dict_wake(PyObject *self, PyObject *all)
{
    ENTER(self);
    tenshm_dict_wake(handle->pointer, all == Py_True);
    return Py_NewRef(Py_None);
}

static PyObject *dict_member(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    uint64_t member;
    int code = tenshm_dict_member(handle->pointer, &member);
    return code < 0 ? raise_code(code) : PyLong_FromUnsignedLong(member);
}

static PyObject *dict_is_alive(PyObject *self, PyObject *number)
{
    ENTER(self);
    uint64_t member;
    return PyArg_Parse(number, "k", &member)
               ? PyBool_FromLong(tenshm_dict_member_is_alive(handle->pointer, member))
               : NULL;
}

static PyMethodDef methods[] = {
    {"_create", dict_create, METH_VARARGS | METH_CLASS},
    {"_open", dict_open, METH_VARARGS | METH_CLASS},
    {"get", METHOD(dict_get), METH_FASTCALL | METH_KEYWORDS, "A copy of a value, or `default`."},
    {"pop", dict_pop, METH_VARARGS, "Remove a key and give its value, atomically."},
    {"popitem", dict_popitem, METH_NOARGS, "Remove the newest key, and give it with its value."},
    {"keys", dict_keys, METH_NOARGS, "A list of the keys, in the order of their insertion."},
    {"values", dict_values, METH_NOARGS, "A list of copies of the values, in that order."},
    {"clear", dict_clear, METH_NOARGS, "Remove every key, atomically."},
    {"_canonical_keys", dict_canonical_keys, METH_O},
    {"_keys_and_values", dict_keys_and_values, METH_NOARGS},
    {"_read", METHOD(dict_read), METH_FASTCALL},
    {"_swap", METHOD(dict_swap), METH_FASTCALL},
    {"_add", dict_add, METH_VARARGS},
    {"_update", dict_update, METH_O},
    {"_locked", METHOD(dict_call_locked), METH_FASTCALL},
    {"_wait", dict_wait, METH_VARARGS},
    {"_wake", dict_wake, METH_O},
    {"_member", dict_member, METH_NOARGS},
    {"_is_alive", dict_is_alive, METH_O},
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
