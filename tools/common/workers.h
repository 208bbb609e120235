/*
 * A pool of worker processes that do jobs by calling one server. `tenshm eval`, the demo and the
 * serving benchmark are built on it. The process that starts the workers is their leader, and runs
 * the server on one of its threads.
 *
 *     leader --- queue NAME.jobs ---> workers <--- calls ---> server NAME (in the leader)
 *     leader <-- ring NAME ---------- workers <--- reads ---- dataset NAME.plan
 *
 * The queue hands out a dead worker's job again, and the leader drops a result that it has seen, so
 * each job is accepted exactly once, whichever workers are killed. The plan holds whatever the
 * workers need to know before their first job. A worker is given only NAME, and opens the rest.
 *
 * workers.c is the leader's side, and worker-loop.c is the worker's.
 */
#pragma once

#include "tenshm.h"

/* ---- In a worker ---------------------------------------------------------------------------- */

/* What a worker's callbacks are given. */
struct worker_context {
    const char *name; /* The NAME above. */
    struct tenshm_client *client;
    const struct tenshm_dataset *plan; /* What the leader gave workers_share_plan(). */
    void *state;                       /* `state_size` zeroed bytes, for the callbacks' own use. */
};

struct worker_job {
    uint64_t index;
    const void *args; /* The `job_args` that the leader gave workers_run(). */
};

/* A job's result. Its parts are sent as one message, and must stay valid until the next job. */
struct worker_result {
    struct tenshm_bytes parts[2];
};

/* If either callback fails in any worker, the leader fails with the same errno and message. */
struct worker_callbacks {
    size_t state_size;
    int (*prepare)(struct worker_context *worker); /* Optional. Runs before the first job. */
    int (*work)(struct worker_context *worker, struct worker_job job, struct worker_result *out);
};

/*
 * A spawned worker runs the leader's program again, so the program must call this first. If the
 * command line is a worker's, this does jobs and never returns.
 */
void worker_main_if_spawned(int argc, char **argv, const struct worker_callbacks *callbacks);

/* ---- In the leader -------------------------------------------------------------------------- */

/* What the leader knows of the worker with one rank, and of those that replace it. */
struct worker_status {
    int pid;           /* 0 until a worker of this rank has been ready. */
    int failed_starts; /* How many have died, less how many became ready. */
};

/* Set the first four fields, and leave the rest zero. */
struct workers {
    unsigned count;
    enum tenshm_start start;
    const struct worker_callbacks *callbacks;
    char *verb; /* A spawned worker's first argument, if the program needs one. */

    const char *name;
    struct worker_status *by_rank;
    int supervisor; /* The pid of the pool's supervisor, which is the workers' parent. */
    unsigned ready;
    uint64_t deaths;

    struct tenshm_ring *results;
    struct tenshm_queue *jobs;
    struct tenshm_pool *pool;
    struct tenshm_dataset *plan;
    struct tenshm_server *server;
    uint64_t last_job_id;
    double next_check; /* When to look for dead workers and failed jobs, by cli_now(). */
};

/*
 * Start the workers. Call this before CUDA starts: they then start up while it does, and forked
 * workers never have it mapped.
 */
int workers_start(struct workers *workers);

/* Give the workers a copy of some arrays and notes. Call it before workers_serve(). */
int workers_share_plan(struct workers *workers, const struct tenshm_array *arrays, size_t count,
                       const struct tenshm_note *notes, size_t note_count);

/* Start the server, which takes over `engine`, and wait until every worker is ready. */
int workers_serve(struct workers *workers, const struct tenshm_engine *engine, bool keep_version);

typedef int (*workers_accept_fn)(void *context, uint64_t index, const void *result, size_t size);

/*
 * Run jobs 0 to `count` - 1, giving each the same `job_args`. `accept` is called once with each
 * job's result, in any order.
 */
int workers_run(struct workers *workers, uint64_t count, struct tenshm_bytes job_args,
                workers_accept_fn accept, void *context);

/* End the workers and the server. It leaves tenshm_error() as it was. */
void workers_close(struct workers *workers);

/* ---- Between the two ------------------------------------------------------------------------ */

/* On the ring, a result's tag is its job's id. The two other messages have these tags. */
#define WORKER_TAG_READY UINT64_MAX        /* A struct worker_ready_message. */
#define WORKER_TAG_FAILED (UINT64_MAX - 1) /* An errno as an int, then the message and its NUL. */

/* A spawned worker gets this option, followed by NAME. */
#define WORKERS_SPAWN_OPTION "--worker-of"

struct worker_ready_message {
    int pid, supervisor;
    unsigned rank;
};

struct workers_name {
    char text[TENSHM_MAX_NAME + 1];
};

/* Gives NAME.SUFFIX, the name of an object that the leader shares with its workers. */
struct workers_name workers_object_name(const char *name, const char *suffix);

/* Do jobs until the leader ends this process. Returns only if a failure cannot be reported. */
int worker_main(const char *name, const struct worker_callbacks *callbacks);
