/* Error handling and stream selection, for the modules that call cuBLAS. */
#pragma once

#include <cublas_v2.h>

#include "cuda/driver.h"

static inline int tsm_cublas_check(cublasStatus_t status, const char *call)
{
    if (status == CUBLAS_STATUS_SUCCESS)
        return 0;
    if (status == CUBLAS_STATUS_ALLOC_FAILED)
        return tsm_cuda_check(CUDA_ERROR_OUT_OF_MEMORY, call);
    return tsm_fail(EIO, "%s failed: %s", call, cublasGetStatusString(status));
}

#define TSM_CUBLAS(function, ...) tsm_cublas_check(function(__VA_ARGS__), #function)

static inline int tsm_cublas_use(cublasHandle_t cublas, CUstream stream, void *workspace,
                                 size_t workspace_bytes)
{
    /* The stream must be set first, because setting it resets the workspace. */
    TSM_TRY(TSM_CUBLAS(cublasSetStream, cublas, stream));
    return TSM_CUBLAS(cublasSetWorkspace, cublas, workspace, workspace_bytes);
}
