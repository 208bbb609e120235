/*
 * Reading a large block that may be freed meanwhile. Touching it after its pages were given back
 * would fault them in again, or raise SIGBUS. So the reader posts a notice, and whoever is about to
 * give the pages back looks for one.
 */
#include "channel/common/channel.h"

/* A notice is a ticket above a block. */
static bool is_void(struct tsm_channel *channel, _Atomic uint64_t *place, uint64_t notice)
{
    if (tsm_channel_is_alive(channel, notice >> 32))
        return false;
    CAS(*place, notice, 0, relaxed);
    return true;
}

bool tsm_heap_is_borrowed(struct tsm_heap *heap, tsm_ref ref)
{
    FENCE(seq_cst); /* Either we see the notice, or its reader sees the block's new generation. */
    for (unsigned i = 0; i < TSM_NOTICES; i++) {
        _Atomic uint64_t *place = &heap->shared->notices[i];
        uint64_t notice = LOAD(*place, acquire); /* If it is gone, so is its reader. */
        if ((tsm_ref)notice == ref && !is_void(tsm_channel_of(heap), place, notice))
            return true;
    }
    return false;
}

static _Atomic uint64_t *post_notice(struct tsm_channel *channel, tsm_ref ref)
{
    if ((!tsm_channel_has_ticket(channel) && tsm_channel_join(channel) < 0) ||
        channel->ticket > UINT32_MAX)
        return NULL;
    _Atomic uint64_t *notices = channel->heap.shared->notices;
    for (unsigned i = 0; i < TSM_NOTICES; i++)
        if (!LOAD(notices[i], relaxed) && CAS(notices[i], 0, channel->ticket << 32 | ref, seq_cst))
            return &notices[i];
    for (unsigned i = 0; i < TSM_NOTICES; i++)
        is_void(channel, &notices[i], LOAD(notices[i], relaxed)); /* For the next reader. */
    return NULL;
}

/* Slower, but safe with no notice: the kernel reads a hole as zeros. */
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

int tsm_heap_read_large(struct tsm_heap *heap, struct tsm_claim claim, uint64_t offset, void *to,
                        size_t size)
{
    struct tsm_channel *channel = tsm_channel_of(heap);
    _Atomic uint64_t *notice = post_notice(channel, claim.ref);
    if (!notice)
        return read_file(&channel->space.segment,
                         tsm_heap_offset(heap, claim.ref) + sizeof(struct tsm_large_prefix) +
                             sizeof(struct tsm_block) + offset,
                         to, size);
    if (tsm_same_generation(LOAD(claim.block->state, seq_cst), claim.state))
        tsm_copy(to, claim.block->data + offset, size);
    STORE(*notice, 0, release);
    return 0;
}
