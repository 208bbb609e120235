/*
 * How the last kernel of a batch tells the host that the answers have arrived. completion.cuh has
 * the device's side, and batch-stream.h the host's.
 */
#pragma once

#include <stdint.h>

/* These counters are in device memory, and are zero between launches. */
struct tsm_block_counts {
    uint32_t started, finished;
};

struct tsm_completion {
    struct tsm_block_counts *blocks;
    /* The kernel writes `serial` to this word of host memory. It is NULL for earlier kernels. */
    uint32_t *flag;
    uint32_t serial;
};
