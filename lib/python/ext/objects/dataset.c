#include "python/ext/objects/dataset.h"

#include "python/ext/objects/mapping.h"
#include "python/ext/objects/sources.h"

struct dataset {
    struct handle handle;
    PyObject *mapping;           /* Where new views of a read-only dataset on the host lie. */
    PyObject *mappings_by_array; /* Lists of those that they lie in once PyTorch is there. */
};

static bool set_up(struct handle *handle);

DEFINE_HANDLE(dataset, set_up)
DEFINE_CREATE(dataset, create)
DEFINE_CREATE(dataset, declare)

PyObject *dataset_wrap(PyObject *type, int code, struct tenshm_dataset *dataset)
{
    return wrap(type, code, dataset);
}

static void release_with_mapping(struct handle *handle)
{
    Py_CLEAR(((struct dataset *)handle)->mapping);
    Py_CLEAR(((struct dataset *)handle)->mappings_by_array);
    release(handle);
}

static bool set_up(struct handle *handle)
{
    handle->release = release_with_mapping;
    return true;
}

/* Call build(name), which gives a filled draft, and take the library's handle away from that. */
static int take_built(PyObject *build, const char *name, struct tenshm_dataset **out)
{
    OWNED PyObject *draft = PyObject_CallFunction(build, "s", name);
    if (!draft)
        return RAISED;
    struct handle *handle = (struct handle *)draft;
    if (!PyObject_TypeCheck(draft, dataset_type) || handle->users || handle->closed) {
        PyErr_SetString(PyExc_TypeError, "expected a draft that nothing else uses");
        return RAISED;
    }
    handle->closed = true;
    *out = TSM_TAKE(handle->pointer);
    return 0;
}

static int call_build(void *build, const char *name,
                      const struct tenshm_dataset_options *Py_UNUSED(options),
                      struct tenshm_dataset **out)
{
    PyGILState_STATE state = PyGILState_Ensure();
    int code = take_built(build, name, out);
    PyGILState_Release(state);
    return code;
}

/* The caller compares keys itself, so whatever has the name is given. */
static PyObject *dataset_once(PyObject *type, PyObject *args)
{
    const char *name;
    PyObject *build;
    struct tenshm_dataset_options options = {0};
    double timeout;
    if (!PyArg_ParseTuple(args, "zOIO&", &name, &build, &options.flags, convert_timeout, &timeout))
        return NULL;
    struct tenshm_dataset *dataset = NULL;
    int code = WAIT(NULL, timeout, -ETIMEDOUT,
                    tenshm_dataset_once(name, NULL, call_build, build, &options, SLICE, &dataset));
    return wrap(type, code, dataset);
}

static PyObject *dataset_load(PyObject *type, PyObject *args)
{
    LOAD_REQUEST struct load_request load = {0};
    if (!load_request_parse(args, &load))
        return NULL;
    struct tenshm_dataset *dataset = NULL;
    int code = WAIT(
        NULL, load.timeout, -ETIMEDOUT,
        tenshm_dataset_load(load.name, load.sources, load.count, &load.options, SLICE, &dataset));
    return wrap(type, code, dataset);
}

/* Copy a buffer into a draft, at a byte position in an array's values or in its offsets. */
static PyObject *dataset_write(PyObject *self, PyObject *args)
{
    ENTER(self);
    const char *name;
    int is_offsets;
    uint64_t position;
    TSM_CLEANUP(PyBuffer_Release) Py_buffer piece = {0};
    if (!PyArg_ParseTuple(args, "spky*", &name, &is_offsets, &position, &piece))
        return NULL;
    const struct tenshm_array *array = tenshm_dataset_array(handle->pointer, name);
    uint64_t size = 0;
    if (array && tenshm_dataset_writable(handle->pointer))
        size = is_offsets ? (array->records + !!array->ragged) * sizeof(int64_t)
                          : tenshm_array_bytes(array);
    if (!array || position > size || (uint64_t)piece.len > size - position)
        return PyErr_Format(PyExc_ValueError, "the array '%s' grew while it was copied", name);
    char *to = is_offsets ? (char *)array->offsets : array->data;
    return none_or_raise(WITHOUT_GIL(
        tenshm_copy(to + position, array->device, piece.buf, TENSHM_HOST, piece.len, NULL)));
}

static PyObject *dataset_save(PyObject *self, PyObject *file)
{
    ENTER(self);
    const char *path;
    if (!PyArg_Parse(file, "y", &path))
        return NULL;
    struct tenshm_progress progress = {report_progress};
    return none_or_raise(WITHOUT_GIL(tenshm_dataset_save(handle->pointer, path, &progress)));
}

static PyObject *dataset_publish(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    /*
     * Keep the GIL, so that no other thread takes a view meanwhile. The call is quick, as it only
     * changes names and mappings.
     */
    return none_or_raise(tenshm_dataset_publish(handle->pointer));
}

static PyObject *dataset_draft_name(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    const char *name;
    int code = tenshm_dataset_draft_name(handle->pointer, &name);
    return code < 0 ? raise_code(code) : PyUnicode_FromString(name);
}

static PyObject *dataset_pin(PyObject *self, PyObject *args)
{
    ENTER(self);
    unsigned pins;
    int device;
    if (!PyArg_ParseTuple(args, "Ii", &pins, &device))
        return NULL;
    return none_or_raise(WITHOUT_GIL(tenshm_dataset_pin(handle->pointer, pins, device)));
}

static PyObject *get_names(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return dataset_names(handle->pointer);
}

static PyObject *get_notes(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return dataset_notes(handle->pointer);
}

static PyObject *get_device(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return PyLong_FromLong(tenshm_dataset_device(handle->pointer));
}

static PyObject *get_note(PyObject *self, PyObject *key)
{
    ENTER(self);
    return dataset_note(handle->pointer, key);
}

/* Give the size of the part of a host dataset that holds these arrays, and where that starts. */
static size_t find_span(const struct tenshm_array *array, size_t count, const void **out)
{
    uintptr_t start = UINTPTR_MAX, end = 0;
    for (; count-- > 0; array++) {
        start = tsm_min(start, (uintptr_t)array->data);
        end = tsm_max(end, (uintptr_t)array->data + tenshm_array_bytes(array));
        if (array->ragged) {
            start = tsm_min(start, (uintptr_t)array->offsets);
            end = tsm_max(end, (uintptr_t)(array->offsets + array->records + 1));
        }
    }
    *out = (const void *)start;
    return end ? end - start : 0;
}

/* A mapping that has been written is left to the views that have it, and new ones get a fresh one.
 */
static bool renew_mapping(struct dataset *self)
{
    struct tenshm_dataset *dataset = self->handle.pointer;
    if (tenshm_dataset_writable(dataset) || tenshm_dataset_device(dataset) != TENSHM_HOST)
        return true;
    OWNED PyObject *old = Py_XNewRef(self->mapping);
    int written = old ? mapping_check(old) : 1;
    if (written <= 0)
        return written == 0;
    Py_CLEAR(self->mapping);
    const void *start;
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(dataset, &count);
    size_t size = find_span(arrays, count, &start);
    return size == 0 || (self->mapping = mapping_new(dataset, start, size));
}

/*
 * torch.from_numpy() takes an array's address unseen, so a view gets a mapping that no other lies
 * in. Mappings are used again, since a new one must fault in its pages; and many views at once, as
 * of a batch's rows, share the last. A process that is known to write gets a new one each time.
 */
static PyObject *choose_mapping(struct tenshm_dataset *dataset, const struct tenshm_array *array,
                                PyObject *list)
{
    enum { MAX_PER_ARRAY = 8 };
    Py_ssize_t count = mappings_have_been_written() ? 0 : PyList_Size(list);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (Py_REFCNT(PyList_GetItem(list, i)) > 1 && i < MAX_PER_ARRAY - 1)
            continue;
        OWNED PyObject *mapping = Py_NewRef(PyList_GetItem(list, i));
        int written = mapping_check(mapping);
        if (written <= 0)
            return written < 0 ? NULL : TSM_TAKE(mapping);
        break;
    }
    const void *start;
    size_t size = find_span(array, 1, &start);
    OWNED PyObject *mapping = mapping_new(dataset, start, size);
    if (!mapping)
        return NULL;
    int code = mappings_have_been_written()       ? PyList_SetSlice(list, 0, PY_SSIZE_T_MAX, NULL)
               : PyList_Append(list, mapping) < 0 ? -1
                                                  : mapping_check(mapping);
    return code < 0 ? NULL : TSM_TAKE(mapping);
}

static PyObject *get_entry_for_torch(struct dataset *self, PyObject *key,
                                     const struct tenshm_array *array)
{
    if (!self->mappings_by_array && !(self->mappings_by_array = PyDict_New()))
        return NULL;
    OWNED PyObject *list = Py_XNewRef(PyDict_GetItem(self->mappings_by_array, key));
    if (!list &&
        (!(list = PyList_New(0)) || PyDict_SetItem(self->mappings_by_array, key, list) < 0))
        return NULL;
    struct tenshm_dataset *dataset = self->handle.pointer;
    OWNED PyObject *mapping = choose_mapping(dataset, array, list);
    return mapping ? dataset_entry(dataset, array->name, (PyObject *)self, mapping) : NULL;
}

static PyObject *get_entry(PyObject *self, PyObject *key)
{
    ENTER(self);
    const char *name;
    if (!PyArg_Parse(key, "s", &name))
        return NULL;
    if (mappings_may_be_written() && !mappings_are_many() &&
        !tenshm_dataset_writable(handle->pointer)) {
        const struct tenshm_array *array = tenshm_dataset_array(handle->pointer, name);
        if (array && array->device == TENSHM_HOST && tenshm_array_bytes(array))
            return get_entry_for_torch((struct dataset *)self, key, array);
    }
    if (!renew_mapping((struct dataset *)self))
        return NULL;
    OWNED PyObject *mapping = Py_XNewRef(((struct dataset *)self)->mapping);
    return dataset_entry(handle->pointer, name, self, mapping);
}

static PyMethodDef methods[] = {
    {"_create", dataset_create, METH_VARARGS | METH_CLASS},
    {"_declare", dataset_declare, METH_VARARGS | METH_CLASS},
    {"_open", open_by_name, METH_VARARGS | METH_CLASS},
    {"_once", dataset_once, METH_VARARGS | METH_CLASS},
    {"_load", dataset_load, METH_VARARGS | METH_CLASS},
    {"_write", dataset_write, METH_VARARGS},
    {"_save", dataset_save, METH_O},
    {"_publish", dataset_publish, METH_NOARGS},
    {"_draft_name", dataset_draft_name, METH_NOARGS},
    {"_pin", dataset_pin, METH_VARARGS},
    {"_names", get_names, METH_NOARGS},
    {"_notes", get_notes, METH_NOARGS},
    {"_note", get_note, METH_O},
    {"_device", get_device, METH_NOARGS},
    {"_entry", get_entry, METH_O},
    {NULL},
};

PyTypeObject *dataset_type;

bool dataset_init(PyObject *module)
{
    dataset_type = add_handle_type(module, "tenshm._core.Dataset", sizeof(struct dataset), methods);
    return dataset_type && mapping_init(module) && sources_init(module);
}
