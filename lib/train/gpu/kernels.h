/* The arguments of kernels.cu, as the host passes them. In each kernel, blockIdx.z is the trial. */
#pragma once

#include "train/plan.h"

/* One matrix for each trial. */
struct tsm_matrix {
    float *data;
    uint64_t trial_stride; /* In floats; 0 if the trials share it. */
    uint32_t pitch;
};

/*
 * The kernel `stage` fetches the batches of the next few steps, and computes the optimiser's
 * coefficients for those steps. Each block fetches one row.
 */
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
struct tsm_layer_values {
    struct tsm_matrix values;
    /* The gradient with respect to the activation's input. Until the backward pass writes it, this
     * holds that input itself, for an activation whose derivative needs it. */
    struct tsm_matrix deltas;
    uint32_t width;
    int32_t activation;
};

/* A product has `rows` by `columns` sums, each of `depth` terms. */
struct tsm_product_shape {
    uint32_t rows, columns, depth;
};

struct tsm_layer_job {
    struct tsm_product_shape shape;
    struct tsm_layer_values in, out;
    struct tsm_matrix weight, bias;
    struct tsm_matrix labels;
    /* The result from cuBLAS, for the kernels that only apply an epilogue to it. */
    struct tsm_matrix product;
    uint64_t plane;
    const struct tsm_coefficients *coefficients;
    /* There is one for each [trial][row of a batch], so that additions have a fixed order. */
    struct tsm_score_sum *score_sums;
    uint32_t rows, batch;
    int32_t optimizer, loss;
};

/* In the kernel `score`, each warp scores one row. */
#define TSM_SCORE_THREADS 128

/* The rows and columns of a product that one block takes. */
#define TSM_SMALL_TILE 16
#define TSM_MEDIUM_TILE 32
#define TSM_LARGE_TILE 64
#define TSM_CUBLAS_TILE_ROWS 16
#define TSM_CUBLAS_TILE_COLUMNS 256
