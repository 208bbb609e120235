/*
 * The table of a channel's participants. Each has an entry, whose index is short enough to name it
 * as the owner in a block's state word.
 *
 * An entry holds its participant's member_id. To clean up after a dead participant, a process first
 * puts its own member_id there, with TSM_CLEANING. So one process cleans an entry at a time, and if
 * that cleaner dies, another starts again. A cleaner may also be stopped, so whoever finds one at
 * work helps it, by doing the part that other processes may be waiting for.
 */
#pragma once

#include "channel/common/channel.h"

#define TSM_MAX_PARTICIPANTS 16384

enum tsm_role {
    /* Has opened a ring, but has not yet put or read. */
    /* Left normally, so its exit is not a kill and its other roles lapse. */
    TSM_PRODUCER = 1 << 0,
    TSM_TAKER = 1 << 1,
    TSM_UNDECIDED = 1 << 2,
    TSM_LEFT = 1 << 3,
};

/* Flags in an entry's member_id: the id is a cleaner's, and another process has helped it. */
#define TSM_CLEANING ((uint64_t)1 << 63)
#define TSM_HELPED ((uint64_t)1 << 62)

/* The first member of each entry in the table. */
struct tsm_participant {
    _Atomic uint64_t member_id; /* 0 while vacant. */
    _Atomic uint32_t roles;     /* Written by the process that member_id names. */
};

struct tsm_shared_participants {
    _Atomic uint32_t killed_roles; /* The roles that killed participants had. */
    _Atomic uint32_t probe_cursor; /* The next entry to check for a death. A hint. */
    struct tsm_shared_slab_array entries;
};

struct tsm_participants {
    struct tsm_channel *channel;
    struct tsm_shared_participants *shared;
    /* Undo whatever a participant left half done. It may be run again after a crash. */
    int (*clean)(struct tsm_channel *channel, struct tsm_participant *entry, unsigned index);
    /*
     * Optional: the part of clean() that others may be waiting for. Any number of processes may run
     * it at once, and each may be stopped in it.
     */
    int (*help)(struct tsm_channel *channel, struct tsm_participant *entry, unsigned index);
    /* Wake whoever was waiting for a participant that is now gone. */
    void (*on_removed)(struct tsm_channel *channel);
    /* Optional: whether a vacant entry can be reused. If not, the table grows instead. */
    bool (*is_reusable)(struct tsm_channel *channel, struct tsm_participant *entry);
    struct tsm_slab_array entries;
};

void tsm_participants_attach(struct tsm_participants *participants, struct tsm_channel *channel,
                             struct tsm_shared_participants *shared, size_t stride);

/* Take an entry for this process, with no role yet. */
int tsm_participants_add(struct tsm_participants *participants, unsigned *index,
                         struct tsm_participant **out);

/* Clean and vacate an entry that holds this process's member_id. */
int tsm_participants_remove(struct tsm_participants *participants, unsigned index);

/* Clean and vacate the entries of dead participants. */
int tsm_participants_reap(struct tsm_participants *participants);

/* The number of living participants that have `role`. */
uint64_t tsm_participants_count_alive(struct tsm_participants *participants, unsigned role);

/* Whether a participant with any of `roles` was killed, and none is left. Makes no system call. */
bool tsm_participants_lost_last(struct tsm_participants *participants, unsigned roles);
