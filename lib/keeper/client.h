/*
 * The keeper is a small process, one for each user and namespace, that is started on demand and
 * leaves when it has nothing to watch. It removes what nobody holds, and keeps for a segment what
 * must outlive any one process: the descriptor of its device memory, or a lock on its pages.
 */
#pragma once

#include "core/segment/segment.h"

/* Start the keeper unless it runs. */
int tsm_keeper_ensure(const char *ns);

/* Differs from one keeper to the next; 0 if none runs. */
uint64_t tsm_keeper_identity(const char *ns);

/* Have the keeper, if one runs, drop what it kept for segments that are gone, and wait for that. */
void tsm_keeper_tidy(const char *ns);

/* Leave a copy of `memory` with the keeper until the segment is gone. Gives the keeper's identity.
 */
int tsm_keeper_deposit(const struct tsm_segment *segment, int memory, uint64_t *keeper);

/* Get a copy back, and the keeper's identity. -ENODATA, with no message, if it has none. */
int tsm_keeper_withdraw(const struct tsm_segment *segment, struct tsm_clofork_fd *memory,
                        uint64_t *keeper);

/* Have the keeper lock the segment in RAM until it is gone. */
int tsm_keeper_pin(const struct tsm_segment *segment);
bool tsm_keeper_has_pinned(const struct tsm_segment *segment);
