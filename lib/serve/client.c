/*
 * The client: connecting to a server, sending requests and waiting for the answers. wire.h
 * describes the protocol.
 */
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
/* Most calls end sooner than this, and so avoid the two system calls that block and unblock
 * signals. */
#define BLOCK_SIGNALS_AFTER (200 * TSM_MICROSECOND)

struct tenshm_client {
    struct tsm_name name;
    struct tsm_segment segment;
    struct tsm_server_shared *shared;
    bool server_died;
    int64_t next_check; /* When to check next that the server is alive. */

    unsigned epoch; /* The fork epoch in which the slot was claimed, or 0. */
    uint32_t slot_index;
    struct tsm_client_slot *slot;
    struct tsm_region request, answer;
    uint32_t request_serial;
    bool expects_answer; /* A call has been sent, and its answer not yet received. */
    uint64_t rows;

    struct tsm_signature inputs, outputs;
    struct tenshm_array arrays[TENSHM_MAX_CALL_ARRAYS];
};

TSM_DEFINE_CLEANUP(struct tenshm_client, tenshm_client_close)

static void notify_server(const struct tenshm_client *client)
{
    /* Pairs with the acquire in tsm_connections_read_pending(), and publishes the slot. */
    atomic_fetch_or_explicit(&client->shared->pending[client->slot_index / TSM_SLOTS_PER_WORD],
                             tsm_client_slot_bit(client->slot_index), memory_order_release);
    tsm_event_notify(&client->shared->work);
}

static void release_slot(struct tenshm_client *client)
{
    tsm_region_unmap(&client->request);
    tsm_region_unmap(&client->answer);
    if (client->epoch == tsm_fork_epoch) {
        /* Pairs with the acquire in the server's read_slot(). */
        atomic_store(&client->slot->has_left, 1);
        notify_server(client);
    }
    client->epoch = 0;
    client->expects_answer = false;
}

static int claim_slot(struct tenshm_client *client)
{
    struct tsm_server_shared *shared = client->shared;
    uint64_t member_id;
    TSM_TRY(tsm_member_join(&client->segment, &shared->header, &member_id));
    for (uint32_t slot_index = 0; slot_index < TENSHM_MAX_CLIENTS; slot_index++) {
        /* Raise the count first, so that the server checks this slot even if we die just after
         * claiming it. */
        uint32_t used = atomic_load(&shared->slots_used);
        while (used <= slot_index &&
               !atomic_compare_exchange_weak(&shared->slots_used, &used, slot_index + 1))
            continue;
        uint64_t no_owner = 0;
        struct tsm_client_slot *slot = &shared->slots[slot_index];
        if (atomic_load(&slot->owner) == 0 &&
            atomic_compare_exchange_strong(&slot->owner, &no_owner, member_id)) {
            client->slot = slot;
            client->slot_index = slot_index;
            client->request_serial = 0;
            client->epoch = tsm_fork_epoch;
            return 0;
        }
    }
    tsm_member_leave(&client->segment, member_id);
    return tsm_fail(EUSERS,
                    "'%s' has its limit of %d clients; close some, or start a second server",
                    client->name.text, TENSHM_MAX_CLIENTS);
}

static void disconnect(struct tenshm_client *client)
{
    release_slot(client);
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
    /* Pairs with the release in publish_answer(); the slot and the answer are then readable. */
    return atomic_load_explicit(&client->slot->answer_serial, memory_order_acquire) ==
           client->request_serial;
}

static int sleep_until(const struct tenshm_client *client, int64_t until)
{
    _Atomic uint32_t *word = &client->shared->sleepers[client->slot_index / TSM_SLOTS_PER_WORD];
    uint32_t bit = tsm_client_slot_bit(client->slot_index);
    uint32_t seen = atomic_fetch_or_explicit(word, bit, memory_order_relaxed) | bit;
    /* Pairs with the fence in tsm_connections_wake(). Either the server sees our bit and wakes us,
     * or we see its answer and do not sleep. */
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

/*
 * Probing the server's lock costs a system call, so it is done only at each tick and before a
 * timeout is reported.
 */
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
    int64_t now = tsm_now(), block_from = now + BLOCK_SIGNALS_AFTER;
    int64_t sleep_from = now + atomic_load_explicit(&client->shared->spin_ns, memory_order_relaxed);
    for (; !is_answered(client); now = tsm_now()) {
        if (now >= block_from)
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

static void submit(struct tenshm_client *client, enum tsm_request_kind kind, size_t count,
                   uint64_t rows)
{
    struct tsm_client_slot *slot = client->slot;
    atomic_store_explicit(&slot->kind, kind, memory_order_relaxed);
    atomic_store_explicit(&slot->input_count, (uint32_t)count, memory_order_relaxed);
    atomic_store_explicit(&slot->rows, rows, memory_order_relaxed);
    /* Pairs with the acquire in the server's read_slot(). The release in notify_server() is not
     * enough, because the server may be reading this slot for an earlier notification. */
    atomic_store_explicit(&slot->request_serial, ++client->request_serial, memory_order_release);
    client->expects_answer = kind != TSM_RESIZE;
    client->rows = rows;
    notify_server(client);
    tsm_fault_point("client.submitted");
}

/* Map the region that the server has assigned to the slot, unless it is mapped already. */
static int remap_if_moved(struct tenshm_client *client, struct tsm_region *region,
                          struct tsm_region_bounds bounds)
{
    if (bounds.offset == region->bounds.offset)
        return 0;
    tsm_region_unmap(region);
    TSM_TRY(tsm_segment_map(&client->segment, bounds.offset, bounds.size, true,
                            (void **)&region->base));
    region->bounds = bounds;
    return 0;
}

static int resize_request(struct tenshm_client *client, uint64_t need, int64_t deadline)
{
    submit(client, TSM_RESIZE, 0, need);
    TSM_TRY(await_answer(client, deadline));
    int code = client->slot->code;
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
    TSM_TRY(remap_if_moved(client, &client->request, client->slot->request));
    return need <= client->request.bounds.size ? 0 : tsm_segment_damaged(&client->segment);
}

static int reconnect(struct tenshm_client *client)
{
    int code = connect_to_live_server(client, 0);
    if (code == -ENOENT)
        return tsm_fail(EOWNERDEAD, "'%s' has died, and no new server has its name; start one",
                        client->name.text);
    return code;
}

/*
 * Make sure that the client has a slot with no request in flight, and a request region of at least
 * `need` bytes.
 */
static int prepare_to_send(struct tenshm_client *client, uint64_t need, int64_t deadline)
{
    if (client->server_died)
        TSM_TRY(reconnect(client));
    if (client->epoch != tsm_fork_epoch) {
        release_slot(client);
        TSM_TRY(claim_slot(client));
    }
    /* The server, or its GPU, may still be reading an abandoned request. */
    client->expects_answer = false;
    TSM_TRY(await_answer(client, deadline));
    TSM_TRY(remap_if_moved(client, &client->request, client->slot->request));
    return tsm_region_fits(&client->request, need) ? 0 : resize_request(client, need, deadline);
}

/*
 * A GPU is slow to read data that is still in a core's cache, so large arrays for a GPU are written
 * with non-temporal stores, which bypass the cache.
 */
static void copy_rows(const struct tenshm_client *client, char *to, const char *from, size_t size)
{
    size_t done = 0;
#ifdef __SSE2__
    if (size >= STREAMING_BYTES && client->shared->on_gpu) {
        for (; size - done >= sizeof(__m128i); done += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + done),
                             _mm_loadu_si128((const __m128i *)(from + done)));
        _mm_sfence(); /* A release does not order non-temporal stores. */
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
                            client->inputs.specs[i].name);
    uint64_t need = tsm_signature_place(&client->inputs, rows, offsets);
    if (need == UINT64_MAX)
        return tsm_fail(EINVAL, "the request's shapes are impossibly large");

    TSM_TRY(prepare_to_send(client, need, deadline));
    tsm_signature_write(&client->inputs, client->request.base);
    for (size_t i = 0; i < count; i++)
        if (inputs[i].data)
            copy_rows(client, client->request.base + offsets[i], inputs[i].data,
                      rows * client->inputs.row_bytes[i]);
    submit(client, TSM_BY_VALUE, count, rows);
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
    TSM_TRY(prepare_to_send(client, sizeof(struct tsm_range_request), tsm_deadline(timeout)));

    struct tsm_range_request *range = (struct tsm_range_request *)client->request.base;
    const struct tsm_name *name = &dataset->segment.name;
    range->id = dataset->segment.id;
    range->first_row = first_row;
    /* The name includes the dataset's namespace, which may differ from the server's. */
    char *colon = stpcpy(range->dataset, name->ns);
    *colon = ':';
    stpcpy(colon + 1, tsm_name_local(name));
    for (size_t i = 0; i < count; i++)
        stpcpy(range->arrays[i], arrays[i]);
    submit(client, TSM_BY_RANGE, count, rows);
    return 0;
}

static int read_answer(struct tenshm_client *client, struct tenshm_answer *out)
{
    const struct tsm_client_slot *slot = client->slot;
    TSM_TRY(remap_if_moved(client, &client->answer, slot->answer));
    char *region = client->answer.base;
    if (!region)
        return tsm_segment_damaged(&client->segment);
    if (slot->code < 0)
        return tsm_fail(-slot->code, "%.*s", TSM_ERROR_SIZE, region);

    uint64_t offsets[TENSHM_MAX_CALL_ARRAYS];
    TSM_TRY(tsm_signature_read(&client->outputs, region, slot->output_count));
    if (tsm_signature_place(&client->outputs, client->rows, offsets) > client->answer.bounds.size)
        return tsm_segment_damaged(&client->segment);
    for (size_t i = 0; i < client->outputs.count; i++) {
        tsm_array_from_spec(&client->outputs.specs[i], client->rows, &client->arrays[i]);
        client->arrays[i].data = region + offsets[i];
    }
    *out = (struct tenshm_answer){client->arrays, client->outputs.count, slot->version};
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
