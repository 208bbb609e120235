/*
 * A lane is some of a network's trials, on a stream of their own. Passes through the layers are
 * bound by arithmetic and updates by memory, so lanes that are out of step keep both busy.
 */
#pragma once

#include "engines/dense/cublas.h"
#include "train/gpu/kernels.h"

#define TSM_WORKSPACE_BYTES ((size_t)4 << 20)

enum tsm_pass { TSM_FORWARD, TSM_BACKWARD, TSM_UPDATE, TSM_PASSES };

/* Who makes a product: one of our kernels, or cuBLAS, after which the product is ready. */
enum tsm_tiling { TSM_SMALL, TSM_MEDIUM, TSM_LARGE, TSM_READY, TSM_TILINGS };

struct tsm_kernel {
    CUfunction function;
    int threads;
};

/* What all lanes share. */
struct tsm_toolkit {
    CUmodule module;
    struct tsm_kernel stage, score, products[TSM_PASSES][TSM_TILINGS];
    cublasHandle_t cublas; /* NULL if no lane needs it. */
    int multiprocessors, urgent_priority;
};

struct tsm_lane {
    const struct tsm_toolkit *toolkit;
    const struct tsm_train_plan *plan;
    const struct tsm_network *network;
    size_t first_trial;
    uint32_t trials;
    uint32_t steps; /* Of a round: the steps whose batches are staged at once. */

    CUstream stream;
    CUgraphExec round; /* The steps of a whole round of whole batches. */
    CUdeviceptr memory;
    struct tsm_stage_job stage;
    struct tsm_layer_job *layers;
    struct tsm_score_sum *score_sums;
    void *workspace; /* NULL unless it uses cuBLAS. */
};

int tsm_toolkit_load(struct tsm_toolkit *toolkit);

enum tsm_tiling tsm_lane_tiling(const struct tsm_lane *lane, size_t layer, enum tsm_pass pass);

/* The floats that cuBLAS writes for one trial's largest product; 0 if it makes none. */
uint64_t tsm_lane_product_floats(const struct tsm_lane *lane);

int tsm_lane_capture(struct tsm_lane *lane);

/* Queue a step range of at most one round. */
int tsm_lane_enqueue(const struct tsm_lane *lane, const struct tsm_step_range *range);
