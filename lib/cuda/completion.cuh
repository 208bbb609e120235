// The device's half of lane.h.
#pragma once

#include "cuda/scattered-rows.h"

// Every thread of a block calls it after its last write. The last block raises the flag.
__device__ inline void announce(const tsm_announcement &news)
{
    __syncthreads();
    if (!news.flag || threadIdx.x != 0)
        return;
    // The block's rows reach the host before it is counted, and so before the flag does.
    __threadfence_system();
    uint32_t last = gridDim.x * gridDim.y - 1;
    if (last > 0) {
        if (atomicInc(&news.blocks->finished, last) != last)
            return;
        __threadfence_system();
    }
    *static_cast<volatile uint32_t *>(news.flag) = news.serial;
}
