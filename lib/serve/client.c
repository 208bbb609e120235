#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/error.h"
#include "core/fault.h"
#include "core/segment/member.h"
#include "data/dataset/dataset.h"
#include "serve/wire.h"

#define STREAMING_BYTES (256 * 1024)
/* Most calls end this soon, and are spared the two system calls that hold signals back. */
#define INSTANT (200 * TSM_MICROSECOND)

struct tenshm_client {
    struct tsm_name name;
    struct tsm_segment segment;
    struct tsm_server_shared *shared;
    bool server_died;
    int64_t next_check; /* Of the server's life. */

    unsigned epoch; /* The fork epoch in which the seat was taken, or 0. */
    uint32_t seat_number;
    struct tsm_seat *seat;
    struct tsm_region request, answer;
    uint32_t asked;
    bool expects_answer; /* The latest thing asked is a call that has not been received. */
    uint64_t rows;

    struct tsm_signature inputs, outputs;
    struct tenshm_array arrays[TENSHM_MAX_CALL_ARRAYS];
};

TSM_DEFINE_CLEANUP(struct tenshm_client, tenshm_client_close)

static void ring_bell(const struct tenshm_client *client)
{
    /* Pairs with the exchange in tsm_guests_listen(); the seat and the request are then readable.
     */
    atomic_fetch_or_explicit(&client->shared->bells[client->seat_number / TSM_SEATS_PER_WORD],
                             tsm_seat_bit(client->seat_number), memory_order_release);
    tsm_event_notify(&client->shared->work);
}

static void leave_seat(struct tenshm_client *client)
{
    tsm_region_unmap(&client->request);
    tsm_region_unmap(&client->answer);
    if (client->epoch == tsm_fork_epoch) {
        atomic_store(&client->seat->left, 1);
        ring_bell(client);
    }
    client->epoch = 0;
    client->expects_answer = false;
}

static int take_seat(struct tenshm_client *client)
{
    struct tsm_server_shared *shared = client->shared;
    uint64_t ticket;
    TSM_TRY(tsm_member_join(&client->segment, &shared->header, &ticket));
    for (uint32_t number = 0; number < TENSHM_MAX_CLIENTS; number++) {
        /* Raised first, so that the server looks at this seat even if we die on taking it. */
        uint32_t used = atomic_load(&shared->seats_used);
        while (used <= number &&
               !atomic_compare_exchange_weak(&shared->seats_used, &used, number + 1))
            continue;
        uint64_t nobody = 0;
        struct tsm_seat *seat = &shared->seats[number];
        if (atomic_load(&seat->owner) == 0 &&
            atomic_compare_exchange_strong(&seat->owner, &nobody, ticket)) {
            client->seat = seat;
            client->seat_number = number;
            client->asked = 0;
            client->epoch = tsm_fork_epoch;
            return 0;
        }
    }
    tsm_member_leave(&client->segment, ticket);
    return tsm_fail(EUSERS,
                    "'%s' has its limit of %d clients; close some, or start a second server",
                    client->name.text, TENSHM_MAX_CLIENTS);
}

static void disconnect(struct tenshm_client *client)
{
    leave_seat(client);
    tsm_server_detach(&client->segment, &client->shared);
}

/* A dead server's segment keeps its name for as long as its clients hold it. */
static int connect_to_live_server(struct tenshm_client *client, int64_t deadline)
{
    for (int64_t started = tsm_now();;) {
        disconnect(client);
        TSM_TRY(tsm_server_attach(&client->name, deadline, &client->segment, &client->shared));
        client->server_died = !tsm_server_is_alive(&client->segment, client->shared);
        if (!client->server_died)
            return 0;
        int code = tsm_back_off(started, deadline);
        if (code < 0)
            return tsm_fail(code == -EINTR ? EINTR : ENOENT, "'%s' has died; start it again",
                            client->name.text);
    }
}

int tenshm_client_open(const char *name, double timeout, struct tenshm_client **out)
{
    if (!name)
        return tsm_fail(EINVAL, "no name was given");
    TSM_CLEANUP(tenshm_client_close_pointer)
    struct tenshm_client *client = calloc(1, sizeof(*client));
    if (!client)
        return tsm_fail_memory();
    TSM_TRY(tsm_server_name(name, &client->name));
    TSM_TRY(connect_to_live_server(client, tsm_deadline(timeout)));
    *out = TSM_TAKE(client);
    return 0;
}

void tenshm_client_close(struct tenshm_client *client)
{
    if (client)
        disconnect(client);
    free(client);
}

const char *tenshm_client_description(const struct tenshm_client *client)
{
    const struct tsm_server_shared *shared = client->shared;
    return shared && !shared->description[TENSHM_MAX_DESCRIPTION] ? shared->description : "";
}

uint64_t tenshm_client_server_id(const struct tenshm_client *client)
{
    return client->segment.id;
}

static bool is_answered(const struct tenshm_client *client)
{
    /* Pairs with the store in tsm_guest_answer(); the seat and the answer are then readable. */
    return atomic_load_explicit(&client->seat->answered, memory_order_acquire) == client->asked;
}

static int sleep_until(const struct tenshm_client *client, int64_t until)
{
    _Atomic uint32_t *word = &client->shared->sleepers[client->seat_number / TSM_SEATS_PER_WORD];
    uint32_t bit = tsm_seat_bit(client->seat_number);
    uint32_t seen = atomic_fetch_or_explicit(word, bit, memory_order_relaxed) | bit;
    /* Pairs with the fence in tsm_guests_wake(): it sees our bit, or we see what it has stored. */
    atomic_thread_fence(memory_order_seq_cst);
    if (is_answered(client) || atomic_load_explicit(&client->shared->closed, memory_order_relaxed))
        return 0;
    return tsm_futex_wait(word, seen, bit, until);
}

static int fail_dead(struct tenshm_client *client)
{
    client->server_died = true;
    client->expects_answer = false;
    return tsm_fail(EOWNERDEAD, "'%s' (pid %d) %s; start it again, and repeat the call",
                    client->name.text, client->shared->pid,
                    atomic_load(&client->shared->closed) ? "has stopped serving" : "has died");
}

/* Probing costs a system call, so it is done at ticks, and before a timeout is reported. */
static bool server_is_gone(struct tenshm_client *client, int64_t now, int64_t deadline)
{
    if (now < client->next_check && now < deadline)
        return atomic_load_explicit(&client->shared->closed, memory_order_relaxed);
    client->next_check = tsm_next_tick(now);
    return !tsm_server_is_alive(&client->segment, client->shared);
}

static int await_answer(struct tenshm_client *client, int64_t deadline)
{
    if (is_answered(client))
        return 0;
    TSM_CLEANUP(tsm_signals_unblock) struct tsm_blocked_signals signals = {0};
    int64_t now = tsm_now(), hold_from = now + INSTANT;
    int64_t sleep_from =
        now + atomic_load_explicit(&client->shared->patience, memory_order_relaxed);
    for (; !is_answered(client); now = tsm_now()) {
        if (now >= hold_from)
            tsm_signals_block(&signals);
        if (server_is_gone(client, now, deadline))
            return is_answered(client) ? 0 : fail_dead(client);
        if (now >= deadline)
            return tsm_fail(ETIMEDOUT,
                            "'%s' (pid %d) is alive but did not answer in time; it may be "
                            "busy or stopped",
                            client->name.text, client->shared->pid);
        if (now < sleep_from)
            sched_yield();
        else if (tsm_signals_deliver(&signals) < 0 ||
                 sleep_until(client,
                             deadline < client->next_check ? deadline : client->next_check) < 0)
            return tsm_fail(EINTR, "interrupted while waiting for '%s'", client->name.text);
    }
    return 0;
}

static void ask(struct tenshm_client *client, enum tsm_verb verb, size_t count, uint64_t rows)
{
    struct tsm_seat *seat = client->seat;
    atomic_store_explicit(&seat->verb, verb, memory_order_relaxed);
    atomic_store_explicit(&seat->input_count, (uint32_t)count, memory_order_relaxed);
    atomic_store_explicit(&seat->rows, rows, memory_order_relaxed);
    /* Pairs with the load in hear(), for a server that comes by an earlier ring of the bell. */
    atomic_store_explicit(&seat->asked, ++client->asked, memory_order_release);
    client->expects_answer = verb != TSM_RESIZE;
    client->rows = rows;
    ring_bell(client);
    tsm_fault_point("client.asked");
}

/* Map the region that the server has given the seat, if it is a new one. */
static int follow(struct tenshm_client *client, struct tsm_region *region, struct tsm_extent extent)
{
    if (extent.offset == region->extent.offset)
        return 0;
    tsm_region_unmap(region);
    TSM_TRY(tsm_segment_map(&client->segment, extent.offset, extent.size, true,
                            (void **)&region->base));
    region->extent = extent;
    return 0;
}

static int resize_request(struct tenshm_client *client, uint64_t need, int64_t deadline)
{
    ask(client, TSM_RESIZE, 0, need);
    TSM_TRY(await_answer(client, deadline));
    int code = client->seat->code;
    if (code == -ENOSPC)
        return tsm_fail(ENOSPC,
                        "'%s' cannot get %" PRIu64 " bytes of " TSM_SHM_DIR " for this request; "
                        "send fewer rows a call, or enlarge it (`docker run --shm-size`)",
                        client->name.text, need);
    if (code < 0) {
        errno = -code;
        return tsm_fail_errno("'%s' cannot make a buffer of %" PRIu64 " bytes for this request",
                              client->name.text, need);
    }
    TSM_TRY(follow(client, &client->request, client->seat->request));
    return need <= client->request.extent.size ? 0 : tsm_segment_damaged(&client->segment);
}

static int reconnect(struct tenshm_client *client)
{
    int code = connect_to_live_server(client, 0);
    if (code == -ENOENT)
        return tsm_fail(EOWNERDEAD, "'%s' has died, and no new server has its name; start one",
                        client->name.text);
    return code;
}

/* Get a seat with nothing outstanding, and a request region of `need` bytes. */
static int prepare(struct tenshm_client *client, uint64_t need, int64_t deadline)
{
    if (client->server_died)
        TSM_TRY(reconnect(client));
    if (client->epoch != tsm_fork_epoch) {
        leave_seat(client);
        TSM_TRY(take_seat(client));
    }
    /* The server, or its GPU, may still be reading an abandoned request. */
    client->expects_answer = false;
    TSM_TRY(await_answer(client, deadline));
    TSM_TRY(follow(client, &client->request, client->seat->request));
    return tsm_region_suits(&client->request, need) ? 0 : resize_request(client, need, deadline);
}

/* A GPU reads slowly what is still in a core's cache, so large arrays are written past it. */
static void copy_rows(const struct tenshm_client *client, char *to, const char *from, size_t size)
{
    size_t done = 0;
#ifdef __SSE2__
    if (size >= STREAMING_BYTES && client->shared->on_gpu) {
        for (; size - done >= sizeof(__m128i); done += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + done),
                             _mm_loadu_si128((const __m128i *)(from + done)));
        _mm_sfence(); /* A release does not order such stores. */
    }
#else
    (void)client;
#endif
    memcpy(to + done, from + done, size - done);
}

static int send_values(struct tenshm_client *client, const struct tenshm_array *inputs,
                       size_t count, int64_t deadline)
{
    client->expects_answer = false;
    uint64_t rows = count ? inputs[0].shape[0] : 0;
    uint64_t offsets[TENSHM_MAX_CALL_ARRAYS];
    TSM_TRY(tsm_signature_of(&client->inputs, inputs, count, rows));
    for (size_t i = 0; i < count; i++)
        if (inputs[i].device != TENSHM_HOST ||
            (!inputs[i].data && rows && client->inputs.row_bytes[i]))
            return tsm_fail(EINVAL, "array '%s' must have data on the host",
                            client->inputs.forms[i].name);
    uint64_t need = tsm_signature_place(&client->inputs, rows, offsets);
    if (need == UINT64_MAX)
        return tsm_fail(EINVAL, "the request's shapes are impossibly large");

    TSM_TRY(prepare(client, need, deadline));
    tsm_signature_write(&client->inputs, client->request.base);
    for (size_t i = 0; i < count; i++)
        if (inputs[i].data)
            copy_rows(client, client->request.base + offsets[i], inputs[i].data,
                      rows * client->inputs.row_bytes[i]);
    ask(client, TSM_BY_VALUE, count, rows);
    return 0;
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
    client->expects_answer = false;
    TSM_TRY(tsm_check_array_count(count));
    for (size_t i = 0; i < count; i++)
        TSM_TRY(tsm_check_array_name(arrays[i]));
    TSM_TRY(prepare(client, sizeof(struct tsm_range), tsm_deadline(timeout)));

    struct tsm_range *range = (struct tsm_range *)client->request.base;
    const struct tsm_name *name = &dataset->segment.name;
    range->id = dataset->segment.id;
    range->first_row = first_row;
    /* With its namespace, which need not be the server's. */
    char *colon = stpcpy(range->dataset, name->ns);
    *colon = ':';
    stpcpy(colon + 1, tsm_name_local(name));
    for (size_t i = 0; i < count; i++)
        stpcpy(range->arrays[i], arrays[i]);
    ask(client, TSM_BY_RANGE, count, rows);
    return 0;
}

static int read_answer(struct tenshm_client *client, struct tenshm_answer *out)
{
    const struct tsm_seat *seat = client->seat;
    TSM_TRY(follow(client, &client->answer, seat->answer));
    char *region = client->answer.base;
    if (!region)
        return tsm_segment_damaged(&client->segment);
    if (seat->code < 0)
        return tsm_fail(-seat->code, "%.*s", TSM_ERROR_SIZE, region);

    uint64_t offsets[TENSHM_MAX_CALL_ARRAYS];
    TSM_TRY(tsm_signature_read(&client->outputs, region, seat->output_count));
    if (tsm_signature_place(&client->outputs, client->rows, offsets) > client->answer.extent.size)
        return tsm_segment_damaged(&client->segment);
    for (size_t i = 0; i < client->outputs.count; i++) {
        tsm_form_to_array(&client->outputs.forms[i], client->rows, &client->arrays[i]);
        client->arrays[i].data = region + offsets[i];
    }
    *out = (struct tenshm_answer){client->arrays, client->outputs.count, seat->version};
    return 0;
}

static int receive(struct tenshm_client *client, int64_t deadline, struct tenshm_answer *out)
{
    if (!client->expects_answer || client->epoch != tsm_fork_epoch)
        return tsm_fail(EINVAL, "this process has sent no request to receive the answer to");
    TSM_TRY(await_answer(client, deadline));
    client->expects_answer = false;
    return read_answer(client, out);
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
    return receive(client, deadline, out);
}
