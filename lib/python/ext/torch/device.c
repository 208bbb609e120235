/* The small GPU calls that tenshm.torch makes: for streams, the context, and gathering rows. */
#include "python/ext/common/handle.h"

static PyObject *create_stream(PyObject *Py_UNUSED(module), PyObject *number)
{
    int device;
    if (!PyArg_Parse(number, "i", &device))
        return NULL;
    void *stream;
    int code = WITHOUT_GIL(tenshm_stream_create(device, &stream));
    return code < 0 ? raise_code(code) : PyLong_FromVoidPtr(stream);
}

static PyObject *shrink_context(PyObject *Py_UNUSED(module), PyObject *number)
{
    int device;
    if (!PyArg_Parse(number, "i", &device))
        return NULL;
    return none_or_raise(WITHOUT_GIL(tenshm_device_shrink_context(device)));
}

/*
 * gather(dataset, name, indices, (address, dtype, device), scale, stream) copies the rows `indices`
 * of one array to `address`.
 */
static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dataset;
    const char *name, *dtype;
    TSM_CLEANUP(PyBuffer_Release) Py_buffer indices = {0};
    struct tenshm_array to = {0};
    double scale;
    void *stream;
    if (!PyArg_ParseTuple(args, "O!sy*(O&si)dO&", dataset_type, &dataset, &name, &indices,
                          convert_pointer, &to.data, &dtype, &to.device, &scale, convert_pointer,
                          &stream))
        return NULL;
    ENTER(dataset);
    const struct tenshm_array *array = tenshm_dataset_array(handle->pointer, name);
    if (!array || tenshm_dtype_parse(dtype, &to.dtype) < 0)
        return raise_code(-EINVAL);
    size_t count = indices.len / sizeof(int64_t);
    return none_or_raise(WITHOUT_GIL(
        tenshm_dataset_gather(handle->pointer, array, indices.buf, count, &to, scale, stream)));
}

bool device_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"create_stream", create_stream, METH_O},
        {"shrink_context", shrink_context, METH_O},
        {"gather", gather, METH_VARARGS},
        {NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
