/*
 * Sleeping and waking, at the cost of one load for a waker who finds nobody asleep.
 *
 * A waker stores its data and then reads the bell, with no fence between. So it can miss a sleeper
 * who arrives while that store is still in flight, and who misses the store in turn. The sleeper
 * covers this: after raising the flag it only naps, and looks again before it sleeps for long.
 */
#pragma once

#include "channel/common/atomics.h"
#include "core/os/wait.h"

/* All zeros is ready for use. tests/models/wakeup.pml checks that no wake-up is lost. */
struct tsm_bell {
    _Atomic uint32_t word; /* The low bit says that someone may be asleep; rings add 1. */
};

TSM_HOT bool tsm_bell_has_sleepers(struct tsm_bell *bell)
{
    atomic_signal_fence(memory_order_seq_cst); /* The compiler must not read it early. */
    return UNLIKELY(LOAD(bell->word, relaxed) & 1);
}

void tsm_bell_wake(struct tsm_bell *bell, int count);

TSM_HOT void tsm_bell_ring(struct tsm_bell *bell)
{
    if (tsm_bell_has_sleepers(bell))
        tsm_bell_wake(bell, INT32_MAX);
}

/*
 * Wake one sleeper, who raises the flag again for the rest, and must ring if it leaves work for
 * them. If it is killed or stopped first, they wake at the next tick. One that finds work takes no
 * nap, so a store that brings more must not be in flight: make it seq_cst. An unlock need not be,
 * as nobody finds the lock free before it lands.
 */
TSM_HOT void tsm_bell_ring_one(struct tsm_bell *bell)
{
    if (UNLIKELY(LOAD(bell->word, seq_cst) & 1)) /* Pairs with the fence in raise_flag(). */
        tsm_bell_wake(bell, 1);
}

#define TSM_PAUSES_PER_MICROSECOND 48 /* Roughly. */

struct tsm_waiter {
    struct tsm_bell *bell;
    /* 1 to stop waiting, 0 to go on, or an error. */
    int (*poll)(void *context);
    /* Looks for the dead, whose deaths ring no bell. Called before each sleep and timeout. */
    int (*patrol)(void *context);
    void *context;
    const char *timed_out; /* The message for -ETIMEDOUT. */
    bool passes_on;        /* The bell is rung with tsm_bell_ring_one(). */
    /* Between polls, beyond one. Each poll takes a cache line from a peer who may be busy. */
    unsigned pauses;
    bool sleeps_at_once;  /* The wait is likely to be long. */
    bool is_a_preference; /* A lost wake-up does no harm, so there is no need to nap. */
    /* Optional: how long to yield, which each wait adjusts for the next. 0 at first. */
    int64_t *patience;
    /* What the other side may be busy copying, which makes it worth holding out for longer. */
    uint64_t bytes_under_way;
};

/* A public call's timeout, which reads the clock only if the call has to sleep. */
struct tsm_limit {
    double timeout;
    int64_t deadline; /* 0 until it is needed. */
};

int64_t tsm_limit_deadline(struct tsm_limit *limit);

/* Whether more than `seconds` are left. */
bool tsm_limit_exceeds(struct tsm_limit *limit, double seconds);

/* Spin, then yield, then sleep, until poll() is not 0. Gives 0 or an error with its message. */
int tsm_bell_wait(const struct tsm_waiter *waiter, struct tsm_limit *limit);

int tsm_fail_interrupted(void);
