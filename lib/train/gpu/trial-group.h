/*
 * A trial group is some of a network's trials, which run together on a stream of their own. Forward
 * and backward passes are limited by arithmetic, and updates by memory bandwidth. Groups that are
 * at different points in a step therefore keep both busy.
 */
#pragma once

#include "cuda/kernel-loader.h"
#include "engines/dense/cublas.h"
#include "train/gpu/kernels.h"

#define TSM_WORKSPACE_BYTES ((size_t)4 << 20)

enum tsm_pass { TSM_FORWARD, TSM_BACKWARD, TSM_UPDATE, TSM_PASSES };

/*
 * How a matrix product is computed: by one of our kernels, with tiles of one of three sizes, or by
 * cuBLAS, after which a kernel of ours applies the epilogue.
 */
enum tsm_tiling { TSM_SMALL, TSM_MEDIUM, TSM_LARGE, TSM_BY_CUBLAS, TSM_TILINGS };

struct tsm_train_kernel {
    CUfunction function;
    int threads;
};

/* What all the trial groups of a trainer share. */
struct tsm_train_resources {
    struct tsm_kernels kernels;
    struct tsm_train_kernel stage, score, products[TSM_PASSES][TSM_TILINGS];
    cublasHandle_t cublas; /* It is NULL if no group needs it. */
    int multiprocessors, urgent_priority;
};

struct tsm_trial_group {
    const struct tsm_train_resources *resources;
    const struct tsm_train_plan *plan;
    const struct tsm_network *network;
    size_t first_trial;
    uint32_t trials;
    uint32_t steps; /* The steps in a round. The batches of a round are staged together. */

    CUstream stream;
    CUgraphExec round; /* A graph of one full round of full batches. */
    CUdeviceptr memory;
    struct tsm_stage_job stage;
    struct tsm_layer_job *layers;
    struct tsm_score_sum *score_sums;
    void *workspace; /* It is NULL unless the group uses cuBLAS. */
};

int tsm_train_resources_load(struct tsm_train_resources *resources);

enum tsm_tiling tsm_trial_group_tiling(const struct tsm_trial_group *group, size_t layer,
                                       enum tsm_pass pass);

/* Returns the floats in one trial's largest product from cuBLAS, or 0 if cuBLAS is not used. */
uint64_t tsm_trial_group_product_floats(const struct tsm_trial_group *group);

/* Capture the graph `round`. */
int tsm_trial_group_capture(struct tsm_trial_group *group);

/* Queue a step range of at most one round. */
int tsm_trial_group_enqueue(const struct tsm_trial_group *group,
                            const struct tsm_step_range *range);
