/* A sweep as its module sees it, and the module's table. On a GPU, calls are inside its context. */
#pragma once

#include "train/arithmetic.h"

/* Rows of every matrix start this many floats apart. What lies between them stays zero. */
static inline uint32_t tsm_pitch(uint32_t width)
{
    return (width + 15) / 16 * 16;
}

struct tsm_train_layer {
    uint32_t inputs, outputs;
    enum tsm_activation activation;
    uint64_t weight, bias; /* Where they start in a plane. */
};

/*
 * The trials of one shape. A trial's state is a plane of parameters, then one like it for each of
 * the optimiser's moments.
 */
struct tsm_network {
    struct tsm_train_layer *layers;
    size_t depth;
    uint64_t plane; /* In floats. */
    size_t first_trial, trials;
    float *state; /* Of each trial in turn, on the device. The module sets it and owns it. */
};

struct tsm_train_plan {
    struct tsm_network *networks;
    size_t network_count;
    struct tsm_hyperparameters *hyperparameters; /* One for each trial. */
    size_t trials;
    enum tenshm_optimizer optimizer;
    enum tenshm_loss loss;
    uint32_t batch, label_width;
    bool shuffle;
};

static inline uint64_t tsm_state_floats(const struct tsm_train_plan *plan,
                                        const struct tsm_network *network)
{
    return network->plane * (plan->optimizer == TENSHM_SGD ? 2 : 3);
}

/* An array of rows, where the device can read it. */
struct tsm_example_array {
    const char *data;
    uint64_t row_bytes;
    double scale;
    int32_t dtype;
    uint32_t width;
};

struct tsm_examples {
    struct tsm_example_array inputs, labels;
    uint64_t rows;
};

/* Part of an epoch. It starts where a batch does. */
struct tsm_step_range {
    struct tsm_examples examples;
    uint64_t epoch, first_row, rows;
    uint64_t first_step; /* Counted from 1 over all epochs. 0 only scores the rows, in order. */
};

/* A stretch runs fastest as a multiple of this many steps. */
#define TSM_ROUND_STEPS 16

struct tsm_train_backend {
    const char *version;

    /* Gives a state, which needs destroy() even on failure. The plan outlives it. */
    int (*create)(struct tsm_train_plan *plan, void **state);

    /*
     * Take every trial through a stretch, wait, and add to each one's tally. The loss is not finite
     * if a weight is not. A trial whose tally already says so may be left out.
     */
    int (*run)(void *state, const struct tsm_step_range *range, struct tsm_score_sum *score_sums);

    void (*destroy)(void *state);
};
