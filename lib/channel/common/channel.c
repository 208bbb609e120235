#include "channel/common/channel.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <time.h>

static void attach(struct tsm_channel *channel, void *shared, size_t size)
{
    channel->shared = shared;
    channel->shared_size = size;
    channel->file.end = &channel->shared->end;
    tsm_heap_attach(&channel->heap, &channel->file, &channel->shared->heap);
}

int tsm_channel_create(struct tsm_channel *channel, const char *name, unsigned flags,
                       enum tenshm_kind kind, size_t size)
{
    struct tsm_name parsed;
    void *shared;
    TSM_TRY(tsm_name_new(name, &parsed));
    TSM_TRY(tsm_segment_create_mapped(&channel->file.segment, &parsed, flags, kind,
                                      TSM_CHANNEL_LAYOUT, size, &shared));
    attach(channel, shared, size);
    STORE(channel->shared->end, tsm_round_up(size, tsm_page_size()), relaxed);
    TSM_TRY(tsm_channel_join(channel));
    if (!(flags & TENSHM_KEEP))
        STORE(channel->shared->creator, channel->member_id, relaxed);
    return 0;
}

int tsm_channel_open(struct tsm_channel *channel, const char *name, double timeout,
                     enum tenshm_kind kind, size_t size)
{
    struct tsm_name parsed;
    void *shared;
    TSM_TRY(tsm_name_parse(name, &parsed));
    TSM_TRY(tsm_segment_open(&channel->file.segment, &parsed, kind, TSM_CHANNEL_LAYOUT,
                             tsm_deadline(timeout)));
    TSM_TRY(tsm_segment_map(&channel->file.segment, 0, size, true, &shared));
    attach(channel, shared, size);
    return 0;
}

void tsm_channel_close(struct tsm_channel *channel)
{
    if (channel->shared) {
        tsm_channel_leave(channel);
        munmap(channel->shared, channel->shared_size);
    }
    tsm_channel_file_close(&channel->file);
}

void *tsm_handle_new(size_t size)
{
    size = tsm_round_up(size, 128);
    void *handle = aligned_alloc(128, size);
    return handle ? memset(handle, 0, size) : NULL;
}

int tsm_channel_join(struct tsm_channel *channel)
{
    int result = 0;
    tsm_fork_lock();
    if (!tsm_channel_has_joined(channel)) {
        result =
            tsm_member_join(&channel->file.segment, &channel->shared->header, &channel->member_id);
        if (result == 0)
            STORE(channel->epoch, tsm_fork_epoch, release);
    }
    tsm_fork_unlock();
    return result;
}

void tsm_channel_leave(struct tsm_channel *channel)
{
    if (tsm_channel_has_joined(channel))
        CAS(channel->shared->creator, channel->member_id, 0, seq_cst);
}

bool tsm_channel_is_alive(struct tsm_channel *channel, uint64_t member_id)
{
    return (tsm_channel_has_joined(channel) && member_id == channel->member_id) ||
           tsm_member_is_alive(&channel->file.segment, member_id);
}

/* The coarse clock costs a fifth of the fine one, and is behind it by a few milliseconds. */
static int64_t current_tick(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (now.tv_sec * TSM_SECOND + now.tv_nsec + 50 * TSM_MILLISECOND) / TSM_TICK_PERIOD;
}

bool tsm_channel_begin_peer_check(struct tsm_channel *channel)
{
    struct tsm_shared_channel *shared = channel->shared;
    int64_t last = LOAD(shared->last_checked_tick, relaxed), tick = current_tick();
    if (LIKELY(tick == last) || !CAS(shared->last_checked_tick, last, tick, relaxed))
        return false;
    /*
     * A creator that leaves normally clears this word before it drops its lock, so read the word
     * again to tell that from a kill.
     */
    uint64_t creator = LOAD(shared->creator, seq_cst);
    if (creator && !tsm_channel_is_alive(channel, creator) &&
        LOAD(shared->creator, seq_cst) == creator)
        STORE(shared->creator_killed, true, release);
    return true;
}

int tsm_channel_check_creator(struct tsm_channel *channel)
{
    if (LOAD(channel->shared->creator_killed, acquire))
        return tsm_fail(EOWNERDEAD, "the process that created '%s' was killed",
                        tsm_channel_name(channel));
    return 0;
}

int tsm_fail_too_small(uint64_t needed, size_t capacity)
{
    return tsm_fail(EMSGSIZE, "the buffer has %zu bytes and needs %" PRIu64 "; give a larger one",
                    capacity, needed);
}
