/* The producer's side of a lane. */
#include "channel/ring/ring.h"

/* A lane starts with this much, and doubles as its first lap goes on. */
#define FIRST_PAGES ((uint32_t)16 << 10)
/*
 * How long a producer waits for half its lane to be free, so that one wake-up serves many messages.
 */
#define BULK_WAIT_SECONDS 0.01
#define LANES_PER_BULK_WAIT 64 /* With more lanes, each takes longer to drain. */
#define MAX_BULK_WAITS 25
/* Smaller messages gain more from being packed than from being aligned. */
#define ALIGNED_FROM 256

struct ring_room_wait {
    struct tenshm_ring *ring;
    struct ring_producer *producer;
    uint32_t bytes;
};

TSM_HOT uint32_t stride_of(uint64_t size)
{
    return (uint32_t)(sizeof(struct ring_record) + size + RECORD_ALIGNMENT - 1) & -RECORD_ALIGNMENT;
}

TSM_HOT uint32_t max_stride(uint64_t size)
{
    return stride_of(size) + (size < ALIGNED_FROM ? 0 : RECORD_MAX_GAP);
}

/* The gap that aligns a message of `size` bytes at the tail, in units of RECORD_ALIGNMENT. */
TSM_HOT uint32_t gap_units_for(const struct ring_producer *producer, uint64_t size)
{
    return size < ALIGNED_FROM ? 0 : ~position_bytes(producer->tail) / RECORD_ALIGNMENT % 4;
}

TSM_HOT bool fits_in_lane(const struct tenshm_ring *ring, uint64_t size)
{
    return size <= ring_longest_record(ring) - sizeof(struct ring_record) - RECORD_MAX_GAP;
}

TSM_HOT void move_tail(struct ring_producer *producer, uint32_t messages, uint32_t stride)
{
    producer->tail = position_after(producer->tail, messages, stride);
    /* Pairs with the consumer's and the watchers' acquires: the record is whole. */
    STORE(producer->lane->tail, producer->tail, release);
    /*
     * A watcher that sees our next writes also sees this tail, and so knows that it was overtaken.
     */
    FENCE(release);
}

TSM_HOT void publish(struct tenshm_ring *ring, struct ring_producer *producer,
                     struct ring_record record)
{
    *ring_record_at(ring, producer->buffer, producer->tail) = record;
    tsm_fault_point("ring-written");
    move_tail(producer, 1, record.stride);
    tsm_fault_point("ring-committed");
    tsm_wakeup_all(&ring->shared->messages);
}

static uint32_t free_bytes(const struct tenshm_ring *ring, const struct ring_producer *producer)
{
    /* Pairs with move_head(): the consumer has finished with what lies before the head. */
    uint32_t used =
        position_bytes(producer->tail) - position_bytes(LOAD(producer->lane->head, acquire));
    return used < ring->lane_bytes ? ring->lane_bytes - used : 0;
}

static int poll_room(void *context)
{
    const struct ring_room_wait *wait = context;
    TSM_TRY(ring_check_open(wait->ring));
    return free_bytes(wait->ring, wait->producer) >= wait->bytes;
}

int tsm_ring_check_consumer(struct tenshm_ring *ring, const struct ring_producer *producer)
{
    TSM_TRY(tsm_ring_check_peers(ring, producer->index));
    uint8_t state = LOAD(ring->shared->consumer_state, relaxed);
    if (ring->shared->patient || state < CONSUMER_CLOSED)
        return 0;
    /* `consumer_state` is updated once a tick, so a new consumer may have come since. */
    uint64_t consumer = LOAD(ring->shared->consumer, relaxed);
    if (consumer && tsm_channel_is_alive(&ring->channel, consumer))
        return 0;
    if (state == CONSUMER_CLOSED)
        return tsm_fail(EPIPE,
                        "the ring '%s' is full and its consumer has closed it; start another",
                        tenshm_ring_name(ring));
    return tsm_fail(EOWNERDEAD, "the ring '%s' is full and its consumer was killed; start another",
                    tenshm_ring_name(ring));
}

static int check_peers(void *context)
{
    const struct ring_room_wait *wait = context;
    return tsm_ring_check_consumer(wait->ring, wait->producer);
}

static int await_room(struct tenshm_ring *ring, struct ring_producer *producer, uint32_t bytes,
                      uint32_t wake_for_bytes, struct tsm_time_limit *limit)
{
    struct ring_room_wait wait = {ring, producer, bytes};
    STORE(producer->lane->wake_at,
          position_bytes(producer->tail) + wake_for_bytes - ring->lane_bytes, relaxed);
    return tsm_wakeup_wait(
        &(struct tsm_waiter){.wakeup = &producer->lane->room,
                             .poll = poll_room,
                             .check_peers = check_peers,
                             .context = &wait,
                             .timeout_message =
                                 "the ring is full: its consumer is behind or absent",
                             .pauses = TSM_PAUSES_PER_MICROSECOND,
                             .may_miss_wakeup = wake_for_bytes > bytes,
                             .bytes_in_flight = producer->last_size},
        limit);
}

static int ensure_room(struct tenshm_ring *ring, struct ring_producer *producer, uint32_t bytes,
                       struct tsm_time_limit *limit)
{
    if (free_bytes(ring, producer) >= bytes)
        return 0;
    unsigned lanes = tsm_slab_array_count(&ring->lanes.entries);
    double bulk_wait =
        BULK_WAIT_SECONDS * (double)tsm_min(1 + lanes / LANES_PER_BULK_WAIT, MAX_BULK_WAITS);
    if (tsm_time_limit_exceeds(limit, bulk_wait)) {
        int result =
            await_room(ring, producer, tsm_max(bytes, ring->lane_bytes / 16), ring->lane_bytes / 2,
                       &(struct tsm_time_limit){.timeout = bulk_wait});
        if (result != -ETIMEDOUT || free_bytes(ring, producer) >= bytes)
            return result == -ETIMEDOUT ? 0 : result;
    }
    return await_room(ring, producer, bytes, bytes, limit);
}

/*
 * Until all its pages are reserved, a lane keeps room for one header, so it can always pad and
 * wrap.
 */
static uint32_t usable_bytes(const struct tenshm_ring *ring, const struct tsm_ring_lane *lane)
{
    uint32_t reserved = LOAD(lane->reserved, relaxed);
    return reserved >= ring->lane_bytes ? ring->lane_bytes
                                        : reserved - tsm_min(reserved, sizeof(struct ring_record));
}

static int add_pages(struct tenshm_ring *ring, struct ring_producer *producer, uint32_t end)
{
    struct tsm_ring_lane *lane = producer->lane;
    if (end <= usable_bytes(ring, lane))
        return 0;
    uint32_t wanted = tsm_min(tsm_max(FIRST_PAGES, (uint64_t)2 << tsm_log2(end)), ring->lane_bytes);
    TSM_TRY(tsm_slab_array_reserve(&ring->buffers, producer->index, LOAD(lane->reserved, relaxed),
                                   wanted));
    STORE(lane->reserved, wanted, relaxed); /* The next tail that we store releases it. */
    return 0;
}

static uint32_t offset_of_tail(const struct tenshm_ring *ring, const struct ring_producer *producer)
{
    return position_bytes(producer->tail) & (ring->lane_bytes - RECORD_ALIGNMENT);
}

int tsm_ring_make_room(struct tenshm_ring *ring, struct ring_producer *producer, uint32_t stride,
                       struct tsm_time_limit *limit)
{
    struct tsm_ring_lane *lane = producer->lane;
    producer->writable_end = position_bytes(producer->tail);
    uint32_t offset = offset_of_tail(ring, producer), to_end = ring->lane_bytes - offset;
    struct ring_memory_wait wait = {stride};
    int paged = 0;
    /* With no memory to grow into, go round in the pages that there are, if the record fits. */
    while (stride <= to_end && (paged = add_pages(ring, producer, offset + stride)) == -ENOSPC &&
           stride > offset)
        TSM_TRY(tsm_ring_await_memory(ring, producer, &wait, limit));
    if (paged != -ENOSPC)
        TSM_TRY(paged);
    if (!(producer->buffer = tsm_slab_array_at(&ring->buffers, producer->index)))
        return tsm_map_error();
    if (stride > to_end || paged == -ENOSPC) {
        TSM_TRY(ensure_room(ring, producer, to_end, limit));
        *ring_record_at(ring, producer->buffer, producer->tail) =
            (struct ring_record){.stride = to_end, .size = RECORD_PADDING};
        move_tail(producer, 0, to_end);
        producer->writable_end = position_bytes(producer->tail);
        offset = 0;
    }
    TSM_TRY(ensure_room(ring, producer, stride, limit));
    producer->writable_end +=
        tsm_min(free_bytes(ring, producer), usable_bytes(ring, lane) - offset);

    uint64_t before = LOAD(lane->sent_before, relaxed);
    STORE(lane->sent_before, before + (uint32_t)(position_messages(producer->tail) - before),
          release);
    return 0;
}

static __attribute__((noinline)) int reserve_slowly(struct tenshm_ring *ring, uint64_t size,
                                                    double timeout, struct ring_producer **out)
{
    TSM_TRY(ring_check_open(ring));
    if (!*out)
        TSM_TRY(tsm_ring_add_producer(ring, out));
    struct ring_producer *producer = *out;
    producer->reserved_plus_one = 0;
    producer->last_size = size;
    if (producer->large.block)
        tsm_heap_free(&ring->channel.heap, producer->large, producer->index);
    producer->large.block = NULL;

    struct tsm_time_limit limit = {timeout};
    if (fits_in_lane(ring, size))
        return tsm_ring_make_room(ring, producer, max_stride(size), &limit);
    return tsm_ring_reserve_large(ring, producer, size, &limit);
}

TSM_HOT int reserve(struct tenshm_ring *ring, uint64_t size, double timeout,
                    struct ring_producer **out, char **data)
{
    struct ring_producer *producer = ring_find_producer(ring);
    if (UNLIKELY(!producer || !fits_in_lane(ring, size) || producer->large.block ||
                 max_stride(size) > producer->writable_end - position_bytes(producer->tail) ||
                 LOAD(ring->shared->is_shut_down, relaxed))) {
        struct ring_producer *found = producer;
        TSM_TRY(reserve_slowly(ring, size, timeout, &found));
        producer = found;
    }
    if (producer->writable_end - position_bytes(producer->tail) >
        PREFETCH_BYTES + 2 * TSM_CACHE_LINE) {
        char *ahead =
            (char *)ring_record_at(ring, producer->buffer, producer->tail) + PREFETCH_BYTES;
        tsm_prefetch_to_write(ahead);
        tsm_prefetch_to_write(ahead + TSM_CACHE_LINE);
    }
    *out = producer;
    *data = UNLIKELY(producer->large.block)
                ? producer->large.block->data
                : record_data(ring_record_at(ring, producer->buffer, producer->tail),
                              gap_units_for(producer, size));
    return 0;
}

static __attribute__((noinline)) void
commit_large(struct tenshm_ring *ring, struct ring_producer *producer, uint64_t size, uint64_t tag)
{
    struct tsm_block *block = TSM_TAKE(producer->large.block);
    uint64_t state = tsm_state(producer->large.state, TSM_BLOCK_FILLED, producer->index);
    STORE(block->size, size, relaxed);
    STORE(block->number, position_messages(producer->tail), relaxed);
    /* Releases `number`, from which clean_lane() tells whether the message was committed. */
    STORE(block->state, state, release);
    struct ring_large_record *record =
        (void *)ring_record_at(ring, producer->buffer, producer->tail);
    record->state = state;
    record->ref = producer->large.ref;
    publish(ring, producer, (struct ring_record){producer->large_stride, RECORD_LARGE, tag});
}

TSM_HOT void commit(struct tenshm_ring *ring, struct ring_producer *producer, uint64_t reserved,
                    uint64_t size, uint64_t tag)
{
    uint32_t gap_units = gap_units_for(producer, reserved);
    producer->reserved_plus_one = 0;
    if (UNLIKELY(producer->large.block))
        commit_large(ring, producer, size, tag);
    else
        publish(ring, producer,
                (struct ring_record){stride_of(size) + record_gap(gap_units) + gap_units,
                                     (uint32_t)size, tag});
}

TSM_HOT int put(struct tenshm_ring *ring, const struct tenshm_bytes *pieces, size_t count,
                uint64_t tag, double timeout)
{
    struct ring_producer *producer;
    char *data;
    uint64_t size = tsm_pieces_size(pieces, count);
    TSM_TRY(reserve(ring, size, timeout, &producer, &data));
    tsm_fault_point("ring-reserved");
    tsm_pieces_copy(data, pieces, count);
    commit(ring, producer, size, size, tag);
    return 0;
}

int tenshm_ring_put(struct tenshm_ring *ring, const void *data, size_t size, uint64_t tag,
                    double timeout)
{
    return put(ring, &(struct tenshm_bytes){data, size}, 1, tag, timeout);
}

int tenshm_ring_putv(struct tenshm_ring *ring, const struct tenshm_bytes *pieces, size_t count,
                     uint64_t tag, double timeout)
{
    return put(ring, pieces, count, tag, timeout);
}

int tenshm_ring_put_batch(struct tenshm_ring *ring, const struct tenshm_message *messages,
                          size_t count, double timeout, size_t *sent)
{
    int64_t deadline = tsm_deadline(timeout);
    for (*sent = 0; *sent < count; ++*sent) {
        const struct tenshm_message *message = &messages[*sent];
        struct tenshm_bytes piece = {message->data, message->size};
        int result = put(ring, &piece, 1, message->tag, 0);
        if (UNLIKELY(result == -ETIMEDOUT || result == -ENOSPC))
            result = tenshm_ring_putv(ring, &piece, 1, message->tag, tsm_timeout(deadline));
        TSM_TRY(result);
    }
    return 0;
}

int tenshm_ring_reserve(struct tenshm_ring *ring, size_t size, double timeout, void **out)
{
    struct ring_producer *producer;
    char *data;
    TSM_TRY(reserve(ring, size, timeout, &producer, &data));
    producer->reserved_plus_one = size + 1;
    *out = data;
    return 0;
}

int tenshm_ring_commit(struct tenshm_ring *ring, size_t size, uint64_t tag)
{
    struct ring_producer *producer = ring_find_producer(ring);
    if (UNLIKELY(!producer || size >= producer->reserved_plus_one))
        return tsm_fail(EINVAL, "this thread has not reserved %zu bytes; reserve, then commit",
                        size);
    TSM_TRY(ring_check_open(ring));
    commit(ring, producer, producer->reserved_plus_one - 1, size, tag);
    return 0;
}
