/* Forked workers that loop for ever, and whose rate is read from outside while they run. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define CREW_LIMIT 1024

struct hand {
    _Alignas(128) _Atomic uint64_t count;
    unsigned index;
    pid_t pid;
    atomic_bool ready;
    struct crew *crew;
};

struct crew {
    struct hand hands[CREW_LIMIT];
    unsigned size;
    _Alignas(128) atomic_bool measuring;
    int gate[2];
};

/* Zeroed memory that forked children share. */
void *crew_share(size_t size);

struct crew *crew_new(void);
void crew_hire(struct crew *crew, void (*work)(struct hand *hand, void *context), void *context);

/* In a worker, once it has set itself up: wait for the others. */
void crew_ready(struct hand *hand);

static inline void crew_count(struct hand *hand, uint64_t count)
{
    atomic_store_explicit(&hand->count, count, memory_order_relaxed);
}

/* Start the workers, let them warm up, and give counts a second: below `split`, and from it on. */
void crew_measure(struct crew *crew, double warm_up, double seconds, unsigned split,
                  double rates[2]);

/* Kill the workers. Their pids stay taken until crew_free(). */
void crew_halt(struct crew *crew);
void crew_free(struct crew *crew);

/* The options that the channels' benchmarks share. */
struct plan {
    const char *only, *subjects;
    unsigned rounds;
    double seconds;
};
#define PLAN_MOST_ROUNDS 99

struct plan plan_parse(const char *benchmark, const char *about, int argc, char **argv);
bool plan_has_scenario(const struct plan *plan, const char *scenario);
bool plan_has_subject(const struct plan *plan, const char *subject);

double plan_median(const struct plan *plan, const double *rounds);

/*
 * Report the median of a subject's rounds. For a peer, also report the median of tenshm's figure
 * over the peer's in the same round, which holds steady where the machine's speed does not.
 */
void plan_report(const struct plan *plan, const char *scenario, const char *subject,
                 const char *measure, const char *unit, const double *rounds, const double *ours);
