/* What a ring, a queue and a dict each start with: a file that grows, a heap, and a creator. */
#pragma once

#include "channel/common/heap.h"
#include "channel/common/wakeup.h"
#include "core/fault.h"
#include "core/segment/member.h"

#define TSM_CHANNEL_LAYOUT 2

struct tsm_shared_channel {
    struct tsm_header header;
    _Atomic uint64_t end;
    /* The creator's member_id. It is 0 once the creator has left, and in a kept channel. */
    _Atomic uint64_t creator;
    _Atomic uint8_t creator_killed;    /* Set by whoever finds out. */
    _Atomic int64_t last_checked_tick; /* The tick at which someone last looked for the dead. */
    struct tsm_shared_heap heap;
};

/* The first member of each handle. */
struct tsm_channel {
    struct tsm_shared_channel *shared;
    /* The fork epoch in which `member_id` was taken. It changes under the fork lock. */
    _Atomic unsigned epoch;
    uint64_t member_id;
    size_t shared_size;
    struct tsm_channel_file file;
    struct tsm_heap heap;
};

TSM_HOT struct tsm_channel *tsm_channel_of(struct tsm_heap *heap)
{
    return (struct tsm_channel *)((char *)heap - offsetof(struct tsm_channel, heap));
}

/* `size` is that of the kind's shared struct. The caller fills that in, and publishes. */
int tsm_channel_create(struct tsm_channel *channel, const char *name, unsigned flags,
                       enum tenshm_kind kind, size_t size);
int tsm_channel_open(struct tsm_channel *channel, const char *name, double timeout,
                     enum tenshm_kind kind, size_t size);

/* Accepts a channel that is all zeros, or whose creation failed. */
void tsm_channel_close(struct tsm_channel *channel);

/* Zeroed memory for a handle, aligned as TSM_CACHE_ALIGNED asks. Release it with free(). */
void *tsm_handle_new(size_t size);

/* Whether the handle's member_id is this process's own, and not inherited through fork(). */
TSM_HOT bool tsm_channel_has_joined(struct tsm_channel *channel)
{
    return LOAD(channel->epoch, acquire) == tsm_fork_epoch; /* Pairs with tsm_channel_join(). */
}

/* Take a member_id, unless this process has one. */
int tsm_channel_join(struct tsm_channel *channel);

/* If this process is the creator, its exit will no longer be reported as a kill. */
void tsm_channel_leave(struct tsm_channel *channel);

bool tsm_channel_is_alive(struct tsm_channel *channel, uint64_t member_id);

/*
 * Returns true to one caller in each tick. It has then checked that the creator is alive, and that
 * caller must check the other members. So a hundred idle processes make one round of system calls
 * between them, and not one each.
 */
bool tsm_channel_begin_peer_check(struct tsm_channel *channel);

static inline const char *tsm_channel_name(const struct tsm_channel *channel)
{
    return channel->file.segment.name.text;
}

#define tsm_channel_damaged(channel) (tsm_segment_damaged(&(channel)->file.segment), -EPROTO)

/* -EOWNERDEAD if the creator is known to have been killed. */
int tsm_channel_check_creator(struct tsm_channel *channel);

int tsm_fail_too_small(uint64_t needed, size_t capacity);
