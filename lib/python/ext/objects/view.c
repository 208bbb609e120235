#include "python/ext/objects/view.h"

#include "python/ext/common/arrays.h"
#include "python/ext/common/handle.h"
#include "python/ext/objects/dlpack.h"
#include "python/ext/objects/mapping.h"

PyTypeObject *view_type;

static const struct tenshm_array *array_of(PyObject *self)
{
    return &((struct view *)self)->array;
}

PyObject *view_new(const struct tenshm_array *array, PyObject *owner, bool writable)
{
    struct view *view = (struct view *)PyType_GenericAlloc(view_type, 0);
    if (!view)
        return NULL;
    view->array = *array;
    view->writable = writable;
    view->owner = Py_NewRef(owner);
    if (PyObject_TypeCheck(owner, handle_type))
        ((struct handle *)owner)->users++;
    Py_ssize_t stride = tenshm_dtype_bits(array->dtype) / 8;
    for (unsigned i = array->ndim; i-- > 0;) {
        view->shape[i] = (Py_ssize_t)array->shape[i];
        view->strides[i] = stride;
        stride *= view->shape[i];
    }
    return &view->ob_base;
}

static void view_dealloc(PyObject *self)
{
    OWNED PyObject *owner = ((struct view *)self)->owner;
    if (((struct view *)self)->mapping)
        mapping_leave(((struct view *)self)->mapping);
    if (PyObject_TypeCheck(owner, handle_type))
        handle_leave((struct handle *)owner);
    free_instance(self);
}

static const char *buffer_problem(const struct view *view, int flags)
{
    if (view->array.device)
        return "the array is on a GPU; give it to a framework's from_dlpack()";
    if ((flags & PyBUF_WRITABLE) && !view->writable)
        return "the array is read-only; copy it, or create the dataset with writable=True";
    if ((flags & PyBUF_FORMAT) && !dtype_format(view->array.dtype))
        return "NumPy lacks the array's dtype; give it to a framework's from_dlpack()";
    if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && view->array.ndim > 1)
        return "the array is in C order";
    return NULL;
}

static int view_get_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
    struct view *view = (struct view *)self;
    const struct tenshm_array *array = &view->array;
    const char *problem = buffer_problem(view, flags);
    if (problem) {
        buffer->obj = NULL;
        PyErr_SetString(PyExc_BufferError, problem);
        return -1;
    }
    if (PyBuffer_FillInfo(buffer, self, array->data, (Py_ssize_t)tenshm_array_bytes(array),
                          !view->writable, flags) < 0)
        return -1;
    if ((flags & PyBUF_ND) && (flags & PyBUF_FORMAT)) {
        buffer->format = (char *)dtype_format(array->dtype);
        buffer->itemsize = tenshm_dtype_bits(array->dtype) / 8;
        buffer->ndim = (int)array->ndim;
        buffer->shape = array->ndim ? view->shape : NULL;
        buffer->strides = array->ndim && buffer->strides ? view->strides : NULL;
    }
    return 0;
}

/* NumPy asks for this when it gets no buffer, and would otherwise wrap the view as an object. */
static PyObject *view_array(PyObject *self, PyObject *args, PyObject *keywords)
{
    const char *problem = buffer_problem((struct view *)self, PyBUF_FORMAT);
    if (problem)
        return PyErr_Format(PyExc_TypeError, "%s", problem);
    OWNED PyObject *numpy = PyImport_ImportModule("numpy");
    OWNED PyObject *asarray = numpy ? PyObject_GetAttrString(numpy, "asarray") : NULL;
    OWNED PyObject *first = asarray ? PyTuple_Pack(1, self) : NULL;
    OWNED PyObject *all = first ? PySequence_Concat(first, args) : NULL;
    return all ? PyObject_Call(asarray, all, keywords) : NULL;
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    return shape_tuple(array_of(self));
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(tenshm_dtype_name(array_of(self)->dtype));
}

static PyObject *get_device(PyObject *self, void *Py_UNUSED(closure))
{
    int device = array_of(self)->device;
    return device ? PyUnicode_FromFormat("cuda:%d", TENSHM_CUDA_ORDINAL(device))
                  : PyUnicode_FromString("cpu");
}

static PyObject *get_nbytes(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLongLong(tenshm_array_bytes(array_of(self)));
}

/* Give the dataset and the name of the array, or None if the view is not of a dataset. */
static PyObject *get_origin(PyObject *self, void *Py_UNUSED(closure))
{
    PyObject *owner = ((struct view *)self)->owner;
    const char *name = PyObject_TypeCheck(owner, dataset_type) ? array_of(self)->name : NULL;
    return name ? Py_BuildValue("Os", owner, name) : Py_NewRef(Py_None);
}

/* This never says read-only, which PyTorch would reject. The mapping itself refuses writes. */
static PyObject *get_cuda_interface(PyObject *self, void *Py_UNUSED(closure))
{
    const struct tenshm_array *array = array_of(self);
    if (!array->device || !dtype_format(array->dtype))
        return PyErr_Format(PyExc_AttributeError, "only NumPy's dtypes on a GPU have one");
    const char *name = tenshm_dtype_name(array->dtype);
    unsigned size = tenshm_dtype_bits(array->dtype) / 8;
    PyObject *type = PyUnicode_FromFormat("%c%c%u", size == 1 ? '|' : '<', tolower(*name), size);
    void *data = tenshm_array_bytes(array) ? array->data : NULL;
    return Py_BuildValue("{sNsNs(NO)sOsi}", "shape", shape_tuple(array), "typestr", type, "data",
                         PyLong_FromVoidPtr(data), Py_False, "strides", Py_None, "version", 3);
}

static PyObject *view_repr(PyObject *self)
{
    OWNED PyObject *shape = get_shape(self, NULL);
    OWNED PyObject *device = shape ? get_device(self, NULL) : NULL;
    return device ? PyUnicode_FromFormat("<tenshm.View %s %R on %U>",
                                         tenshm_dtype_name(array_of(self)->dtype), shape, device)
                  : NULL;
}

static PyMethodDef methods[] = {
    {"__array__", METHOD(view_array), METH_VARARGS | METH_KEYWORDS},
    {"__dlpack__", METHOD(dlpack_export), METH_VARARGS | METH_KEYWORDS},
    {"__dlpack_device__", dlpack_device, METH_NOARGS},
    {NULL},
};

static PyGetSetDef properties[] = {
    {"shape", get_shape},
    {"dtype", get_dtype, NULL, "The name that safetensors uses, such as 'BF16'."},
    {"device", get_device, NULL, "'cpu' or 'cuda:N'."},
    {"nbytes", get_nbytes},
    {"_origin", get_origin},
    {"__cuda_array_interface__", get_cuda_interface},
    {NULL},
};

bool view_init(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "An array in shared memory, for any framework's from_dlpack()."},
        {Py_tp_dealloc, view_dealloc},
        {Py_tp_repr, view_repr},
        {Py_tp_methods, methods},
        {Py_tp_getset, properties},
        {Py_bf_getbuffer, view_get_buffer},
        {0},
    };
    PyType_Spec spec = {"tenshm.View", sizeof(struct view), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    view_type = add_type(module, &spec, NULL);
    return view_type;
}
