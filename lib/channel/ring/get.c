/* The consumer's side of the lanes. */
#include "channel/ring/ring.h"

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#define IS_ONLY_THREAD __libc_single_threaded
#else
#define IS_ONLY_THREAD false
#endif

/* A lane's turn ends after this many messages, or after those that it had at first. */
#define TURN 256
#define LINGER (TSM_PAUSES_PER_MICROSECOND / 3)
#define HANG_BACK (TSM_PAUSES_PER_MICROSECOND * 5 / 2)

/* ---- Becoming the consumer ----------------------------------------------------------------- */

static int free_if_half_freed(void *heap, struct tsm_claim claim)
{
    if (tsm_phase(claim.state) == TSM_DRAFT && tsm_owner(claim.state) == TSM_NO_SEAT)
        tsm_heap_free(heap, claim, TSM_NO_SEAT);
    return 0;
}

static int take_over(struct tenshm_ring *ring)
{
    struct tsm_channel *channel = &ring->channel;
    struct consumer *consumer = &ring->consumer;
    if (LOAD(consumer->epoch, relaxed) == tsm_fork_epoch)
        return 0;
    tsm_ring_end_visit(ring);
    TSM_TRY(tsm_channel_join(channel));
    uint64_t last;
    do {
        last = LOAD(ring->shared->consumer, relaxed);
        if (last && last != channel->ticket && tsm_channel_is_alive(channel, last))
            return tsm_fail(EBUSY, "the ring '%s' has a consumer; use a queue to have several",
                            tenshm_ring_name(ring));
        /* Pairs with tsm_ring_close_consumer(): we see the last consumer's heads. */
    } while (!CAS(ring->shared->consumer, last, channel->ticket, acquire));
    STORE(ring->shared->had_consumer, true, relaxed);
    STORE(ring->shared->consumer_fate, CONSUMER_PRESENT, relaxed);
    TSM_TRY(tsm_heap_each(&channel->heap, free_if_half_freed, &channel->heap));

    STORE(consumer->thread, 0, relaxed); /* A parent's thread may have had it at the fork. */
    STORE(consumer->followed, 0, relaxed);
    consumer->stop = mark_count(consumer->head);
    consumer->peeked = 0;
    STORE(consumer->epoch, tsm_fork_epoch, release);
    return 0;
}

void tsm_ring_close_consumer(struct tenshm_ring *ring)
{
    if (tsm_channel_has_ticket(&ring->channel))
        CAS(ring->shared->consumer, ring->channel.ticket, 0, seq_cst);
}

static inline int poll_turn(void *context)
{
    struct consumer *consumer = context;
    if (LOAD(consumer->thread, relaxed))
        return 0;
    /* An exchange would wait for the stores of the last copy. */
    if (IS_ONLY_THREAD) {
        STORE(consumer->thread, tsm_thread(), relaxed);
        return 1;
    }
    /* Pairs with step_aside(): the consumer's fields are ours now. */
    return CAS(consumer->thread, 0, tsm_thread(), acquire);
}

static __attribute__((noinline)) int step_in_slowly(struct tenshm_ring *ring,
                                                    struct tsm_limit *limit)
{
    struct consumer *consumer = &ring->consumer;
    if (LOAD(consumer->epoch, acquire) != tsm_fork_epoch) {
        tsm_fork_lock();
        int result = take_over(ring);
        tsm_fork_unlock();
        TSM_TRY(result);
    }
    if (LOAD(consumer->thread, relaxed) == tsm_thread() || poll_turn(consumer))
        return 0;
    return tsm_bell_wait(&(struct tsm_waiter){.bell = &consumer->turn,
                                              .poll = poll_turn,
                                              .context = consumer,
                                              .timed_out = "another thread is reading the ring"},
                         limit);
}

/* Make this thread the one that reads. */
TSM_HOT int step_in(struct tenshm_ring *ring, struct tsm_limit *limit)
{
    struct consumer *consumer = &ring->consumer;
    if (LIKELY(LOAD(consumer->epoch, acquire) == tsm_fork_epoch && poll_turn(consumer)))
        return 0;
    return step_in_slowly(ring, limit);
}

TSM_HOT void step_aside(struct consumer *consumer)
{
    consumer->peeked = 0;
    STORE(consumer->thread, 0, release);
    tsm_bell_ring(&consumer->turn);
}

/* What it peeked at and did not release is the next reader's. */
void tsm_ring_retire_reader(struct tenshm_ring *ring)
{
    struct consumer *consumer = &ring->consumer;
    CAS(consumer->followed, tsm_thread(), 0, relaxed); /* Another thread may get its name. */
    if (LOAD(consumer->thread, relaxed) == tsm_thread())
        step_aside(consumer);
}

/* ---- Choosing a lane ----------------------------------------------------------------------- */

/* Give the turn to the next lane that has a message. 1 if there is one. */
static int poll_lanes(void *context)
{
    struct tenshm_ring *ring = context;
    struct consumer *consumer = &ring->consumer;
    unsigned count = tsm_shelf_count(&ring->lanes.shelf), index = consumer->index;
    for (unsigned i = 0; i < count; i++) {
        index = index + 1 < count ? index + 1 : 0;
        struct lane *lane = tsm_shelf_at(&ring->lanes.shelf, index);
        if (!lane)
            return tsm_unmapped();
        tsm_mark head = LOAD(lane->head, relaxed); /* Only the consumer writes it. */
        /* Pairs with move_tail(): the records before the tail are whole. */
        tsm_mark tail = LOAD(lane->tail, acquire);
        uint32_t waiting = mark_count(tail) - mark_count(head);
        if (!waiting)
            continue;
        if (!(consumer->buffer = tsm_shelf_at(&ring->buffers, index)))
            return tsm_unmapped();
        consumer->is_on_its_heels = lane == consumer->lane && waiting > 1 && waiting < TURN &&
                                    mark_bytes(tail) - mark_bytes(head) < ring->lane_bytes / 4;
        consumer->lane = lane;
        consumer->index = index;
        consumer->head = head;
        /* So that the first message's data does not wait for its header. */
        for (uint32_t at = 0; at < tsm_min(mark_bytes(tail) - mark_bytes(head), PREFETCH_BYTES / 2);
             at += TSM_CACHE_LINE)
            __builtin_prefetch(ring_record(ring, consumer->buffer, head + at));
        consumer->written = mark_bytes(tail);
        consumer->stop = mark_count(head) + (uint32_t)tsm_min(waiting, TURN);
        return 1;
    }
    return 0;
}

/*
 * A guest may never put, so one that lives makes up only for the death of another guest. Until a
 * producer comes, the creator is one that might have become one.
 */
static bool is_bereft(struct tenshm_ring *ring)
{
    return tsm_roster_is_bereft(&ring->lanes, TSM_PRODUCER) ||
           tsm_roster_is_bereft(&ring->lanes, TSM_PRODUCER | TSM_GUEST) ||
           (LOAD(ring->channel.shared->creator_killed, relaxed) &&
            !LOAD(ring->shared->had_producer, relaxed));
}

static int poll_messages(void *context)
{
    struct tenshm_ring *ring = context;
    /* The end is read first, so that no message that came before it is missed. */
    bool ended = tsm_ring_has_ended(ring);
    bool bereft = !ring->shared->patient && is_bereft(ring);
    int found = poll_lanes(ring);
    if (found)
        return found;
    if (ended)
        return tsm_ring_fail_ended(ring);
    if (bereft)
        return tsm_fail(EOWNERDEAD, "the ring '%s' has no producer left, and one was killed",
                        tenshm_ring_name(ring));
    return 0;
}

static int patrol(void *ring)
{
    return tsm_ring_patrol(ring, TSM_NO_SEAT);
}

/*
 * Each look at a lane's tail takes that cache line from its producer, which then stalls. So on the
 * heels of a producer that is streaming, let it get a little way ahead first.
 */
static void hang_back(struct consumer *consumer)
{
    if (consumer->is_on_its_heels)
        for (int i = 0; i < HANG_BACK; i++)
            tsm_relax();
    consumer->is_on_its_heels = false;
}

/* An answer to what we have just done most likely comes by the lane that we read last. */
static int linger(struct tenshm_ring *ring)
{
    struct consumer *consumer = &ring->consumer;
    for (int i = 0; i < LINGER; i++) {
        if (mark_count(LOAD(consumer->lane->tail, relaxed)) != mark_count(consumer->head))
            return poll_lanes(ring);
        tsm_relax();
    }
    return 0;
}

static __attribute__((noinline)) int await_messages(struct tenshm_ring *ring,
                                                    struct tsm_limit *limit)
{
    if (ring->consumer.last_large_size)
        tsm_bell_ring_one(&ring->shared->blocks); /* Once a turn, not once a message. */
    if (limit->timeout != 0)
        hang_back(&ring->consumer);
    int found = poll_lanes(ring);
    if (!found && limit->timeout != 0 && ring->consumer.lane)
        found = linger(ring);
    if (found)
        return found;
    uint64_t size = ring->consumer.last_large_size;
    ring->consumer.last_large_size = 0;
    return tsm_bell_wait(&(struct tsm_waiter){.bell = &ring->shared->messages,
                                              .poll = poll_messages,
                                              .patrol = patrol,
                                              .context = ring,
                                              .timed_out = "the ring has no message",
                                              .patience = &ring->consumer.patience,
                                              .bytes_under_way = size},
                         limit);
}

/* ---- Reading records ----------------------------------------------------------------------- */

enum { SMALL, LARGE, RELEASED };

static struct tsm_claim block_of(struct tenshm_ring *ring, const struct record *record)
{
    const struct large_record *large = (const struct large_record *)record;
    return (struct tsm_claim){tsm_heap_at(&ring->channel.heap, large->ref), large->state,
                              large->ref};
}

static __attribute__((noinline)) int
read_large(struct tenshm_ring *ring, const struct record *record, struct tenshm_message *out)
{
    struct tsm_claim claim = block_of(ring, record);
    if (!claim.block)
        return tsm_unmapped();
    /* A consumer that died between freeing the block and moving the head had released it. */
    if (LOAD(claim.block->state, relaxed) != claim.state)
        return RELEASED;
    out->data = claim.block->data;
    out->size = ring->consumer.last_large_size = LOAD(claim.block->size, relaxed);
    return tsm_heap_fits(&ring->channel.heap, claim.ref, out->size)
               ? LARGE
               : tsm_channel_damaged(&ring->channel);
}

/* Describe the message at `*mark`, move `*mark` past it, and say which kind it is. */
TSM_HOT int read_message(struct tenshm_ring *ring, tsm_mark *mark, const struct record **at,
                         struct tenshm_message *out)
{
    const struct record *record = ring_record(ring, ring->consumer.buffer, *mark);
    if (UNLIKELY(record->size == RECORD_PADDING)) {
        *mark = mark_after(*mark, 0, record->span);
        record = ring_record(ring, ring->consumer.buffer, *mark);
    }
    struct record copy = *record;
    bool large = copy.size == RECORD_LARGE;
    if (UNLIKELY(!ring_record_fits(ring, *mark, copy.span,
                                   large ? sizeof(struct large_record) - sizeof(copy) : copy.size)))
        return tsm_channel_damaged(&ring->channel);
    *mark = mark_after(*mark, 1, copy.span);
    *at = record;
    *out = (struct tenshm_message){record_data(record, copy.span), copy.size, copy.tag,
                                   ring->consumer.index};
    return UNLIKELY(large) ? read_large(ring, record, out) : SMALL;
}

TSM_HOT void move_head(struct consumer *consumer, tsm_mark mark)
{
    struct lane *lane = consumer->lane;
    consumer->head = mark;
    STORE(lane->head, mark, release); /* Pairs with room(): we have finished with those bytes. */
    if (tsm_bell_has_sleepers(&lane->room) &&
        (int32_t)(mark_bytes(mark) - LOAD(lane->wake_at, relaxed)) >= 0)
        tsm_bell_ring(&lane->room);
}

static __attribute__((noinline)) void free_large(struct tenshm_ring *ring,
                                                 const struct record *record)
{
    tsm_heap_free(&ring->channel.heap, block_of(ring, record), TSM_NO_SEAT);
    tsm_fault_point("ring-block-freed");
}

/* Wait for a message, and describe it. The head is just before it, and `*mark` just after. */
TSM_HOT int first_message(struct tenshm_ring *ring, struct tsm_limit *limit, tsm_mark *mark,
                          const struct record **record, struct tenshm_message *out)
{
    struct consumer *consumer = &ring->consumer;
    for (;;) {
        if (mark_count(consumer->head) == consumer->stop)
            TSM_TRY(await_messages(ring, limit));
        *mark = consumer->head;
        if (consumer->written - mark_bytes(*mark) > PREFETCH_BYTES + 2 * TSM_CACHE_LINE) {
            __builtin_prefetch(ring_record(ring, consumer->buffer, *mark + PREFETCH_BYTES));
            __builtin_prefetch(
                ring_record(ring, consumer->buffer, *mark + PREFETCH_BYTES + TSM_CACHE_LINE));
        }
        int kind = read_message(ring, mark, record, out);
        if (LIKELY(kind != RELEASED))
            return kind;
        move_head(consumer, *mark);
    }
}

TSM_HOT int get(struct tenshm_ring *ring, void *buffer, size_t capacity, struct tsm_limit *limit,
                struct tenshm_message *out)
{
    struct tenshm_message message;
    const struct record *record;
    tsm_mark mark;
    int kind = first_message(ring, limit, &mark, &record, &message);
    TSM_TRY(kind);
    if (UNLIKELY(message.size > capacity)) {
        out->size = message.size;
        return tsm_fail_too_small(message.size, capacity);
    }
    tsm_copy(buffer, message.data, message.size);
    if (UNLIKELY(kind == LARGE))
        free_large(ring, record);
    move_head(&ring->consumer, mark);
    *out = (struct tenshm_message){buffer, message.size, message.tag, message.lane};
    return 0;
}

int tenshm_ring_get(struct tenshm_ring *ring, void *buffer, size_t capacity, double timeout,
                    struct tenshm_message *out)
{
    struct tsm_limit limit = {timeout};
    TSM_TRY(step_in(ring, &limit));
    int result = get(ring, buffer, capacity, &limit, out);
    step_aside(&ring->consumer);
    return result;
}

/* After step_in(), which in a forked child forgets the parent's thread: ours may have its name. */
TSM_HOT int follow_reader(struct tenshm_ring *ring)
{
    if (UNLIKELY(LOAD(ring->consumer.followed, relaxed) != tsm_thread())) {
        TSM_TRY(tsm_ring_follow_thread(ring));
        STORE(ring->consumer.followed, tsm_thread(), relaxed);
    }
    return 0;
}

TSM_HOT int peek(struct tenshm_ring *ring, struct tenshm_message *out, size_t capacity,
                 double timeout, size_t *count)
{
    struct consumer *consumer = &ring->consumer;
    struct tsm_limit limit = {timeout};
    const struct record *record;
    tsm_mark mark;
    TSM_TRY(step_in(ring, &limit));
    int kind = follow_reader(ring);
    if (LIKELY(kind == 0))
        kind = first_message(ring, &limit, &mark, &record, out);
    if (UNLIKELY(kind < 0)) {
        step_aside(consumer);
        return kind;
    }
    size_t seen = 1;
    while (seen < capacity && mark_count(mark) != consumer->stop &&
           (kind = read_message(ring, &mark, &record, &out[seen])) >= 0 && kind != RELEASED)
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
    struct consumer *consumer = &ring->consumer;
    if (UNLIKELY(LOAD(consumer->thread, relaxed) != tsm_thread() ||
                 LOAD(consumer->epoch, relaxed) != tsm_fork_epoch || count > consumer->peeked))
        return tsm_fail(EINVAL, "this thread has not peeked at %zu messages; peek, then release",
                        count);
    tsm_mark mark = consumer->head;
    int kind = SMALL;
    for (size_t i = 0; i < count && kind >= 0; i++) {
        struct tenshm_message message;
        const struct record *record;
        tsm_mark before = mark;
        kind = read_message(ring, &mark, &record, &message);
        if (UNLIKELY(kind == LARGE)) {
            move_head(consumer, before); /* A successor must find a freed block only at the head. */
            free_large(ring, record);
        }
    }
    move_head(consumer, mark);
    step_aside(consumer);
    return kind < 0 ? kind : 0;
}
