/* The consumer's side of the lanes. */
#include "channel/ring/ring.h"

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#define IS_ONLY_THREAD __libc_single_threaded
#else
#define IS_ONLY_THREAD false
#endif

/* A lane's turn ends after this many messages, or after those that it had at first. */
#define MESSAGES_PER_TURN 256
#define LAST_LANE_POLLS (TSM_PAUSES_PER_MICROSECOND / 3)
#define CLOSE_BEHIND_PAUSES (TSM_PAUSES_PER_MICROSECOND * 5 / 2)

/* ---- Becoming the consumer ----------------------------------------------------------------- */

static int free_if_half_freed(void *heap, struct tsm_block_snapshot snapshot)
{
    if (tsm_phase(snapshot.state) == TSM_BLOCK_PRIVATE &&
        tsm_owner(snapshot.state) == TSM_NO_PARTICIPANT)
        tsm_heap_free(heap, snapshot, TSM_NO_PARTICIPANT);
    return 0;
}

static int become_consumer(struct tenshm_ring *ring)
{
    struct tsm_channel *channel = &ring->channel;
    struct ring_consumer *consumer = &ring->consumer;
    if (LOAD(consumer->epoch, relaxed) == tsm_fork_epoch)
        return 0;
    tsm_ring_end_undecided(ring);
    TSM_TRY(tsm_channel_join(channel));
    uint64_t last;
    do {
        last = LOAD(ring->shared->consumer, relaxed);
        if (last && last != channel->member_id && tsm_channel_is_alive(channel, last))
            return tsm_fail(EBUSY, "the ring '%s' has a consumer; use a queue to have several",
                            tenshm_ring_name(ring));
        /* Pairs with tsm_ring_close_consumer(): we see the last consumer's heads. */
    } while (!CAS(ring->shared->consumer, last, channel->member_id, acquire));
    STORE(ring->shared->had_consumer, true, relaxed);
    STORE(ring->shared->consumer_state, CONSUMER_PRESENT, relaxed);
    TSM_TRY(tsm_heap_for_each(&channel->heap, free_if_half_freed, &channel->heap));

    STORE(consumer->thread, 0, relaxed); /* A parent's thread may have had it at the fork. */
    STORE(consumer->hooked_thread, 0, relaxed);
    consumer->turn_end = position_messages(consumer->head);
    consumer->peeked = 0;
    STORE(consumer->epoch, tsm_fork_epoch, release);
    return 0;
}

void tsm_ring_close_consumer(struct tenshm_ring *ring)
{
    if (tsm_channel_has_joined(&ring->channel))
        CAS(ring->shared->consumer, ring->channel.member_id, 0, seq_cst);
}

static inline int try_lock_reader(void *context)
{
    struct ring_consumer *consumer = context;
    if (LOAD(consumer->thread, relaxed))
        return 0;
    /* With one thread, avoid the compare-and-swap, which would wait for the last copy's stores. */
    if (IS_ONLY_THREAD) {
        STORE(consumer->thread, tsm_thread(), relaxed);
        return 1;
    }
    /* Pairs with unlock_reader(): the consumer's fields are ours now. */
    return CAS(consumer->thread, 0, tsm_thread(), acquire);
}

static __attribute__((noinline)) int lock_reader_slowly(struct tenshm_ring *ring,
                                                        struct tsm_time_limit *limit)
{
    struct ring_consumer *consumer = &ring->consumer;
    if (LOAD(consumer->epoch, acquire) != tsm_fork_epoch) {
        tsm_fork_lock();
        int result = become_consumer(ring);
        tsm_fork_unlock();
        TSM_TRY(result);
    }
    if (LOAD(consumer->thread, relaxed) == tsm_thread() || try_lock_reader(consumer))
        return 0;
    return tsm_wakeup_wait(
        &(struct tsm_waiter){.wakeup = &consumer->unlocked,
                             .poll = try_lock_reader,
                             .context = consumer,
                             .timeout_message = "another thread is reading the ring"},
        limit);
}

/* Make this thread the one that reads. */
TSM_HOT int lock_reader(struct tenshm_ring *ring, struct tsm_time_limit *limit)
{
    struct ring_consumer *consumer = &ring->consumer;
    if (LIKELY(LOAD(consumer->epoch, acquire) == tsm_fork_epoch && try_lock_reader(consumer)))
        return 0;
    return lock_reader_slowly(ring, limit);
}

TSM_HOT void unlock_reader(struct ring_consumer *consumer)
{
    consumer->peeked = 0;
    STORE(consumer->thread, 0, release);
    tsm_wakeup_all(&consumer->unlocked);
}

/* Called when a thread exits. Messages that it did not release go to the next reader. */
void tsm_ring_retire_reader(struct tenshm_ring *ring)
{
    struct ring_consumer *consumer = &ring->consumer;
    /* A later thread may get the same id. */
    CAS(consumer->hooked_thread, tsm_thread(), 0, relaxed);
    if (LOAD(consumer->thread, relaxed) == tsm_thread())
        unlock_reader(consumer);
}

/* ---- Choosing a lane ----------------------------------------------------------------------- */

/* Give the turn to the next lane that has a message. 1 if there is one. */
static int poll_lanes(void *context)
{
    struct tenshm_ring *ring = context;
    struct ring_consumer *consumer = &ring->consumer;
    unsigned count = tsm_slab_array_count(&ring->lanes.entries), index = consumer->index;
    for (unsigned i = 0; i < count; i++) {
        index = index + 1 < count ? index + 1 : 0;
        struct tsm_ring_lane *lane = tsm_slab_array_at(&ring->lanes.entries, index);
        if (!lane)
            return tsm_map_error();
        tsm_lane_position head = LOAD(lane->head, relaxed); /* Only the consumer writes it. */
        /* Pairs with move_tail(): the records before the tail are whole. */
        tsm_lane_position tail = LOAD(lane->tail, acquire);
        uint32_t waiting = position_messages(tail) - position_messages(head);
        if (!waiting)
            continue;
        if (!(consumer->buffer = tsm_slab_array_at(&ring->buffers, index)))
            return tsm_map_error();
        consumer->is_close_behind =
            lane == consumer->lane && waiting > 1 && waiting < MESSAGES_PER_TURN &&
            position_bytes(tail) - position_bytes(head) < ring->lane_bytes / 4;
        consumer->lane = lane;
        consumer->index = index;
        consumer->head = head;
        /* So that the first message's data does not wait for its header. */
        for (uint32_t at = 0;
             at < tsm_min(position_bytes(tail) - position_bytes(head), PREFETCH_BYTES / 2);
             at += TSM_CACHE_LINE)
            __builtin_prefetch(ring_record_at(ring, consumer->buffer, head + at));
        consumer->tail_bytes = position_bytes(tail);
        consumer->turn_end =
            position_messages(head) + (uint32_t)tsm_min(waiting, MESSAGES_PER_TURN);
        return 1;
    }
    return 0;
}

/*
 * An undecided process may never put, so one that is alive makes up for the death of another
 * undecided process, but not for that of a producer. Until the first producer comes, the creator
 * counts as a possible one.
 */
static bool lost_last_producer(struct tenshm_ring *ring)
{
    return tsm_participants_lost_last(&ring->lanes, TSM_PRODUCER) ||
           tsm_participants_lost_last(&ring->lanes, TSM_PRODUCER | TSM_UNDECIDED) ||
           (LOAD(ring->channel.shared->creator_killed, relaxed) &&
            !LOAD(ring->shared->had_producer, relaxed));
}

static int poll_messages(void *context)
{
    struct tenshm_ring *ring = context;
    /* The end is read first, so that no message that came before it is missed. */
    bool ended = tsm_ring_has_ended(ring);
    bool no_producer_left = !ring->shared->patient && lost_last_producer(ring);
    int found = poll_lanes(ring);
    if (found)
        return found;
    if (ended)
        return tsm_ring_fail_ended(ring);
    if (no_producer_left)
        return tsm_fail(EOWNERDEAD, "the ring '%s' has no producer left, and one was killed",
                        tenshm_ring_name(ring));
    return 0;
}

static int check_peers(void *ring)
{
    return tsm_ring_check_peers(ring, TSM_NO_PARTICIPANT);
}

/*
 * Each read of a lane's tail takes that cache line from its producer, which then stalls. So when we
 * are close behind a producer that is streaming, let it get a little way ahead first.
 */
static void let_producer_get_ahead(struct ring_consumer *consumer)
{
    if (consumer->is_close_behind)
        for (int i = 0; i < CLOSE_BEHIND_PAUSES; i++)
            tsm_relax();
    consumer->is_close_behind = false;
}

/* An answer to what we have just done most likely comes by the lane that we read last. */
static int poll_last_lane(struct tenshm_ring *ring)
{
    struct ring_consumer *consumer = &ring->consumer;
    for (int i = 0; i < LAST_LANE_POLLS; i++) {
        if (position_messages(LOAD(consumer->lane->tail, relaxed)) !=
            position_messages(consumer->head))
            return poll_lanes(ring);
        tsm_relax();
    }
    return 0;
}

static __attribute__((noinline)) int await_messages(struct tenshm_ring *ring,
                                                    struct tsm_time_limit *limit)
{
    if (ring->consumer.last_large_size)
        tsm_wakeup_one(&ring->shared->blocks); /* Once a turn, not once a message. */
    if (limit->timeout != 0)
        let_producer_get_ahead(&ring->consumer);
    int found = poll_lanes(ring);
    if (!found && limit->timeout != 0 && ring->consumer.lane)
        found = poll_last_lane(ring);
    if (found)
        return found;
    uint64_t size = ring->consumer.last_large_size;
    ring->consumer.last_large_size = 0;
    return tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = &ring->shared->messages,
                                                .poll = poll_messages,
                                                .check_peers = check_peers,
                                                .context = ring,
                                                .timeout_message = "the ring has no message",
                                                .spin_ns = &ring->consumer.spin_ns,
                                                .bytes_in_flight = size},
                           limit);
}

/* ---- Reading records ----------------------------------------------------------------------- */

enum { SMALL, LARGE, RELEASED };

static struct tsm_block_snapshot block_of(struct tenshm_ring *ring,
                                          const struct ring_record *record)
{
    const struct ring_large_record *large = (const struct ring_large_record *)record;
    return (struct tsm_block_snapshot){tsm_heap_at(&ring->channel.heap, large->ref), large->state,
                                       large->ref};
}

static __attribute__((noinline)) int
read_large(struct tenshm_ring *ring, const struct ring_record *record, struct tenshm_message *out)
{
    struct tsm_block_snapshot snapshot = block_of(ring, record);
    if (!snapshot.block)
        return tsm_map_error();
    /* A consumer that died between freeing the block and moving the head had released it. */
    if (LOAD(snapshot.block->state, relaxed) != snapshot.state)
        return RELEASED;
    out->data = snapshot.block->data;
    out->size = ring->consumer.last_large_size = LOAD(snapshot.block->size, relaxed);
    return tsm_heap_fits(&ring->channel.heap, snapshot.ref, out->size)
               ? LARGE
               : tsm_channel_damaged(&ring->channel);
}

/* Describe the message at `*position`, move `*position` past it, and return its kind. */
TSM_HOT int read_message(struct tenshm_ring *ring, tsm_lane_position *position,
                         const struct ring_record **at, struct tenshm_message *out)
{
    const struct ring_record *record = ring_record_at(ring, ring->consumer.buffer, *position);
    if (UNLIKELY(record->size == RECORD_PADDING)) {
        *position = position_after(*position, 0, record->stride);
        record = ring_record_at(ring, ring->consumer.buffer, *position);
    }
    struct ring_record copy = *record;
    bool large = copy.size == RECORD_LARGE;
    if (UNLIKELY(
            !ring_record_fits(ring, *position, copy.stride,
                              large ? sizeof(struct ring_large_record) - sizeof(copy) : copy.size)))
        return tsm_channel_damaged(&ring->channel);
    *position = position_after(*position, 1, copy.stride);
    *at = record;
    *out = (struct tenshm_message){record_data(record, copy.stride), copy.size, copy.tag,
                                   ring->consumer.index};
    return UNLIKELY(large) ? read_large(ring, record, out) : SMALL;
}

TSM_HOT void move_head(struct ring_consumer *consumer, tsm_lane_position position)
{
    struct tsm_ring_lane *lane = consumer->lane;
    consumer->head = position;
    /* Pairs with free_bytes(): we have finished with those bytes. */
    STORE(lane->head, position, release);
    if (tsm_wakeup_has_sleepers(&lane->room) &&
        (int32_t)(position_bytes(position) - LOAD(lane->wake_at, relaxed)) >= 0)
        tsm_wakeup_all(&lane->room);
}

static __attribute__((noinline)) void free_large(struct tenshm_ring *ring,
                                                 const struct ring_record *record)
{
    tsm_heap_free(&ring->channel.heap, block_of(ring, record), TSM_NO_PARTICIPANT);
    tsm_fault_point("ring-block-freed");
}

/* Wait for a message, and describe it. The head is then before it, and `*position` after it. */
TSM_HOT int first_message(struct tenshm_ring *ring, struct tsm_time_limit *limit,
                          tsm_lane_position *position, const struct ring_record **record,
                          struct tenshm_message *out)
{
    struct ring_consumer *consumer = &ring->consumer;
    for (;;) {
        if (position_messages(consumer->head) == consumer->turn_end)
            TSM_TRY(await_messages(ring, limit));
        *position = consumer->head;
        if (consumer->tail_bytes - position_bytes(*position) >
            PREFETCH_BYTES + 2 * TSM_CACHE_LINE) {
            __builtin_prefetch(ring_record_at(ring, consumer->buffer, *position + PREFETCH_BYTES));
            __builtin_prefetch(ring_record_at(ring, consumer->buffer,
                                              *position + PREFETCH_BYTES + TSM_CACHE_LINE));
        }
        int kind = read_message(ring, position, record, out);
        if (LIKELY(kind != RELEASED))
            return kind;
        move_head(consumer, *position);
    }
}

TSM_HOT int get(struct tenshm_ring *ring, void *buffer, size_t capacity,
                struct tsm_time_limit *limit, struct tenshm_message *out)
{
    struct tenshm_message message;
    const struct ring_record *record;
    tsm_lane_position position;
    int kind = first_message(ring, limit, &position, &record, &message);
    TSM_TRY(kind);
    if (UNLIKELY(message.size > capacity)) {
        out->size = message.size;
        return tsm_fail_too_small(message.size, capacity);
    }
    tsm_copy(buffer, message.data, message.size);
    if (UNLIKELY(kind == LARGE))
        free_large(ring, record);
    move_head(&ring->consumer, position);
    *out = (struct tenshm_message){buffer, message.size, message.tag, message.lane};
    return 0;
}

int tenshm_ring_get(struct tenshm_ring *ring, void *buffer, size_t capacity, double timeout,
                    struct tenshm_message *out)
{
    struct tsm_time_limit limit = {timeout};
    TSM_TRY(lock_reader(ring, &limit));
    int result = get(ring, buffer, capacity, &limit, out);
    unlock_reader(&ring->consumer);
    return result;
}

/*
 * Call this after lock_reader(). In a forked child that clears `hooked_thread`, which could
 * otherwise hold a parent's thread with the same id as ours.
 */
TSM_HOT int hook_reader_exit(struct tenshm_ring *ring)
{
    if (UNLIKELY(LOAD(ring->consumer.hooked_thread, relaxed) != tsm_thread())) {
        TSM_TRY(tsm_ring_hook_thread_exit(ring));
        STORE(ring->consumer.hooked_thread, tsm_thread(), relaxed);
    }
    return 0;
}

TSM_HOT int peek(struct tenshm_ring *ring, struct tenshm_message *out, size_t capacity,
                 double timeout, size_t *count)
{
    struct ring_consumer *consumer = &ring->consumer;
    struct tsm_time_limit limit = {timeout};
    const struct ring_record *record;
    tsm_lane_position position;
    TSM_TRY(lock_reader(ring, &limit));
    int kind = hook_reader_exit(ring);
    if (LIKELY(kind == 0))
        kind = first_message(ring, &limit, &position, &record, out);
    if (UNLIKELY(kind < 0)) {
        unlock_reader(consumer);
        return kind;
    }
    size_t seen = 1;
    while (seen < capacity && position_messages(position) != consumer->turn_end &&
           (kind = read_message(ring, &position, &record, &out[seen])) >= 0 && kind != RELEASED)
        seen++;
    *count = consumer->peeked = seen;
    return 0;
}

int tenshm_ring_peek(struct tenshm_ring *ring, double timeout, struct tenshm_message *out)
{
    size_t count;
    return peek(ring, out, 1, timeout, &count);
}

int tenshm_ring_peek_batch(struct tenshm_ring *ring, struct tenshm_message *out, size_t capacity,
                           double timeout, size_t *count)
{
    if (!capacity)
        return tsm_fail(EINVAL, "a batch needs room for at least one message");
    return peek(ring, out, capacity, timeout, count);
}

int tenshm_ring_release(struct tenshm_ring *ring, size_t count)
{
    struct ring_consumer *consumer = &ring->consumer;
    if (UNLIKELY(LOAD(consumer->thread, relaxed) != tsm_thread() ||
                 LOAD(consumer->epoch, relaxed) != tsm_fork_epoch || count > consumer->peeked))
        return tsm_fail(EINVAL, "this thread has not peeked at %zu messages; peek, then release",
                        count);
    tsm_lane_position position = consumer->head;
    int kind = SMALL;
    for (size_t i = 0; i < count && kind >= 0; i++) {
        struct tenshm_message message;
        const struct ring_record *record;
        tsm_lane_position before = position;
        kind = read_message(ring, &position, &record, &message);
        if (UNLIKELY(kind == LARGE)) {
            move_head(consumer, before); /* A successor must find a freed block only at the head. */
            free_large(ring, record);
        }
    }
    move_head(consumer, position);
    unlock_reader(consumer);
    return kind < 0 ? kind : 0;
}
