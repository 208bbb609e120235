/*
 * The blocks that hold a queue's jobs, a dict's entries and a ring's large messages.
 *
 * There is no free list for a death to break. A block's state word names its owner, one
 * compare-and-swap on that word allocates it, and whatever a dead owner had is found by looking.
 * A block stays a block of its class for ever, so a stale reference is safe to follow, and the
 * generation in the state word shows that it is stale.
 */
#pragma once

#include <string.h>

#include "channel/common/extents.h"

/* Four classes for each doubling up to 64 KiB. Large ones double, and get pages only as needed. */
#define TSM_CLASSES 64
#define TSM_SMALL_CLASSES 36
#define TSM_LARGEST_SMALL (65536 - sizeof(struct tsm_block))
#define TSM_LARGEST_PAYLOAD ((uint64_t)1 << 42)

/* A class above TSM_SHELF_BITS, and an index plus 1. 0 is no block. */
typedef uint32_t tsm_ref;

/* Its owner writes the fields. They are atomic because holders of stale references read them. */
struct tsm_block {
    _Atomic uint64_t state;
    _Atomic uint64_t size;
    _Atomic uint64_t tag;
    _Atomic uint64_t number; /* Its place among a lane's messages, the jobs or the keys. */
    union {
        _Atomic uint64_t next;    /* In a queue. */
        _Atomic uint64_t version; /* In a dict. */
    };
    _Atomic uint32_t key_size, label_size;
    char data[];
};
_Static_assert(sizeof(struct tsm_block) == 48, "shared layout");

/* Comes before each large block. Its owner writes it. */
struct tsm_large_prefix {
    uint64_t reserved;         /* Bytes that are sure to have pages, or 0 for the first page. */
    uint32_t warm_slot;        /* Where it was last listed as warm. */
    _Atomic uint8_t is_recent; /* Freed since the last tsm_heap_trim_idle(), which clears it. */
    /* Puts the data in mid-page. A copy is slow when its two ends are nearly as far into a page. */
    char unused[2048 - sizeof(struct tsm_block) - 13];
};
_Static_assert(sizeof(struct tsm_large_prefix) == 2000, "shared layout");

/* A state is a generation, a count of attempts, an owner's seat and a phase, from the top down. */
enum tsm_phase {
    TSM_FREE,
    TSM_DRAFT,   /* Its owner is filling it or emptying it. Garbage if the owner dies. */
    TSM_OFFERED, /* Filled, and published or about to be. */
    TSM_OTHER_PHASES,
};
/* For an owner of which there is one: a consumer, or a dict's writer. */
#define TSM_NO_SEAT 0xffffU
#define TSM_ATTEMPT ((uint64_t)1 << 20)
#define TSM_GENERATION ((uint64_t)1 << 24)

TSM_HOT unsigned tsm_phase(uint64_t state)
{
    return state & 15;
}

TSM_HOT unsigned tsm_owner(uint64_t state)
{
    return (state >> 4) & TSM_NO_SEAT;
}

TSM_HOT bool tsm_same_generation(uint64_t a, uint64_t b)
{
    return (a ^ b) < TSM_GENERATION;
}

/* `state`, with another phase and owner. */
TSM_HOT uint64_t tsm_state(uint64_t state, unsigned phase, unsigned owner)
{
    return (state & -TSM_ATTEMPT) | owner << 4 | phase;
}

#define TSM_WARM_SLOTS 64
#define TSM_NOTICES 64

/* But for the shelves and the notices, these are hints: any value is safe. */
struct tsm_shared_heap {
    struct {
        TSM_APART _Atomic uint32_t cursor; /* Where the search for a free block goes on. */
        _Atomic uint32_t skipped;          /* Busy blocks that it has passed on this lap. */
        _Alignas(64) struct tsm_shared_shelf shelf;
    } classes[TSM_CLASSES];
    /* Free large blocks that have kept their pages. */
    _Atomic tsm_ref warm[TSM_CLASSES - TSM_SMALL_CLASSES][TSM_WARM_SLOTS];
    _Atomic int64_t trimmed_at;
    TSM_APART _Atomic uint64_t notices[TSM_NOTICES]; /* See borrow.c. */
};

struct tsm_heap {
    struct tsm_shared_heap *shared;
    /* Optional: whether a free block may be used again yet. */
    bool (*reusable)(struct tsm_heap *heap, tsm_ref ref, struct tsm_block *block);
    struct tsm_class {
        _Atomic uint32_t next, stop; /* A run of blocks that this process tries next. A hint. */
        struct tsm_shelf shelf;
    } classes[TSM_CLASSES];
};

/* A block, with the state that it was last seen in. */
struct tsm_claim {
    struct tsm_block *block;
    uint64_t state;
    tsm_ref ref;
};

void tsm_heap_attach(struct tsm_heap *heap, struct tsm_space *space,
                     struct tsm_shared_heap *shared);

TSM_HOT tsm_ref tsm_ref_to(unsigned bin, uint32_t index)
{
    return bin << TSM_SHELF_BITS | (index + 1);
}

TSM_HOT uint32_t tsm_index_of(tsm_ref ref)
{
    return (ref - 1) & ((1U << TSM_SHELF_BITS) - 1);
}

TSM_HOT unsigned tsm_class_of(tsm_ref ref)
{
    return ref >> TSM_SHELF_BITS;
}

TSM_HOT struct tsm_shelf *tsm_shelf_of(struct tsm_heap *heap, tsm_ref ref)
{
    return &heap->classes[tsm_class_of(ref)].shelf;
}

TSM_HOT bool tsm_is_large(tsm_ref ref)
{
    return tsm_class_of(ref) >= TSM_SMALL_CLASSES;
}

static inline uint64_t tsm_class_stride(unsigned bin)
{
    if (bin < 4)
        return (uint64_t)64 * (bin + 1);
    if (bin < TSM_SMALL_CLASSES)
        return (uint64_t)(5 + bin % 4) << (bin / 4 + 5);
    return (uint64_t)1 << (17 + bin - TSM_SMALL_CLASSES);
}

/* The class for `size` bytes of data, up to TSM_LARGEST_PAYLOAD. */
TSM_HOT unsigned tsm_class_for(uint64_t size)
{
    uint64_t last = size + sizeof(struct tsm_block) - 1;
    if (last < 256)
        return (unsigned)last / 64;
    unsigned log = tsm_log2(last);
    if (log < 16)
        return 4 * (log - 8) + (unsigned)(last >> (log - 2));
    return TSM_SMALL_CLASSES + tsm_log2(last + sizeof(struct tsm_large_prefix)) - 16;
}

/* NULL if it cannot be mapped; see tsm_unmapped(). */
TSM_HOT struct tsm_block *tsm_heap_at(struct tsm_heap *heap, tsm_ref ref)
{
    char *start = tsm_shelf_at(tsm_shelf_of(heap, ref), ref - 1);
    if (UNLIKELY(tsm_is_large(ref)) && start)
        start += sizeof(struct tsm_large_prefix);
    return (struct tsm_block *)start;
}

/* Whether `size` bytes of data fit the block: a size from shared memory is not trusted. */
TSM_HOT bool tsm_heap_fits(const struct tsm_heap *heap, tsm_ref ref, uint64_t size)
{
    return size <= heap->classes[tsm_class_of(ref)].shelf.stride - sizeof(struct tsm_block) -
                       (tsm_is_large(ref) ? sizeof(struct tsm_large_prefix) : 0);
}

/* Blocks are mostly used in order, so fetch the start of one that is soon to be written to. */
TSM_HOT void tsm_heap_prefetch(const struct tsm_heap *heap, const struct tsm_claim *claim,
                               unsigned ahead)
{
    uintptr_t block =
        (uintptr_t)claim->block + ahead * heap->classes[tsm_class_of(claim->ref)].shelf.stride;
    tsm_prefetch_to_write((const void *)block);
    tsm_prefetch_to_write((const void *)(block + TSM_CACHE_LINE));
}

/* Make one particular block a draft of `owner`'s, if it is free. */
TSM_HOT bool tsm_heap_seize(struct tsm_claim *claim, unsigned owner)
{
    uint64_t draft = tsm_state((claim->state & -TSM_GENERATION) + TSM_GENERATION, TSM_DRAFT, owner);
    /* Acquires from whoever freed it, who has stopped reading it. */
    if (!CAS(claim->block->state, claim->state, draft, acq_rel))
        return false;
    FENCE(release); /* A stale reader who sees what we write next sees the new generation too. */
    claim->state = draft;
    return true;
}

TSM_HOT bool tsm_heap_is_free(struct tsm_heap *heap, tsm_ref ref, struct tsm_claim *out)
{
    out->ref = ref;
    out->block = tsm_heap_at(heap, ref);
    if (!out->block)
        return false;
    out->state = LOAD(out->block->state, acquire); /* Pairs with tsm_heap_free(). */
    return tsm_phase(out->state) == TSM_FREE && heap->reusable(heap, ref, out->block);
}

/* Allocate the block `ref` if it is free and reusable. A large one may lack pages. */
TSM_HOT bool tsm_heap_try(struct tsm_heap *heap, tsm_ref ref, unsigned owner, struct tsm_claim *out)
{
    return tsm_heap_is_free(heap, ref, out) && tsm_heap_seize(out, owner);
}

/* A draft with room for `size` bytes of data. Never waits for anyone. */
int tsm_heap_allocate(struct tsm_heap *heap, uint64_t size, unsigned owner, struct tsm_claim *out);

enum tsm_supply { TSM_ALLOCATED, TSM_SOME_OFFERED, TSM_NONE_OFFERED };

/* As tsm_heap_allocate(), for a large size, trying only its class's first `width` blocks. */
enum tsm_supply tsm_heap_allocate_among(struct tsm_heap *heap, uint64_t size, uint32_t first,
                                        uint32_t width, unsigned owner, struct tsm_claim *out);

/* Between heap.c and heap-large.c. */
int tsm_heap_grow(struct tsm_heap *heap, unsigned bin, uint32_t count);
int tsm_heap_search(struct tsm_heap *heap, unsigned bin, unsigned owner, struct tsm_claim *out);
int tsm_heap_allocate_large(struct tsm_heap *heap, uint64_t size, unsigned owner,
                            struct tsm_claim *out);
bool tsm_heap_free_large(struct tsm_heap *heap, struct tsm_claim claim, unsigned caller);

/* Free a block, unless its state has changed. `caller` owns it while its pages are given back. */
TSM_HOT bool tsm_heap_free(struct tsm_heap *heap, struct tsm_claim claim, unsigned caller)
{
    if (UNLIKELY(tsm_is_large(claim.ref)))
        return tsm_heap_free_large(heap, claim, caller);
    return CAS(claim.block->state, claim.state, tsm_state(claim.state, TSM_FREE, 0), release);
}

/* Give back the pages of free large blocks. */
void tsm_heap_trim(struct tsm_heap *heap, unsigned caller);

/* The same, for those that have lain free for a tick or so. Cheap enough to call often. */
void tsm_heap_trim_idle(struct tsm_heap *heap, unsigned caller);

/* Call `visit` for each block that is not free, until it gives something other than 0. */
int tsm_heap_each(struct tsm_heap *heap, int (*visit)(void *context, struct tsm_claim claim),
                  void *context);

/*
 * Find a block whose phase has its bit in `phases`, going once round the heap from the block
 * `*cursor`, which it moves. So finding many takes one lap. 1 if there is one.
 */
int tsm_heap_find(struct tsm_heap *heap, unsigned phases, _Atomic tsm_ref *cursor,
                  struct tsm_claim *out);

/* memcpy(), without the call for the sizes at which that is most of the cost. Accepts no bytes. */
TSM_HOT void tsm_copy(void *to, const void *from, size_t size)
{
    char *target = to;
    const char *source = from;
    if (size < 8 || size > 64) {
        if (size)
            memcpy(target, source, size);
    } else if (size >= 32) {
        memcpy(target, source, 32);
        memcpy(target + size - 32, source + size - 32, 32);
    } else if (size >= 16) {
        memcpy(target, source, 16);
        memcpy(target + size - 16, source + size - 16, 16);
    } else {
        memcpy(target, source, 8);
        memcpy(target + size - 8, source + size - 8, 8);
    }
}

/* Where a block, or its prefix, lies in the file. */
uint64_t tsm_heap_offset(struct tsm_heap *heap, tsm_ref ref);

/* borrow.c */
bool tsm_heap_is_borrowed(struct tsm_heap *heap, tsm_ref ref);
int tsm_heap_read_large(struct tsm_heap *heap, struct tsm_claim claim, uint64_t offset, void *to,
                        size_t size);

/* Copy data from a block that may be freed meanwhile. The caller checks its generation after. */
TSM_HOT int tsm_heap_read(struct tsm_heap *heap, const struct tsm_claim *claim, uint64_t offset,
                          void *to, size_t size)
{
    if (UNLIKELY(tsm_is_large(claim->ref)))
        return tsm_heap_read_large(heap, *claim, offset, to, size);
    tsm_copy(to, claim->block->data + offset, size);
    return 0;
}
