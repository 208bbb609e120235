/* Waiting for a dict's lock, inheriting it from the dead, and holding it across calls. */
#include "channel/dict/write.h"

/* A stream is this many writes, each this soon after the last. One that is interrupted rests. */
#define STREAM_WRITES 16
#define STREAM_PERIOD 250 /* In nanoseconds. */
#define STREAM_BACK_OFF TSM_MILLISECOND

struct dict_lock_wait {
    struct tenshm_dict *dict;
    uint64_t dead_owner; /* From whom we have inherited the lock, or 0. */
};

static int poll_lock(void *context)
{
    const struct dict_lock_wait *wait = context;
    struct tenshm_dict *dict = wait->dict;
    return wait->dead_owner || (!LOAD(dict->shared->lock, relaxed) && try_lock(dict, 0));
}

static int inherit_lock_if_owner_died(void *context)
{
    struct dict_lock_wait *wait = context;
    struct tenshm_dict *dict = wait->dict;
    uint64_t owner = LOAD(dict->shared->lock, relaxed);
    if (owner && !tsm_channel_is_alive(&dict->channel, owner) && try_lock(dict, owner))
        wait->dead_owner = owner;
    return 0;
}

/*
 * Each time that the lock changes cores, the entries follow it, at several times the cost of a
 * write. So writers that do nothing else take long turns. One that writes now and then never rests.
 */
static int back_off_after_stream(struct tenshm_dict *dict, struct tsm_time_limit *limit)
{
    int64_t now = tsm_now(), writes = (int64_t)LOAD(dict->turn_writes, relaxed);
    if (writes < STREAM_WRITES || now - LOAD(dict->turn_began, relaxed) > writes * STREAM_PERIOD ||
        !tsm_time_limit_exceeds(limit, 2.0 * STREAM_BACK_OFF / TSM_SECOND))
        return 0;
    _Atomic uint32_t never = 0;
    return tsm_futex_wait(&never, 0, TSM_EVERYONE, now + STREAM_BACK_OFF) < 0
               ? tsm_fail_interrupted()
               : 0;
}

static bool is_locked_by_this_thread(struct tenshm_dict *dict)
{
    /* Pairs with tenshm_dict_lock(), so the thread that we read is not an earlier holder. */
    return LOAD(dict->locking_epoch, acquire) == tsm_fork_epoch &&
           pthread_equal(LOAD(dict->locking_thread, relaxed), pthread_self());
}

static int recover(struct tenshm_dict *dict, uint64_t dead_owner)
{
    int result = tsm_dict_recover(dict);
    if (result < 0) /* Give the lock back to the dead, so that the next writer tries again. */
        STORE(dict->shared->lock, dead_owner, release);
    return result < 0 ? result : DICT_LOCK_TAKEN;
}

int tsm_dict_lock_slowly(struct tenshm_dict *dict, double timeout)
{
    if (is_locked_by_this_thread(dict))
        return DICT_LOCK_NESTED;
    struct dict_lock_wait wait = {dict};
    struct tsm_time_limit limit = {timeout};
    if (!tsm_channel_has_joined(&dict->channel))
        TSM_TRY(tsm_channel_join(&dict->channel));
    TSM_TRY(back_off_after_stream(dict, &limit));
    TSM_TRY(tsm_wakeup_wait(
        &(struct tsm_waiter){.wakeup = &dict->shared->unlocked,
                             .poll = poll_lock,
                             .check_peers = inherit_lock_if_owner_died,
                             .context = &wait,
                             .timeout_message = "another writer has the dict; it may be stopped",
                             .wakes_one = true,
                             .pauses = 4 * TSM_PAUSES_PER_MICROSECOND},
        &limit));
    STORE(dict->turn_writes, 0, relaxed);
    STORE(dict->turn_began, tsm_now(), relaxed);
    return wait.dead_owner ? recover(dict, wait.dead_owner) : DICT_LOCK_TAKEN;
}

int tenshm_dict_lock(struct tenshm_dict *dict, double timeout)
{
    int locked = lock(dict, timeout);
    TSM_TRY(locked);
    dict->lock_depth = locked == DICT_LOCK_NESTED ? dict->lock_depth + 1 : 1;
    STORE(dict->locking_thread, pthread_self(), relaxed);
    STORE(dict->locking_epoch, tsm_fork_epoch, release);
    return 0;
}

void tenshm_dict_unlock(struct tenshm_dict *dict)
{
    if (!is_locked_by_this_thread(dict) || --dict->lock_depth)
        return;
    STORE(dict->locking_epoch, 0, relaxed);
    unlock(dict);
}
