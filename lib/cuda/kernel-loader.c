#include "cuda/kernel-loader.h"

#include <pthread.h>

/* A forked child may inherit this locked, but tsm_cuda_load() keeps such a child away from CUDA. */
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static CUresult load_library(struct tsm_kernels *kernels, const void *fatbin,
                             const char *const *names, size_t count)
{
    CUresult result = cuLibraryLoadData(&kernels->library, fatbin, NULL, NULL, 0, NULL, NULL, 0);
    if (result != CUDA_SUCCESS)
        return result;
    for (size_t i = 0; i < count; i++) {
        result = cuLibraryGetKernel(&kernels->handles[i], kernels->library, names[i]);
        if (result != CUDA_SUCCESS) {
            cuLibraryUnload(kernels->library);
            return result;
        }
    }
    /* Pairs with the acquire in tsm_kernels_load(), and publishes the handles. */
    atomic_store_explicit(&kernels->loaded, true, memory_order_release);
    return CUDA_SUCCESS;
}

int tsm_kernels_load(struct tsm_kernels *kernels, const void *fatbin, const char *const *names,
                     size_t count)
{
    /* Pairs with the release in load_library(); the handles are then readable. */
    if (atomic_load_explicit(&kernels->loaded, memory_order_acquire))
        return 0;
    if (count > TSM_MAX_KERNELS)
        return tsm_fail(EINVAL, "cannot load %zu kernels; raise TSM_MAX_KERNELS", count);
    pthread_mutex_lock(&loading);
    /* Another thread may have loaded them meanwhile. The mutex orders its stores before this. */
    CUresult result = atomic_load_explicit(&kernels->loaded, memory_order_relaxed)
                          ? CUDA_SUCCESS
                          : load_library(kernels, fatbin, names, count);
    pthread_mutex_unlock(&loading);
    return tsm_cuda_check(result, "loading tenshm's kernels");
}

int tsm_kernels_get_function(const struct tsm_kernels *kernels, size_t index, CUfunction *out)
{
    return TSM_CUDA(cuKernelGetFunction, out, kernels->handles[index]);
}

void tsm_kernels_unload(struct tsm_kernels *kernels)
{
    if (atomic_exchange(&kernels->loaded, false))
        cuLibraryUnload(kernels->library);
}
