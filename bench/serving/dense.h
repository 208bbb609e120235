/* What passes between dense.c and its workers. */
#pragma once

#include "bench/harness/harness.h"
#include "tools/common/workers.h"

#define NOTE_ROWS "rows"         /* The plan's notes: the rows in a request, */
#define NOTE_BY_RANGE "by range" /* and "1" if the server is to read them from the plan. */

/*
 * Version v of the weights is model (v - 1) % MODELS. The plan has "inputs", with a request's rows
 * for each job. The dataset "expected" has each job's first row of output under each model.
 */
enum { MODELS = 5 };

struct brief {
    double count_from, stop_at; /* A job calls until it is time to stop, */
    uint64_t calls;             /* and until it has counted this many. */
    bool check_every_answer;    /* Otherwise it checks its last. */
};

struct tally {
    uint64_t calls, wrong, versions;
    struct bench_histogram round_trips;
};

extern const struct crew_duty evaluate_duty;
