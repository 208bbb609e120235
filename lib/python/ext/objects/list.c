/*
 * tenshm._core.List, the base of the Manager's list. It lives in one of the library's dicts, whose
 * keys are consecutive positions. The empty key holds the first of them, so that either end can
 * grow and shrink without moving the rest. Each operation takes the dict's lock, and makes at most
 * one update, so it is atomic even if its process is killed.
 */
#include "python/ext/objects/dict-batch.h"

TSM_DEFINE_CLEANUP(void, PyMem_Free)

struct span {
    int64_t first;
    Py_ssize_t length;
};

static struct tenshm_bytes key_at(const int64_t *position)
{
    return (struct tenshm_bytes){position, sizeof(*position)};
}

static bool read_span(struct handle *handle, struct span *out)
{
    struct tenshm_entry entry = {0};
    uint64_t keys = 0;
    out->first = 0;
    int first = tenshm_dict_get(handle->pointer, "", 0, &out->first, sizeof(out->first), 0, &entry);
    int code = first < 0 && first != -ENOENT ? first : tenshm_dict_length(handle->pointer, &keys);
    out->length = (Py_ssize_t)keys - (first == 0);
    return code == 0 || raise_code(code);
}

/* Turn an index that may count from the end into one that does not, or raise IndexError. */
static bool check_index(const struct span *span, Py_ssize_t *index, const char *message)
{
    *index += *index < 0 ? span->length : 0;
    if (*index < 0 || *index >= span->length)
        return PyErr_Format(PyExc_IndexError, "%s", message);
    return true;
}

static bool read_item(struct handle *handle, int64_t position, struct read_buffer *to)
{
    int code = look_up(handle, key_at(&position), 0, to);
    return code == 0 || raise_code(code);
}

/* ---- Reading ------------------------------------------------------------------------------- */

static Py_ssize_t list_length(PyObject *self)
{
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);
    if (!handle)
        return -1;
    LOCK_DICT(handle, -1);
    struct span span;
    return read_span(handle, &span) ? span.length : -1;
}

static PyObject *list_item(PyObject *self, Py_ssize_t index)
{
    ENTER(self);
    READ_BUFFER(found);
    {
        LOCK_DICT(handle, NULL);
        struct span span;
        if (!read_span(handle, &span) || !check_index(&span, &index, "list index out of range") ||
            !read_item(handle, span.first + index, &found))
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
        struct span span;
        if (!read_span(handle, &span))
            return NULL;
        Py_ssize_t count = PySlice_AdjustIndices(span.length, &start, &stop, step);
        for (Py_ssize_t i = 0; i < count; i++) {
            READ_BUFFER(found);
            if (!read_item(handle, span.first + start + i * step, &found) ||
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

/* The value's position is filled in by splice(), since it is known only under the lock. */
static bool add_value(struct batch *batch, PyObject *value)
{
    return batch_add(batch, &(struct tenshm_item){.key = key_at(&(int64_t){0})}, value);
}

/* Move the items at the positions from `start` up to `stop` by `distance`. */
static bool add_moves(struct batch *batch, int64_t start, int64_t stop, int64_t distance)
{
    for (int64_t from = start; distance && from < stop; from++)
        if (!batch_add_moved(batch,
                             &(struct tenshm_item){.key = key_at(&(int64_t){from + distance})},
                             key_at(&from)))
            return false;
    return true;
}

static bool add_first(struct batch *batch, int64_t first)
{
    OWNED PyObject *number = PyLong_FromLong(first);
    return number && batch_add(batch, &(struct tenshm_item){.key = {"", 0}}, number);
}

/* Commit the batch, and remove the `count` positions from `start` on. */
static bool commit(struct batch *batch, int64_t start, size_t count)
{
    TSM_CLEANUP(PyMem_Free_pointer)
    void *memory =
        count ? PyMem_Malloc(count * (sizeof(struct tenshm_bytes) + sizeof(int64_t))) : NULL;
    if (count && !memory)
        return PyErr_NoMemory();
    struct tenshm_bytes *removals = memory;
    for (size_t i = 0; i < count; i++) {
        int64_t *position = (int64_t *)&removals[count] + i;
        *position = start + (int64_t)i;
        removals[i] = key_at(position);
    }
    int code = batch_commit(batch, removals, count);
    return code == 0 || raise_code(code);
}

/* Replace the items from `start` up to `stop` with the batch's values, moving the shorter side. */
static bool splice_in(struct batch *batch, const struct span *span, Py_ssize_t start,
                      Py_ssize_t stop)
{
    int64_t first = span->first, end = first + span->length;
    int64_t growth = (int64_t)batch->count - (stop - start);
    bool moves_front = growth && start < span->length - stop;
    int64_t new_first = moves_front ? first - growth : first;
    for (size_t i = 0; i < batch->count; i++)
        memcpy((void *)batch->items[i].key.data, &(int64_t){new_first + start + (int64_t)i},
               sizeof(int64_t));
    for (int64_t position = first + start; position < first + stop; position++)
        if (!batch_drop(batch, key_at(&position)))
            return false;
    size_t vacated = growth < 0 ? -growth : 0;
    if (moves_front)
        return add_moves(batch, first, first + start, -growth) && add_first(batch, new_first) &&
               commit(batch, first, vacated);
    return add_moves(batch, first + stop, end, growth) && commit(batch, end + growth, vacated);
}

/* The same for the bounds of a slice, which may count from the end or lie outside the list. */
static bool replace_slice(struct batch *batch, Py_ssize_t start, Py_ssize_t stop)
{
    LOCK_DICT(batch->handle, false);
    struct span span;
    if (!read_span(batch->handle, &span))
        return false;
    Py_ssize_t count = PySlice_AdjustIndices(span.length, &start, &stop, 1);
    return splice_in(batch, &span, start, start + count);
}

static bool replace_item(struct batch *batch, Py_ssize_t index)
{
    LOCK_DICT(batch->handle, false);
    struct span span;
    return read_span(batch->handle, &span) &&
           check_index(&span, &index, "list assignment index out of range") &&
           splice_in(batch, &span, index, index + 1);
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
        struct span span;
        if (!read_span(handle, &span) ||
            !check_index(&span, &index,
                         span.length ? "pop index out of range" : "pop from empty list") ||
            !read_item(handle, span.first + index, &found))
            return NULL;
        /* Its handles are opened before the removal ends their loans. */
        if (found.entry.tag == TAG_LENDING && !(value = value_of(self, &found, false)))
            return NULL;
        if (!splice_in(&batch, &span, index, index + 1))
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
