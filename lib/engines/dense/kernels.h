/* The arguments of kernels.cu, as the host passes them. */
#pragma once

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

/* What follows a layer's product. */
struct tsm_epilogue {
    float *values;
    const float *bias;
    uint32_t width;
    int32_t activation;
};

/* With a flag to raise, a kernel's last rows go to the clients, and else to their `values`. */
struct tsm_delivery {
    struct tsm_announcement news;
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

/* Small layers in a row. The blocks before those of the first layer load the batch. */
struct tsm_chain_arguments {
    uint32_t rows, count;
    struct tsm_small_layer layers[TSM_CHAIN_LAYERS];
    struct tsm_load_arguments load;
    struct tsm_delivery delivery;
};
