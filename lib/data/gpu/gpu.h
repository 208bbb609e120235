/* Using a GPU from the library proper, through the CUDA module. */
#pragma once

#include "core/util.h"
#include "cuda/module.h"

/* Load the module. -ENODEV says why there is no GPU to use. */
int tsm_cuda_load(const struct tsm_cuda **out);

/* A stay in a GPU's context. Declare it with TSM_GPU_SCOPE, and it is left with the scope. */
struct tsm_gpu {
    const struct tsm_cuda *cuda; /* NULL outside. */
    int saved_mode;
};

#define TSM_GPU_SCOPE(name) TSM_CLEANUP(tsm_gpu_leave) struct tsm_gpu name = {0}

int tsm_gpu_enter(struct tsm_gpu *gpu, int device);
void tsm_gpu_leave(struct tsm_gpu *gpu);

/* For cleanup: sets no message, and is false in a forked child, which must leave CUDA alone. */
bool tsm_gpu_reenter(struct tsm_gpu *gpu, int device);

/* What must finish before memory that a GPU may be using is unmapped. */
struct tsm_gpu_work {
    bool everything;
    void *const *streams;
    size_t count;
};

#define TSM_ALL_GPU_WORK (&(const struct tsm_gpu_work){.everything = true})
#define TSM_NO_GPU_WORK (&(const struct tsm_gpu_work){0})

int tsm_gpu_wait(const struct tsm_gpu *gpu, const struct tsm_gpu_work *pending);
