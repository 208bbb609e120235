#include "python/ext/objects/dataset.h"

#include "python/ext/objects/contents.h"

DEFINE_HANDLE(dataset, NULL)
DEFINE_CREATE(dataset, create)
DEFINE_CREATE(dataset, declare)

PyObject *dataset_wrap(PyObject *type, int code, struct tenshm_dataset *dataset)
{
    return wrap(type, code, dataset);
}

static int declare_built(PyObject *build, const char *name,
                         const struct tenshm_dataset_options *options, struct tenshm_dataset **out)
{
    OWNED PyObject *entries = PyObject_CallNoArgs(build);
    BORROWED struct borrowed input = {0};
    if (!entries || !borrow_entries(entries, &input))
        return RAISED;
    return WITHOUT_GIL(tenshm_dataset_declare(name, input.arrays, input.count, options, out));
}

static int call_build(void *build, const char *name, const struct tenshm_dataset_options *options,
                      struct tenshm_dataset **out)
{
    PyGILState_STATE state = PyGILState_Ensure();
    int code = declare_built(build, name, options, out);
    PyGILState_Release(state);
    return code;
}

static PyObject *dataset_once(PyObject *type, PyObject *args)
{
    const char *name, *key;
    PyObject *build, *settings;
    double timeout;
    OPTIONS struct parsed_options options = {0};
    if (!PyArg_ParseTuple(args, "szOOO&", &name, &key, &build, &settings, convert_timeout,
                          &timeout) ||
        !options_parse(settings, &options))
        return NULL;
    struct tenshm_dataset *dataset = NULL;
    int code =
        WAIT(NULL, timeout, -ETIMEDOUT,
             tenshm_dataset_once(name, key, call_build, build, &options.dataset, SLICE, &dataset));
    return wrap(type, code, dataset);
}

/* A progress callback that lets Ctrl-C cancel a long load or save. */
static int check_signals(void *Py_UNUSED(context), uint64_t Py_UNUSED(done),
                         uint64_t Py_UNUSED(total))
{
    PyGILState_STATE state = PyGILState_Ensure();
    int code = PyErr_CheckSignals() < 0 ? RAISED : 0;
    PyGILState_Release(state);
    return code;
}

static PyObject *dataset_load(PyObject *type, PyObject *args)
{
    const char *name;
    PyObject *files, *settings;
    double timeout;
    OPTIONS struct parsed_options options = {0};
    if (!PyArg_ParseTuple(args, "zO!OO&", &name, &PyTuple_Type, &files, &settings, convert_timeout,
                          &timeout) ||
        !options_parse(settings, &options))
        return NULL;
    Py_ssize_t count = PyTuple_Size(files);
    TSM_AUTO_FREE struct tenshm_source *sources = calloc(count + 1, sizeof(*sources));
    if (!sources)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(files, i), "yzz", &sources[i].path, &sources[i].array,
                              &sources[i].raw))
            return NULL;
    struct tenshm_load_options load = {options.dataset, {check_signals}};
    struct tenshm_dataset *dataset = NULL;
    int code = WAIT(NULL, timeout, -ETIMEDOUT,
                    tenshm_dataset_load(name, sources, count, &load, SLICE, &dataset));
    return wrap(type, code, dataset);
}

static PyObject *dataset_save(PyObject *self, PyObject *file)
{
    ENTER(self);
    const char *path;
    if (!PyArg_Parse(file, "y", &path))
        return NULL;
    struct tenshm_progress progress = {check_signals};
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

static PyObject *get_entry(PyObject *self, PyObject *key)
{
    ENTER(self);
    const char *name;
    return PyArg_Parse(key, "s", &name) ? dataset_entry(handle->pointer, name, self) : NULL;
}

static PyMethodDef methods[] = {
    {"_create", dataset_create, METH_VARARGS | METH_CLASS},
    {"_declare", dataset_declare, METH_VARARGS | METH_CLASS},
    {"_open", open_by_name, METH_VARARGS | METH_CLASS},
    {"_once", dataset_once, METH_VARARGS | METH_CLASS},
    {"_load", dataset_load, METH_VARARGS | METH_CLASS},
    {"_save", dataset_save, METH_O},
    {"_publish", dataset_publish, METH_NOARGS},
    {"_draft_name", dataset_draft_name, METH_NOARGS},
    {"_pin", dataset_pin, METH_VARARGS},
    {"_names", get_names, METH_NOARGS},
    {"_notes", get_notes, METH_NOARGS},
    {"_device", get_device, METH_NOARGS},
    {"_entry", get_entry, METH_O},
    {NULL},
};

PyTypeObject *dataset_type;

bool dataset_init(PyObject *module)
{
    dataset_type = add_handle_type(module, "tenshm._core.Dataset", 0, methods);
    return dataset_type;
}
