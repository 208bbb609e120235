/* One call at a time: the client itself keeps the call, until the next one is sent. */
#include "core/error.h"
#include "serve/client/client.h"

static bool has_own_call(const struct tenshm_client *client)
{
    return client->sent && tsm_call_slot(client->sent)->epoch == tsm_fork_epoch;
}

/*
 * The last call is closed first, so that the new one takes the same slot. The inputs may lie in the
 * last answer, so that call's session is kept mapped until they have been copied.
 */
static int replace_sent(struct tenshm_client *client, const struct tsm_request *request)
{
    struct tsm_session *kept = client->sent ? tsm_call_slot(client->sent)->session : NULL;
    if (kept) {
        pthread_mutex_lock(&client->mutex);
        kept->references++;
        pthread_mutex_unlock(&client->mutex);
    }
    tenshm_call_close(TSM_TAKE(client->sent));
    int code = tsm_call_submit(client, request, &client->sent);
    if (code == -ESTALE)
        code = tsm_call_submit(client, request, &client->sent);
    if (kept) {
        pthread_mutex_lock(&client->mutex);
        tsm_session_release(kept);
        pthread_mutex_unlock(&client->mutex);
    }
    return code;
}

static int send_request(struct tenshm_client *client, const struct tsm_request *request,
                        int64_t deadline)
{
    /* A request that was sent and never received is still computed, before the next one. */
    if (has_own_call(client) && !client->gave_up && !tsm_call_is_done(client->sent)) {
        int code = tsm_call_await(client->sent, deadline, &(struct tenshm_answer){0});
        if (!tsm_call_is_done(client->sent))
            return code;
    }
    TSM_TRY(replace_sent(client, request));
    client->expects_answer = true;
    client->gave_up = false;
    return 0;
}

static int send_values(struct tenshm_client *client, const struct tenshm_array *inputs,
                       size_t count, int64_t deadline)
{
    struct tsm_request request;
    client->expects_answer = false;
    TSM_TRY(tsm_request_of_values(&request, inputs, count));
    return send_request(client, &request, deadline);
}

int tenshm_client_send(struct tenshm_client *client, const struct tenshm_array *inputs,
                       size_t count, double timeout)
{
    return send_values(client, inputs, count, tsm_deadline(timeout));
}

int tenshm_client_send_range(struct tenshm_client *client, const struct tenshm_dataset *dataset,
                             const char *const *arrays, size_t count, uint64_t first_row,
                             uint64_t rows, double timeout)
{
    struct tsm_request request;
    client->expects_answer = false;
    TSM_TRY(tsm_request_of_range(&request, dataset, arrays, count, first_row, rows));
    return send_request(client, &request, tsm_deadline(timeout));
}

static int receive(struct tenshm_client *client, int64_t deadline, struct tenshm_answer *out)
{
    if (!client->expects_answer || !has_own_call(client))
        return tsm_fail(EINVAL, "this process has sent no request to receive the answer to");
    if (client->sent->was_cancelled)
        tsm_call_resend(client->sent);
    client->gave_up = false;
    int code = tsm_call_await(client->sent, deadline, out);
    client->expects_answer = !tsm_call_is_done(client->sent);
    return code;
}

int tenshm_client_receive(struct tenshm_client *client, double timeout, struct tenshm_answer *out)
{
    return receive(client, tsm_deadline(timeout), out);
}

int tenshm_client_call(struct tenshm_client *client, const struct tenshm_array *inputs,
                       size_t count, double timeout, struct tenshm_answer *out)
{
    int64_t deadline = tsm_deadline(timeout);
    TSM_TRY(send_values(client, inputs, count, deadline));
    int code = receive(client, deadline, out);
    if (code == -ETIMEDOUT && client->expects_answer) {
        TSM_PRESERVE_ERROR;
        tenshm_call_cancel(client->sent);
        client->gave_up = true;
    }
    return code;
}
