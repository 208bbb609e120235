/*
 * Tells whether a process that takes part in a segment, a member, is alive.
 *
 * A member gets an id that is never given out again, and locks the file's byte for that id. The
 * kernel drops the lock when the process dies, but not when it is stopped. So a shared word that
 * holds a member id names its owner for good, with no table of processes and no generation counts.
 */
#pragma once

#include "core/segment/segment.h"

/*
 * Take the next member id; they count up from 1. Any thread may call it. A forked child has none of
 * its parent's ids.
 */
int tsm_member_join(struct tsm_segment *segment, struct tsm_header *header, uint64_t *member_id);

/*
 * Take a fixed member id as an exclusive lock, or fail with -EBUSY and no message. This is only for
 * segments that nobody joins with tsm_member_join().
 */
int tsm_member_take(struct tsm_segment *segment, uint64_t member_id);

/* The same as a shared lock: others can share the id too, but nobody can take it meanwhile. */
int tsm_member_share(struct tsm_segment *segment, uint64_t member_id);

/*
 * Give up an id that this process took, so that the member looks dead. Closing the segment gives up
 * all of them.
 */
void tsm_member_leave(struct tsm_segment *segment, uint64_t member_id);

/* This makes one system call, whose cost grows with the members: about 14 us for 1,000. */
bool tsm_member_is_alive(const struct tsm_segment *segment, uint64_t member_id);
