/*
 * A ring is a lane for each producer: a circular buffer with one writer and one reader. One store
 * to a lane's tail commits a message, and one store to its head releases it, so a death at any
 * point leaves a lane that the next producer or consumer can simply go on with.
 * tests/models/ring.pml checks this protocol.
 */
#pragma once

#include <pthread.h>

#include "channel/common/participants.h"

/* A place in a lane: messages before it in the high half, and bytes in the low. Both wrap. */
typedef uint64_t tsm_mark;

TSM_HOT uint32_t mark_count(tsm_mark mark)
{
    return (uint32_t)(mark >> 32);
}

TSM_HOT uint32_t mark_bytes(tsm_mark mark)
{
    return (uint32_t)mark;
}

TSM_HOT tsm_mark mark_after(tsm_mark mark, uint32_t messages, uint32_t span)
{
    return (uint64_t)(mark_count(mark) + messages) << 32 |
           (uint32_t)(mark_bytes(mark) + (span & -16U));
}

struct lane {
    /* Written by the producer. */
    TSM_APART struct tsm_seat seat;
    _Atomic tsm_mark tail;
    _Atomic uint64_t sent_before; /* A recent count of messages, with its high bits. */
    _Atomic uint32_t reserved;    /* How much of the buffer has pages. */

    TSM_APART _Atomic tsm_mark head; /* Written by the consumer. */
    struct tsm_bell room;
    _Atomic uint32_t wake_at; /* The head's bytes that a sleeping producer waits for. A hint. */
};
_Static_assert(sizeof(struct lane) == 256, "shared layout");

/* A record never wraps round the buffer's end: padding fills the rest, and is no message. */
#define RECORD_PADDING UINT32_MAX
#define RECORD_LARGE (UINT32_MAX - 1)
#define RECORD_ALIGNMENT 16
/* How far ahead each side fetches the lines that the other had last. */
#define PREFETCH_BYTES 2048

struct record {
    uint32_t span; /* From here to the next record. The spare low bits count units of lead. */
    uint32_t size; /* Of the data that follows, or one of the two values above. */
    uint64_t tag;
};

/* Lead is a gap that puts data on a cache line's start, where long copies are much faster. */
#define RECORD_MOST_LEAD 48

TSM_HOT uint32_t record_lead(uint32_t span)
{
    return span % 4 * RECORD_ALIGNMENT;
}

TSM_HOT char *record_data(const struct record *record, uint32_t span)
{
    return (char *)(record + 1) + record_lead(span);
}

/* A message that is in the heap. Its span stands for its weight, so few of them fill a lane. */
struct large_record {
    struct record record;
    uint64_t state; /* The block's, for as long as the message is unreleased. */
    tsm_ref ref;
};

/* One that has closed has a whole tick in which to be succeeded. */
enum { CONSUMER_PRESENT, CONSUMER_JUST_CLOSED, CONSUMER_CLOSED, CONSUMER_KILLED };

struct shared_ring {
    struct tsm_shared_channel channel;
    /* Written once, by the creator. */
    uint32_t lane_bytes;
    uint32_t expected_producers;
    uint8_t patient;

    _Atomic uint64_t consumer; /* Its ticket, or 0. */
    _Atomic uint64_t leaver;   /* The ticket of the last consumer whose end was to be no death. */
    _Atomic uint8_t had_consumer, had_producer;
    _Atomic uint8_t consumer_fate; /* As of the last patrol. */
    _Atomic uint32_t finished_producers;
    struct tsm_shared_roster lanes;
    struct tsm_shared_shelf buffers; /* One for each lane. Its count is not used. */

    /* Read by every put, and seldom written. */
    TSM_APART struct tsm_bell messages;
    _Atomic uint8_t shut;

    TSM_APART struct tsm_bell blocks; /* See ring-large.c. */
};

/* One thread's hold on a lane. It stays in its ring's table until the handle closes. */
struct producer {
    TSM_APART _Atomic uintptr_t thread; /* 0 while unused. Changes under the fork lock. */
    _Atomic unsigned epoch;
    struct producer *_Atomic next;

    struct lane *lane;
    char *buffer;
    tsm_mark tail;
    uint32_t limit; /* Records that end by here need no look at the head or at the pages. */
    unsigned index;
    uint64_t last_size;     /* Of the latest message that did not take the fast path. */
    uint64_t promised;      /* The size that is reserved, plus 1; 0 for none. */
    struct tsm_claim large; /* Its block, if it has one. */
    uint32_t large_span;
    uint32_t large_puts, last_large; /* How many came close together, and the number of the last. */
};

struct consumer {
    TSM_APART _Atomic uintptr_t thread; /* The one that is reading, which owns the rest. Or 0. */
    _Atomic unsigned epoch;             /* In which this process became the consumer. */
    _Atomic uintptr_t followed;         /* A thread whose end is sure to be noticed. */
    struct tsm_bell turn;               /* For the handle's other threads. */

    struct lane *lane;
    char *buffer;
    tsm_mark head;
    uint32_t written; /* The bytes of the tail, when this turn began. */
    uint32_t stop;    /* The head's count at which this lane's turn is over. */
    unsigned index;
    size_t peeked;
    int64_t patience;
    bool is_on_its_heels;     /* Of one producer, who had sent only a few messages more. */
    uint64_t last_large_size; /* Of a message since the last wait. */
};

struct watcher {
    tsm_mark *marks; /* For each lane. */
    unsigned lanes, index;
    bool started;
    char *copy;
    size_t capacity;
};

#define PRODUCER_BUCKET_BITS 7

struct tenshm_ring {
    struct tsm_channel channel;
    struct shared_ring *shared;
    uint32_t lane_bytes; /* Checked, unlike the shared one. */
    struct tsm_roster lanes;
    struct tsm_shelf buffers;
    struct producer *_Atomic producers[1 << PRODUCER_BUCKET_BITS];
    struct consumer consumer;
    struct watcher watcher;

    /* Under the fork lock. */
    unsigned produced_epoch, finished_epoch;
    /* A lane that no thread has yet, or any longer, kept so that this process's death is noticed.
     */
    unsigned parked_epoch, parked_index;
    struct tsm_seat *parked;
    struct tenshm_ring *next_followed;
    bool is_followed;
};

/* Names a thread for as long as it lives. Thread-local variables cost a call in a library. */
TSM_HOT uintptr_t tsm_thread(void)
{
#if defined(__x86_64__)
    uintptr_t thread;
    __asm__("mov %%fs:0, %0" : "=r"(thread));
    return thread;
#else
    return (uintptr_t)pthread_self();
#endif
}

TSM_HOT struct producer *_Atomic *ring_bucket(struct tenshm_ring *ring, uintptr_t thread)
{
    return &ring->producers[(uint64_t)thread * 0x9e3779b97f4a7c15 >> (64 - PRODUCER_BUCKET_BITS)];
}

/* This thread's producer, if it has one. */
TSM_HOT struct producer *ring_producer(struct tenshm_ring *ring)
{
    uintptr_t thread = tsm_thread();
    /* The acquires pair with spare_producer() and add_producer(). */
    struct producer *producer = LOAD(*ring_bucket(ring, thread), acquire);
    while (producer && UNLIKELY(LOAD(producer->epoch, acquire) != tsm_fork_epoch ||
                                LOAD(producer->thread, relaxed) != thread))
        producer = LOAD(producer->next, acquire);
    return producer;
}

TSM_HOT struct record *ring_record(const struct tenshm_ring *ring, char *buffer, tsm_mark mark)
{
    return (struct record *)(buffer + (mark & (ring->lane_bytes - RECORD_ALIGNMENT)));
}

/* The most that a producer writes past its tail. */
TSM_HOT uint32_t ring_longest_record(const struct tenshm_ring *ring)
{
    return ring->lane_bytes / 4;
}

/* Whether a record at `mark` whose data takes `size` bytes keeps within the buffer. */
TSM_HOT bool ring_record_fits(const struct tenshm_ring *ring, tsm_mark mark, uint32_t span,
                              uint64_t size)
{
    return sizeof(struct record) + record_lead(span) + size <=
           ring->lane_bytes - (mark & (ring->lane_bytes - RECORD_ALIGNMENT));
}

static inline bool lane_is_empty(struct lane *lane)
{
    /* Pairs with move_tail(): the records before the tail are whole. */
    return mark_count(LOAD(lane->tail, acquire)) == mark_count(LOAD(lane->head, relaxed));
}

/* ring-lane.c */
void tsm_ring_attach_lanes(struct tenshm_ring *ring);
int tsm_ring_add_producer(struct tenshm_ring *ring, struct producer **out);
void tsm_ring_retire_producer(struct tenshm_ring *ring);
void tsm_ring_close_producers(struct tenshm_ring *ring);
/* Whoever opens a ring is taken for a producer to be, until it uses the handle in some way. */
void tsm_ring_begin_visit(struct tenshm_ring *ring);
void tsm_ring_end_visit(struct tenshm_ring *ring);

/* ring-thread.c */
/* Have this thread retired, as a producer and as a reader, when it ends. */
int tsm_ring_follow_thread(struct tenshm_ring *ring);
void tsm_ring_forget_threads(struct tenshm_ring *ring);

/* ring-put.c */
/* Make `span` bytes at the tail writable, and set the limit for the puts that follow. */
int tsm_ring_make_room(struct tenshm_ring *ring, struct producer *producer, uint32_t span,
                       struct tsm_limit *limit);
/* An error if a wait for the consumer is in vain. */
int tsm_ring_check_consumer(struct tenshm_ring *ring, const struct producer *producer);

/* ring-large.c */
/* Get `producer->large`, and room for its record. */
int tsm_ring_reserve_large(struct tenshm_ring *ring, struct producer *producer, uint64_t size,
                           struct tsm_limit *limit);
struct famine {
    uint64_t size;
    int64_t since, last_hope;
};
/* After -ENOSPC: 0 to try again, having paused, while large messages may yet free enough. */
int tsm_ring_await_memory(struct tenshm_ring *ring, struct producer *producer,
                          struct famine *famine, struct tsm_limit *limit);

/* ring-get.c */
void tsm_ring_retire_reader(struct tenshm_ring *ring);
void tsm_ring_close_consumer(struct tenshm_ring *ring);

/* ring.c */
bool tsm_ring_has_ended(struct tenshm_ring *ring);
int tsm_ring_fail_ended(struct tenshm_ring *ring);
/* Look for the dead, if a tick has passed. `caller` is a lane, or TSM_NO_SEAT for the consumer. */
int tsm_ring_patrol(struct tenshm_ring *ring, unsigned caller);

static inline int ring_check_open(struct tenshm_ring *ring)
{
    return LOAD(ring->shared->shut, relaxed) ? tsm_ring_fail_ended(ring) : 0;
}
