/*
 * Seats: a small number for each participant, short enough for a block's state word.
 *
 * A seat holds its occupant's ticket. To clean up after a dead occupant, a process first puts its
 * own ticket there. So one process cleans a seat at a time, and if it dies, another starts again.
 * In case it is stopped, whoever finds it at work does the part that others may be waiting for.
 */
#pragma once

#include "channel/common/channel.h"

#define TSM_MAX_PARTICIPANTS 16384

enum tsm_role {
    TSM_PRODUCER = 1 << 0,
    TSM_TAKER = 1 << 1,
    TSM_UNDECIDED = 1 << 2, /* Has opened a ring, and not yet shown what for. */
    TSM_LEFT = 1 << 3, /* The occupant's end is no death, and its other roles no longer count. */
};

/* Beside a seat's ticket: it is a cleaner's, and another has done the urgent part for it. */
#define TSM_CLEANING ((uint64_t)1 << 63)
#define TSM_HELPED ((uint64_t)1 << 62)

/* Starts each element of a roster. */
struct tsm_participant {
    _Atomic uint64_t member_id; /* 0 while vacant. */
    _Atomic uint32_t roles;     /* Written by the holder of the ticket. */
};

struct tsm_shared_participants {
    _Atomic uint32_t killed_roles; /* Roles that a killed occupant had. */
    _Atomic uint32_t probe_cursor; /* Where newcomers go on looking for the dead. A hint. */
    struct tsm_shared_slab_array entries;
};

struct tsm_participants {
    struct tsm_channel *channel;
    struct tsm_shared_participants *shared;
    /* Undo whatever an occupant may have left half done. It may be run again after a crash. */
    int (*clean)(struct tsm_channel *channel, struct tsm_participant *entry, unsigned index);
    /* Optional: the urgent part of that. Any number may run it at once, and for any length of time.
     */
    int (*help)(struct tsm_channel *channel, struct tsm_participant *entry, unsigned index);
    /* Wake whoever waits on a seat's occupant, now that it is gone. */
    void (*on_removed)(struct tsm_channel *channel);
    /* Optional: whether a vacant seat is as good as a new one. */
    bool (*is_reusable)(struct tsm_channel *channel, struct tsm_participant *entry);
    struct tsm_slab_array entries;
};

void tsm_participants_attach(struct tsm_participants *participants, struct tsm_channel *channel,
                             struct tsm_shared_participants *shared, size_t stride);

/* Take a seat, with no role yet. */
int tsm_participants_add(struct tsm_participants *participants, unsigned *index,
                         struct tsm_participant **out);

/* Clean and give up a seat of this process's. */
int tsm_participants_remove(struct tsm_participants *participants, unsigned index);

/* Clean and vacate the seats of the dead. */
int tsm_participants_reap(struct tsm_participants *participants);

/* Seats whose occupants have `role` and are alive. */
uint64_t tsm_participants_count_alive(struct tsm_participants *participants, unsigned role);

/* Whether one with any of `roles` was found killed, and no other is seated. No system call. */
bool tsm_participants_lost_last(struct tsm_participants *participants, unsigned roles);
