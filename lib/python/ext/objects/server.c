/* _core.Server: a server whose engine calls a Python function for each batch. */
#include "python/ext/objects/server.h"
#include "python/ext/common/handle.h"

PyObject *allocate_all(const struct tenshm_array *arrays, size_t count, void **data)
{
    OWNED PyObject *names = PyTuple_New((Py_ssize_t)count);
    OWNED PyObject *values = PyTuple_New((Py_ssize_t)count);
    if (!names || !values)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        OWNED PyObject *name = lenient_text(arrays[i].name);
        PyObject *value = name ? array_allocate(&arrays[i], &data[i]) : NULL;
        if (!value)
            return NULL;
        PyTuple_SetItem(names, (Py_ssize_t)i, TSM_TAKE(name));
        PyTuple_SetItem(values, (Py_ssize_t)i, value);
    }
    return PyTuple_Pack(2, names, values);
}

/* Join the requests of a batch into new arrays, which the function may change or keep. */
static PyObject *copy_inputs(const struct tenshm_batch *batch)
{
    size_t count, piece_count;
    const struct tenshm_array *inputs = tenshm_batch_inputs(batch, &count);
    const struct tenshm_piece *pieces = tenshm_batch_pieces(batch, &piece_count);
    void *data[TENSHM_MAX_CALL_ARRAYS];
    PyObject *copies = allocate_all(inputs, count, data);
    for (size_t i = 0; copies && i < count; i++) {
        struct tenshm_array part = inputs[i];
        char *to = data[i];
        for (size_t k = 0; k < piece_count; k++) {
            part.shape[0] = pieces[k].rows;
            to = mempcpy(to, pieces[k].inputs[i], tenshm_array_bytes(&part));
        }
    }
    return copies;
}

int call_for_entries(PyObject *function, PyObject *args, PyObject **result, struct borrowed *out)
{
    *result = args ? PyObject_CallObject(function, args) : NULL;
    if (*result && !PyUnicode_Check(*result) && borrow_entries(*result, out))
        return 0;

    OWNED PyObject *problem = PyErr_Occurred() ? take_exception() : Py_XNewRef(*result);
    OWNED PyObject *text = PyObject_Str(problem);
    const char *utf8 = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    PyErr_Clear();
    tenshm_error_set("%s", utf8 ? utf8 : "the server's function failed");
    return -ECANCELED;
}

static int compute(PyObject *function, struct tenshm_batch *batch)
{
    OWNED PyObject *inputs = copy_inputs(batch);
    OWNED PyObject *result = NULL;
    BORROWED struct borrowed outputs = {0};
    int code = call_for_entries(function, inputs, &result, &outputs);
    return code < 0 ? code : tenshm_batch_answer(batch, outputs.arrays, outputs.count);
}

struct python_engine {
    PyObject *function;
    struct handle *weights; /* Optional. The engine counts as a user, which keeps it open. */
};

static int engine_start(void *context, struct tenshm_batch *batch)
{
    PyGILState_STATE state = PyGILState_Ensure();
    int code = compute(((struct python_engine *)context)->function, batch);
    PyGILState_Release(state);
    return code;
}

/* The caller holds the GIL, because servers are created and closed with it held. */
static void engine_destroy(void *context)
{
    TSM_AUTO_FREE struct python_engine *engine = context;
    Py_DECREF(engine->function);
    if (engine->weights) {
        handle_leave(engine->weights);
        Py_DECREF(&engine->weights->ob_base);
    }
}

static void server_release(struct handle *handle)
{
    tenshm_server_close(handle->pointer);
}

static bool engine_init(struct tenshm_engine *out, PyObject *function, PyObject *weights)
{
    TSM_AUTO_FREE struct python_engine *engine = calloc(1, sizeof(*engine));
    if (!engine)
        return PyErr_NoMemory();
    if (weights != Py_None) {
        if (!PyObject_TypeCheck(weights, weights_type))
            return PyErr_Format(PyExc_TypeError, "'weights' must be a tenshm.Weights");
        if (!(engine->weights = handle_enter(weights)))
            return false;
        Py_INCREF(weights);
        out->weights = engine->weights->pointer;
    }
    engine->function = Py_NewRef(function);
    out->context = TSM_TAKE(engine);
    return true;
}

/* create(name, function, weights, max_rows, batch, flags, description, graphs=None) */
static PyObject *server_create(PyObject *type, PyObject *args)
{
    const char *name;
    PyObject *function, *weights, *graphs = Py_None;
    int batch;
    struct tenshm_server_options options = {0};
    struct tenshm_engine engine = {.start = engine_start, .destroy = engine_destroy};
    if (!PyArg_ParseTuple(args, "zOOkpIs|O", &name, &function, &weights, &engine.max_rows, &batch,
                          &options.flags, &options.description, &graphs) ||
        !engine_init(&engine, function, weights))
        return NULL;
    engine.unbatched = !batch;
    if (graphs != Py_None && !graph_engine_init(&engine, function, graphs))
        return NULL;
    struct tenshm_server *server;
    int code = tenshm_server_create(name, &engine, &options, &server);
    return code < 0 ? raise_code(code)
                    : handle_new(type, server, server_release, tenshm_server_name(server),
                                 tenshm_server_id(server));
}

static PyObject *server_run(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return none_or_raise(WITHOUT_GIL(tenshm_server_run(handle->pointer)));
}

static PyObject *server_stop(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    tenshm_server_stop(handle->pointer);
    return Py_NewRef(Py_None);
}

static PyObject *server_stats(PyObject *Py_UNUSED(type), PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    struct tenshm_server_stats stats = {0};
    int code = tenshm_server_stats(name, &stats);
    return code < 0 ? raise_code(code)
                    : Py_BuildValue("{sksksksksksk}", "requests", stats.requests, "failures",
                                    stats.failures, "rows", stats.rows, "batches", stats.batches,
                                    "version", stats.version, "clients", stats.clients);
}

static PyMethodDef server_methods[] = {
    {"create", server_create, METH_VARARGS | METH_CLASS},
    {"stats", server_stats, METH_VARARGS | METH_CLASS},
    {"run", server_run, METH_NOARGS},
    {"stop", server_stop, METH_NOARGS},
    {NULL},
};

bool serve_init(PyObject *module)
{
    return add_handle_type(module, "tenshm._core.Server", 0, server_methods);
}
