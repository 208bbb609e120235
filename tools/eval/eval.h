/* What passes between `tenshm eval` and its workers. */
#pragma once

#include "tools/common/workers.h"

/* The plan has these notes, and the labels as its one array if there are any. */
#define EVAL_NOTE_DATASET "dataset"
#define EVAL_NOTE_INPUT "input"

/* Job i is the rows from i * job_rows on. */
struct eval_brief {
    uint64_t dataset_id;
    uint64_t rows, job_rows;
    bool send_outputs;
};

/* A result, which the outputs follow if they were asked for. */
struct eval_score {
    uint64_t rows, width;
    uint64_t correct;
    double loss; /* Summed over the rows. */
};

extern const struct crew_duty eval_duty;
