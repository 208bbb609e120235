/*
 * A channel grows inside its one file, by extents that never move. Each process maps an extent when
 * it first meets it, so pointers stay valid and growth needs no lock.
 */
#pragma once

#include "channel/common/atomics.h"
#include "core/error.h"
#include "core/segment/segment.h"
#include "core/util.h"

struct tsm_channel_file {
    struct tsm_segment segment;
    _Atomic uint64_t *end;               /* Shared: where the next extent goes. */
    struct tsm_extent_mapping *mappings; /* Under the fork lock. */
};

/*
 * Give an extent its place in the file, unless it has one. It has no pages yet, so a process that
 * loses the race, or dies here, wastes only file offsets.
 */
int tsm_extent_place(struct tsm_channel_file *file, _Atomic uint64_t *offset, uint64_t size);

/*
 * Map a placed extent, and store its address in `*address`. It stays mapped until the file closes.
 */
int tsm_extent_map(struct tsm_channel_file *file, _Atomic uint64_t *offset, uint64_t size,
                   _Atomic(char *) *address);

void tsm_channel_file_close(struct tsm_channel_file *file);
