/* The clock for every duration and deadline. All processes on a machine read the same time. */
#pragma once

#include <time.h>

/* CLOCK_MONOTONIC, in seconds. */
static inline double cli_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
