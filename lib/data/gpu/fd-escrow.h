/* This process's copies of the descriptors that the keeper has, for the day that it is killed. */
#pragma once

#include "core/segment/segment.h"

struct tsm_deposit {
    struct tsm_clofork_fd memory; /* A forked child has no use for it, and would only pin it. */
    struct tsm_segment segment;   /* A copy of the caller's, which must stay open. */
    uint64_t keeper;              /* The identity of the keeper that has the descriptor. */
    struct tsm_deposit *next;
};

/* Deposit the descriptor that `export_fd` makes of `handle`. */
int tsm_deposit_make(const struct tsm_segment *segment, int (*export_fd)(uint64_t handle, int *fd),
                     uint64_t handle, struct tsm_deposit **out);

/* Get the descriptor from the keeper. -ENODATA if it is lost. */
int tsm_deposit_fetch(const struct tsm_segment *segment, struct tsm_deposit **out);

/* Accepts NULL. */
void tsm_deposit_close(struct tsm_deposit *deposit);
