/* A multilayer perceptron, as read from the names and shapes of a PyTorch state_dict. */
#pragma once

#include "engines/dense/activation.h"
#include "tenshm.h"

struct tsm_layer {
    const struct tenshm_array *weight_array, *bias_array; /* The bias may be missing. */
    /* The engine sets these to the same values as F32, on its device. */
    const float *weight, *bias;
    uint32_t inputs, outputs;
    enum tsm_activation activation;
};

struct tsm_model {
    struct tsm_layer *layers; /* Release with free(). */
    size_t count;
    uint32_t widest; /* The most inputs or outputs that any layer has. */
    double input_scale;
};

int tsm_model_read(const struct tenshm_dataset *state, const struct tenshm_dense_options *options,
                   struct tsm_model *out);

/* A NULL name means TSM_NONE. */
int tsm_activation_parse(const char *name, enum tsm_activation *out);
const char *tsm_activation_name(enum tsm_activation activation);
