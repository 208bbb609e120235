/*
 * Sleeping and waking, at the cost of one load for a waker who finds nobody asleep.
 *
 * A waker stores its data and then reads the wakeup's word, with no fence between. So it can miss a
 * sleeper who arrives while that store is still in flight, and who misses the store in turn. The
 * sleeper makes up for this: its first sleep after setting the flag is short, and it polls again
 * before it sleeps for long.
 */
#pragma once

#include "channel/common/atomics.h"
#include "core/os/wait.h"

/* All zeros is ready for use. tests/models/wakeup.pml checks that no wake-up is lost. */
struct tsm_wakeup {
    _Atomic uint32_t word; /* Bit 0 is set while someone may be asleep. A waker adds 1. */
};

TSM_HOT bool tsm_wakeup_has_sleepers(struct tsm_wakeup *wakeup)
{
    atomic_signal_fence(memory_order_seq_cst); /* The compiler must not read it early. */
    return UNLIKELY(LOAD(wakeup->word, relaxed) & 1);
}

void tsm_wakeup_sleepers(struct tsm_wakeup *wakeup, int count);

TSM_HOT void tsm_wakeup_all(struct tsm_wakeup *wakeup)
{
    if (tsm_wakeup_has_sleepers(wakeup))
        tsm_wakeup_sleepers(wakeup, INT32_MAX);
}

/*
 * Wake one sleeper. That one sets the flag again for the others, and must wake the next if it
 * leaves work for them. If it is killed or stopped first, they wake at the next tick.
 *
 * A sleeper that finds work returns at once, without the short sleep that covers a store in flight.
 * So a store that adds work must be seq_cst. An unlock need not be, because nobody can find the
 * lock free before that store lands.
 */
TSM_HOT void tsm_wakeup_one(struct tsm_wakeup *wakeup)
{
    if (UNLIKELY(LOAD(wakeup->word, seq_cst) & 1)) /* Pairs with the fence in set_sleeper_flag(). */
        tsm_wakeup_sleepers(wakeup, 1);
}

#define TSM_PAUSES_PER_MICROSECOND 48 /* Roughly. */

struct tsm_waiter {
    struct tsm_wakeup *wakeup;
    /* 1 to stop waiting, 0 to go on, or an error. */
    int (*poll)(void *context);
    /* Checks for dead peers, since a death wakes nobody. Called before each sleep and timeout. */
    int (*check_peers)(void *context);
    void *context;
    const char *timeout_message; /* The message for -ETIMEDOUT. */
    bool wakes_one;              /* Its wakers use tsm_wakeup_one(). */
    /* Extra pauses between polls, since each poll takes a cache line from a busy peer. */
    unsigned pauses;
    bool sleeps_at_once;  /* The wait is likely to be long. */
    bool may_miss_wakeup; /* A lost wake-up does no harm, so skip the short sleep. */
    /* Optional: how long to yield, which each wait adjusts for the next. 0 at first. */
    int64_t *spin_ns;
    /* The bytes that the peer may be copying now. The more there are, the longer we yield. */
    uint64_t bytes_in_flight;
};

/* A public call's timeout, which reads the clock only if the call has to sleep. */
struct tsm_time_limit {
    double timeout;
    int64_t deadline; /* 0 until it is needed. */
};

int64_t tsm_time_limit_deadline(struct tsm_time_limit *limit);

/* Whether more than `seconds` are left. */
bool tsm_time_limit_exceeds(struct tsm_time_limit *limit, double seconds);

/* Spin, then yield, then sleep, until poll() is not 0. Gives 0 or an error with its message. */
int tsm_wakeup_wait(const struct tsm_waiter *waiter, struct tsm_time_limit *limit);

int tsm_fail_interrupted(void);
