/* A step on the CPU: a sequence of phases, each of which splits into parts that can run at once. */
#pragma once

#include "train/plan.h"

/* Room to take any one trial through a step. */
struct tsm_desk {
    float *labels;
    float **values, **deltas; /* The batch, then each layer's. kernels.h describes deltas. */
    size_t signals;
    float *scratch; /* For each part. */
    uint64_t scratch_floats;
};

/* Aligned, and on huge pages if large. Release it with free(). */
float *tsm_allocate_floats(uint64_t count);

/* Takes a zeroed desk, which needs destroying even on failure. */
int tsm_desk_create(struct tsm_desk *desk, const struct tsm_train_plan *plan, unsigned parts);
void tsm_desk_destroy(struct tsm_desk *desk);

struct tsm_step {
    const struct tsm_train_plan *plan;
    const struct tsm_network *network;
    const struct tsm_desk *desk;
    const struct tsm_step_range *range;
    size_t trial;
    uint64_t index; /* Within the stretch. */
    unsigned part, parts;
};

size_t tsm_step_phases(const struct tsm_step *step);
void tsm_step_run(const struct tsm_step *step, size_t phase, struct tsm_score_sum *score_sum);
