#include "python/ext/objects/sources.h"

int report_progress(void *function, uint64_t done, uint64_t total)
{
    PyGILState_STATE state = PyGILState_Ensure();
    if (PyErr_CheckSignals() == 0 && function)
        Py_XDECREF(PyObject_CallFunction(function, "kk", done, total));
    int code = PyErr_Occurred() ? RAISED : 0;
    PyGILState_Release(state);
    return code;
}

/* Read a Source, which _data/sources.py defines. */
static bool parse_source(PyObject *tuple, struct tenshm_source *out)
{
    int as_files;
    if (!PyArg_ParseTuple(tuple, "yzzp", &out->path, &out->array, &out->raw, &as_files))
        return false;
    out->as_files = as_files;
    return true;
}

bool load_request_parse(PyObject *args, struct load_request *out)
{
    PyObject *sources, *options, *progress;
    if (!PyArg_ParseTuple(args, "zO!OOO&", &out->name, &PyTuple_Type, &sources, &options, &progress,
                          convert_timeout, &out->timeout) ||
        !options_parse(options, &out->parsed))
        return false;
    out->options = (struct tenshm_load_options){out->parsed.dataset, {report_progress, progress}};
    out->count = PyTuple_Size(sources);
    if (!(out->sources = PyMem_Calloc(out->count, sizeof(*out->sources))))
        return PyErr_NoMemory();
    for (size_t i = 0; i < out->count; i++)
        if (!parse_source(PyTuple_GetItem(sources, (Py_ssize_t)i), &out->sources[i]))
            return false;
    return true;
}

void load_request_release(struct load_request *request)
{
    PyMem_Free(request->sources);
    options_release(&request->parsed);
}

static int append_file(void *list, const struct tenshm_file *file)
{
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *item =
        Py_BuildValue("yzN", file->path, file->python_format, PyBool_FromLong(file->compressed));
    int code = item && PyList_Append(list, item) == 0 ? 0 : RAISED;
    Py_XDECREF(item);
    PyGILState_Release(state);
    return code;
}

static PyObject *source_files(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    struct tenshm_source source = {0};
    OWNED PyObject *list = parse_source(tuple, &source) ? PyList_New(0) : NULL;
    if (!list)
        return NULL;
    int code = WITHOUT_GIL(tenshm_source_files(&source, append_file, list));
    return code < 0 ? raise_code(code) : TSM_TAKE(list);
}

bool sources_init(PyObject *module)
{
    static PyMethodDef functions[] = {{"source_files", source_files, METH_O}, {NULL}};
    return PyModule_AddFunctions(module, functions) == 0 &&
           PyModule_AddStringConstant(module, "LEFT_OUT", TENSHM_LEFT_OUT) == 0;
}
