/* The server's side of the seats: reading requests, owning the regions, and giving answers. */
#pragma once

#include "serve/dataset-cache.h"
#include "serve/wire.h"

struct tsm_served_region {
    struct tsm_region mapping;
    char *for_engine; /* The same memory, as the engine's device addresses it. */
};

/* A client, and its request while it has one. None of this is shared. */
struct tsm_guest {
    struct tsm_guest *next; /* In the queue. */
    uint32_t seat;
    uint32_t heard;   /* The latest `asked` that was read. */
    bool busy;        /* It has a request that is not answered yet. */
    bool goes_alone;  /* A batch that it was in has failed. */
    bool is_declared; /* Its answer has a place and forms. */
    uint64_t rows, rows_started;
    unsigned batches_running;
    int code; /* Of the request's first failure, with its message. */
    char *message;
    struct tsm_source *source;
    struct tsm_served_region request, answer;
    const char *input_rows[TENSHM_MAX_CALL_ARRAYS];
    uint64_t output_offsets[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_signature inputs, outputs;
};

struct tsm_guests {
    struct tsm_segment *segment;
    struct tsm_server_shared *shared;
    int device;
    uint64_t end;                    /* Of the file. Offsets are never used twice. */
    struct tsm_guest *first, **tail; /* Requests with rows still to start, oldest first. */
    uint32_t to_wake[TSM_SEAT_WORDS];
    bool any_to_wake;
    int64_t time_waking;
    uint32_t count; /* Of the guests in `by_seat`. */
    uint32_t next_to_probe;
    struct tsm_sources sources;
    struct tsm_guest *by_seat[TENSHM_MAX_CLIENTS];
};

void tsm_guests_init(struct tsm_guests *guests, struct tsm_segment *segment,
                     struct tsm_server_shared *shared, int device);

/* `link` is `&first`, `tail`, or the `next` of a guest in the queue. */
static inline void tsm_guests_enqueue(struct tsm_guests *guests, struct tsm_guest **link,
                                      struct tsm_guest *guest)
{
    guest->next = *link;
    *link = guest;
    if (!guest->next)
        guests->tail = &guest->next;
}

static inline struct tsm_guest *tsm_guests_dequeue(struct tsm_guests *guests,
                                                   struct tsm_guest **link)
{
    struct tsm_guest *guest = *link;
    *link = guest->next;
    if (!*link)
        guests->tail = link;
    return guest;
}

/* Whether a bell has rung. */
bool tsm_guests_are_calling(const struct tsm_guests *guests);

/* Queue the new requests, and deal with all else that the bells announce. */
void tsm_guests_listen(struct tsm_guests *guests);

/* Give the guest's answer a place, and its outputs their forms. */
int tsm_guest_declare(struct tsm_guests *guests, struct tsm_guest *guest,
                      const struct tsm_signature *outputs);

/* Record a failure of the guest's request, with this thread's message. */
void tsm_guest_fail(struct tsm_guest *guest, int code);

/* End the guest's request, which is in no queue or batch. Follow up with tsm_guests_wake(). */
void tsm_guest_answer(struct tsm_guests *guests, struct tsm_guest *guest, uint64_t version);

/* Wake the clients that were answered and are asleep, or every client. */
void tsm_guests_wake(struct tsm_guests *guests);
void tsm_guests_wake_all(struct tsm_guests *guests);

/* Call it at each tick. Frees what dead clients had. */
void tsm_guests_tidy(struct tsm_guests *guests);

/* Unmap everything. No batch may be running. */
void tsm_guests_close(struct tsm_guests *guests);

/* For a counter that one thread writes, which needs no locked instruction. */
static inline void tsm_count(_Atomic uint64_t *counter, uint64_t more)
{
    uint64_t value = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_store_explicit(counter, value + more, memory_order_relaxed);
}
