/*
 * Descriptors for event loops. A futex cannot be polled, so one thread for each client sleeps on
 * its home slot, settles the calls that have a descriptor, and so writes to those descriptors.
 */
#include <sys/eventfd.h>

#include "core/error.h"
#include "core/os/threads.h"
#include "serve/client/client.h"

void tsm_notifier_forget(struct tenshm_call *call)
{
    if (call->fd >= 0)
        LIST_REMOVE(call, watched);
    call->fd = -1;
}

void tsm_notifier_signal(struct tenshm_call *call)
{
    eventfd_write(call->fd, 1);
    tsm_notifier_forget(call);
}

/* The child has no thread, and must not write to descriptors that its parent's loop reads. */
void tsm_notifier_reset_in_child(struct tsm_notifier *notifier)
{
    while (!LIST_EMPTY(&notifier->watched))
        tsm_notifier_forget(LIST_FIRST(&notifier->watched));
    if (notifier->asleep_on)
        tsm_session_release(notifier->asleep_on);
    *notifier = (struct tsm_notifier){.has_calls = PTHREAD_COND_INITIALIZER};
}

/* Settle what can be settled. Returns when to look again, if nothing wakes `session` before. */
static int64_t settle_watched(struct tsm_notifier *notifier, const struct tsm_session *session)
{
    int64_t now = tsm_now(), until = tsm_next_tick(now);
    for (struct tenshm_call *call = LIST_FIRST(&notifier->watched), *next; call; call = next) {
        next = LIST_NEXT(call, watched);
        const struct tsm_held_slot *slot = tsm_call_slot(call);
        tsm_session_probe(slot->session, now, false);
        if (!tsm_call_settle(call) && tsm_call_slot(call)->session != session)
            until = tsm_earlier(until, tsm_end_of_nap(tsm_call_slot(call)->sent_at, now));
    }
    return until;
}

static void watch_once(struct tenshm_client *client)
{
    struct tsm_notifier *notifier = &client->notifier;
    struct tsm_session *session = tsm_call_slot(LIST_FIRST(&notifier->watched))->session;
    session->references++;
    struct tsm_sleep sleep = tsm_sleep_prepare(session->shared, session->home);
    int64_t until = settle_watched(notifier, session);
    if (!LIST_EMPTY(&notifier->watched)) {
        notifier->asleep_on = session;
        pthread_mutex_unlock(&client->mutex);
        tsm_sleep(&sleep, until);
        pthread_mutex_lock(&client->mutex);
        notifier->asleep_on = NULL;
    }
    tsm_session_release(session);
}

static void *watch(void *argument)
{
    struct tenshm_client *client = argument;
    pthread_setname_np(pthread_self(), "tenshm-notify");
    pthread_mutex_lock(&client->mutex);
    while (!client->notifier.should_stop) {
        if (LIST_EMPTY(&client->notifier.watched))
            pthread_cond_wait(&client->notifier.has_calls, &client->mutex);
        else
            watch_once(client);
    }
    pthread_mutex_unlock(&client->mutex);
    return NULL;
}

static void wake_thread(struct tsm_notifier *notifier)
{
    if (notifier->asleep_on)
        tsm_wake_slot(notifier->asleep_on->shared, notifier->asleep_on->home);
    else
        pthread_cond_signal(&notifier->has_calls);
}

void tsm_notifier_stop(struct tenshm_client *client)
{
    struct tsm_notifier *notifier = &client->notifier;
    if (!notifier->has_thread)
        return;
    pthread_mutex_lock(&client->mutex);
    notifier->should_stop = true;
    wake_thread(notifier);
    pthread_mutex_unlock(&client->mutex);
    pthread_join(notifier->thread, NULL);
}

static int start_watching(struct tenshm_call *call, int fd)
{
    struct tsm_notifier *notifier = &call->client->notifier;
    if (tsm_call_settle(call))
        return eventfd_write(fd, 1) < 0 ? tsm_fail_errno("cannot write to the eventfd %d", fd) : 0;
    if (!notifier->has_thread)
        TSM_TRY(tsm_thread_start(&notifier->thread, watch, call->client));
    notifier->has_thread = true;
    call->fd = fd;
    LIST_INSERT_HEAD(&notifier->watched, call, watched);
    /* If the thread sleeps on this call's session, the answer itself will wake it. */
    if (notifier->asleep_on != tsm_call_slot(call)->session)
        wake_thread(notifier);
    return 0;
}

int tenshm_call_notify(struct tenshm_call *call, int fd)
{
    pthread_mutex_lock(&call->client->mutex);
    tsm_notifier_forget(call);
    int code = fd >= 0 ? start_watching(call, fd) : 0;
    pthread_mutex_unlock(&call->client->mutex);
    return code;
}
