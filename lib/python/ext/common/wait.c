#include "python/ext/common/wait.h"

#include <time.h>

#include "python/ext/common/handle.h"

/*
 * A signal does not interrupt a sleep if it is delivered to another thread, or just before the
 * sleep begins. So a wait is cut into slices, and Python's signal handlers run between them. Each
 * slice ends when the library would wake anyway to check on its peers, so slices add no wakeups.
 */
#define SLICE_PERIOD 0.5

double seconds_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void next_slice(struct wait *wait, double time)
{
    /* End just after the next multiple of the period, so that the library checks its peers first.
     */
    double tick = (floor(time / SLICE_PERIOD) + 1) * SLICE_PERIOD + 1e-6;
    wait->slice = fmax(0, fmin(tick, wait->deadline) - time);
}

void wait_begin(struct wait *wait)
{
    double time = seconds_now();
    wait->deadline = time + wait->timeout;
    next_slice(wait, time);
}

bool wait_again(struct wait *wait, int *code)
{
    if (*code != -EINTR && *code != wait->expired)
        return false;
    double time = seconds_now();
    if (*code == wait->expired && time >= wait->deadline)
        return false;
    if (PyErr_CheckSignals() == 0 && wait->handle && wait->handle->closed)
        raise_closed(wait->handle);
    if (PyErr_Occurred()) {
        *code = RAISED;
        return false;
    }
    next_slice(wait, time);
    return true;
}
