/* The arguments of kernels.cu, as the host passes them. */
#pragma once

#include "cuda/completion.h"
#include "cuda/scattered-rows.h"

#define TSM_DENSE_THREADS 256
/* The columns of one row that a block takes. */
#define TSM_DENSE_BLOCK_WIDTH (4 * TSM_DENSE_THREADS)

struct tsm_load_arguments {
    float *to;
    double scale;
    uint32_t width;
    int32_t dtype;
    struct tsm_scattered_rows from;
};

/* The step after a layer's matrix product: adding the bias and applying the activation. */
struct tsm_epilogue {
    float *values;
    const float *bias;
    uint32_t width;
    int32_t activation;
};

/*
 * If `completion.flag` is set, the kernel ends the batch, and writes its last layer's rows to the
 * clients at `to`. Otherwise it writes them to the epilogue's `values`.
 */
struct tsm_delivery {
    struct tsm_completion completion;
    struct tsm_scattered_rows to;
};

struct tsm_finish_arguments {
    struct tsm_epilogue epilogue;
    struct tsm_delivery delivery;
};

/* A block takes this many rows by this many outputs of a small layer. */
#define TSM_DENSE_TILE 16
#define TSM_CHAIN_LAYERS 8

struct tsm_small_layer {
    const float *from, *weight;
    uint32_t inputs;
    uint32_t first_block;
    struct tsm_epilogue epilogue;
};

/*
 * A chain is a run of small layers that one launch computes. Any blocks that come before the first
 * layer's `first_block` load the batch's inputs.
 */
struct tsm_chain_arguments {
    uint32_t rows, count;
    struct tsm_small_layer layers[TSM_CHAIN_LAYERS];
    struct tsm_load_arguments load;
    struct tsm_delivery delivery;
};
