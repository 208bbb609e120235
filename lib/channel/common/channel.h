/* What a ring, a queue and a dict each start with: a file that grows, a heap, and a creator. */
#pragma once

#include "channel/common/heap.h"
#include "channel/common/wakeup.h"
#include "core/fault.h"
#include "core/segment/member.h"

#define TSM_CHANNEL_LAYOUT 1

struct tsm_shared_channel {
    struct tsm_header header;
    _Atomic uint64_t end;
    /* Its ticket; 0 once it has left, or for a channel that is kept. */
    _Atomic uint64_t creator;
    _Atomic uint8_t creator_killed;    /* Set by whoever finds out. */
    _Atomic int64_t last_checked_tick; /* The tick at which someone last looked for the dead. */
    struct tsm_shared_heap heap;
};

/* The first member of each handle. */
struct tsm_channel {
    struct tsm_shared_channel *shared;
    /* The fork epoch in which `ticket` was taken. Changes under the fork lock. */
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

/* Zeroed memory for a handle, aligned for TSM_APART. Release it with free(). */
void *tsm_handle_new(size_t size);

/* Whether this process, rather than a parent, took the handle's ticket. */
TSM_HOT bool tsm_channel_has_joined(struct tsm_channel *channel)
{
    return LOAD(channel->epoch, acquire) == tsm_fork_epoch; /* Pairs with tsm_channel_join(). */
}

/* Take a ticket, unless this process has one. */
int tsm_channel_join(struct tsm_channel *channel);

/* If this process is the creator, its end is no death from now on. */
void tsm_channel_leave(struct tsm_channel *channel);

bool tsm_channel_is_alive(struct tsm_channel *channel, uint64_t member_id);

/*
 * True for one caller in each tick, who has then checked on the creator and is to check on the
 * other members. So a hundred idle processes make one round of system calls, and not a hundred.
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
