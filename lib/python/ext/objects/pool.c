/* tenshm._core.Workers: a pool's processes, as its owner sees them and as its fork server does. */
#include "python/ext/common/handle.h"

#include <limits.h>

static void release(struct handle *handle)
{
    struct tenshm_pool *pool = handle->pointer;
    Py_BEGIN_ALLOW_THREADS
    tenshm_pool_close(pool);
    Py_END_ALLOW_THREADS
}

/* Make a NULL-terminated array that points into a tuple of bytes. Release it with free(). */
static char **strings_of(PyObject *tuple)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    TSM_AUTO_FREE char **strings = calloc(count + 1, sizeof(*strings));
    if (!strings)
        return (char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_Parse(PyTuple_GetItem(tuple, i), "y", &strings[i]))
            return NULL;
    return TSM_TAKE(strings);
}

static PyObject *workers_start(PyObject *type, PyObject *args)
{
    /* The library always replaces a dead worker. Python decides when to give up on a task. */
    struct tenshm_pool_options options = {.start = TENSHM_START_FORK_SERVER,
                                          .restart = TENSHM_RESTART_ALWAYS,
                                          .max_failures = UINT_MAX};
    PyObject *command, *variables;
    if (!PyArg_ParseTuple(args, "iO!O!", &options.workers, &PyTuple_Type, &command, &PyTuple_Type,
                          &variables))
        return NULL;
    TSM_AUTO_FREE char **argv = strings_of(command);
    TSM_AUTO_FREE char **environment = argv ? strings_of(variables) : NULL;
    if (!environment)
        return NULL;
    options.argv = argv;
    options.environment = environment;
    struct tenshm_pool *pool;
    int code = WITHOUT_GIL(tenshm_pool_start(&options, &pool));
    return code < 0 ? raise_code(code) : handle_new(type, pool, release, "workers", 0);
}

/*
 * Give a list of texts, one for each worker that has failed or been killed since the last call.
 * Once all the workers have ended for good and been reported, raise ChildProcessError.
 */
static PyObject *workers_endings(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    OWNED PyObject *endings = PyList_New(0);
    while (endings) {
        struct tenshm_pool_event event = {0};
        int code = tenshm_pool_next(handle->pointer, 0, &event);
        /* The library repeats an error at the next call, so return the endings so far first. */
        if (code < 0)
            return code == -ETIMEDOUT || PyList_Size(endings) ? TSM_TAKE(endings)
                                                              : raise_code(code);
        if (!event.ended || !event.status)
            continue;
        OWNED PyObject *text = lenient_text(tenshm_pool_status_text(event.status));
        if (!text || PyList_Append(endings, text) < 0)
            break;
    }
    return NULL;
}

static PyObject *workers_fileno(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return PyLong_FromLong(tenshm_pool_fd(handle->pointer));
}

static PyObject *workers_signal(PyObject *self, PyObject *args)
{
    ENTER(self);
    int pid, number;
    if (!PyArg_ParseTuple(args, "ii", &pid, &number))
        return NULL;
    tenshm_pool_signal(handle->pointer, pid, number);
    return Py_NewRef(Py_None);
}

static PyObject *workers_wind_down(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    tenshm_pool_wind_down(handle->pointer);
    return Py_NewRef(Py_None);
}

static int fork_interpreter(void)
{
    PyOS_BeforeFork();
    int pid = fork(), error = errno;
    if (pid == 0)
        PyOS_AfterFork_Child();
    else
        PyOS_AfterFork_Parent();
    errno = error;
    return pid;
}

/* Become the pool's fork server. This returns only in the forked workers, and gives their rank. */
static PyObject *workers_supervise(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(args))
{
    unsigned rank;
    int code = tenshm_pool_supervise(fork_interpreter, &rank);
    return code < 0 ? raise_code(code) : PyLong_FromLong(rank);
}

static PyObject *workers_rank(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(tenshm_pool_rank());
}

static PyMethodDef methods[] = {
    {"start", workers_start, METH_VARARGS | METH_CLASS},
    {"supervise", workers_supervise, METH_NOARGS | METH_CLASS},
    {"rank", workers_rank, METH_NOARGS | METH_CLASS},
    {"endings", workers_endings, METH_NOARGS},
    {"fileno", workers_fileno, METH_NOARGS},
    {"signal", workers_signal, METH_VARARGS},
    {"wind_down", workers_wind_down, METH_NOARGS},
    {NULL},
};

bool workers_init(PyObject *module)
{
    return add_handle_type(module, "tenshm._core.Workers", 0, methods);
}
