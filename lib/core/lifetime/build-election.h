/*
 * Everyone who wants an object built holds one empty segment, its room. The room's leader builds.
 *
 * If the room's name cannot be had, as when another user has taken it, it gets a random ending.
 * There can then be several rooms for one object, but only one of them has a leader.
 */
#pragma once

#include "core/segment/segment.h"

/* Undo it with tsm_room_leave(), even on failure. */
int tsm_room_enter(const struct tsm_name *wanted, struct tsm_segment *room);

/* Become the one who builds, or fail with -EBUSY and no message. */
int tsm_room_lead(const struct tsm_name *wanted, struct tsm_segment *room);

/* Keep `built` alive for those who wait, as its builder may be through before they look again. */
void tsm_room_offer(const struct tsm_segment *built, const struct tsm_segment *room);

void tsm_room_leave(struct tsm_segment *room);
