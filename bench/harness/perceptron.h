/* Random multilayer perceptrons with ReLU between their layers, and their outputs in float64. */
#pragma once

#include "tools/common/workers.h"

enum { PERCEPTRON_MAX_LAYERS = 16, PERCEPTRON_MAX_WIDTH = 262144 };

struct perceptron_shape {
    unsigned layers;
    uint64_t widths[PERCEPTRON_MAX_LAYERS + 1]; /* The input's, then each layer's output's. */
};

/* Parse the value of --shape, such as "784,512,10". Exits if it is bad. */
struct perceptron_shape perceptron_parse_shape(char *text);

/* A state_dict. It must not move, as the arrays point at the names. */
struct perceptron {
    size_t count;
    struct tenshm_array arrays[2 * PERCEPTRON_MAX_LAYERS];
    char names[2 * PERCEPTRON_MAX_LAYERS][24];
};

/* A seeded number from 0 up to 1. */
float perceptron_random(uint64_t *state);

/* Exits if memory is short. */
void perceptron_make(struct perceptron *model, const struct perceptron_shape *shape, uint64_t seed);
void perceptron_free(struct perceptron *model);

/*
 * Run one row through the model, replacing the input in `values` with the output. `values` must be
 * large enough for the widest layer.
 */
void perceptron_apply(const struct perceptron *model, double *values);

/* Two handles to the same weights: the one that publishes them, and the one that is served. */
struct perceptron_weights {
    struct tenshm_weights *published, *served;
    int device; /* Where they are: the server's device, if that can share its memory. */
};

/* Make `model` version 1 of new weights on the device, and serve every version to `workers`. */
int perceptron_serve(const struct perceptron *model, struct tenshm_dense_options *options,
                     struct workers *workers, struct perceptron_weights *out);

/* Call it after workers_close(). */
void perceptron_close(struct perceptron_weights *weights);
