/*
 * A channel grows inside its one file, by extents that never move. Each process maps an extent when
 * it first meets it, so pointers stay valid and growth needs no lock.
 */
#pragma once

#include "channel/common/atomics.h"
#include "core/error.h"
#include "core/segment/segment.h"
#include "core/util.h"

struct tsm_space {
    struct tsm_segment segment;
    _Atomic uint64_t *end;        /* Shared: where the next extent goes. */
    struct tsm_mapping *mappings; /* Under the fork lock. */
};

/*
 * Give an extent its place in the file, unless it has one. It has no pages yet, so a process that
 * loses the race, or dies here, wastes only file offsets.
 */
int tsm_extent_place(struct tsm_space *space, _Atomic uint64_t *offset, uint64_t size);

/* Map a placed extent into `*address`, until the space closes. */
int tsm_extent_map(struct tsm_space *space, _Atomic uint64_t *offset, uint64_t size,
                   _Atomic(char *) *address);

void tsm_space_close(struct tsm_space *space);

/* A shelf is an array that only grows: slab k is an extent twice the size of slab k - 1. */
#define TSM_SHELF_BITS 26
#define TSM_SHELF_LIMIT ((1U << TSM_SHELF_BITS) - 2)

struct tsm_shared_shelf {
    _Atomic uint32_t count; /* Elements that may be touched. Released by whoever grows it. */
    _Atomic uint64_t slabs[TSM_SHELF_BITS + 1];
};

struct tsm_shelf {
    struct tsm_space *space;
    struct tsm_shared_shelf *shared;
    uint64_t stride;
    uint32_t first; /* Elements in slab 0: a power of two. */
    /* By the log of the slab's length. */
    _Atomic(char *) slabs[TSM_SHELF_BITS + 1];
};

void tsm_shelf_attach(struct tsm_shelf *shelf, struct tsm_space *space,
                      struct tsm_shared_shelf *shared, uint64_t stride);

TSM_HOT uint32_t tsm_shelf_count(const struct tsm_shelf *shelf)
{
    /* Pairs with tsm_shelf_grow(): the elements' pages are reserved. */
    return LOAD(shelf->shared->count, acquire);
}

TSM_HOT unsigned tsm_log2(uint64_t value)
{
    return 63 ^ (unsigned)__builtin_clzll(value);
}

char *tsm_shelf_map(struct tsm_shelf *shelf, unsigned slab);

/* An element, or NULL if its slab cannot be mapped; tsm_unmapped() then gives the error. */
TSM_HOT void *tsm_shelf_at(struct tsm_shelf *shelf, uint32_t index)
{
    uint32_t place = (index & ((1U << TSM_SHELF_BITS) - 1)) + shelf->first;
    unsigned slab = tsm_log2(place);
    char *base = LOAD(shelf->slabs[slab], acquire); /* Pairs with tsm_extent_map(). */
    if (UNLIKELY(!base) && !(base = tsm_shelf_map(shelf, slab)))
        return NULL;
    return base + (place - (1U << slab)) * shelf->stride;
}

#define tsm_unmapped() (errno == EPROTO ? -EPROTO : -ENOMEM)

/* Where an element whose slab is placed lies in the file. */
uint64_t tsm_shelf_offset(const struct tsm_shelf *shelf, uint32_t index);

/* Give pages to the bytes `from` up to `to` of an element, placing its slab if need be. */
int tsm_shelf_reserve(struct tsm_shelf *shelf, uint32_t index, uint64_t from, uint64_t to);

/*
 * Add zeroed elements, unless the count is no longer `count`: about `bytes` of them, or else one
 * whose first `bytes` alone have pages.
 */
int tsm_shelf_grow(struct tsm_shelf *shelf, uint32_t count, uint64_t bytes);
