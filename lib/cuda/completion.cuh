// The device's side of completion.h.
#pragma once

#include "cuda/completion.h"

// Every thread of a block calls this after its last write. The last block to finish sets the flag.
__device__ inline void signal_completion(const tsm_completion &completion)
{
    __syncthreads();
    if (!completion.flag || threadIdx.x != 0)
        return;
    // This fence makes the block's rows reach the host before the block is counted, and so before
    // the flag is set. It pairs with the acquire in tsm_batch_stream_poll().
    __threadfence_system();
    uint32_t last = gridDim.x * gridDim.y - 1;
    if (last > 0) {
        if (atomicInc(&completion.blocks->finished, last) != last)
            return;
        __threadfence_system();
    }
    *static_cast<volatile uint32_t *>(completion.flag) = completion.serial;
}
