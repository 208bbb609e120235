/* What passes between `tenshm eval` and its workers. */
#pragma once

#include "tools/common/workers.h"

/* The plan has these notes, and the labels as its one array if there are any. */
#define EVAL_NOTE_DATASET "dataset"
#define EVAL_NOTE_INPUT "input"

/* What every job is given. Job i covers up to `job_rows` rows, from row i * job_rows. */
struct eval_job_args {
    uint64_t dataset_id;
    uint64_t rows, job_rows;
    bool send_outputs;
};

/* A job's result. With `send_outputs`, the model's outputs follow it in the same message. */
struct eval_score {
    uint64_t rows, width;
    uint64_t correct;
    double loss; /* Summed over the rows. */
};

extern const struct worker_callbacks eval_callbacks;
