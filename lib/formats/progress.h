/* Counting a job's bytes for its caller's tenshm_progress, and cancelling the job. */
#pragma once

#include <stdatomic.h>

#include "tenshm.h"

/* All zeros is a new one. Every access is relaxed, since these guard no other data. */
struct tsm_progress_counter {
    _Atomic uint64_t done, total;
    atomic_bool cancelled;
};

/* Start counting again, towards `total`. */
void tsm_progress_restart(struct tsm_progress_counter *counter, uint64_t total);

/* Count `bytes`, from any thread. -ECANCELED if the job should stop. */
int tsm_progress_add(struct tsm_progress_counter *counter, uint64_t bytes);

/* Run `job`. If `progress` asks for reports, it runs on another thread while this one gives them.
 */
int tsm_progress_run(struct tsm_progress_counter *counter, const struct tenshm_progress *progress,
                     int (*job)(void *context), void *context);
