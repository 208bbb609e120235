/*
 * The jobs that a handle has taken from a queue that redelivers, and which of them task_done()
 * finishes.
 *
 * task_done() need not say which job it means, and finishing the wrong one would lose that job if
 * the process were then killed. So such a call is only counted. A thread's jobs are finished when
 * it has made as many calls as it holds jobs. Once a thread has made a call with no job of its own,
 * or an executor has run a get() for someone else, jobs evidently change threads, and from then on
 * they are finished only when all have been counted.
 */
#pragma once

#include "python/ext/codec/codec.h"

struct held_job {
    struct tenshm_job job;
    uint64_t thread;
    uintptr_t object;  /* The address of what get() gave. It is only ever compared. */
    PyObject *lending; /* The job's plain data if it has loans to end, and otherwise NULL. */
};

struct job_list {
    struct held_job *jobs;
    size_t count, capacity;
};

/* All zeros is ready for use. The GIL protects it. */
struct held_jobs {
    /* A call moves one job from `open` to `counted`, though it may have meant another. */
    struct job_list open, counted;
    bool change_threads, has_warned;
};

/* `plain` and `object` may be NULL, if the job could not be decoded. */
bool held_jobs_add(struct held_jobs *held, const struct tenshm_job *job, PyObject *plain,
                   PyObject *object);

/* Do a task_done() for the job that get() gave as `object`, which may be NULL. */
bool held_jobs_done(struct held_jobs *held, struct tenshm_queue *queue, PyObject *object);

/* Forget the jobs, without finishing them. */
void held_jobs_clear(struct held_jobs *held);
