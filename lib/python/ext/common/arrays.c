#include "python/ext/common/arrays.h"

#include "python/ext/common/block.h"
#include "python/ext/common/errors.h"
#include "python/ext/objects/dlpack.h"
#include "python/ext/objects/view.h"

static const char *const formats[] = {
    [TENSHM_BOOL] = "?", [TENSHM_U8] = "B",  [TENSHM_I8] = "b",  [TENSHM_U16] = "H",
    [TENSHM_I16] = "h",  [TENSHM_U32] = "I", [TENSHM_I32] = "i", [TENSHM_U64] = "L",
    [TENSHM_I64] = "l",  [TENSHM_F16] = "e", [TENSHM_F32] = "f", [TENSHM_F64] = "d",
    [TENSHM_C64] = "Zf",
};
_Static_assert(sizeof(long) == 8, "the formats l and L are taken to have 64 bits");

const char *dtype_format(enum tenshm_dtype dtype)
{
    return dtype < TSM_COUNT(formats) ? formats[dtype] : NULL;
}

enum tenshm_dtype buffer_dtype(const Py_buffer *buffer)
{
    const char *format = buffer->format ? buffer->format : "B";
    if (*format == '@' || *format == '=' || *format == '<')
        format++;
    if (*format == 'q' || *format == 'Q')
        format = *format == 'q' ? "l" : "L";
    for (enum tenshm_dtype dtype = TENSHM_BOOL; dtype < TSM_COUNT(formats); dtype++)
        if (formats[dtype] && *formats[dtype] == *format && strcmp(formats[dtype], format) == 0)
            return tenshm_dtype_bits(dtype) == buffer->itemsize * 8 ? dtype : 0;
    return 0;
}

static bool set_rank(struct tenshm_array *array, Py_ssize_t ndim)
{
    if (ndim > TENSHM_MAX_DIMS)
        return PyErr_Format(PyExc_ValueError, "the array '%s' has %zd axes, and the limit is %d",
                            array->name, ndim, TENSHM_MAX_DIMS);
    array->ndim = (unsigned)ndim;
    return true;
}

static bool read_shape(PyObject *shape, struct tenshm_array *array)
{
    if (!set_rank(array, PyTuple_Size(shape)))
        return false;
    for (unsigned i = 0; i < array->ndim; i++)
        array->shape[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(shape, i));
    return !PyErr_Occurred();
}

bool borrow_buffer(PyObject *object, Py_buffer *buffer, struct tenshm_array *array)
{
    if (PyObject_GetBuffer(object, buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0 ||
        !set_rank(array, buffer->ndim))
        return false;
    for (unsigned i = 0; i < array->ndim; i++)
        array->shape[i] = (uint64_t)buffer->shape[i];
    array->dtype = buffer_dtype(buffer);
    array->data = buffer->buf;
    return true;
}

/* The start of what `__array_struct__` gives. NumPy fills it in half the time of a buffer. */
struct array_interface {
    int two, ndim;
    char kind;
    int itemsize, flags;
    Py_intptr_t *shape, *strides;
    void *data;
};
enum { ARRAY_CONTIGUOUS = 0x1, ARRAY_NOT_SWAPPED = 0x200 };

static PyObject *interface_of(PyObject *array, const struct array_interface **out)
{
    static PyObject *name;
    OWNED PyObject *capsule = get_attribute(array, "__array_struct__", &name);
    *out = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    return *out ? TSM_TAKE(capsule) : NULL;
}

static enum tenshm_dtype interface_dtype(const struct array_interface *interface)
{
    static const uint8_t by_kind_and_size['v' - 'a'][9] = {
        ['b' - 'a'] = {[1] = TENSHM_BOOL},
        ['c' - 'a'] = {[8] = TENSHM_C64},
        ['f' - 'a'] = {[2] = TENSHM_F16, [4] = TENSHM_F32, [8] = TENSHM_F64},
        ['i' - 'a'] = {[1] = TENSHM_I8, [2] = TENSHM_I16, [4] = TENSHM_I32, [8] = TENSHM_I64},
        ['u' - 'a'] = {[1] = TENSHM_U8, [2] = TENSHM_U16, [4] = TENSHM_U32, [8] = TENSHM_U64},
    };
    unsigned kind = interface->kind - 'a', size = interface->itemsize;
    return kind < TSM_COUNT(by_kind_and_size) && size <= 8 ? by_kind_and_size[kind][size] : 0;
}

static bool is_numpy(PyObject *object)
{
    static PyObject *ndarray, *scalar;
    if (!import_attribute("numpy", "ndarray", &ndarray) ||
        !import_attribute("numpy", "generic", &scalar))
        return false;
    return (PyObject *)Py_TYPE(object) == ndarray ||
           PyObject_TypeCheck(object, (PyTypeObject *)scalar);
}

PyObject *ndarray_borrow(PyObject *object, struct tenshm_array *out)
{
    const int plain = ARRAY_CONTIGUOUS | ARRAY_NOT_SWAPPED;
    const struct array_interface *interface;
    OWNED PyObject *capsule = is_numpy(object) ? interface_of(object, &interface) : NULL;
    if (!capsule) {
        PyErr_Clear();
        return NULL;
    }
    if ((interface->flags & plain) != plain || interface->ndim > TENSHM_MAX_DIMS ||
        !(out->dtype = interface_dtype(interface)))
        return NULL;
    out->ndim = (unsigned)interface->ndim;
    for (unsigned i = 0; i < out->ndim; i++)
        out->shape[i] = (uint64_t)interface->shape[i];
    out->data = interface->data;
    return TSM_TAKE(capsule);
}

static bool borrow_offsets(PyObject *object, Py_buffer *buffer, struct tenshm_array *array)
{
    if (PyLong_CheckExact(object)) { /* Only the number of records is known so far. */
        array->records = PyLong_AsUnsignedLongLong(object);
        return !PyErr_Occurred();
    }
    if (PyObject_GetBuffer(object, buffer, PyBUF_C_CONTIGUOUS) < 0)
        return false;
    array->offsets = buffer->buf;
    array->records = (uint64_t)buffer->len / sizeof(int64_t) - 1;
    return true;
}

static bool borrow_entry(PyObject *entry, Py_buffer buffers[2], struct tenshm_array *array)
{
    PyObject *values, *offsets = NULL;
    const char *dtype = NULL;
    if (!PyArg_ParseTuple(entry, "sO|zziO", &array->name, &values, &dtype, &array->numpy_dtype,
                          &array->ragged, &offsets))
        return false;
    if (!(PyTuple_CheckExact(values)     ? read_shape(values, array)
          : PyCapsule_CheckExact(values) ? dlpack_borrow(values, array)
                                         : borrow_buffer(values, &buffers[0], array)))
        return false;
    int code = dtype ? tenshm_dtype_parse(dtype, &array->dtype) : 0;
    if (code < 0)
        return raise_code(code);
    return !array->ragged || borrow_offsets(offsets, &buffers[1], array);
}

bool borrow_entries(PyObject *entries, struct borrowed *out)
{
    Py_ssize_t count = PyTuple_Size(entries);
    if (count < 0)
        return false;
    out->arrays = PyMem_Calloc(count, sizeof(*out->arrays));
    out->buffers = PyMem_Calloc(count, 2 * sizeof(*out->buffers));
    if (!out->arrays || !out->buffers)
        return PyErr_NoMemory();
    out->count = count;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!borrow_entry(PyTuple_GetItem(entries, i), &out->buffers[2 * i], &out->arrays[i]))
            return false;
    return true;
}

void borrowed_release(struct borrowed *borrowed)
{
    for (size_t i = 0; i < 2 * borrowed->count; i++)
        PyBuffer_Release(&borrowed->buffers[i]);
    PyMem_Free(borrowed->buffers);
    PyMem_Free(borrowed->arrays);
}

PyObject *shape_tuple(const struct tenshm_array *array)
{
    OWNED PyObject *shape = PyTuple_New(array->ndim);
    for (unsigned i = 0; shape && i < array->ndim; i++) {
        PyObject *length = PyLong_FromUnsignedLongLong(array->shape[i]);
        if (!length)
            return NULL;
        PyTuple_SetItem(shape, i, length);
    }
    return TSM_TAKE(shape);
}

/* Call numpy.ndarray(shape, dtype, memory, offset), or numpy.empty() if `memory` is NULL. */
static PyObject *new_ndarray(const struct tenshm_array *like, PyObject *memory, PyObject *offset)
{
    static PyObject *ndarray, *empty, *make_dtype, *dtypes[TSM_COUNT(formats)];
    PyObject **dtype = &dtypes[like->dtype];
    if (!*dtype) {
        const char *code = like->dtype == TENSHM_C64 ? "F" : formats[like->dtype];
        if (!import_attribute("numpy", "ndarray", &ndarray) ||
            !import_attribute("numpy", "empty", &empty) ||
            !import_attribute("numpy", "dtype", &make_dtype) ||
            !(*dtype = PyObject_CallFunction(make_dtype, "s", code)))
            return NULL;
    }
    OWNED PyObject *shape = shape_tuple(like);
    if (!shape)
        return NULL;
    return PyObject_CallFunctionObjArgs(memory ? ndarray : empty, shape, *dtype, memory, offset,
                                        NULL);
}

PyObject *array_over(const struct tenshm_array *like, PyObject *memory, size_t offset)
{
    OWNED PyObject *number = PyLong_FromSize_t(offset);
    return number ? new_ndarray(like, memory, number) : NULL;
}

PyObject *view_allocate(const struct tenshm_array *like, void **data)
{
    OWNED PyObject *memory = PyByteArray_FromStringAndSize(
        NULL, (Py_ssize_t)tenshm_array_bytes(like) + FRAMEWORK_ALIGNMENT);
    if (!memory)
        return NULL;
    struct tenshm_array array = *like;
    *data = array.data =
        (void *)tsm_round_up((uintptr_t)PyByteArray_AsString(memory), FRAMEWORK_ALIGNMENT);
    return view_new(&array, memory, true);
}

PyObject *array_allocate(const struct tenshm_array *like, void **data)
{
    if (!dtype_format(like->dtype))
        return view_allocate(like, data);
    uint64_t size = tenshm_array_bytes(like);
    if (size >= LARGE_BLOCK) {
        OWNED PyObject *block = block_new(size, data);
        return block ? array_over(like, block, 0) : NULL;
    }
    OWNED PyObject *array = new_ndarray(like, NULL, NULL);
    const struct array_interface *interface;
    OWNED PyObject *capsule = array ? interface_of(array, &interface) : NULL;
    if (!capsule)
        return NULL;
    *data = interface->data;
    return TSM_TAKE(array);
}
