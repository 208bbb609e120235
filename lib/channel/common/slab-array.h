#pragma once

#include "channel/common/extents.h"

/*
 * A shared array that only grows, and whose elements never move. It is made of slabs: each is an
 * extent of the channel's file, twice as long as the one before.
 */
#define TSM_SLAB_ARRAY_BITS 26
#define TSM_SLAB_ARRAY_LIMIT ((1U << TSM_SLAB_ARRAY_BITS) - 2)

struct tsm_shared_slab_array {
    _Atomic uint32_t count; /* Elements that may be touched. Released by whoever grows it. */
    _Atomic uint64_t slabs[TSM_SLAB_ARRAY_BITS + 1];
};

struct tsm_slab_array {
    struct tsm_channel_file *file;
    struct tsm_shared_slab_array *shared;
    uint64_t stride;
    uint32_t first_slab_length; /* Elements in slab 0: a power of two. */
    /* Each slab's address in this process, indexed by the base-2 log of its length. */
    _Atomic(char *) slabs[TSM_SLAB_ARRAY_BITS + 1];
};

void tsm_slab_array_attach(struct tsm_slab_array *array, struct tsm_channel_file *file,
                           struct tsm_shared_slab_array *shared, uint64_t stride);

TSM_HOT uint32_t tsm_slab_array_count(const struct tsm_slab_array *array)
{
    /* Pairs with tsm_slab_array_grow(): the elements' pages are reserved. */
    return LOAD(array->shared->count, acquire);
}

TSM_HOT unsigned tsm_log2(uint64_t value)
{
    return 63 ^ (unsigned)__builtin_clzll(value);
}

char *tsm_slab_array_map(struct tsm_slab_array *array, unsigned slab);

/* An element, or NULL if its slab cannot be mapped; tsm_map_error() then gives the error. */
TSM_HOT void *tsm_slab_array_at(struct tsm_slab_array *array, uint32_t index)
{
    uint32_t position = (index & ((1U << TSM_SLAB_ARRAY_BITS) - 1)) + array->first_slab_length;
    unsigned slab = tsm_log2(position);
    char *base = LOAD(array->slabs[slab], acquire); /* Pairs with tsm_extent_map(). */
    if (UNLIKELY(!base) && !(base = tsm_slab_array_map(array, slab)))
        return NULL;
    return base + (position - (1U << slab)) * array->stride;
}

#define tsm_map_error() (errno == EPROTO ? -EPROTO : -ENOMEM)

/* Where an element whose slab is placed lies in the file. */
uint64_t tsm_slab_array_offset(const struct tsm_slab_array *array, uint32_t index);

/* Give pages to the bytes `from` up to `to` of an element, placing its slab if need be. */
int tsm_slab_array_reserve(struct tsm_slab_array *array, uint32_t index, uint64_t from,
                           uint64_t to);

/*
 * Add about `bytes` of zeroed elements, unless another process has already grown the array past
 * `count`. If one element is larger than `bytes`, add one, with pages only for its first `bytes`.
 */
int tsm_slab_array_grow(struct tsm_slab_array *array, uint32_t count, uint64_t bytes);
