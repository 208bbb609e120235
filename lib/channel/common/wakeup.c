#include "channel/common/wakeup.h"

#include <sched.h>

#include "core/error.h"
#include "core/util.h"

#define SPINS (2 * TSM_PAUSES_PER_MICROSECOND)
#define PATIENCE (100 * TSM_MICROSECOND)
#define LEAST_PATIENCE (25 * TSM_MICROSECOND)
#define MOST_PATIENCE (250 * TSM_MICROSECOND)
#define LONGEST_COPY (2 * TSM_MILLISECOND)
/* Far longer than a store stays in flight, and long enough that its timer is seldom the next. */
#define NAP (10 * TSM_MILLISECOND)

void tsm_bell_wake(struct tsm_bell *bell, int count)
{
    uint32_t word = LOAD(bell->word, relaxed);
    /* Releases our data to a sleeper whose raising of the flag comes after this. */
    if ((word & 1) && CAS(bell->word, word, word + 1, release))
        tsm_futex_wake(&bell->word, count, TSM_EVERYONE);
}

int64_t tsm_limit_deadline(struct tsm_limit *limit)
{
    if (!limit->deadline)
        limit->deadline = tsm_deadline(limit->timeout);
    return limit->deadline;
}

bool tsm_limit_exceeds(struct tsm_limit *limit, double seconds)
{
    int64_t deadline = tsm_limit_deadline(limit);
    return deadline == TSM_NEVER || (deadline && tsm_timeout(deadline) > seconds);
}

int tsm_fail_interrupted(void)
{
    return tsm_fail(EINTR, "a signal interrupted the wait");
}

static int spin(const struct tsm_waiter *waiter)
{
    int result = 0;
    for (unsigned spun = 0; spun < SPINS && !result; spun += 1 + waiter->pauses) {
        for (unsigned i = 0; i <= waiter->pauses; i++)
            tsm_relax();
        result = waiter->poll(waiter->context);
    }
    return result;
}

static int64_t patience_of(const struct tsm_waiter *waiter)
{
    return waiter->patience && *waiter->patience ? *waiter->patience : PATIENCE;
}

/* To yield and then sleep all the same is the worst of both, so next time do more or less of it. */
static void learn_from_sleep(const struct tsm_waiter *waiter, int64_t started, int result)
{
    if (waiter->patience)
        *waiter->patience = result > 0 && tsm_now() - started < MOST_PATIENCE
                                ? MOST_PATIENCE
                                : (int64_t)tsm_max(patience_of(waiter) / 2, LEAST_PATIENCE);
}

static int yield_until(const struct tsm_waiter *waiter, int64_t started, int64_t deadline)
{
    int64_t copying = (int64_t)tsm_min(waiter->bytes_under_way / 2, LONGEST_COPY); /* At 2 GB/s. */
    int64_t until = started + patience_of(waiter) + copying, now;
    int result;
    do {
        sched_yield();
        result = waiter->poll(waiter->context);
    } while (!result && (now = tsm_now()) < until && now < deadline);
    return result;
}

static int look_around(const struct tsm_waiter *waiter)
{
    if (waiter->patrol)
        TSM_TRY(waiter->patrol(waiter->context));
    return waiter->poll(waiter->context);
}

static uint32_t raise_flag(struct tsm_bell *bell)
{
    uint32_t word = FETCH(or, bell->word, 1, acquire) | 1; /* Pairs with tsm_bell_wake(). */
    FENCE(seq_cst); /* The flag is visible before we poll again. */
    return word;
}

static int sleep_until(const struct tsm_waiter *waiter, int64_t deadline,
                       struct tsm_blocked_signals *signals)
{
    uint32_t raised = 0;
    int64_t nap_ends = 0; /* By the clock, since a late wake-up can cut a nap short. */
    for (;;) {
        tsm_signals_block(signals);
        uint32_t word = raise_flag(waiter->bell);
        int64_t now = tsm_now();
        int result = look_around(waiter);
        if (result)
            return result;
        if (now >= deadline)
            return -ETIMEDOUT;
        nap_ends = word == raised ? nap_ends : now + NAP;
        raised = word;
        int64_t until = now < nap_ends && !waiter->is_a_preference ? nap_ends : tsm_next_tick(now);
        if (tsm_signals_deliver(signals) < 0 ||
            tsm_futex_wait(&waiter->bell->word, word, TSM_EVERYONE,
                           until < deadline ? until : deadline) < 0)
            return tsm_fail_interrupted();
        if (!waiter->passes_on && (result = waiter->poll(waiter->context)))
            return result;
    }
}

static int await(const struct tsm_waiter *waiter, struct tsm_limit *limit)
{
    if (limit->timeout == 0) {
        int result = look_around(waiter);
        return result ? result : -ETIMEDOUT;
    }
    int result = waiter->sleeps_at_once ? 0 : spin(waiter);
    if (result)
        return result;
    TSM_CLEANUP(tsm_signals_unblock) struct tsm_blocked_signals signals = {0};
    tsm_signals_block(&signals);
    int64_t started = tsm_now();
    if (!waiter->sleeps_at_once &&
        (result = yield_until(waiter, started, tsm_limit_deadline(limit))))
        return result;
    result = sleep_until(waiter, tsm_limit_deadline(limit), &signals);
    learn_from_sleep(waiter, started, result);
    if (result < 0 && result != -ETIMEDOUT && result != -EINTR && waiter->passes_on)
        tsm_bell_ring(waiter->bell); /* What ends our wait ends the others' too. */
    return result;
}

int tsm_bell_wait(const struct tsm_waiter *waiter, struct tsm_limit *limit)
{
    int result = await(waiter, limit);
    if (result == -ETIMEDOUT)
        return tsm_fail(ETIMEDOUT, "%s", waiter->timed_out);
    return result < 0 ? result : 0;
}
