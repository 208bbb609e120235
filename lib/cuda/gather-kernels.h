/* The arguments of kernels.cu, as the host passes them. */
#pragma once

#include <stdint.h>

#define TSM_GATHER_THREADS 256

struct tsm_gather_arguments {
    const char *from;
    char *to;
    uint64_t row_bytes;
    uint64_t row_units; /* A thread moves one unit. */
    double scale;
    uint32_t unit_bytes; /* Of the source. */
    uint32_t count;
    int32_t from_dtype, to_dtype;
    int32_t converting;
};

/*
 * The indices travel with the launch, so nothing has to outlive the call. A launch takes at most
 * 32 KiB of arguments, and is slower the more it carries, so there is a kernel for each size.
 */
#define TSM_FEW_INDICES 496
#define TSM_MANY_INDICES 4080

struct tsm_few_indices {
    int64_t items[TSM_FEW_INDICES];
};

struct tsm_many_indices {
    int64_t items[TSM_MANY_INDICES];
};
