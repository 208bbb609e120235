/* tenshm._core.Strings, which presents a ragged array of text or bytes as a sequence. */
#include "python/ext/common/handle.h"
#include "python/ext/objects/view.h"

struct strings {
    PyObject ob_base;
    struct view *view;
};

static PyTypeObject *strings_type;

static PyObject *strings_over(PyTypeObject *type, struct view *view)
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self)
        ((struct strings *)self)->view = (struct view *)Py_NewRef(&view->ob_base);
    return self;
}

static PyObject *strings_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    struct view *view;
    if (!PyArg_ParseTuple(args, "O!", view_type, &view))
        return NULL;
    if (view->array.ragged != TENSHM_RAGGED_TEXT && view->array.ragged != TENSHM_RAGGED_BYTES)
        return PyErr_Format(PyExc_TypeError, "the records are neither text nor bytes");
    return strings_over(type, view);
}

static void strings_dealloc(PyObject *self)
{
    Py_DECREF(&((struct strings *)self)->view->ob_base);
    free_instance(self);
}

static Py_ssize_t strings_length(PyObject *self)
{
    return (Py_ssize_t)((struct strings *)self)->view->array.records;
}

static PyObject *strings_item(PyObject *self, Py_ssize_t index)
{
    const struct tenshm_array *array = &((struct strings *)self)->view->array;
    const void *data;
    uint64_t size;
    int code = tenshm_array_record(array, index, &data, &size);
    if (code < 0)
        return raise_code(code);
    return array->ragged == TENSHM_RAGGED_TEXT ? PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, NULL)
                                               : PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
}

static PyObject *strings_slice(PyObject *self, PyObject *slice)
{
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0)
        return NULL;
    Py_ssize_t count = PySlice_AdjustIndices(strings_length(self), &start, &stop, step);
    OWNED PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *item = strings_item(self, start + i * step);
        if (!item)
            return NULL;
        PyList_SetItem(list, i, item);
    }
    return TSM_TAKE(list);
}

static PyObject *strings_subscript(PyObject *self, PyObject *key)
{
    if (PySlice_Check(key))
        return strings_slice(self, key);
    Py_ssize_t index = PyNumber_AsSsize_t(key, PyExc_IndexError), length = strings_length(self);
    if (index == -1 && PyErr_Occurred())
        return NULL;
    if (index < -length || index >= length)
        return PyErr_Format(PyExc_IndexError, "no record %zd among %zd", index, length);
    return strings_item(self, index < 0 ? index + length : index);
}

/* Iterate over an instance of the base type, since a subclass's __getitem__ would be slower. */
static PyObject *strings_iterate(PyObject *self)
{
    OWNED PyObject *plain = strings_over(strings_type, ((struct strings *)self)->view);
    return plain ? PySeqIter_New(plain) : NULL;
}

bool strings_init(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_new, strings_new},
        {Py_tp_dealloc, strings_dealloc},
        {Py_sq_length, strings_length},
        {Py_sq_item, strings_item},
        {Py_mp_subscript, strings_subscript},
        {Py_tp_iter, strings_iterate},
        {0},
    };
    PyType_Spec spec = {"tenshm._core.Strings", sizeof(struct strings), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    strings_type = add_type(module, &spec, NULL);
    return strings_type;
}
