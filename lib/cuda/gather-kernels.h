/* The arguments of the kernels in gather-kernels.cu, as the host passes them. */
#pragma once

#include <stdint.h>

#define TSM_GATHER_THREADS 256

struct tsm_gather_arguments {
    const char *from;
    char *to;
    uint64_t row_bytes;
    uint64_t row_units; /* The units in a row. A thread moves one unit at a time. */
    double scale;
    uint32_t unit_bytes; /* The size of a unit in the source. */
    uint32_t count;
    int32_t from_dtype, to_dtype;
    int32_t converting;
};

/*
 * The indices are passed by value as a kernel argument, so no buffer has to outlive the call. A
 * launch takes at most 32 KiB of arguments, and more bytes make it slower, so there are two
 * kernels: one for few indices and one for many.
 */
#define TSM_FEW_INDICES 496
#define TSM_MANY_INDICES 4080

struct tsm_few_indices {
    int64_t items[TSM_FEW_INDICES];
};

struct tsm_many_indices {
    int64_t items[TSM_MANY_INDICES];
};
