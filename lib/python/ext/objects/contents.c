#include "python/ext/objects/contents.h"

#include "python/ext/objects/mapping.h"
#include "python/ext/objects/view.h"

bool options_parse(PyObject *tuple, struct parsed_options *out)
{
    struct tenshm_dataset_options *options = &out->dataset;
    PyObject *metadata;
    if (!PyArg_ParseTuple(tuple, "IiOO&", &options->flags, &options->device, &metadata,
                          convert_pointer, &options->stream))
        return false;
    if (metadata == Py_None)
        return true;
    Py_ssize_t count = PyTuple_Size(metadata);
    if (count < 0)
        return false;
    if (!(out->notes = PyMem_Calloc(count, sizeof(*out->notes))))
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(metadata, i), "ss;metadata maps str to str",
                              &out->notes[i].key, &out->notes[i].value))
            return false;
    options->metadata = out->notes;
    options->metadata_count = count;
    return true;
}

void options_release(struct parsed_options *options)
{
    PyMem_Free(options->notes);
}

bool contents_parse(PyObject *entries, PyObject *options, struct contents *out)
{
    return borrow_entries(entries, &out->input) && options_parse(options, &out->options);
}

void contents_release(struct contents *contents)
{
    borrowed_release(&contents->input);
    options_release(&contents->options);
}

PyObject *dataset_names(const struct tenshm_dataset *dataset)
{
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(dataset, &count);
    OWNED PyObject *names = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(arrays[i].name);
        if (!name)
            return NULL;
        PyList_SetItem(names, (Py_ssize_t)i, name);
    }
    return TSM_TAKE(names);
}

PyObject *dataset_notes(const struct tenshm_dataset *dataset)
{
    size_t count;
    const struct tenshm_note *notes = tenshm_dataset_metadata(dataset, &count);
    OWNED PyObject *result = PyDict_New();
    for (size_t i = 0; result && i < count; i++) {
        OWNED PyObject *value = PyUnicode_FromString(notes[i].value);
        if (!value || PyDict_SetItemString(result, notes[i].key, value) < 0)
            return NULL;
    }
    return TSM_TAKE(result);
}

PyObject *dataset_note(const struct tenshm_dataset *dataset, PyObject *key)
{
    const char *text;
    return PyArg_Parse(key, "s", &text) ? Py_BuildValue("z", tenshm_dataset_note(dataset, text))
                                        : NULL;
}

/*
 * PyTorch ignores an array's read-only flag, so a view of host memory lies in a copy-on-write
 * mapping. Without `mapping` that is the library's, which follows a draft's publication and a
 * refresh.
 */
static PyObject *private_view(struct tenshm_dataset *dataset, struct tenshm_array array,
                              PyObject *owner, PyObject *mapping, bool writable)
{
    const void *original = array.data;
    if (array.device != TENSHM_HOST || !tenshm_array_bytes(&array))
        return view_new(&array, owner, writable);
    if (!mapping) {
        int code = tenshm_dataset_private_view(dataset, original, &array.data);
        return code < 0 ? raise_code(code) : view_new(&array, owner, writable);
    }
    array.data = mapping_address(mapping, original);
    struct view *view = (struct view *)view_new(&array, owner, writable);
    if (view) {
        view->mapping = Py_NewRef(mapping);
        view->original = original;
    }
    return (PyObject *)view;
}

static PyObject *offsets_view(struct tenshm_dataset *dataset, const struct tenshm_array *array,
                              PyObject *owner, PyObject *mapping)
{
    struct tenshm_array offsets = {.dtype = TENSHM_I64,
                                   .ndim = 1,
                                   .shape = {array->records + 1},
                                   .data = array->offsets,
                                   .device = array->device};
    return array->ragged ? private_view(dataset, offsets, owner, mapping, false)
                         : Py_NewRef(Py_None);
}

PyObject *dataset_entry(struct tenshm_dataset *dataset, const char *name, PyObject *owner,
                        PyObject *mapping)
{
    const struct tenshm_array *array = tenshm_dataset_array(dataset, name);
    if (!array)
        return PyErr_Format(PyExc_KeyError, "%s", tenshm_error());
    OWNED PyObject *values =
        private_view(dataset, *array, owner, mapping, tenshm_dataset_writable(dataset));
    OWNED PyObject *offsets = values ? offsets_view(dataset, array, owner, mapping) : NULL;
    return offsets ? Py_BuildValue("sOzziO", name, values, tenshm_dtype_name(array->dtype),
                                   array->numpy_dtype, array->ragged, offsets)
                   : NULL;
}
