/* A layer's product for a few rows, on one core. BLAS would first repack the whole weight. */
#pragma once

#include "engines/dense/model.h"

#define TSM_FEW_ROWS 32

/* Add each row's products to its row of `out`. The rows may lie anywhere. */
void tsm_multiply_few(const struct tsm_layer *layer, const float *const *rows, size_t count,
                      float *out);
