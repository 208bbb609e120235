/* Launching the gather kernels. */
#include <string.h>

#include "core/util.h"
#include "cuda/functions.h"
#include "cuda/gather-kernels.h"
#include "cuda/kernel-loader.h"

TSM_EMBED_KERNELS(gather_fatbin, "lib/cuda/gather-kernels.fatbin");

enum { MAX_BLOCKS = 1 << 16 };

enum { GATHER_FEW, GATHER_MANY };
static const char *const kernel_names[] = {
    [GATHER_FEW] = "gather_few", [GATHER_MANY] = "gather_many"};

/* These are loaded on first use, and stay loaded until the process ends. */
static struct tsm_kernels kernels;

/* Choose how many bytes a thread moves at once: as many as the alignment of all rows allows. */
static uint32_t choose_unit(const struct tsm_gather *gather, bool converting)
{
    uintptr_t alignment = (uintptr_t)gather->from | (uintptr_t)gather->to | gather->row_bytes;
    if (alignment % 16 == 0)
        return 16;
    if (converting)
        return (uint32_t)(gather->row_bytes / gather->row_elements);
    return alignment % 4 == 0 ? 4 : 1;
}

/* Gather as many of the `left` rows as fit in one launch, and set `job->count` to that number. */
static int launch(struct tsm_gather_arguments *job, const int64_t *indices, size_t left,
                  void *stream)
{
    bool many = left > 2 * TSM_FEW_INDICES;
    job->count = (uint32_t)tsm_min(left, many ? TSM_MANY_INDICES : TSM_FEW_INDICES);
    /* Both kernels take this. For gather_few, the driver reads only the start of it. */
    struct tsm_many_indices by_value;
    memcpy(by_value.items, indices, job->count * sizeof(*indices));
    uint64_t blocks = (job->row_units * job->count + TSM_GATHER_THREADS - 1) / TSM_GATHER_THREADS;
    return TSM_CUDA(cuLaunchKernel, (CUfunction)kernels.handles[many ? GATHER_MANY : GATHER_FEW],
                    (unsigned)tsm_min(blocks, MAX_BLOCKS), 1, 1, TSM_GATHER_THREADS, 1, 1, 0,
                    stream, (void *[]){job, &by_value}, NULL);
}

int tsm_cuda_gather(const struct tsm_gather *gather, void *stream)
{
    TSM_TRY(tsm_kernels_load(&kernels, gather_fatbin, kernel_names, TSM_COUNT(kernel_names)));
    bool converting = gather->from_dtype != gather->to_dtype || gather->scale != 1;
    uint64_t to_row_bytes = gather->row_elements * tenshm_dtype_bits(gather->to_dtype) / 8;
    struct tsm_gather_arguments job = {
        .from = gather->from,
        .row_bytes = gather->row_bytes,
        .scale = gather->scale,
        .unit_bytes = choose_unit(gather, converting),
        .from_dtype = gather->from_dtype,
        .to_dtype = gather->to_dtype,
        .converting = converting,
    };
    job.row_units = job.row_bytes / job.unit_bytes;

    for (size_t done = 0; done < gather->count; done += job.count) {
        job.to = (char *)gather->to + done * to_row_bytes;
        TSM_TRY(launch(&job, gather->indices + done, gather->count - done, stream));
    }
    return 0;
}
