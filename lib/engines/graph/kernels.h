/* The arguments of kernels.cu, as the host passes them. */
#pragma once

#include "cuda/scattered-rows.h"

#define TSM_MOVE_THREADS 256

#define TSM_MAX_SPANS 8

struct tsm_span_arguments {
    struct tenshm_span spans[TSM_MAX_SPANS];
};

struct tsm_move_arguments {
    char *joined; /* The whole array, in device memory. */
    uint64_t row_bytes;
    uint64_t *seed_word; /* If it is not NULL, it gets `seed`. */
    uint64_t seed;
    const bool *alarm; /* If it is not NULL, it goes to `alarm_on_host`. */
    bool *alarm_on_host;
    struct tsm_announcement announcement;
    struct tsm_scattered_rows pieces;
};
