/* What the verbs that run or describe a model share. */
#pragma once

#include "cli.h"

/*
 * For a verb's `children`. Its parser sets state->child_inputs[0], on ARGP_KEY_INIT, to the
 * struct tenshm_dense_options to fill in.
 */
extern const struct argp_child model_options[];

/* The value of --activation or --output-activation, and of --input-scale. As cli_parse_number(). */
const char *model_parse_activation(const char *option, const char *text);
double model_parse_scale(const char *text);

/* Choose the device if it is TENSHM_AUTO, make its context small, and build the dense engine. */
int model_engine(struct tenshm_weights *weights, struct tenshm_dense_options *options,
                 struct tenshm_engine *out);
