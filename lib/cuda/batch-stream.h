/*
 * A CUDA stream that runs one batch at a time, with a flag in host memory that says when the batch
 * has ended. An engine has one for each lane number, so that its batches overlap.
 */
#pragma once

#include <stdatomic.h>

#include "core/util.h"
#include "cuda/completion.h"
#include "cuda/driver.h"

/* All zeros is a closed stream. */
struct tsm_batch_stream {
    CUstream handle;
    CUdeviceptr block_counts;
    _Atomic uint32_t *flag; /* The GPU sets it to `serial` when the batch has ended. */
    uint32_t serial;        /* The number of batches that have been started. */
    uint32_t polls;
};

/* Call tsm_batch_stream_close() afterwards, even if this fails. */
static inline int tsm_batch_stream_open(struct tsm_batch_stream *stream)
{
    TSM_TRY(TSM_CUDA(cuStreamCreate, &stream->handle, CU_STREAM_NON_BLOCKING));
    /* With unified addressing, the GPU reaches this at the host's own address. */
    TSM_TRY(TSM_CUDA(cuMemHostAlloc, (void **)&stream->flag, TSM_CACHE_LINE,
                     CU_MEMHOSTALLOC_DEVICEMAP));
    atomic_init(stream->flag, 0);
    TSM_TRY(TSM_CUDA(cuMemAlloc, &stream->block_counts, sizeof(struct tsm_block_counts)));
    return TSM_CUDA(cuMemsetD8Async, stream->block_counts, 0, sizeof(struct tsm_block_counts),
                    stream->handle);
}

static inline void tsm_batch_stream_drain(const struct tsm_batch_stream *stream)
{
    if (stream->handle)
        cuStreamSynchronize(stream->handle);
}

static inline void tsm_batch_stream_close(struct tsm_batch_stream *stream)
{
    tsm_batch_stream_drain(stream);
    if (stream->handle)
        cuStreamDestroy(stream->handle);
    if (stream->flag)
        cuMemFreeHost((void *)stream->flag);
    if (stream->block_counts)
        cuMemFree(stream->block_counts);
}

/* Returns the argument that makes a kernel signal the end of the stream's next batch. */
static inline struct tsm_completion
tsm_batch_stream_completion(const struct tsm_batch_stream *stream)
{
    return (struct tsm_completion){(struct tsm_block_counts *)stream->block_counts,
                                   (uint32_t *)stream->flag, stream->serial + 1};
}

/*
 * Call this after queueing a batch, with the result of doing so, which it returns. After a failure
 * it waits for whatever was queued, so that nothing is left running.
 */
static inline int tsm_batch_stream_started(struct tsm_batch_stream *stream, int code)
{
    if (code < 0)
        tsm_batch_stream_drain(stream);
    else
        stream->serial++;
    stream->polls = 0;
    return code;
}

/*
 * Returns 1 if the batch has ended, 0 if it has not, or an error. Reading the flag is much faster
 * than asking the driver, so the driver is asked only occasionally, to detect a failed kernel.
 */
static inline int tsm_batch_stream_poll(struct tsm_batch_stream *stream)
{
    enum { POLLS_PER_QUERY = 1024 };
    /* Pairs with the fences in signal_completion(); the answers are then in host memory. */
    if (atomic_load_explicit(stream->flag, memory_order_acquire) == stream->serial)
        return 1;
    if (++stream->polls % POLLS_PER_QUERY != 0)
        return 0;
    CUresult result = cuStreamQuery(stream->handle);
    return result == CUDA_ERROR_NOT_READY ? 0 : tsm_cuda_check(result, "a batch on the GPU");
}
