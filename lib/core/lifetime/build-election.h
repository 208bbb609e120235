/*
 * Chooses which of the processes that want a dataset builds it, for tenshm_dataset_once().
 *
 * Each of them holds an empty, hidden segment, the election segment, and the one that gets a lock
 * on it is the builder. The kernel drops that lock if the builder dies, and another process then
 * wins.
 *
 * If the election segment's name cannot be had, as when another user has taken it, the name gets a
 * random ending. There can then be several election segments for one object, but still one builder.
 */
#pragma once

#include "core/segment/segment.h"

/* Open or create the election segment for `wanted`. Call tsm_election_leave(), even on failure. */
int tsm_election_join(const struct tsm_name *wanted, struct tsm_segment *election);

/* Become the builder, or fail with -EBUSY and no message if another process is. */
int tsm_election_try_win(const struct tsm_name *wanted, struct tsm_segment *election);

/*
 * Keep `built` alive for the waiting processes, by a loan that the election segments carry.
 * Otherwise the builder could close it before they next look for it.
 */
void tsm_election_lend_to_waiters(const struct tsm_segment *built,
                                  const struct tsm_segment *election);

void tsm_election_leave(struct tsm_segment *election);
