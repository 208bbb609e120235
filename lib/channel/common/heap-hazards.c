/*
 * Reading a large block that may be freed meanwhile. Touching it after its pages were given back
 * would fault them in again, or raise SIGBUS. So the reader sets a hazard pointer to the block, and
 * whoever is about to give the pages back checks for one first.
 */
#include "channel/common/channel.h"

/* A hazard holds its reader's member_id in the high half, and the block's ref in the low half. */
static bool clear_if_reader_died(struct tsm_channel *channel, _Atomic uint64_t *slot,
                                 uint64_t hazard)
{
    if (tsm_channel_is_alive(channel, hazard >> 32))
        return false;
    CAS(*slot, hazard, 0, relaxed);
    return true;
}

bool tsm_heap_has_hazard(struct tsm_heap *heap, tsm_ref ref)
{
    FENCE(seq_cst); /* Either we see the hazard, or its reader sees the new generation. */
    for (unsigned i = 0; i < TSM_HAZARDS; i++) {
        _Atomic uint64_t *slot = &heap->shared->hazards[i];
        /* Pairs with the release in tsm_heap_read_large(): the reader has finished. */
        uint64_t hazard = LOAD(*slot, acquire);
        if ((tsm_ref)hazard == ref && !clear_if_reader_died(tsm_channel_of(heap), slot, hazard))
            return true;
    }
    return false;
}

static _Atomic uint64_t *set_hazard(struct tsm_channel *channel, tsm_ref ref)
{
    if ((!tsm_channel_has_joined(channel) && tsm_channel_join(channel) < 0) ||
        channel->member_id > UINT32_MAX)
        return NULL;
    _Atomic uint64_t *hazards = channel->heap.shared->hazards;
    for (unsigned i = 0; i < TSM_HAZARDS; i++)
        if (!LOAD(hazards[i], relaxed) &&
            CAS(hazards[i], 0, channel->member_id << 32 | ref, seq_cst))
            return &hazards[i];
    for (unsigned i = 0; i < TSM_HAZARDS; i++)
        /* All are in use. Clear those of dead readers, so that the next read finds one free. */
        clear_if_reader_died(channel, &hazards[i], LOAD(hazards[i], relaxed));
    return NULL;
}

/* This is slower, but needs no hazard, because the kernel reads a hole as zeros. */
static int read_file(const struct tsm_segment *segment, uint64_t offset, char *to, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(segment->fd, to + done, size - done, (off_t)(offset + done));
        if (count == 0)
            return tsm_segment_damaged(segment);
        if (count < 0 && errno != EINTR)
            return tsm_fail_errno("cannot read '%s'", segment->name.text);
        done += count < 0 ? 0 : (size_t)count;
    }
    return 0;
}

int tsm_heap_read_large(struct tsm_heap *heap, struct tsm_block_snapshot snapshot, uint64_t offset,
                        void *to, size_t size)
{
    struct tsm_channel *channel = tsm_channel_of(heap);
    _Atomic uint64_t *hazard = set_hazard(channel, snapshot.ref);
    if (!hazard)
        return read_file(&channel->file.segment,
                         tsm_heap_offset(heap, snapshot.ref) + sizeof(struct tsm_large_prefix) +
                             sizeof(struct tsm_block) + offset,
                         to, size);
    if (tsm_same_generation(LOAD(snapshot.block->state, seq_cst), snapshot.state))
        tsm_copy(to, snapshot.block->data + offset, size);
    STORE(*hazard, 0, release);
    return 0;
}
