/* The options that describe a multilayer perceptron, and the dense engine built from them. */
#pragma once

#include "options.h"
#include "tenshm.h"

/*
 * A verb that takes these options lists this as its argp's `children`. On ARGP_KEY_INIT, its own
 * parser must set state->child_inputs[0] to the struct tenshm_dense_options to fill in.
 */
extern const struct argp_child model_options[];

/*
 * These parse the value of --activation or --output-activation, and of --input-scale. They exit
 * with CLI_MISUSE if it is bad.
 */
const char *model_parse_activation(const char *option, const char *text);
double model_parse_scale(const char *text);

/* Choose the device if it is TENSHM_AUTO, make its context small, and build the dense engine. */
int model_build_engine(struct tenshm_weights *weights, struct tenshm_dense_options *options,
                       struct tenshm_engine *out);
