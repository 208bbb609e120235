#include "python/ext/objects/held-jobs.h"

#include "python/ext/common/errors.h"

#define WARN_AT_COUNTED 1000

static bool append(struct job_list *list, const struct held_job *job)
{
    if (list->count == list->capacity) {
        void *jobs = PyMem_Realloc(list->jobs, (2 * list->count + 1) * sizeof(*job));
        if (!jobs)
            return PyErr_NoMemory();
        list->jobs = jobs;
        list->capacity = 2 * list->count + 1;
    }
    list->jobs[list->count++] = *job;
    return true;
}

static struct held_job take_out(struct job_list *list, struct held_job *place)
{
    struct held_job job = *place;
    memmove(place, place + 1, (&list->jobs[--list->count] - place) * sizeof(job));
    return job;
}

/* Unlike a pthread_t, this number is never given to a later thread. The GIL protects the count. */
static uint64_t this_thread(void)
{
    static uint64_t threads;
    static _Thread_local uint64_t number;
    return number ? number : (number = ++threads);
}

/*
 * Whether get() is itself an executor's task, as in asyncio.to_thread(jobs.get). The job then goes
 * to a future, and this thread may later run the task_done() for any other job.
 */
static bool is_executors_task(void)
{
    static PyObject *key;
    PyObject *globals = PyEval_GetGlobals();
    if (!globals || (!key && !(key = PyUnicode_InternFromString("__name__"))))
        return false;
    PyObject *module = PyDict_GetItem(globals, key);
    return module && PyUnicode_Check(module) &&
           PyUnicode_CompareWithASCIIString(module, "concurrent.futures.thread") == 0;
}

static struct held_job *find_this_threads(const struct job_list *list)
{
    for (size_t i = list->count; i-- > 0;)
        if (list->jobs[i].thread == this_thread())
            return &list->jobs[i];
    return NULL;
}

/* An older job with the same address had an object that has been freed, or an equal one. */
static struct held_job *find_newest(const struct job_list *list, PyObject *object)
{
    for (size_t i = list->count; i-- > 0;)
        if (list->jobs[i].object == (uintptr_t)object)
            return &list->jobs[i];
    return NULL;
}

bool held_jobs_add(struct held_jobs *held, const struct tenshm_job *job, PyObject *plain,
                   PyObject *object)
{
    PyObject *lending = job->tag == TAG_LENDING ? plain : NULL;
    if (!append(&held->open, &(struct held_job){*job, this_thread(), (uintptr_t)object, lending}))
        return false;
    Py_XINCREF(lending);
    held->change_threads = held->change_threads || is_executors_task();
    return true;
}

static bool finish(struct tenshm_queue *queue, struct held_job held)
{
    OWNED PyObject *lending = held.lending;
    int code = tenshm_queue_done(queue, &held.job);
    end_loans(lending, TAG_LENDING);
    return code == 0 || code == -EALREADY /* A program in C has finished it. */ || raise_code(code);
}

static bool count_one(struct held_jobs *held)
{
    struct held_job *job = find_this_threads(&held->open);
    if (!job) {
        held->change_threads = true;
        job = &held->open.jobs[held->open.count - 1];
    }
    if (!append(&held->counted, job))
        return false;
    take_out(&held->open, job);
    return true;
}

/* Finish the counted jobs that are now certain to be done. */
static bool finish_counted(struct held_jobs *held, struct tenshm_queue *queue)
{
    struct job_list *counted = &held->counted;
    bool ok = true;
    if (!held->open.count) {
        while (ok && counted->count)
            ok = finish(queue, counted->jobs[--counted->count]);
    } else if (!held->change_threads && !find_this_threads(&held->open)) {
        for (struct held_job *job; ok && (job = find_this_threads(counted));)
            ok = finish(queue, take_out(counted, job));
    }
    if (!ok || counted->count < WARN_AT_COUNTED || held->has_warned)
        return ok;
    held->has_warned = true;
    return PyErr_WarnEx(PyExc_RuntimeWarning,
                        "this process always holds several jobs, so task_done() cannot tell which "
                        "are done, and a kill would repeat them all; call task_done(job)",
                        1) == 0;
}

static bool finish_named(struct held_jobs *held, struct tenshm_queue *queue, PyObject *object)
{
    struct held_job *job = find_newest(&held->open, object);
    if (job)
        return finish(queue, take_out(&held->open, job));
    if (!(job = find_newest(&held->counted, object)))
        return PyErr_Format(PyExc_ValueError, "task_done() needs the very object that get() gave, "
                                              "for a job that is not done yet");
    /* The call that counted this job meant another one. */
    return finish(queue, take_out(&held->counted, job)) && count_one(held);
}

bool held_jobs_done(struct held_jobs *held, struct tenshm_queue *queue, PyObject *object)
{
    if (!held->open.count)
        return PyErr_Format(PyExc_ValueError,
                            "task_done() called too many times; with redeliver=True, call it in "
                            "the process and on the handle that took the job");
    return (object ? finish_named(held, queue, object) : count_one(held)) &&
           finish_counted(held, queue);
}

static void clear_list(struct job_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        Py_XDECREF(list->jobs[i].lending);
    PyMem_Free(list->jobs);
}

void held_jobs_clear(struct held_jobs *held)
{
    clear_list(&held->open);
    clear_list(&held->counted);
    *held = (struct held_jobs){0};
}
