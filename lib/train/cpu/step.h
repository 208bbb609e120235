/*
 * One training step on the CPU. It is a sequence of phases: loading the batch, the forward pass of
 * each layer, scoring, the backward pass of each layer but the first, and updating the weights.
 * Each phase can be split into parts that run at the same time.
 */
#pragma once

#include "train/plan.h"

/* Working memory that is large enough for a step of any trial. */
struct tsm_step_buffers {
    float *labels;
    /*
     * Level 0 is the batch's inputs, and level N is the output of the Nth layer. A layer's `deltas`
     * hold its activation's input, until they are overwritten with the gradient at that input.
     */
    float **values, **deltas;
    size_t levels;
    float *scratch; /* Each part has `scratch_floats` of it. */
    uint64_t scratch_floats;
};

/* The memory is aligned, and on huge pages if it is large. Release it with free(). */
float *tsm_allocate_floats(uint64_t count);

/* `buffers` must start as all zeros, and must be destroyed even if this fails. */
int tsm_step_buffers_create(struct tsm_step_buffers *buffers, const struct tsm_train_plan *plan,
                            unsigned parts);
void tsm_step_buffers_destroy(struct tsm_step_buffers *buffers);

struct tsm_step {
    const struct tsm_train_plan *plan;
    const struct tsm_network *network;
    const struct tsm_step_buffers *buffers;
    const struct tsm_step_range *range;
    size_t trial;
    uint64_t index; /* The step's position within the range. */
    unsigned part, parts;
};

/* Returns the number of phases in a step. A step that only scores ends after scoring. */
size_t tsm_step_phases(const struct tsm_step *step);
void tsm_step_run(const struct tsm_step *step, size_t phase, struct tsm_score_sum *score_sum);
