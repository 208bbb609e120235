/* A multilayer perceptron, as read from the names and shapes of a PyTorch state_dict. */
#pragma once

#include "engines/dense/activation.h"
#include "tenshm.h"

struct tsm_layer {
    const struct tenshm_array *weight_array, *bias_array; /* The bias may be missing. */
    const float *weight, *bias; /* The same as F32, on the engine's device. The engine sets them. */
    uint32_t inputs, outputs;
    enum tsm_activation activation;
};

struct tsm_model {
    struct tsm_layer *layers; /* Release with free(). */
    size_t count;
    uint32_t widest; /* Of all inputs and outputs. */
    double input_scale;
};

int tsm_model_read(const struct tenshm_dataset *state, const struct tenshm_dense_options *options,
                   struct tsm_model *out);

/* NULL is none. */
int tsm_activation_parse(const char *name, enum tsm_activation *out);
const char *tsm_activation_name(enum tsm_activation activation);
