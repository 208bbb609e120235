/* The activations, as PyTorch defines them, for host and device code alike. */
#pragma once

#include <math.h>

#ifdef __CUDACC__
#define TSM_ANYWHERE __device__ inline
#else
#define TSM_ANYWHERE static inline
#endif

enum tsm_activation { TSM_NONE, TSM_RELU, TSM_TANH, TSM_SIGMOID, TSM_GELU };

TSM_ANYWHERE float tsm_activate(int activation, float x)
{
    switch (activation) {
    case TSM_RELU:
        return x < 0 ? 0 : x; /* Unlike fmaxf(), this passes a NaN on. */
    case TSM_TANH:
        return tanhf(x);
    case TSM_SIGMOID:
        return 1 / (1 + expf(-x));
    case TSM_GELU:
        return 0.5F * x * (1 + erff(x * 0.70710678F));
    default:
        return x;
    }
}
