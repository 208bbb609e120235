/* What passes between dense.c and its workers. */
#pragma once

#include "bench/harness/harness.h"
#include "tools/common/workers.h"

/* The plan has these notes. */
#define NOTE_ROWS "rows"         /* How many rows a request has. */
#define NOTE_BY_RANGE "by range" /* "1" if a request is a range of the plan's rows, not a copy. */

/*
 * Version v of the weights is model (v - 1) % MODELS. The plan has "inputs", with a request's rows
 * for each job. The dataset "expected" has each job's first row of output under each model.
 */
enum { MODELS = 5 };

struct dense_job_args {
    /* Calls are counted from `count_from` until `stop_at`, by cli_now(). */
    double count_from, stop_at;
    /* If this is not 0, a job goes on until it has counted this many. */
    uint64_t calls;
    bool check_every_answer; /* Otherwise a job checks only its last answer. */
};

/* A job's result. `versions` is how many versions of the weights answered it. */
struct call_stats {
    uint64_t calls, wrong, versions;
    struct bench_histogram round_trips;
};

extern const struct worker_callbacks dense_callbacks;
