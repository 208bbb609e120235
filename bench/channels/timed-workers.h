/*
 * Forked workers that repeat an operation for ever. Their parent reads how many each has done at
 * two moments, which gives their rate.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define MOST_TIMED_WORKERS 1024

struct timed_worker {
    _Alignas(128) _Atomic uint64_t operations; /* The worker writes it, and the parent reads it. */
    unsigned index;
    pid_t pid;
    atomic_bool ready;
    struct timed_workers *group;
};

/* It lies in memory that the parent shares with the workers. */
struct timed_workers {
    struct timed_worker by_index[MOST_TIMED_WORKERS];
    unsigned count;
    _Alignas(128) atomic_bool measuring;
    int start_pipe[2]; /* Closing its write end starts all of the workers at once. */
};

struct timed_workers *timed_workers_new(void);
/* Fork a worker that runs `work`, which must never return. */
void timed_workers_add(struct timed_workers *workers,
                       void (*work)(struct timed_worker *worker, void *context), void *context);

/* A worker calls this once it has set itself up. It returns when all of the workers have. */
void timed_worker_wait_for_start(struct timed_worker *worker);

/* Publish how many operations the worker has done. Relaxed, as the count guards no data. */
static inline void timed_worker_set_count(struct timed_worker *worker, uint64_t count)
{
    atomic_store_explicit(&worker->operations, count, memory_order_relaxed);
}

/*
 * Start the workers, let them warm up, and measure their operations a second. rates[0] is the sum
 * over the workers whose index is below `split`, and rates[1] the sum over the rest.
 */
void timed_workers_measure(struct timed_workers *workers, double warm_up, double seconds,
                           unsigned split, double rates[2]);

/* Kill the workers. Their pids stay taken until timed_workers_free(). */
void timed_workers_kill(struct timed_workers *workers);
void timed_workers_free(struct timed_workers *workers);
