/*
 * The server's state for each client: noticing its requests, queueing them, publishing the answers,
 * and freeing its slot when it leaves or dies.
 */
#pragma once

#include "serve/dataset-cache.h"
#include "serve/regions.h"

/* One client, and its request while it has one. This is private to the server. */
struct tsm_connection {
    struct tsm_connection *next; /* The next request in the queue. */
    uint32_t slot_index;
    uint32_t serial;  /* The latest `request_serial` that was read. */
    bool busy;        /* It has a request that is not answered yet. */
    bool runs_alone;  /* The request was in a batch that failed. */
    bool is_declared; /* The answer region is laid out for the outputs. */
    uint64_t rows, rows_started;
    unsigned batches_running;
    int code; /* The request's first failure, which `message` describes. */
    char *message;
    struct tsm_cached_dataset *source; /* The dataset that a TSM_BY_RANGE request reads. */
    struct tsm_served_region request, answer;
    const char *input_rows[TENSHM_MAX_CALL_ARRAYS];
    uint64_t output_offsets[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_signature inputs, outputs;
};

/* All of a server's connections, and the queue of their requests. */
struct tsm_connections {
    struct tsm_server_shared *shared;
    struct tsm_region_allocator regions;
    /* The queue of requests that have rows still to start, oldest first. */
    struct tsm_connection *first, **tail;
    uint32_t to_wake[TSM_SLOT_WORDS];
    bool any_to_wake;
    int64_t time_waking; /* The total time spent waking clients. */
    uint32_t count;      /* The number of connections in `by_slot`. */
    uint32_t next_to_probe;
    struct tsm_dataset_cache datasets;
    struct tsm_connection *by_slot[TENSHM_MAX_CLIENTS];
};

void tsm_connections_init(struct tsm_connections *connections, struct tsm_segment *segment,
                          struct tsm_server_shared *shared, int device);

/*
 * Insert a request at `link`, which is `&first`, `tail`, or the address of the `next` of a queued
 * connection.
 */
static inline void tsm_connections_enqueue(struct tsm_connections *connections,
                                           struct tsm_connection **link,
                                           struct tsm_connection *connection)
{
    connection->next = *link;
    *link = connection;
    if (!connection->next)
        connections->tail = &connection->next;
}

static inline struct tsm_connection *tsm_connections_dequeue(struct tsm_connections *connections,
                                                             struct tsm_connection **link)
{
    struct tsm_connection *connection = *link;
    *link = connection->next;
    if (!*link)
        connections->tail = link;
    return connection;
}

/* Whether any client has changed its slot since tsm_connections_read_pending() last ran. */
bool tsm_connections_have_pending(const struct tsm_connections *connections);

/*
 * Read each slot that has changed: queue new requests, resize regions, and free the slots of
 * clients that have left.
 */
void tsm_connections_read_pending(struct tsm_connections *connections);

/* Check a new request of `count` arrays, and set `inputs` and `input_rows`. See request.c. */
int tsm_connection_read_request(struct tsm_connections *connections,
                                struct tsm_connection *connection, uint32_t kind, size_t count);

/* Make the answer region large enough for these outputs, and write their specs into it. */
int tsm_connection_declare(struct tsm_connections *connections, struct tsm_connection *connection,
                           const struct tsm_signature *outputs);

/* Fail the request with this thread's error message, unless it has failed already. */
void tsm_connection_fail(struct tsm_connection *connection, int code);

/* Answer a request that is neither queued nor running. Then call tsm_connections_wake(). */
void tsm_connection_answer(struct tsm_connections *connections, struct tsm_connection *connection,
                           uint64_t version);

/* Wake the clients that were answered and are asleep, or every client. */
void tsm_connections_wake(struct tsm_connections *connections);
void tsm_connections_wake_all(struct tsm_connections *connections);

/* Free the slots of dead clients, and the datasets that nobody wants. Call it at each tick. */
void tsm_connections_check_peers(struct tsm_connections *connections);

/* Unmap everything. No batch may be running. */
void tsm_connections_close(struct tsm_connections *connections);

/*
 * Add to a counter that only one thread writes, and that therefore needs no locked instruction.
 * Relaxed order is enough, because the counters are only statistics.
 */
static inline void tsm_counter_add(_Atomic uint64_t *counter, uint64_t more)
{
    uint64_t value = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_store_explicit(counter, value + more, memory_order_relaxed);
}
