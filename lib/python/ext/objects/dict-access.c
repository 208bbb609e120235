#include "python/ext/objects/dict-access.h"

#include "python/ext/common/arrays.h"

/*
 * How long to wait for the lock with the GIL held. A thread that gets the lock without the GIL may
 * keep other processes waiting for the 5 ms that it takes to get the GIL back.
 */
#define BRIEF_WAIT 50e-6

bool grow_if_too_small(struct read_buffer *reading, int *code)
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

int look_up(struct handle *handle, struct tenshm_bytes key, double timeout, struct read_buffer *to)
{
    int code;
    do
        code = TRY_THEN_WAIT(handle, timeout, -ENOENT,
                             tenshm_dict_get(handle->pointer, key.data, key.size, to->buffer,
                                             to->capacity, SLICE, &to->entry));
    while (code == -EMSGSIZE && grow_if_too_small(to, &code));
    return code;
}

PyObject *value_of(PyObject *self, const struct read_buffer *reading, bool removed)
{
    OWNED PyObject *plain = plain_value(reading);
    PyObject *value = unpack(self, plain, reading->entry.tag);
    if (removed)
        end_loans(plain, reading->entry.tag);
    return value;
}

int find_loans(struct handle *handle, struct tenshm_bytes key, uint64_t *version,
               PyObject **lending)
{
    READ_BUFFER(old);
    int code = probe(handle, key, &old.entry);
    if (code == 0 && old.entry.tag == TAG_LENDING)
        code = look_up(handle, key, 0, &old);
    *version = code == 0 ? old.entry.version : TENSHM_ABSENT;
    if (code == 0 && old.entry.tag == TAG_LENDING && !(*lending = plain_value(&old)))
        return RAISED;
    return code == -ENOENT ? 0 : code;
}

struct handle *lock_dict(struct handle *handle)
{
    int code = tenshm_dict_lock(handle->pointer, BRIEF_WAIT);
    if (code == -ETIMEDOUT || code == -EINTR)
        code = WAIT(handle, INFINITY, -ETIMEDOUT, tenshm_dict_lock(handle->pointer, SLICE));
    return code < 0 ? (struct handle *)raise_code(code) : handle;
}

void unlock_dict(struct handle *handle)
{
    tenshm_dict_unlock(handle->pointer);
}

void value_list_release(struct value_list *list)
{
    Py_XDECREF(list->values);
    Py_XDECREF(list->packed);
}

static bool leave_packed(struct value_list *list, uint64_t tag)
{
    OWNED PyObject *place = Py_BuildValue("nk", PyList_Size(list->values), tag);
    return place && (list->packed || (list->packed = PyList_New(0))) &&
           PyList_Append(list->packed, place) == 0;
}

bool value_list_append(struct value_list *list, PyObject *self, const struct read_buffer *reading)
{
    uint64_t tag = reading->entry.tag;
    if (!list->values || ((tag == TAG_PACKED || tag == TAG_SPLIT) && !leave_packed(list, tag)))
        return false;
    OWNED PyObject *value =
        tag == TAG_LENDING ? value_of(self, reading, false) : plain_value(reading);
    return value && PyList_Append(list->values, value) == 0;
}

PyObject *value_list_finish(struct value_list *list, PyObject *self)
{
    for (Py_ssize_t i = 0; list->packed && i < PyList_Size(list->packed); i++) {
        Py_ssize_t index;
        uint64_t tag;
        if (!PyArg_ParseTuple(PyList_GetItem(list->packed, i), "nk", &index, &tag))
            return NULL;
        PyObject *value = unpack(self, PyList_GetItem(list->values, index), tag);
        if (!value || PyList_SetItem(list->values, index, value) < 0)
            return NULL;
    }
    return TSM_TAKE(list->values);
}

DEFINE_HANDLE(dict, NULL)

PyObject *dict_create(PyObject *type, PyObject *args)
{
    const char *name;
    unsigned flags;
    if (!PyArg_ParseTuple(args, "zI", &name, &flags))
        return NULL;
    struct tenshm_dict *dict = NULL;
    int code = WITHOUT_GIL(tenshm_dict_create(name, flags, &dict));
    return wrap(type, code, dict);
}

PyObject *dict_open(PyObject *type, PyObject *args)
{
    return open_by_name(type, args);
}

PyObject *dict_call_locked(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    ENTER(self);
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "_locked() needs a function");
    OWNED PyObject *rest = PyTuple_New(count - 1);
    if (!rest)
        return NULL;
    for (Py_ssize_t i = 1; i < count; i++)
        PyTuple_SetItem(rest, i - 1, Py_NewRef(args[i]));
    LOCK_DICT(handle, NULL);
    return PyObject_CallObject(args[0], rest);
}
