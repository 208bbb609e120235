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
typedef uint64_t tsm_lane_position;

TSM_HOT uint32_t position_messages(tsm_lane_position position)
{
    return (uint32_t)(position >> 32);
}

TSM_HOT uint32_t position_bytes(tsm_lane_position position)
{
    return (uint32_t)position;
}

TSM_HOT tsm_lane_position position_after(tsm_lane_position position, uint32_t messages,
                                         uint32_t stride)
{
    return (uint64_t)(position_messages(position) + messages) << 32 |
           (uint32_t)(position_bytes(position) + (stride & -16U));
}

struct tsm_ring_lane {
    /* Written by the producer. */
    TSM_CACHE_ALIGNED struct tsm_participant participant;
    _Atomic tsm_lane_position tail;
    _Atomic uint64_t sent_before; /* A recent count of messages, with its high bits. */
    _Atomic uint32_t reserved;    /* How much of the buffer has pages. */

    TSM_CACHE_ALIGNED _Atomic tsm_lane_position head; /* Written by the consumer. */
    struct tsm_wakeup room;
    _Atomic uint32_t wake_at; /* The head's bytes that a sleeping producer waits for. A hint. */
};
_Static_assert(sizeof(struct tsm_ring_lane) == 256, "shared layout");

/* A record never wraps round the buffer's end: padding fills the rest, and is no message. */
#define RECORD_PADDING UINT32_MAX
#define RECORD_LARGE (UINT32_MAX - 1)
#define RECORD_ALIGNMENT 16
/* How far ahead each side fetches the lines that the other had last. */
#define PREFETCH_BYTES 2048

struct ring_record {
    uint32_t stride; /* Bytes to the next record. Its low two bits give the gap, in 16s. */
    uint32_t size;   /* Of the data that follows, or one of the two values above. */
    uint64_t tag;
};

/* A gap after the header aligns the data to a cache line, which makes long copies much faster. */
#define RECORD_MAX_GAP 48

TSM_HOT uint32_t record_gap(uint32_t stride)
{
    return stride % 4 * RECORD_ALIGNMENT;
}

TSM_HOT char *record_data(const struct ring_record *record, uint32_t stride)
{
    return (char *)(record + 1) + record_gap(stride);
}

/*
 * The record of a message that is in the heap. Its stride is far larger than the record, so that a
 * few such messages fill a lane and their memory stays bounded.
 */
struct ring_large_record {
    struct ring_record record;
    uint64_t state; /* The block's, for as long as the message is unreleased. */
    tsm_ref ref;
};

/* After a consumer closes, a successor has a whole tick to arrive before producers fail. */
enum { CONSUMER_PRESENT, CONSUMER_JUST_CLOSED, CONSUMER_CLOSED, CONSUMER_KILLED };

struct shared_ring {
    struct tsm_shared_channel channel;
    /* Written once, by the creator. */
    uint32_t lane_bytes;
    uint32_t expected_producers;
    uint8_t patient;

    _Atomic uint64_t consumer; /* Its member_id, or 0. */
    /* The member_id of the last consumer that left normally. */
    _Atomic uint64_t left_consumer;
    _Atomic uint8_t had_consumer, had_producer;
    _Atomic uint8_t consumer_state; /* As tsm_ring_check_peers() last found it. */
    _Atomic uint32_t finished_producers;
    struct tsm_shared_participants lanes;
    struct tsm_shared_slab_array buffers; /* One for each lane. Its count is not used. */

    /* Read by every put, and seldom written. */
    TSM_CACHE_ALIGNED struct tsm_wakeup messages;
    _Atomic uint8_t is_shut_down;

    TSM_CACHE_ALIGNED struct tsm_wakeup blocks; /* See large-messages.c. */
};

/* A producing thread's state. It stays in its ring's table until the handle closes. */
struct ring_producer {
    TSM_CACHE_ALIGNED _Atomic uintptr_t thread; /* 0 while unused. Changes under the fork lock. */
    _Atomic unsigned epoch;
    struct ring_producer *_Atomic next;

    struct tsm_ring_lane *lane;
    char *buffer;
    tsm_lane_position tail;
    uint32_t writable_end; /* Up to here, the lane is known to be free and to have pages. */
    unsigned index;
    uint64_t last_size;              /* Of the latest message that did not take the fast path. */
    uint64_t reserved_plus_one;      /* The size that is reserved, plus 1; 0 for none. */
    struct tsm_block_snapshot large; /* Its block, if it has one. */
    uint32_t large_stride;
    /* The length of the current run of large messages, and the number of its last one. */
    uint32_t large_puts, last_large;
};

struct ring_consumer {
    /* The thread that is reading, or 0. It owns the fields from `lane` on. */
    TSM_CACHE_ALIGNED _Atomic uintptr_t thread;
    _Atomic unsigned epoch;          /* The fork epoch in which we became the consumer. */
    _Atomic uintptr_t hooked_thread; /* A thread known to have its exit hook set. */
    struct tsm_wakeup unlocked;      /* For the handle's other threads. */

    struct tsm_ring_lane *lane;
    char *buffer;
    tsm_lane_position head;
    uint32_t tail_bytes; /* The bytes of the tail, when this turn began. */
    uint32_t turn_end;   /* The head's count at which this lane's turn is over. */
    unsigned index;
    size_t peeked;
    int64_t spin_ns;
    bool is_close_behind;     /* We are only a few messages behind a lone producer. */
    uint64_t last_large_size; /* Of a message since the last wait. */
};

struct ring_watcher {
    tsm_lane_position *positions; /* For each lane. */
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
    struct tsm_participants lanes;
    struct tsm_slab_array buffers;
    struct ring_producer *_Atomic producers[1 << PRODUCER_BUCKET_BITS];
    struct ring_consumer consumer;
    struct ring_watcher watcher;

    /* Under the fork lock. */
    unsigned produced_epoch, finished_epoch;
    /*
     * A lane that this process holds though none of its threads uses it, so that the consumer still
     * notices if the process is killed.
     */
    unsigned parked_epoch, parked_index;
    struct tsm_participant *parked;
    struct tenshm_ring *next_hooked;
    bool is_hooked;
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

TSM_HOT struct ring_producer *_Atomic *ring_bucket(struct tenshm_ring *ring, uintptr_t thread)
{
    return &ring->producers[(uint64_t)thread * 0x9e3779b97f4a7c15 >> (64 - PRODUCER_BUCKET_BITS)];
}

/* This thread's producer, if it has one. */
TSM_HOT struct ring_producer *ring_find_producer(struct tenshm_ring *ring)
{
    uintptr_t thread = tsm_thread();
    /* The acquires pair with the releases in find_unused_producer() and add_producer(). */
    struct ring_producer *producer = LOAD(*ring_bucket(ring, thread), acquire);
    while (producer && UNLIKELY(LOAD(producer->epoch, acquire) != tsm_fork_epoch ||
                                LOAD(producer->thread, relaxed) != thread))
        producer = LOAD(producer->next, acquire);
    return producer;
}

TSM_HOT struct ring_record *ring_record_at(const struct tenshm_ring *ring, char *buffer,
                                           tsm_lane_position position)
{
    return (struct ring_record *)(buffer + (position & (ring->lane_bytes - RECORD_ALIGNMENT)));
}

/* The most that a producer writes past its tail. */
TSM_HOT uint32_t ring_longest_record(const struct tenshm_ring *ring)
{
    return ring->lane_bytes / 4;
}

/* Whether a record at `position`, with `size` bytes of data, lies within the buffer. */
TSM_HOT bool ring_record_fits(const struct tenshm_ring *ring, tsm_lane_position position,
                              uint32_t stride, uint64_t size)
{
    return sizeof(struct ring_record) + record_gap(stride) + size <=
           ring->lane_bytes - (position & (ring->lane_bytes - RECORD_ALIGNMENT));
}

static inline bool lane_is_empty(struct tsm_ring_lane *lane)
{
    /* Pairs with move_tail(): the records before the tail are whole. */
    return position_messages(LOAD(lane->tail, acquire)) ==
           position_messages(LOAD(lane->head, relaxed));
}

/* lanes.c */
void tsm_ring_attach_lanes(struct tenshm_ring *ring);
int tsm_ring_add_producer(struct tenshm_ring *ring, struct ring_producer **out);
void tsm_ring_retire_producer(struct tenshm_ring *ring);
void tsm_ring_close_producers(struct tenshm_ring *ring);
/* A process that opens a ring counts as a possible producer until it first uses the handle. */
void tsm_ring_begin_undecided(struct tenshm_ring *ring);
void tsm_ring_end_undecided(struct tenshm_ring *ring);

/* thread-exit.c */
/* Arrange for this thread's lane and reader lock to be given up when it exits. */
int tsm_ring_hook_thread_exit(struct tenshm_ring *ring);
void tsm_ring_unhook_thread_exit(struct tenshm_ring *ring);

/* put.c */
/* Make `stride` bytes at the tail writable, and set `writable_end` for the puts that follow. */
int tsm_ring_make_room(struct tenshm_ring *ring, struct ring_producer *producer, uint32_t stride,
                       struct tsm_time_limit *limit);
/* Fails if the consumer has closed or was killed, so that waiting for it is pointless. */
int tsm_ring_check_consumer(struct tenshm_ring *ring, const struct ring_producer *producer);

/* large-messages.c */
/* Get `producer->large`, and room for its record. */
int tsm_ring_reserve_large(struct tenshm_ring *ring, struct ring_producer *producer, uint64_t size,
                           struct tsm_time_limit *limit);
struct ring_memory_wait {
    uint64_t size;
    int64_t since, last_saw_large;
};
/*
 * Called after -ENOSPC. Pauses and returns 0, to try again, for as long as the release of large
 * messages may still free enough memory.
 */
int tsm_ring_await_memory(struct tenshm_ring *ring, struct ring_producer *producer,
                          struct ring_memory_wait *wait, struct tsm_time_limit *limit);

/* get.c */
void tsm_ring_retire_reader(struct tenshm_ring *ring);
void tsm_ring_close_consumer(struct tenshm_ring *ring);

/* ring.c */
bool tsm_ring_has_ended(struct tenshm_ring *ring);
int tsm_ring_fail_ended(struct tenshm_ring *ring);
/*
 * Check for dead peers, at most once a tick. `caller` is the producer's lane index, or
 * TSM_NO_PARTICIPANT for the consumer.
 */
int tsm_ring_check_peers(struct tenshm_ring *ring, unsigned caller);

static inline int ring_check_open(struct tenshm_ring *ring)
{
    return LOAD(ring->shared->is_shut_down, relaxed) ? tsm_ring_fail_ended(ring) : 0;
}
