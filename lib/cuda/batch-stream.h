/* One of the streams on which an engine overlaps its batches, and how it learns of their end. */
#pragma once

#include <stdatomic.h>

#include "core/util.h"
#include "cuda/driver.h"
#include "cuda/scattered-rows.h"

/* All zeros is closed. */
struct tsm_lane {
    CUstream stream;
    CUdeviceptr block_counts;
    _Atomic uint32_t *flag;
    uint32_t serial, polls;
};

/* It needs tsm_lane_close() even on failure. */
static inline int tsm_lane_open(struct tsm_lane *lane)
{
    TSM_TRY(TSM_CUDA(cuStreamCreate, &lane->stream, CU_STREAM_NON_BLOCKING));
    /* With unified addressing, the GPU reaches this at the host's own address. */
    TSM_TRY(
        TSM_CUDA(cuMemHostAlloc, (void **)&lane->flag, TSM_CACHE_LINE, CU_MEMHOSTALLOC_DEVICEMAP));
    atomic_init(lane->flag, 0);
    TSM_TRY(TSM_CUDA(cuMemAlloc, &lane->block_counts, sizeof(struct tsm_block_counts)));
    return TSM_CUDA(cuMemsetD8Async, lane->block_counts, 0, sizeof(struct tsm_block_counts),
                    lane->stream);
}

static inline void tsm_lane_drain(const struct tsm_lane *lane)
{
    if (lane->stream)
        cuStreamSynchronize(lane->stream);
}

static inline void tsm_lane_close(struct tsm_lane *lane)
{
    tsm_lane_drain(lane);
    if (lane->stream)
        cuStreamDestroy(lane->stream);
    if (lane->flag)
        cuMemFreeHost((void *)lane->flag);
    if (lane->block_counts)
        cuMemFree(lane->block_counts);
}

/* For the last kernel of the lane's next batch. */
static inline struct tsm_announcement tsm_lane_announcement(const struct tsm_lane *lane)
{
    return (struct tsm_announcement){(struct tsm_block_counts *)lane->block_counts,
                                     (uint32_t *)lane->flag, lane->serial + 1};
}

/* Give it the result of queueing a batch, which it passes on. A failure leaves nothing running. */
static inline int tsm_lane_started(struct tsm_lane *lane, int code)
{
    if (code < 0)
        tsm_lane_drain(lane);
    else
        lane->serial++;
    lane->polls = 0;
    return code;
}

/* As an engine's poll(). The flag is far quicker than the driver, which is asked only of faults. */
static inline int tsm_lane_poll(struct tsm_lane *lane)
{
    enum { POLLS_A_QUERY = 4096 };
    /* Pairs with the fences in announce(); the answers are then in host memory. */
    if (atomic_load_explicit(lane->flag, memory_order_acquire) == lane->serial)
        return 1;
    if (++lane->polls % POLLS_A_QUERY != 0)
        return 0;
    CUresult result = cuStreamQuery(lane->stream);
    return result == CUDA_ERROR_NOT_READY ? 0 : tsm_cuda_check(result, "a batch on the GPU");
}

enum tsm_side { TSM_INPUT, TSM_OUTPUT };

/* List where one array of a batch is, and give the rows of its largest piece. */
static inline uint64_t tsm_list_rows(const struct tenshm_batch *batch, enum tsm_side side,
                                     size_t array, struct tsm_scattered_rows *out)
{
    size_t count;
    const struct tenshm_piece *pieces = tenshm_batch_pieces(batch, &count);
    uint64_t end = 0, largest = 0;
    out->count = (uint32_t)count;
    for (size_t i = 0; i < count; i++) {
        out->ends[i] = (uint32_t)(end += pieces[i].rows);
        out->starts[i] =
            side == TSM_INPUT ? (char *)pieces[i].inputs[array] : pieces[i].outputs[array];
        largest = tsm_max(largest, pieces[i].rows);
    }
    return largest;
}
