/*
 * The plan of a sweep, which plan.c makes from the user's options, and the interface of the modules
 * that carry it out (cpu/ and gpu/). A sweep trains many trials at once. A trial is one multilayer
 * perceptron with its own hyperparameters.
 */
#pragma once

#include "train/arithmetic.h"

/* Returns how many floats apart the rows of a matrix start. The padding between rows stays zero. */
static inline uint32_t tsm_pitch(uint32_t width)
{
    return (width + 15) / 16 * 16;
}

struct tsm_train_layer {
    uint32_t inputs, outputs;
    enum tsm_activation activation;
    uint64_t weight, bias; /* Their offsets within a plane, in floats. */
};

/*
 * One network architecture, and the trials that train it.
 *
 * A plane is an array with one float for each parameter of the network, plus padding. A trial's
 * state is a plane of parameters, followed by a plane for each of the optimiser's moments.
 * resume.safetensors stores states in this layout, so it must not change.
 */
struct tsm_network {
    struct tsm_train_layer *layers;
    size_t depth;
    uint64_t plane; /* The size of a plane, in floats. */
    size_t first_trial, trials;
    float *state; /* The trials' states, end to end, on the device. The module owns them. */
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

/* The inputs or the labels of the examples, at an address that the device can read. */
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

/* Consecutive steps within one epoch. The range starts at the first row of a batch. */
struct tsm_step_range {
    struct tsm_examples examples;
    uint64_t epoch, first_row, rows;
    /*
     * Steps count from 1 over all epochs. 0 means that the rows are only scored, in order, and
     * nothing is learned.
     */
    uint64_t first_step;
};

/*
 * A GPU queues up to this many steps as one CUDA graph, so a range runs fastest if its number of
 * steps is a multiple of this.
 */
#define TSM_ROUND_STEPS 16

/* A module's table. For a GPU, the caller enters that GPU's context before each call. */
struct tsm_train_backend {
    const char *version;

    /* `*state` needs destroy() even if this fails. The plan must outlive it. */
    int (*create)(struct tsm_train_plan *plan, void **state);

    /*
     * Run every trial through `range`, wait for that, and add to each trial's score sum. If one of
     * a trial's weights is not finite, its loss will not be either. The module may skip a trial
     * whose loss is already not finite on entry.
     */
    int (*run)(void *state, const struct tsm_step_range *range, struct tsm_score_sum *score_sums);

    void (*destroy)(void *state);
};
