/* A call's life: it is submitted, may move to a successor, ends or is cancelled, and is closed. */
#include <string.h>

#include "core/error.h"
#include "core/fault.h"
#include "serve/client/client.h"

static int report_what_changed(struct tenshm_client *client)
{
    if (client->lost_state) {
        client->lost_state = 0;
        client->knew_of_loss = true;
        return tsm_fail(EOWNERDEAD,
                        "'%s' has a new server, which lacks the state that the old one kept; "
                        "start again from a known state",
                        client->name.text);
    }
    if (client->owes_new_interface) {
        client->owes_new_interface = false;
        return tsm_fail(ESTALE,
                        "'%s' has a new server with another interface; read its description",
                        client->name.text);
    }
    return 0;
}

static int take_slot(struct tenshm_client *client, uint64_t need, struct tsm_held_slot **out)
{
    int code = tsm_client_follow(client);
    if (code == -EOWNERDEAD)
        client->session->loss_was_reported = true;
    TSM_TRY(code);
    TSM_TRY(report_what_changed(client));
    TSM_TRY(tsm_session_take_slot(client->session, need, out));
    client->references++;
    return 0;
}

int tsm_call_submit(struct tenshm_client *client, const struct tsm_request *request,
                    struct tenshm_call **out)
{
    TSM_AUTO_FREE struct tenshm_call *call = malloc(sizeof(*call));
    if (!call)
        return tsm_fail_memory();
    struct tsm_held_slot *slot;
    pthread_mutex_lock(&client->mutex);
    int code = take_slot(client, request->bytes, &slot);
    pthread_mutex_unlock(&client->mutex);
    TSM_TRY(code);

    if ((code = tsm_exchange_write(slot, request)) < 0 || (code = tsm_exchange_admit(slot)) < 0) {
        pthread_mutex_lock(&client->mutex);
        tsm_session_return_slot(slot, false);
        tsm_client_release_and_unlock(client);
        return code;
    }
    tsm_exchange_send(slot);
    *call = (struct tenshm_call){.client = client, .slot = slot, .fd = -1};
    *out = TSM_TAKE(call);
    return 0;
}

int tenshm_client_submit(struct tenshm_client *client, const struct tenshm_array *inputs,
                         size_t count, struct tenshm_call **out)
{
    struct tsm_request request;
    TSM_TRY(tsm_request_of_values(&request, inputs, count));
    return tsm_call_submit(client, &request, out);
}

int tenshm_client_submit_range(struct tenshm_client *client, const struct tenshm_dataset *dataset,
                               const char *const *arrays, size_t count, uint64_t first_row,
                               uint64_t rows, struct tenshm_call **out)
{
    struct tsm_request request;
    TSM_TRY(tsm_request_of_range(&request, dataset, arrays, count, first_row, rows));
    return tsm_call_submit(client, &request, out);
}

/* A failure keeps this thread's error message, for whichever thread asks for the result. */
static void finish(struct tenshm_call *call, int code)
{
    call->code = code;
    if (code < 0)
        call->message = strdup(tenshm_error());
    /* The descriptor may be closed once the call is seen to be done, so it is written first.
     * Whoever is woken by that sees the flag, and waits for the mutex. */
    if (call->fd >= 0) {
        atomic_store(&call->is_notifying, true);
        tsm_notifier_signal(call);
    }
    atomic_store_explicit(&call->is_done, true, memory_order_release);
}

/* Wake the other threads that wait for a call, after a change that the server did not make. */
static void wake_waiters(const struct tsm_held_slot *slot)
{
    struct tsm_session *session = slot->session;
    atomic_thread_fence(memory_order_seq_cst);
    tsm_wake_slot(session->shared, slot->index);
    tsm_wake_slot(session->shared, session->home);
}

static int fail_lost(struct tenshm_call *call, const struct tsm_held_slot *slot)
{
    struct tsm_session *session = slot->session;
    call->was_lost = true;
    return tsm_fail(EOWNERDEAD, "'%s' (pid %d) %s; start it again, and repeat the call",
                    call->client->name.text, session->shared->pid,
                    tsm_server_fate(session->shared));
}

void tsm_call_report_loss(const struct tenshm_call *call)
{
    struct tsm_session *session = tsm_call_slot(call)->session;
    pthread_mutex_lock(&call->client->mutex);
    session->loss_was_reported = true;
    call->client->knew_of_loss |= session != call->client->session;
    if (call->client->lost_state == session->segment.id)
        call->client->lost_state = 0;
    pthread_mutex_unlock(&call->client->mutex);
}

/* Send a call whose server has gone to its successor, if that cannot change the call's result. */
static int move(struct tenshm_call *call, struct tsm_held_slot *old)
{
    struct tenshm_client *client = call->client;
    const struct tsm_server_shared *gone = old->session->shared;
    bool had_begun = !tsm_exchange_cancel(old);
    if (gone->stateful || (had_begun && call->repeats++ >= gone->retries))
        return fail_lost(call, old);
    /* The client's own session may be with a server that has been killed too. */
    tsm_session_probe(client->session, tsm_now(), true);
    if (tsm_client_follow(client) < 0 || !tsm_same_interface(gone, client->session->shared))
        return fail_lost(call, old);

    struct tsm_held_slot *slot;
    TSM_TRY(tsm_session_take_slot(client->session, old->request_bytes, &slot));
    tsm_fault_point("client.moving");
    int code = tsm_exchange_copy(slot, old);
    if (code < 0) {
        tsm_session_return_slot(slot, false);
        return code;
    }
    tsm_exchange_send(slot);
    slot->next = old;
    atomic_store_explicit(&call->slot, slot, memory_order_release);
    return 0;
}

/* The mean and the mean deviation are kept as TCP keeps them for its round trips. */
static void record_latency(const struct tsm_held_slot *slot)
{
    struct tsm_session *session = slot->session;
    uint64_t elapsed = (uint64_t)slot->shared->answered_at - (uint64_t)slot->sent_at;
    int64_t sample = (int64_t)tsm_min(elapsed, TSM_SECOND);
    int64_t latency = atomic_load_explicit(&session->latency, memory_order_relaxed);
    int64_t jitter = atomic_load_explicit(&session->jitter, memory_order_relaxed);
    atomic_store_explicit(&session->latency, latency + (sample - latency) / 8,
                          memory_order_relaxed);
    atomic_store_explicit(&session->jitter, jitter + (llabs(sample - latency) - jitter) / 8,
                          memory_order_relaxed);
}

bool tsm_call_settle(struct tenshm_call *call)
{
    if (tsm_call_is_done(call))
        return true;
    struct tsm_held_slot *slot = tsm_call_slot(call);
    if (slot->epoch != tsm_fork_epoch) {
        finish(call, tsm_call_fail_inherited());
        return true;
    }
    /* Read this first, or an answer that came just before the server's end could be missed. */
    bool has_ended = tsm_session_has_ended(slot->session);
    if (tsm_held_slot_is_answered(slot)) {
        record_latency(slot);
        finish(call, tsm_exchange_read(slot, &call->answer, &call->details));
    } else if (has_ended) {
        int code = move(call, slot);
        if (code < 0)
            finish(call, code);
        wake_waiters(slot);
    }
    return tsm_call_is_done(call);
}

bool tsm_call_poll(struct tenshm_call *call)
{
    if (!tsm_call_has_news(call))
        return false;
    if (tsm_call_is_done(call))
        return true;
    pthread_mutex_lock(&call->client->mutex);
    bool is_done = tsm_call_settle(call);
    pthread_mutex_unlock(&call->client->mutex);
    return is_done;
}

bool tenshm_call_done(struct tenshm_call *call)
{
    if (tsm_call_poll(call))
        return true;
    tsm_session_probe(tsm_call_slot(call)->session, tsm_now(), false);
    return tsm_call_poll(call);
}

struct tenshm_bytes tenshm_call_details(struct tenshm_call *call)
{
    bool is_readable = tsm_call_is_done(call) && tsm_call_slot(call)->epoch == tsm_fork_epoch;
    return is_readable ? call->details : (struct tenshm_bytes){0};
}

static void count_given_up(const struct tenshm_call *call)
{
    struct tsm_counters *counters = &tsm_call_slot(call)->session->shared->counters;
    bool timed_out = atomic_load_explicit(&call->timed_out, memory_order_relaxed);
    atomic_fetch_add_explicit(timed_out ? &counters->timeouts : &counters->cancelled, 1,
                              memory_order_relaxed);
}

bool tenshm_call_cancel(struct tenshm_call *call)
{
    pthread_mutex_lock(&call->client->mutex);
    struct tsm_held_slot *slot = tsm_call_slot(call);
    /* A call that an earlier server had begun may have been computed, so it cannot be cancelled. */
    if (!tsm_call_is_done(call) && slot->epoch == tsm_fork_epoch && call->repeats == 0 &&
        tsm_exchange_cancel(slot)) {
        count_given_up(call);
        call->was_cancelled = true;
        finish(call, tsm_fail(ECANCELED, "the call was cancelled"));
        wake_waiters(slot);
    }
    bool was_cancelled = call->was_cancelled;
    pthread_mutex_unlock(&call->client->mutex);
    return was_cancelled;
}

void tsm_call_resend(struct tenshm_call *call)
{
    free(TSM_TAKE(call->message));
    call->was_cancelled = false;
    atomic_store_explicit(&call->is_done, false, memory_order_relaxed);
    tsm_exchange_send(tsm_call_slot(call));
}

/* Returns whether the server has begun the call, and will go on to write its answer. */
static bool give_up(struct tenshm_call *call)
{
    struct tsm_held_slot *slot = tsm_call_slot(call);
    if (tsm_call_is_done(call) || slot->epoch != tsm_fork_epoch)
        return false;
    bool is_answered = tsm_held_slot_is_answered(slot);
    if (!is_answered || atomic_load_explicit(&call->timed_out, memory_order_relaxed))
        count_given_up(call);
    if (is_answered || tsm_exchange_cancel(slot))
        return false;
    tsm_exchange_abandon(slot);
    return true;
}

void tenshm_call_close(struct tenshm_call *call)
{
    if (!call)
        return;
    struct tenshm_client *client = call->client;
    pthread_mutex_lock(&client->mutex);
    tsm_notifier_forget(call);
    bool is_abandoned = give_up(call);
    for (struct tsm_held_slot *slot = tsm_call_slot(call), *earlier; slot; slot = earlier) {
        earlier = TSM_TAKE(slot->next);
        tsm_session_return_slot(slot, is_abandoned);
    }
    tsm_client_release_and_unlock(client);
    free(call->message);
    free(call);
}
