/* The arguments of kernels.cu, as the host passes them. In each kernel, blockIdx.z is the trial. */
#pragma once

#include "train/plan.h"

/* One matrix for each trial. */
struct tsm_matrix {
    float *data;
    uint64_t trial_stride; /* In floats; 0 if the trials share it. */
    uint32_t pitch;
};

/* Fetches the next few steps' batches, and works out their coefficients. A block takes a row. */
#define TSM_STAGE_THREADS 64
struct tsm_stage_job {
    struct tsm_step_range range;
    struct tsm_matrix inputs, labels;
    const struct tsm_hyperparameters *hyperparameters;
    struct tsm_coefficients *coefficients; /* [step][trial] */
    uint32_t trials, steps;
    int32_t optimizer;
    bool shuffle;
};

/* A layer's values for one batch. */
struct tsm_signal {
    struct tsm_matrix values;
    /* The gradient before the activation. Until that is known, the activation's argument. */
    struct tsm_matrix deltas;
    uint32_t width;
    int32_t activation;
};

/* A product has `rows` by `columns` sums, each of `depth` terms. */
struct tsm_extent {
    uint32_t rows, columns, depth;
};

struct tsm_layer_job {
    struct tsm_extent extent;
    struct tsm_signal in, out;
    struct tsm_matrix weight, bias;
    struct tsm_matrix labels;
    struct tsm_matrix product; /* From cuBLAS, for the kernels that only finish one. */
    uint64_t plane;
    const struct tsm_coefficients *coefficients;
    struct tsm_score_sum
        *score_sums; /* [trial][row of a batch], so that sums have a fixed order. */
    uint32_t rows, batch;
    int32_t optimizer, loss;
};

/* A warp takes a row. */
#define TSM_SCORE_THREADS 128

/* The rows and columns of a product that one block takes. */
#define TSM_SMALL_TILE 16
#define TSM_MEDIUM_TILE 32
#define TSM_LARGE_TILE 64
#define TSM_READY_ROWS 16
#define TSM_READY_COLUMNS 256
