/* The arguments of kernels.cu, as the host passes them. */
#pragma once

#include "cuda/completion.h"
#include "cuda/scattered-rows.h"

#define TSM_MOVE_THREADS 256

#define TSM_MAX_SPANS 8

struct tsm_span_arguments {
    struct tenshm_span spans[TSM_MAX_SPANS];
};

struct tsm_move_arguments {
    char *joined; /* The whole array, in device memory. */
    uint64_t row_bytes;
    uint64_t *seed_word; /* If this is not NULL, the kernel stores `seed` in it. */
    uint64_t seed;
    /* If this is not NULL, the kernel copies it to `error_flag_on_host`. */
    const bool *error_flag;
    bool *error_flag_on_host;
    struct tsm_completion completion;
    struct tsm_scattered_rows pieces;
};
