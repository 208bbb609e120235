#include "serve/connection.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/segment/member.h"

/* Each probe is a system call that walks the locks of all members. */
enum { PROBES_PER_TICK = 256 };

void tsm_connections_init(struct tsm_connections *connections, struct tsm_segment *segment,
                          struct tsm_server_shared *shared, int device)
{
    connections->regions =
        (struct tsm_region_allocator){.segment = segment,
                                      .device = device,
                                      .end = tsm_round_up(sizeof(*shared), tsm_page_size())};
    connections->shared = shared;
    connections->tail = &connections->first;
}

static int resize_request_region(struct tsm_connections *connections,
                                 struct tsm_connection *connection, uint64_t need)
{
    /* Make the answer region first, so that any later failure has a place for its message. */
    if (!connection->answer.for_engine)
        TSM_TRY(tsm_served_region_replace(&connections->regions, &connection->answer, 0));
    return tsm_served_region_replace(&connections->regions, &connection->request, need);
}

int tsm_connection_declare(struct tsm_connections *connections, struct tsm_connection *connection,
                           const struct tsm_signature *outputs)
{
    uint64_t need = tsm_signature_place(outputs, connection->rows, connection->output_offsets);
    if (!tsm_region_fits(&connection->answer.mapping, need))
        TSM_TRY(tsm_served_region_replace(&connections->regions, &connection->answer, need));
    connection->is_declared = true;
    connection->outputs.count = outputs->count;
    memcpy(connection->outputs.specs, outputs->specs, outputs->count * sizeof(outputs->specs[0]));
    tsm_signature_write(outputs, connection->answer.mapping.base);
    return 0;
}

static void publish_answer(struct tsm_connections *connections, uint32_t slot_index,
                           uint32_t request_serial, int code)
{
    struct tsm_client_slot *slot = &connections->shared->slots[slot_index];
    const struct tsm_connection *connection = connections->by_slot[slot_index];
    slot->code = code;
    if (connection) {
        slot->request = connection->request.mapping.bounds;
        slot->answer = connection->answer.mapping.bounds;
    }
    /* Pairs with the acquire in the client's is_answered(), and publishes the slot and the
     * answer. */
    atomic_store_explicit(&slot->answer_serial, request_serial, memory_order_release);
    connections->to_wake[slot_index / TSM_SLOTS_PER_WORD] |= tsm_client_slot_bit(slot_index);
    connections->any_to_wake = true;
}

static void end_request(struct tsm_connection *connection)
{
    if (connection->source)
        TSM_TAKE(connection->source)->users--;
    free(TSM_TAKE(connection->message));
    connection->code = 0;
    connection->busy = false;
}

void tsm_connection_fail(struct tsm_connection *connection, int code)
{
    if (connection->code < 0)
        return;
    connection->code = code;
    connection->message = strdup(tenshm_error());
}

void tsm_connection_answer(struct tsm_connections *connections, struct tsm_connection *connection,
                           uint64_t version)
{
    struct tsm_client_slot *slot = &connections->shared->slots[connection->slot_index];
    struct tsm_counters *counters = &connections->shared->counters;
    if (connection->code < 0 && connection->answer.for_engine)
        snprintf(connection->answer.mapping.base, TSM_ERROR_SIZE, "%s",
                 connection->message ? connection->message : "the server is out of memory");
    tsm_counter_add(&counters->requests, 1);
    tsm_counter_add(connection->code < 0 ? &counters->failures : &counters->rows,
                    connection->code < 0 ? 1 : connection->rows);
    slot->output_count = (uint32_t)connection->outputs.count;
    slot->version = version;
    publish_answer(connections, connection->slot_index, connection->serial, connection->code);
    end_request(connection);
}

static void free_slot(struct tsm_connections *connections, uint32_t slot_index)
{
    struct tsm_connection *connection = connections->by_slot[slot_index];
    if (connection && connection->busy) {
        /* tsm_connections_check_peers() frees the slot after the request has ended. */
        tsm_connection_fail(connection, tsm_fail(ECANCELED, "the client has left"));
        return;
    }
    if (connection) {
        tsm_served_region_free(&connections->regions, &connection->request);
        tsm_served_region_free(&connections->regions, &connection->answer);
        free(TSM_TAKE(connections->by_slot[slot_index]));
        connections->count--;
    }
    struct tsm_client_slot *slot = &connections->shared->slots[slot_index];
    slot->request = slot->answer = (struct tsm_region_bounds){0};
    atomic_store(&slot->has_left, 0);
    atomic_store(&slot->request_serial, 0);
    atomic_store(&slot->answer_serial, 0);
    /* This comes last, because it lets the next client take the slot. */
    atomic_store(&slot->owner, 0);
}

static struct tsm_connection *add_connection(struct tsm_connections *connections,
                                             uint32_t slot_index)
{
    struct tsm_connection *connection = connections->by_slot[slot_index] =
        calloc(1, sizeof(*connection));
    if (connection) {
        connection->slot_index = slot_index;
        connections->count++;
    }
    return connection;
}

static void read_slot(struct tsm_connections *connections, uint32_t slot_index)
{
    struct tsm_client_slot *slot = &connections->shared->slots[slot_index];
    /* Pairs with the store in the client's release_slot(); it has then finished with its
     * regions. */
    if (atomic_load_explicit(&slot->has_left, memory_order_acquire)) {
        free_slot(connections, slot_index);
        return;
    }
    /* Pairs with the release in the client's submit(); the rest of the request is then readable. */
    uint32_t request_serial = atomic_load_explicit(&slot->request_serial, memory_order_acquire);
    struct tsm_connection *connection = connections->by_slot[slot_index];
    if (connection ? connection->busy || request_serial == connection->serial : request_serial == 0)
        return;
    if (!connection && !(connection = add_connection(connections, slot_index))) {
        publish_answer(connections, slot_index, request_serial, -ENOMEM);
        return;
    }
    connection->serial = request_serial;
    connection->rows = atomic_load_explicit(&slot->rows, memory_order_relaxed);
    uint32_t kind = atomic_load_explicit(&slot->kind, memory_order_relaxed);
    if (kind == TSM_RESIZE) {
        publish_answer(connections, slot_index, request_serial,
                       resize_request_region(connections, connection, connection->rows));
        return;
    }
    int code =
        tsm_connection_read_request(connections, connection, kind,
                                    atomic_load_explicit(&slot->input_count, memory_order_relaxed));
    if (code < 0) {
        tsm_connection_fail(connection, code);
        tsm_connection_answer(connections, connection, 0);
        return;
    }
    connection->busy = true;
    connection->runs_alone = connection->is_declared = false;
    connection->rows_started = 0;
    tsm_connections_enqueue(connections, connections->tail, connection);
}

/*
 * Clients can write this count, so it is clamped. Relaxed order is enough, because a stale value
 * only makes the server see a new slot a little later.
 */
static uint32_t slots_used(const struct tsm_connections *connections)
{
    uint32_t used = atomic_load_explicit(&connections->shared->slots_used, memory_order_relaxed);
    return (uint32_t)tsm_min(used, TENSHM_MAX_CLIENTS);
}

static uint32_t words_used(const struct tsm_connections *connections)
{
    return (slots_used(connections) + TSM_SLOTS_PER_WORD - 1) / TSM_SLOTS_PER_WORD;
}

bool tsm_connections_have_pending(const struct tsm_connections *connections)
{
    /* This is only a hint, so relaxed order is enough. The caller then reads the slots. */
    for (uint32_t word = words_used(connections); word-- > 0;)
        if (atomic_load_explicit(&connections->shared->pending[word], memory_order_relaxed))
            return true;
    return false;
}

void tsm_connections_read_pending(struct tsm_connections *connections)
{
    for (uint32_t word = 0, words = words_used(connections); word < words; word++) {
        _Atomic uint32_t *pending = &connections->shared->pending[word];
        if (!atomic_load_explicit(pending, memory_order_relaxed))
            continue;
        /* Pairs with the release in the client's notify_server(); the slots are then readable. */
        uint32_t bits = atomic_exchange_explicit(pending, 0, memory_order_acquire);
        uint32_t first = word * TSM_SLOTS_PER_WORD;
        /* Each slot is in another core's cache. Prefetch them all, so that the misses overlap. */
        for (uint32_t rest = bits; rest; rest &= rest - 1)
            __builtin_prefetch(&connections->shared->slots[first + (uint32_t)__builtin_ctz(rest)]);
        for (; bits; bits &= bits - 1)
            read_slot(connections, first + (uint32_t)__builtin_ctz(bits));
    }
    tsm_connections_wake(connections);
}

void tsm_connections_wake(struct tsm_connections *connections)
{
    if (!connections->any_to_wake)
        return;
    connections->any_to_wake = false;
    /* Pairs with the fence in the client's sleep_until(). Either we see its bit in `sleepers`, or
     * it sees the answer and does not sleep. */
    atomic_thread_fence(memory_order_seq_cst);
    for (uint32_t word = 0, words = words_used(connections); word < words; word++) {
        _Atomic uint32_t *sleepers = &connections->shared->sleepers[word];
        uint32_t asleep =
            connections->to_wake[word] & atomic_load_explicit(sleepers, memory_order_relaxed);
        connections->to_wake[word] = 0;
        if (asleep) {
            atomic_fetch_and_explicit(sleepers, ~asleep, memory_order_relaxed);
            int64_t started = tsm_now();
            tsm_futex_wake(sleepers, INT_MAX, asleep);
            connections->time_waking += tsm_now() - started;
        }
    }
}

void tsm_connections_wake_all(struct tsm_connections *connections)
{
    memset(connections->to_wake, 0xff, sizeof(connections->to_wake));
    connections->any_to_wake = true;
    tsm_connections_wake(connections);
}

void tsm_connections_check_peers(struct tsm_connections *connections)
{
    uint32_t used = slots_used(connections);
    for (uint32_t step = 0; step < tsm_min(used, PROBES_PER_TICK); step++) {
        uint32_t slot_index = connections->next_to_probe++ % used;
        const struct tsm_client_slot *slot = &connections->shared->slots[slot_index];
        uint64_t owner = atomic_load(&slot->owner);
        if (owner && (atomic_load(&slot->has_left) ||
                      !tsm_member_is_alive(connections->regions.segment, owner)))
            free_slot(connections, slot_index);
    }
    tsm_dataset_cache_evict_unwanted(&connections->datasets);
}

void tsm_connections_close(struct tsm_connections *connections)
{
    /* Clients may still be reading their answers, so the pages stay until the file goes. */
    for (uint32_t slot_index = 0; slot_index < TENSHM_MAX_CLIENTS; slot_index++) {
        struct tsm_connection *connection = TSM_TAKE(connections->by_slot[slot_index]);
        if (!connection)
            continue;
        end_request(connection);
        tsm_served_region_unmap(&connections->regions, &connection->request);
        tsm_served_region_unmap(&connections->regions, &connection->answer);
        free(connection);
    }
    tsm_dataset_cache_evict_idle(&connections->datasets);
}
