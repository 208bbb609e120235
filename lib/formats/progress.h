/* Counts the bytes of a load or a save for the caller's progress callback, which can cancel it. */
#pragma once

#include <stdatomic.h>

#include "tenshm.h"

/*
 * A new counter is all zeros. Every access is relaxed, since the fields guard no other data. The
 * job's threads write `done` and `total`, and the thread in tsm_progress_run() writes `cancelled`.
 */
struct tsm_progress_counter {
    _Atomic uint64_t done, total;
    atomic_bool cancelled;
};

/* Start counting again, towards `total`. */
void tsm_progress_restart(struct tsm_progress_counter *counter, uint64_t total);

/*
 * Count `bytes`, from any thread. Returns -ECANCELED if the job should stop, so adding 0 bytes is a
 * check for cancellation.
 */
int tsm_progress_add(struct tsm_progress_counter *counter, uint64_t bytes);

/*
 * Run `job`. If `progress` has a callback, the job runs on another thread, so that this thread can
 * call the callback at regular intervals.
 */
int tsm_progress_run(struct tsm_progress_counter *counter, const struct tenshm_progress *progress,
                     int (*job)(void *context), void *context);
