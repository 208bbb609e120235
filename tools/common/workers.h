/*
 * A crew is this process, a dense server on one of its threads, and a pool of workers that call it.
 * Jobs go out through a queue that redelivers and results come back through a ring, so each job is
 * accepted exactly once, whichever workers are killed. A worker is given only the crew's name.
 */
#pragma once

#include "cli.h"

/* ---- In a worker ---- */

struct crew_worker {
    const char *crew;
    struct tenshm_client *client;
    const struct tenshm_dataset *plan; /* What the leader gave crew_share_plan(). */
    void *state;                       /* The duty's own. */
};

struct crew_job {
    uint64_t index;
    const void *brief; /* What the leader gave crew_run(). */
};

/* A result, in pieces that must last until the worker's next job. */
struct crew_result {
    struct tenshm_bytes pieces[2];
};

/* A failure of either call fails the whole crew, with its tenshm_error(). */
struct crew_duty {
    size_t state_size;
    int (*prepare)(struct crew_worker *worker);
    int (*work)(struct crew_worker *worker, struct crew_job job, struct crew_result *out);
};

/* Call this first. If the command line is a spawned worker's, it works and never returns. */
void crew_work_if_spawned(int argc, char **argv, const struct crew_duty *duty);

/* ---- In the leader ---- */

struct crew_member {
    int pid;          /* 0 until the rank has been ready. */
    int false_starts; /* Its deaths, less the times that it was ready. */
};

/* Set the first four fields, and leave the rest zero. */
struct crew {
    unsigned size;
    enum tenshm_start start;
    const struct crew_duty *duty;
    char *verb; /* What a spawned worker's arguments start with, if anything. */

    const char *name;
    struct crew_member *members; /* By rank. */
    int supervisor;
    unsigned ready;
    uint64_t deaths;

    struct tenshm_ring *results;
    struct tenshm_queue *jobs;
    struct tenshm_pool *pool;
    struct tenshm_dataset *plan;
    struct tenshm_server *server;
    uint64_t jobs_put;
    double next_check;
};

/* Start the workers, before CUDA: they load meanwhile, and forked ones never map it. */
int crew_start(struct crew *crew);

/* Give the workers a copy of some arrays and notes. Call it before crew_serve(). */
int crew_share_plan(struct crew *crew, const struct tenshm_array *arrays, size_t count,
                    const struct tenshm_note *notes, size_t note_count);

/* Start the server, which takes over `engine`, and wait until every worker is ready. */
int crew_serve(struct crew *crew, const struct tenshm_engine *engine, bool keep_version);

typedef int (*crew_accept_fn)(void *context, uint64_t index, const void *result, size_t size);

/* Have jobs 0 to `count` - 1 done, and call `accept` once for each, in any order. */
int crew_run(struct crew *crew, uint64_t count, struct tenshm_bytes brief, crew_accept_fn accept,
             void *context);

/* End the workers and the server. It leaves tenshm_error() as it was. */
void crew_close(struct crew *crew);

/* ---- Between the two ---- */

/* The tags of results are their jobs' ids, or these. */
#define CREW_TAG_READY UINT64_MAX        /* A struct crew_greeting. */
#define CREW_TAG_FAILED (UINT64_MAX - 1) /* An errno as an int, then the message and its NUL. */
#define CREW_WORKER_OPTION "--worker-of"

struct crew_greeting {
    int pid, supervisor;
    unsigned rank;
};

struct crew_name {
    char text[TENSHM_MAX_NAME + 1];
};

/* The name of one of a crew's objects, such as "jobs". */
struct crew_name crew_name_of(const char *crew, const char *part);

int crew_work(const char *crew, const struct crew_duty *duty);
