/*
 * A client and its calls.
 *
 *     client.c      opens and closes a client, and follows its name to a new server
 *     call.c        submits, settles, moves and cancels a call
 *     wait.c        waits for calls
 *     notifier.c    the thread behind tenshm_call_notify()
 *     blocking.c    the functions for one call at a time
 *
 * There is no thread that receives answers. Whichever thread looks at a call next settles it, with
 * the client's mutex held. Waiting threads hold no lock.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "core/error.h"
#include "serve/client/exchange.h"

struct tsm_notifier {
    bool has_thread, should_stop;
    pthread_t thread;
    pthread_cond_t has_calls;
    struct tsm_session *asleep_on;    /* The session on whose home slot the thread sleeps. */
    LIST_HEAD(, tenshm_call) watched; /* The calls that have a descriptor and are not done. */
};

struct tenshm_client {
    pthread_mutex_t mutex;
    LIST_ENTRY(tenshm_client) of_process;
    unsigned references; /* The user has one, and each call one. */
    struct tsm_name name;
    struct tsm_session *session;
    /* The next submit fails for these, to tell its caller what the change of server has lost. */
    uint64_t lost_state; /* The id of the server that had the state, or 0. */
    bool owes_new_interface;
    bool knew_of_loss; /* A call had failed already because the last server went. */
    struct tsm_notifier notifier;

    /* These belong to the one thread that uses blocking.c. */
    struct tenshm_call *sent;
    bool expects_answer, gave_up;
};

struct tenshm_call {
    struct tenshm_client *client;
    /* The slot that has the request now. Its `next` leads to the slots at earlier servers, which
     * stay until the call is closed, because a waiting thread may still be looking at them. */
    struct tsm_held_slot *_Atomic slot;
    unsigned repeats; /* How many killed servers had begun it. */
    bool was_cancelled, was_lost;
    atomic_bool timed_out; /* The latest wait for it did. */
    int fd;                /* The descriptor to notify, or -1. */
    LIST_ENTRY(tenshm_call) watched;

    atomic_bool is_notifying; /* Its descriptor is being written, with the mutex held. */
    atomic_bool is_done;      /* Once this is set, the rest does not change. */
    int code;
    char *message;
    struct tenshm_answer answer;
    struct tenshm_bytes details;
};

/*
 * Make sure that the client's session is with a server that takes calls, or fail with -EOWNERDEAD.
 * The mutex must be held.
 */
int tsm_client_follow(struct tenshm_client *client);

/* Drop a reference and unlock the mutex. The last one frees the client. */
void tsm_client_release_and_unlock(struct tenshm_client *client);

int tsm_call_submit(struct tenshm_client *client, const struct tsm_request *request,
                    struct tenshm_call **out);

/* Note that the caller has been told that this call's server has gone. */
void tsm_call_report_loss(const struct tenshm_call *call);

/* Send a call again that was cancelled. No other thread may know of it. */
void tsm_call_resend(struct tenshm_call *call);

/*
 * Finish the call if its answer has come, or move it if its server has gone. Returns whether it is
 * done. The mutex must be held.
 */
bool tsm_call_settle(struct tenshm_call *call);

static inline struct tsm_held_slot *tsm_call_slot(const struct tenshm_call *call)
{
    /* Pairs with the release in move(); the new slot's fields are then readable. */
    return atomic_load_explicit(&call->slot, memory_order_acquire);
}

static inline bool tsm_call_is_done(const struct tenshm_call *call)
{
    /* Pairs with the release in finish(); the result is then readable. */
    return atomic_load_explicit(&call->is_done, memory_order_acquire);
}

/* Whether the call is done, or tsm_call_settle() has work to do. It needs no mutex. */
static inline bool tsm_call_has_news(const struct tenshm_call *call)
{
    const struct tsm_held_slot *slot = tsm_call_slot(call);
    return tsm_call_is_done(call) || call->is_notifying || slot->epoch != tsm_fork_epoch ||
           tsm_held_slot_is_answered(slot) || tsm_session_has_ended(slot->session);
}

static inline int tsm_call_fail_inherited(void)
{
    return tsm_fail(EINVAL, "the call belongs to the process that forked this one; make a new one");
}

/* As tsm_call_settle(), but it takes the mutex, and only if there is news. */
bool tsm_call_poll(struct tenshm_call *call);

/* Wait until the call is done, and give its result. */
int tsm_call_await(struct tenshm_call *call, int64_t deadline, struct tenshm_answer *out);

/* These need the mutex, except for the last, which waits for the thread. */
void tsm_notifier_forget(struct tenshm_call *call);
void tsm_notifier_signal(struct tenshm_call *call);
void tsm_notifier_reset_in_child(struct tsm_notifier *notifier);
void tsm_notifier_stop(struct tenshm_client *client);

/*
 * When to stop sleeping on one session's slot, in order to look at calls to other servers. The nap
 * grows with the time already waited, so it adds a small part to any call's latency.
 */
static inline int64_t tsm_end_of_nap(int64_t since, int64_t now)
{
    return now + 50 * TSM_MICROSECOND + (now - since) / 32;
}
