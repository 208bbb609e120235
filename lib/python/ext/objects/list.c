/*
 * tenshm._core.List, the base of the Manager's list. It lives in one of the library's dicts; see
 * list-runs.h. Each operation takes the dict's lock, and makes at most one update, so it is atomic
 * even if its process is killed.
 */
#include "python/ext/objects/list-runs.h"

/* Turn an index that may count from the end into one that does not, or raise IndexError. */
static bool check_index(const struct runs *runs, Py_ssize_t *index, const char *message)
{
    *index += *index < 0 ? runs->length : 0;
    if (*index < 0 || *index >= runs->length)
        return PyErr_Format(PyExc_IndexError, "%s", message);
    return true;
}

static bool read_item(struct handle *handle, struct runs *runs, Py_ssize_t index,
                      struct read_buffer *to)
{
    struct item_key key = runs_find(runs, index);
    int code = look_up(handle, key_bytes(&key), 0, to);
    return code == 0 || raise_code(code);
}

/* ---- Reading ------------------------------------------------------------------------------- */

static Py_ssize_t list_length(PyObject *self)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    if (!handle)
        return -1;
    LOCK_DICT(handle, -1);
    struct runs runs;
    return runs_read(handle, &runs) ? runs.length : -1;
}

static PyObject *list_item(PyObject *self, Py_ssize_t index)
{
    ENTER(self);
    READ_BUFFER(found);
    {
        LOCK_DICT(handle, NULL);
        struct runs runs;
        if (!runs_read(handle, &runs) || !check_index(&runs, &index, "list index out of range") ||
            !read_item(handle, &runs, index, &found))
            return NULL;
        if (found.entry.tag == TAG_LENDING) /* A writer would end its loans. */
            return value_of(self, &found, false);
    }
    return value_of(self, &found, false);
}

static PyObject *list_slice(PyObject *self, PyObject *slice)
{
    ENTER(self);
    VALUE_LIST(values);
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0)
        return NULL;
    {
        LOCK_DICT(handle, NULL);
        struct runs runs;
        if (!runs_read(handle, &runs))
            return NULL;
        Py_ssize_t count = PySlice_AdjustIndices(runs.length, &start, &stop, step);
        for (Py_ssize_t i = 0; i < count; i++) {
            READ_BUFFER(found);
            if (!read_item(handle, &runs, start + i * step, &found) ||
                !value_list_append(&values, self, &found))
                return NULL;
        }
    }
    return value_list_finish(&values, self);
}

static bool read_index(PyObject *object, Py_ssize_t *out)
{
    *out = PyNumber_AsSsize_t(object, PyExc_IndexError);
    return *out != -1 || !PyErr_Occurred();
}

static PyObject *list_subscript(PyObject *self, PyObject *key)
{
    Py_ssize_t index;
    if (PySlice_Check(key))
        return list_slice(self, key);
    return read_index(key, &index) ? list_item(self, index) : NULL;
}

/* ---- Changing ------------------------------------------------------------------------------ */

/* The value's key is filled in by runs_splice(), since it is known only under the lock. */
static bool add_value(struct batch *batch, PyObject *value)
{
    return batch_add(batch, &(struct tenshm_item){.key = key_bytes(&(struct item_key){0})}, value);
}

/* The bounds are those of a slice, so they may count from the end or lie outside the list. */
static bool replace_slice(struct batch *batch, Py_ssize_t start, Py_ssize_t stop)
{
    LOCK_DICT(batch->handle, false);
    struct runs runs;
    if (!runs_read(batch->handle, &runs))
        return false;
    Py_ssize_t count = PySlice_AdjustIndices(runs.length, &start, &stop, 1);
    return runs_splice(&runs, batch, start, start + count);
}

static bool replace_item(struct batch *batch, Py_ssize_t index)
{
    LOCK_DICT(batch->handle, false);
    struct runs runs;
    return runs_read(batch->handle, &runs) &&
           check_index(&runs, &index, "list assignment index out of range") &&
           runs_splice(&runs, batch, index, index + 1);
}

static bool assign_slice(struct handle *handle, PyObject *slice, PyObject *values)
{
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0)
        return false;
    OWNED PyObject *items = values ? PySequence_Tuple(values) : Py_NewRef(Py_None);
    if (!items)
        return false;
    if (step != 1) {
        OWNED PyObject *done =
            PyObject_CallMethod(&handle->ob_base, "_assign_with_step", "OO", slice, items);
        return done;
    }
    BATCH(batch, handle);
    for (Py_ssize_t i = 0; values && i < PyTuple_Size(items); i++)
        if (!add_value(&batch, PyTuple_GetItem(items, i)))
            return false;
    return replace_slice(&batch, start, stop);
}

static bool assign_item(struct handle *handle, PyObject *key, PyObject *value)
{
    BATCH(batch, handle);
    Py_ssize_t index;
    return read_index(key, &index) && (!value || add_value(&batch, value)) &&
           replace_item(&batch, index);
}

static int list_assign(PyObject *self, PyObject *key, PyObject *value)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    return handle && (PySlice_Check(key) ? assign_slice : assign_item)(handle, key, value) ? 0 : -1;
}

static PyObject *insert_at(PyObject *self, Py_ssize_t index, PyObject *value)
{
    ENTER(self);
    BATCH(batch, handle);
    return add_value(&batch, value) && replace_slice(&batch, index, index) ? Py_NewRef(Py_None)
                                                                           : NULL;
}

static PyObject *list_append(PyObject *self, PyObject *value)
{
    return insert_at(self, PY_SSIZE_T_MAX, value);
}

static PyObject *list_insert(PyObject *self, PyObject *args)
{
    Py_ssize_t index;
    PyObject *value;
    return PyArg_ParseTuple(args, "nO:insert", &index, &value) ? insert_at(self, index, value)
                                                               : NULL;
}

static PyObject *list_pop(PyObject *self, PyObject *args)
{
    ENTER(self);
    READ_BUFFER(found);
    OWNED PyObject *value = NULL;
    Py_ssize_t index = -1;
    if (!PyArg_ParseTuple(args, "|n:pop", &index))
        return NULL;
    {
        BATCH(batch, handle);
        LOCK_DICT(handle, NULL);
        struct runs runs;
        if (!runs_read(handle, &runs) ||
            !check_index(&runs, &index,
                         runs.length ? "pop index out of range" : "pop from empty list") ||
            !read_item(handle, &runs, index, &found))
            return NULL;
        /* Its handles are opened before the removal ends their loans. */
        if (found.entry.tag == TAG_LENDING && !(value = value_of(self, &found, false)))
            return NULL;
        if (!runs_splice(&runs, &batch, index, index + 1))
            return NULL;
    }
    return value ? TSM_TAKE(value) : value_of(self, &found, false);
}

static PyMethodDef methods[] = {
    {"_create", dict_create, METH_VARARGS | METH_CLASS},
    {"_open", dict_open, METH_VARARGS | METH_CLASS},
    {"_locked", METHOD(dict_call_locked), METH_FASTCALL},
    {"append", list_append, METH_O, "Add a copy of an object at the end."},
    {"insert", list_insert, METH_VARARGS, "Add a copy of an object before an index."},
    {"pop", list_pop, METH_VARARGS, "Remove and give the item at an index, or the last one."},
    {NULL},
};

bool list_init(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_mp_subscript, list_subscript}, {Py_mp_ass_subscript, list_assign},
        {Py_mp_length, list_length},       {Py_sq_item, list_item},
        {Py_tp_methods, methods},          {0},
    };
    PyType_Spec spec = {"tenshm._core.List", 0, 0, SUBTYPE_FLAGS, slots};
    return add_type(module, &spec, handle_type);
}
