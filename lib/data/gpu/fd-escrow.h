/*
 * Passes the descriptor of a segment's device memory between processes, by way of the keeper.
 *
 * The creator stores the descriptor with the keeper, and other processes fetch it from there. Each
 * of them keeps its copy open, and a thread stores it again with the next keeper if this one is
 * killed. So the memory is lost only if the keeper and all of them die.
 */
#pragma once

#include "core/segment/segment.h"

struct tsm_fd_escrow {
    /* A forked child cannot use it, and would only keep the memory allocated. */
    struct tsm_clofork_fd memory;
    struct tsm_segment segment; /* A copy of the caller's, which must stay open. */
    uint64_t keeper;            /* The identity of the keeper that has the descriptor. */
    struct tsm_fd_escrow *next;
};

/* Store with the keeper the descriptor that `export_fd` makes of `handle`. */
int tsm_fd_escrow_create(const struct tsm_segment *segment,
                         int (*export_fd)(uint64_t handle, int *fd), uint64_t handle,
                         struct tsm_fd_escrow **out);

/* Get the descriptor from the keeper. Returns -ENODATA if it is lost. */
int tsm_fd_escrow_fetch(const struct tsm_segment *segment, struct tsm_fd_escrow **out);

/* Accepts NULL. */
void tsm_fd_escrow_close(struct tsm_fd_escrow *escrow);
