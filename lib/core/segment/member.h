/*
 * Who is alive. A member of a segment has a ticket, a number that is never given out again, and
 * locks the byte of that number. The kernel drops the lock when the process dies, and not when it
 * stops. So a shared word that holds a ticket names its owner, with no table and no generations.
 */
#pragma once

#include "core/segment/segment.h"

/* Tickets count up from 1. Safe from any thread; a forked child has none of its parent's. */
int tsm_member_join(struct tsm_segment *segment, struct tsm_header *header, uint64_t *ticket);

/* In a segment that gives out no tickets: take this one, or fail with -EBUSY and no message. */
int tsm_member_take(struct tsm_segment *segment, uint64_t ticket);

/* The same, but together with any others who share it. Nobody can take it meanwhile. */
int tsm_member_share(struct tsm_segment *segment, uint64_t ticket);

/* Look dead from now on. Only for a ticket that this process took. Closing leaves with them all. */
void tsm_member_leave(struct tsm_segment *segment, uint64_t ticket);

/* One system call, whose cost grows with the members: about 14 us for 1,000. */
bool tsm_member_is_alive(const struct tsm_segment *segment, uint64_t ticket);
