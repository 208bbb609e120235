#include "channel/common/wakeup.h"

#include "core/error.h"
#include "core/util.h"

#define BUSY_POLL_PAUSES (2 * TSM_PAUSES_PER_MICROSECOND)
#define DEFAULT_SPIN_NS (100 * TSM_MICROSECOND)
#define MIN_SPIN_NS (25 * TSM_MICROSECOND)
#define MAX_SPIN_NS (250 * TSM_MICROSECOND)
#define LONGEST_COPY (2 * TSM_MILLISECOND)
/*
 * Far longer than a store stays in flight, and long enough that the kernel seldom has to reprogram
 * its timer for it.
 */
#define SHORT_SLEEP (10 * TSM_MILLISECOND)

void tsm_wakeup_sleepers(struct tsm_wakeup *wakeup, int count)
{
    uint32_t word = LOAD(wakeup->word, relaxed);
    /* Releases our data to a sleeper whose raising of the flag comes after this. */
    if ((word & 1) && CAS(wakeup->word, word, word + 1, release))
        tsm_futex_wake(&wakeup->word, count, TSM_EVERYONE);
}

int64_t tsm_time_limit_deadline(struct tsm_time_limit *limit)
{
    if (!limit->deadline)
        limit->deadline = tsm_deadline(limit->timeout);
    return limit->deadline;
}

bool tsm_time_limit_exceeds(struct tsm_time_limit *limit, double seconds)
{
    int64_t deadline = tsm_time_limit_deadline(limit);
    return deadline == TSM_NEVER || (deadline && tsm_timeout(deadline) > seconds);
}

int tsm_fail_interrupted(void)
{
    return tsm_fail(EINTR, "a signal interrupted the wait");
}

static int busy_poll(const struct tsm_waiter *waiter)
{
    int result = 0;
    for (unsigned spun = 0; spun < BUSY_POLL_PAUSES && !result; spun += 1 + waiter->pauses) {
        for (unsigned i = 0; i <= waiter->pauses; i++)
            tsm_relax();
        result = waiter->poll(waiter->context);
    }
    return result;
}

static int64_t spin_ns_of(const struct tsm_waiter *waiter)
{
    return waiter->spin_ns && *waiter->spin_ns ? *waiter->spin_ns : DEFAULT_SPIN_NS;
}

/*
 * Yielding is wasted if we then sleep anyway. So yield for longer next time if that would have been
 * enough, and for less if not.
 */
static void adapt_spin_ns(const struct tsm_waiter *waiter, int64_t started, int result)
{
    if (waiter->spin_ns)
        *waiter->spin_ns = result > 0 && tsm_now() - started < MAX_SPIN_NS
                               ? MAX_SPIN_NS
                               : (int64_t)tsm_max(spin_ns_of(waiter) / 2, MIN_SPIN_NS);
}

static int yield_until(const struct tsm_waiter *waiter, int64_t started, int64_t deadline)
{
    int64_t copying = (int64_t)tsm_min(waiter->bytes_in_flight / 2, LONGEST_COPY); /* At 2 GB/s. */
    int64_t until = started + spin_ns_of(waiter) + copying, now = started;
    int result = 0;
    while (!result && now < until && now < deadline && tsm_yield(&now, TSM_QUICK_YIELD))
        result = waiter->poll(waiter->context);
    return result;
}

static int check_peers_and_poll(const struct tsm_waiter *waiter)
{
    if (waiter->check_peers)
        TSM_TRY(waiter->check_peers(waiter->context));
    return waiter->poll(waiter->context);
}

static uint32_t set_sleeper_flag(struct tsm_wakeup *wakeup)
{
    /* Pairs with the release in tsm_wakeup_sleepers(). */
    uint32_t word = FETCH(or, wakeup->word, 1, acquire) | 1;
    FENCE(seq_cst); /* The flag is visible before we poll again. */
    return word;
}

static int sleep_until(const struct tsm_waiter *waiter, int64_t deadline,
                       struct tsm_blocked_signals *signals)
{
    uint32_t last_word = 0;
    /* The short sleep is measured by the clock, because a late wake-up can interrupt it. */
    int64_t short_sleep_ends = 0;
    for (;;) {
        tsm_signals_block(signals);
        uint32_t word = set_sleeper_flag(waiter->wakeup);
        int64_t now = tsm_now();
        int result = check_peers_and_poll(waiter);
        if (result)
            return result;
        if (now >= deadline)
            return -ETIMEDOUT;
        short_sleep_ends = word == last_word ? short_sleep_ends : now + SHORT_SLEEP;
        last_word = word;
        int64_t until = now < short_sleep_ends && !waiter->may_miss_wakeup ? short_sleep_ends
                                                                           : tsm_next_tick(now);
        if (tsm_signals_deliver(signals) < 0 ||
            tsm_futex_wait(&waiter->wakeup->word, word, TSM_EVERYONE,
                           until < deadline ? until : deadline) < 0)
            return tsm_fail_interrupted();
        if (!waiter->wakes_one && (result = waiter->poll(waiter->context)))
            return result;
    }
}

static int wait_in_stages(const struct tsm_waiter *waiter, struct tsm_time_limit *limit)
{
    if (limit->timeout == 0) {
        int result = check_peers_and_poll(waiter);
        return result ? result : -ETIMEDOUT;
    }
    int result = waiter->sleeps_at_once ? 0 : busy_poll(waiter);
    if (result)
        return result;
    TSM_CLEANUP(tsm_signals_unblock) struct tsm_blocked_signals signals = {0};
    tsm_signals_block(&signals);
    int64_t started = tsm_now();
    if (!waiter->sleeps_at_once &&
        (result = yield_until(waiter, started, tsm_time_limit_deadline(limit))))
        return result;
    result = sleep_until(waiter, tsm_time_limit_deadline(limit), &signals);
    adapt_spin_ns(waiter, started, result);
    if (result < 0 && result != -ETIMEDOUT && result != -EINTR && waiter->wakes_one)
        tsm_wakeup_all(waiter->wakeup); /* What ends our wait ends the others' too. */
    return result;
}

int tsm_wakeup_wait(const struct tsm_waiter *waiter, struct tsm_time_limit *limit)
{
    int result = wait_in_stages(waiter, limit);
    if (result == -ETIMEDOUT)
        return tsm_fail(ETIMEDOUT, "%s", waiter->timeout_message);
    return result < 0 ? result : 0;
}
