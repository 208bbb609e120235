/*
 * Reading a ring from the side. A watcher writes nothing that a producer or the consumer reads. It
 * copies a message first, and then checks that the producer cannot have overwritten it meanwhile.
 */
#include "channel/ring/ring.h"

enum { NOTHING, COPIED, MISSED };

static int add_new_lanes(struct tenshm_ring *ring)
{
    struct ring_watcher *watcher = &ring->watcher;
    unsigned count = tsm_slab_array_count(&ring->lanes.entries);
    if (count > watcher->lanes) {
        tsm_lane_position *positions = reallocarray(watcher->positions, count, sizeof(*positions));
        if (!positions)
            return tsm_fail_memory();
        watcher->positions = positions;
    }
    for (; watcher->lanes < count; watcher->lanes++) {
        struct tsm_ring_lane *lane = tsm_slab_array_at(&ring->lanes.entries, watcher->lanes);
        if (!lane)
            return tsm_map_error();
        watcher->positions[watcher->lanes] = watcher->started ? 0 : LOAD(lane->head, acquire);
    }
    watcher->started = true;
    return 0;
}

static int grow_copy_buffer(struct ring_watcher *watcher, size_t size)
{
    if (size < watcher->capacity)
        return 0;
    char *copy = malloc(size + 1);
    if (!copy)
        return tsm_fail_memory();
    free(watcher->copy);
    watcher->copy = copy;
    watcher->capacity = size + 1;
    return 0;
}

/* Whether the record that we copied from `position` cannot have been overwritten meanwhile. */
static bool is_intact(const struct tenshm_ring *ring, struct tsm_ring_lane *lane,
                      tsm_lane_position position)
{
    FENCE(acquire); /* Pairs with the fence in move_tail(), and with move_head(). */
    tsm_lane_position head = LOAD(lane->head, acquire), tail = LOAD(lane->tail, relaxed);
    uint32_t behind = position_messages(tail) - position_messages(position);
    if (behind <= position_messages(tail) - position_messages(head))
        return true; /* It is unreleased. */
    return behind <= ring->lane_bytes / RECORD_ALIGNMENT &&
           position_bytes(tail) - position_bytes(position) <=
               ring->lane_bytes - ring_longest_record(ring);
}

static int copy_large(struct tenshm_ring *ring, const struct ring_large_record *record,
                      size_t *size)
{
    struct tsm_heap *heap = &ring->channel.heap;
    struct tsm_block_snapshot snapshot = {tsm_heap_at(heap, record->ref), record->state,
                                          record->ref};
    if (!snapshot.block)
        return tsm_map_error();
    *size = LOAD(snapshot.block->size, relaxed);
    if (!tsm_heap_fits(heap, snapshot.ref, *size))
        return tsm_channel_damaged(&ring->channel);
    TSM_TRY(grow_copy_buffer(&ring->watcher, *size));
    TSM_TRY(tsm_heap_read(heap, &snapshot, 0, ring->watcher.copy, *size));
    FENCE(acquire); /* Pairs with the fence in tsm_heap_try_own(). */
    return tsm_same_generation(LOAD(snapshot.block->state, relaxed), snapshot.state) ? COPIED
                                                                                     : MISSED;
}

/* Copy the record at `*position`, with its data. Returns false if its header is not valid. */
static bool copy_record(struct tenshm_ring *ring, char *buffer, uint32_t reserved,
                        tsm_lane_position *position, struct ring_large_record *out)
{
    out->record = *ring_record_at(ring, buffer, *position);
    if (out->record.size == RECORD_PADDING) {
        *position = position_after(*position, 0, out->record.stride);
        out->record = *ring_record_at(ring, buffer, *position);
    }
    bool large = out->record.size == RECORD_LARGE;
    size_t size = large ? sizeof(*out) - sizeof(out->record) : out->record.size;
    if (size > ring_longest_record(ring) ||
        !ring_record_fits(ring, *position, out->record.stride, size) ||
        record_data(ring_record_at(ring, buffer, *position), out->record.stride) + size >
            buffer + reserved)
        return false;
    memcpy(large ? (char *)out + sizeof(out->record) : ring->watcher.copy,
           record_data(ring_record_at(ring, buffer, *position), out->record.stride), size);
    *position = position_after(*position, 1, out->record.stride);
    return true;
}

static int watch_lane(struct tenshm_ring *ring, unsigned index, struct tenshm_message *out,
                      uint64_t *skipped)
{
    struct ring_watcher *watcher = &ring->watcher;
    struct tsm_ring_lane *lane = tsm_slab_array_at(&ring->lanes.entries, index);
    tsm_lane_position start = watcher->positions[index], end = start;
    if (position_messages(LOAD(lane->tail, acquire)) == position_messages(start))
        return NOTHING;
    char *buffer = tsm_slab_array_at(&ring->buffers, index);
    if (!buffer)
        return tsm_map_error();
    struct ring_large_record copy;
    bool is_valid = copy_record(ring, buffer, LOAD(lane->reserved, relaxed), &end, &copy);
    if (!is_intact(ring, lane, start)) {
        watcher->positions[index] = LOAD(lane->head, acquire);
        *skipped += position_messages(watcher->positions[index]) - position_messages(start);
        return MISSED;
    }
    if (!is_valid)
        return tsm_channel_damaged(&ring->channel);
    size_t size = copy.record.size;
    int result = size == RECORD_LARGE ? copy_large(ring, &copy, &size) : COPIED;
    TSM_TRY(result);
    watcher->positions[index] = end;
    if (result == MISSED)
        ++*skipped;
    else
        *out = (struct tenshm_message){watcher->copy, size, copy.record.tag, index};
    return result;
}

static int watch_lanes(struct tenshm_ring *ring, struct tenshm_message *out, uint64_t *skipped)
{
    struct ring_watcher *watcher = &ring->watcher;
    int found = NOTHING;
    TSM_TRY(add_new_lanes(ring));
    for (unsigned i = 0; i < watcher->lanes; i++) {
        watcher->index = (watcher->index + 1) % watcher->lanes;
        int result = watch_lane(ring, watcher->index, out, skipped);
        if (result < 0 || result == COPIED)
            return result;
        found = result == MISSED ? MISSED : found;
    }
    return found;
}

int tenshm_ring_watch(struct tenshm_ring *ring, double timeout, struct tenshm_message *out,
                      uint64_t *skipped)
{
    *skipped = 0;
    if (!ring->watcher.started)
        tsm_ring_end_undecided(ring);
    TSM_TRY(grow_copy_buffer(&ring->watcher, ring_longest_record(ring)));
    int64_t started = tsm_now(), deadline = tsm_deadline(timeout);
    uint64_t outrun = 0;
    for (bool is_alone = false;;) {
        bool ended = tsm_ring_has_ended(ring); /* First, so that no earlier message is missed. */
        int result = watch_lanes(ring, out, skipped);
        if (result < 0 || result == COPIED)
            return result < 0 ? result : 0;
        if (result == MISSED && (!outrun++ || tsm_now() < deadline))
            continue;
        if (result == MISSED)
            return tsm_fail(ETIMEDOUT, "the ring's producers outrun this watcher");
        if (ended)
            return tsm_ring_fail_ended(ring);
        if (is_alone)
            return tsm_fail(ENOENT, "nobody else has the ring '%s'", tenshm_ring_name(ring));
        if ((is_alone = !tsm_segment_outlives_handle(&ring->channel.file.segment)))
            continue;
        /* Poll, because sleeping on the ring's wakeup would cost the producers a system call. */
        result = tsm_back_off((int64_t)tsm_max(started, tsm_now() - TSM_TICK_PERIOD), deadline);
        if (result < 0)
            return result == -EINTR ? tsm_fail_interrupted()
                                    : tsm_fail(ETIMEDOUT, "the ring has no new message");
    }
}
