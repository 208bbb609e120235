/* tenshm._core.Queue, the base of tenshm.Queue. */
#include "python/ext/objects/channel.h"

#include "python/ext/objects/held-jobs.h"

struct queue {
    struct channel channel;
    bool redelivers;
    struct held_jobs held;
};

static void queue_dealloc(PyObject *self)
{
    held_jobs_clear(&((struct queue *)self)->held);
    ((destructor)PyType_GetSlot(handle_type, Py_tp_dealloc))(self);
}

static int send(void *queue, const struct message *message, double timeout)
{
    return tenshm_queue_putv(queue, message->pieces, message->count, message->tag, timeout, NULL);
}

static bool set_up(struct handle *handle)
{
    struct tenshm_queue_stats stats = {0};
    int code = tenshm_queue_stats(handle->pointer, &stats);
    if (code < 0)
        return raise_code(code);
    struct channel *channel = (struct channel *)handle;
    channel->send = send;
    channel->unbounded = !stats.max_jobs;
    ((struct queue *)handle)->redelivers = stats.redeliver;
    return true;
}

DEFINE_HANDLE(queue, set_up)

static PyObject *queue_create(PyObject *type, PyObject *args)
{
    const char *name;
    int redeliver;
    struct tenshm_queue_options options = {.patient = true};
    if (!PyArg_ParseTuple(args, "zIkp", &name, &options.flags, &options.max_jobs, &redeliver))
        return NULL;
    options.redeliver = redeliver;
    struct tenshm_queue *queue = NULL;
    int code = WITHOUT_GIL(tenshm_queue_create(name, &options, &queue));
    return wrap(type, code, queue);
}

static PyObject *receive(PyObject *self, const struct tenshm_job *job)
{
    struct queue *queue = (struct queue *)self;
    OWNED PyObject *plain = decode_plain(job->data, job->size, job->tag, NULL);
    tenshm_queue_release(queue->channel.handle.pointer, job);
    OWNED PyObject *item = unpack(self, plain, job->tag);
    if (!queue->redelivers)
        end_loans(plain, job->tag);
    else if (!held_jobs_add(&queue->held, job, plain, item))
        return NULL;
    return TSM_TAKE(item);
}

static PyObject *queue_get(PyObject *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    ENTER(self);
    double timeout;
    if (!parse_get(args, count, keywords, &timeout))
        return NULL;
    struct tenshm_job job = {0};
    int code =
        TRY_THEN_WAIT(handle, timeout, -ETIMEDOUT, tenshm_queue_take(handle->pointer, SLICE, &job));
    return code < 0 ? raise_from_get(code) : receive(self, &job);
}

static PyObject *queue_get_failed(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    struct tenshm_job job = {0};
    int code = WITHOUT_GIL(tenshm_queue_recover(handle->pointer));
    if (code == 0)
        code = tenshm_queue_take_failed(handle->pointer, &job);
    return code < 0 ? raise_from_get(code == -ENOENT ? -ETIMEDOUT : code) : receive(self, &job);
}

static PyObject *queue_task_done(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    ENTER(self);
    struct queue *queue = (struct queue *)self;
    if (count > 1)
        return PyErr_Format(PyExc_TypeError, "task_done() takes at most one argument, the job");
    if (queue->redelivers)
        return held_jobs_done(&queue->held, handle->pointer, count ? args[0] : NULL)
                   ? Py_NewRef(Py_None)
                   : NULL;
    int code = tenshm_queue_done(handle->pointer, NULL);
    return code == -EALREADY ? PyErr_Format(PyExc_ValueError, "task_done() called too many times")
                             : none_or_raise(code);
}

static PyObject *queue_join(PyObject *self, PyObject *args, PyObject *keywords)
{
    ENTER(self);
    double timeout = INFINITY;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&:join", (char *[]){"timeout", NULL},
                                     convert_timeout, &timeout))
        return NULL;
    return none_or_raise(
        WAIT(handle, timeout, -ETIMEDOUT, tenshm_queue_join(handle->pointer, SLICE)));
}

static PyObject *queue_shutdown(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    return none_or_raise(tenshm_queue_shutdown(handle->pointer));
}

static PyObject *queue_leave(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    tenshm_queue_leave(handle->pointer);
    return Py_NewRef(Py_None);
}

/* The jobs that a parent has taken are not its forked child's to finish. */
static PyObject *queue_forked(PyObject *self, PyObject *Py_UNUSED(args))
{
    held_jobs_clear(&((struct queue *)self)->held);
    return Py_NewRef(Py_None);
}

static PyObject *queue_counts(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    struct tenshm_queue_stats stats = {0};
    int code = tenshm_queue_stats(handle->pointer, &stats);
    return code < 0 ? raise_code(code) : Py_BuildValue("kk", stats.waiting, stats.max_jobs);
}

static PyObject *queue_size(PyObject *self, PyObject *Py_UNUSED(args))
{
    ENTER(self);
    if (!((struct queue *)self)->redelivers)
        return PyLong_FromSize_t(tenshm_queue_size(handle->pointer));
    OWNED PyObject *counts = queue_counts(self, NULL);
    return counts ? PySequence_GetItem(counts, 0) : NULL;
}

static PyMethodDef methods[] = {
    {"_create", queue_create, METH_VARARGS | METH_CLASS},
    {"_open", open_by_name, METH_VARARGS | METH_CLASS},
    {"put", METHOD(channel_put), METH_FASTCALL | METH_KEYWORDS, PUT_DOC},
    {"get", METHOD(queue_get), METH_FASTCALL | METH_KEYWORDS, GET_DOC},
    {"get_failed", queue_get_failed, METH_NOARGS,
     "Take a job that three takers left undone, or raise queue.Empty. It needs a task_done()."},
    {"task_done", METHOD(queue_task_done), METH_FASTCALL,
     "task_done([job])\n\n"
     "Say that a job is done. In a queue that redelivers, pass the object that get() gave."},
    {"join", METHOD(queue_join), METH_VARARGS | METH_KEYWORDS,
     "join($self, timeout=None)\n--\n\n"
     "Wait until every job is done. Raises PeerDied if some never will be."},
    {"qsize", queue_size, METH_NOARGS, "How many jobs wait for a taker."},
    {"shutdown", queue_shutdown, METH_NOARGS, SHUTDOWN_DOC},
    {"_put_plain", channel_put_plain, METH_O},
    {"_counts", queue_counts, METH_NOARGS},
    {"_leave", queue_leave, METH_NOARGS},
    {"_forked", queue_forked, METH_NOARGS},
    {NULL},
};

bool queue_init(PyObject *module)
{
    PyType_Slot slots[] = {{Py_tp_dealloc, queue_dealloc}, {Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {"tenshm._core.Queue", sizeof(struct queue), 0, SUBTYPE_FLAGS, slots};
    return add_type(module, &spec, handle_type);
}
