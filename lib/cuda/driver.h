/* Turning the CUDA driver's errors into tenshm's, for the modules that call the driver. */
#pragma once

#include <cuda.h>

#include "core/error.h"

static inline int tsm_cuda_check(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return 0;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return tsm_fail(ENOMEM, "out of GPU memory; see what uses it with `nvidia-smi` and "
                                "`tenshm ls`, or use the host");
    const char *text = "unknown error";
    cuGetErrorString(result, &text);
    return tsm_fail(EIO, "%s failed: %s (CUDA error %d)", call, text, (int)result);
}

#define TSM_CUDA(function, ...) tsm_cuda_check(function(__VA_ARGS__), #function)
