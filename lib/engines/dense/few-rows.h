/*
 * A layer's matrix product for a few rows, on one core. BLAS is slower for these, because it first
 * repacks the whole weight matrix.
 */
#pragma once

#include "engines/dense/model.h"

#define TSM_FEW_ROWS 32

/* Multiply each row by the weights, and add to its row of `out`. The rows need not be adjacent. */
void tsm_multiply_few(const struct tsm_layer *layer, const float *const *rows, size_t count,
                      float *out);
