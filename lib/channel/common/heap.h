/*
 * The heap holds a queue's jobs, a dict's entries and a ring's large messages, each in a block.
 *
 * It has no free list, which a killed process could leave broken. Instead a block's state word
 * names its owner, one compare-and-swap on that word allocates it, and a dead owner's blocks are
 * found by scanning. A block never changes its size class, so a stale reference is safe to follow,
 * and the generation in the state word shows that it is stale.
 */
#pragma once

#include "channel/common/copy.h"
#include "channel/common/slab-array.h"

/* Four classes for each doubling up to 64 KiB. Large ones double, and get pages only as needed. */
#define TSM_CLASSES 64
#define TSM_SMALL_CLASSES 36
#define TSM_LARGEST_SMALL (65536 - sizeof(struct tsm_block))
#define TSM_LARGEST_PAYLOAD ((uint64_t)1 << 42)

/*
 * Names a block: its index plus 1 in the low TSM_SLAB_ARRAY_BITS, and its class above. 0 is none.
 */
typedef uint32_t tsm_ref;

/* Its owner writes the fields. They are atomic because holders of stale references read them. */
struct tsm_block {
    _Atomic uint64_t state;
    _Atomic uint64_t size;
    _Atomic uint64_t tag;
    _Atomic uint64_t number; /* Its sequence number in its lane, queue or dict. */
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
    /*
     * Makes the data start in the middle of a page. A copy is slow when its source and its target
     * have nearly the same offset in their pages, and callers' large buffers start near a page's
     * start.
     */
    char unused[2048 - sizeof(struct tsm_block) - 13];
};
_Static_assert(sizeof(struct tsm_large_prefix) == 2000, "shared layout");

/*
 * A state word holds, from the top bits down: a generation, a count of attempts, the owner's index
 * among the participants, and a phase.
 */
enum tsm_phase {
    TSM_BLOCK_FREE,
    TSM_BLOCK_PRIVATE, /* Its owner is filling it or emptying it. Garbage if the owner dies. */
    TSM_BLOCK_FILLED,  /* Filled, and published or about to be. */
    TSM_FIRST_CUSTOM_PHASE,
};
/* The owner index of a ring's consumer or a dict's writer, neither of which has an entry. */
#define TSM_NO_PARTICIPANT 0xffffU
#define TSM_ATTEMPT ((uint64_t)1 << 20)
#define TSM_GENERATION ((uint64_t)1 << 24)

TSM_HOT unsigned tsm_phase(uint64_t state)
{
    return state & 15;
}

TSM_HOT unsigned tsm_owner(uint64_t state)
{
    return (state >> 4) & TSM_NO_PARTICIPANT;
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
#define TSM_HAZARDS 64

/* Everything here but `blocks` and `hazards` is a hint, so any value is safe. */
struct tsm_shared_heap {
    struct {
        TSM_CACHE_ALIGNED _Atomic uint32_t cursor; /* Where the search for a free block goes on. */
        _Atomic uint32_t skipped;                  /* Busy blocks that it has passed on this lap. */
        _Alignas(64) struct tsm_shared_slab_array blocks;
    } classes[TSM_CLASSES];
    /* Free large blocks that have kept their pages. */
    _Atomic tsm_ref warm[TSM_CLASSES - TSM_SMALL_CLASSES][TSM_WARM_SLOTS];
    _Atomic int64_t trimmed_at;
    TSM_CACHE_ALIGNED _Atomic uint64_t hazards[TSM_HAZARDS]; /* See heap-hazards.c. */
};

struct tsm_heap {
    struct tsm_shared_heap *shared;
    /* Optional: whether a free block may be used again yet. */
    bool (*reusable)(struct tsm_heap *heap, tsm_ref ref, struct tsm_block *block);
    struct tsm_size_class {
        _Atomic uint32_t next, stop; /* A run of blocks that this process tries next. A hint. */
        struct tsm_slab_array blocks;
    } classes[TSM_CLASSES];
};

/* A block, with the state that it was last seen in. */
struct tsm_block_snapshot {
    struct tsm_block *block;
    uint64_t state;
    tsm_ref ref;
};

void tsm_heap_attach(struct tsm_heap *heap, struct tsm_channel_file *file,
                     struct tsm_shared_heap *shared);

TSM_HOT tsm_ref tsm_ref_to(unsigned size_class, uint32_t index)
{
    return size_class << TSM_SLAB_ARRAY_BITS | (index + 1);
}

TSM_HOT uint32_t tsm_index_of(tsm_ref ref)
{
    return (ref - 1) & ((1U << TSM_SLAB_ARRAY_BITS) - 1);
}

TSM_HOT unsigned tsm_class_of(tsm_ref ref)
{
    return ref >> TSM_SLAB_ARRAY_BITS;
}

TSM_HOT struct tsm_slab_array *tsm_heap_blocks_of(struct tsm_heap *heap, tsm_ref ref)
{
    return &heap->classes[tsm_class_of(ref)].blocks;
}

TSM_HOT bool tsm_is_large(tsm_ref ref)
{
    return tsm_class_of(ref) >= TSM_SMALL_CLASSES;
}

static inline uint64_t tsm_class_stride(unsigned size_class)
{
    if (size_class < 4)
        return (uint64_t)64 * (size_class + 1);
    if (size_class < TSM_SMALL_CLASSES)
        return (uint64_t)(5 + size_class % 4) << (size_class / 4 + 5);
    return (uint64_t)1 << (17 + size_class - TSM_SMALL_CLASSES);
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

/* The block `ref`, or NULL if it cannot be mapped; tsm_map_error() then gives the error. */
TSM_HOT struct tsm_block *tsm_heap_at(struct tsm_heap *heap, tsm_ref ref)
{
    char *start = tsm_slab_array_at(tsm_heap_blocks_of(heap, ref), ref - 1);
    if (UNLIKELY(tsm_is_large(ref)) && start)
        start += sizeof(struct tsm_large_prefix);
    return (struct tsm_block *)start;
}

/* Whether `size` bytes of data fit the block: a size from shared memory is not trusted. */
TSM_HOT bool tsm_heap_fits(const struct tsm_heap *heap, tsm_ref ref, uint64_t size)
{
    return size <= heap->classes[tsm_class_of(ref)].blocks.stride - sizeof(struct tsm_block) -
                       (tsm_is_large(ref) ? sizeof(struct tsm_large_prefix) : 0);
}

/* Blocks are mostly used in order, so fetch the start of one that is soon to be written to. */
TSM_HOT void tsm_heap_prefetch(const struct tsm_heap *heap,
                               const struct tsm_block_snapshot *snapshot, unsigned ahead)
{
    uintptr_t block = (uintptr_t)snapshot->block +
                      ahead * heap->classes[tsm_class_of(snapshot->ref)].blocks.stride;
    tsm_prefetch_to_write((const void *)block);
    tsm_prefetch_to_write((const void *)(block + TSM_CACHE_LINE));
}

/* Make a block private to `owner`, in a new generation, unless its state has changed. */
TSM_HOT bool tsm_heap_try_own(struct tsm_block_snapshot *snapshot, unsigned owner)
{
    uint64_t owned =
        tsm_state((snapshot->state & -TSM_GENERATION) + TSM_GENERATION, TSM_BLOCK_PRIVATE, owner);
    /* Acquires from whoever freed it, who has stopped reading it. */
    if (!CAS(snapshot->block->state, snapshot->state, owned, acq_rel))
        return false;
    FENCE(release); /* A stale reader who sees what we write next sees the new generation too. */
    snapshot->state = owned;
    return true;
}

TSM_HOT bool tsm_heap_is_free(struct tsm_heap *heap, tsm_ref ref, struct tsm_block_snapshot *out)
{
    out->ref = ref;
    out->block = tsm_heap_at(heap, ref);
    if (!out->block)
        return false;
    out->state = LOAD(out->block->state, acquire); /* Pairs with tsm_heap_free(). */
    return tsm_phase(out->state) == TSM_BLOCK_FREE && heap->reusable(heap, ref, out->block);
}

/* Allocate the block `ref` if it is free and reusable. A large one may lack pages. */
TSM_HOT bool tsm_heap_try_allocate(struct tsm_heap *heap, tsm_ref ref, unsigned owner,
                                   struct tsm_block_snapshot *out)
{
    return tsm_heap_is_free(heap, ref, out) && tsm_heap_try_own(out, owner);
}

/* Allocate a private block for `size` bytes of data. Never waits for another process. */
int tsm_heap_allocate(struct tsm_heap *heap, uint64_t size, unsigned owner,
                      struct tsm_block_snapshot *out);

enum tsm_allocation_result { TSM_ALLOCATED, TSM_SOME_FILLED, TSM_NONE_FILLED };

/* As tsm_heap_allocate(), for a large size, trying only its class's first `width` blocks. */
enum tsm_allocation_result tsm_heap_allocate_among(struct tsm_heap *heap, uint64_t size,
                                                   uint32_t first, uint32_t width, unsigned owner,
                                                   struct tsm_block_snapshot *out);

/* Between heap.c and heap-large.c. */
int tsm_heap_grow(struct tsm_heap *heap, unsigned size_class, uint32_t count);
int tsm_heap_search(struct tsm_heap *heap, unsigned size_class, unsigned owner,
                    struct tsm_block_snapshot *out);
int tsm_heap_allocate_large(struct tsm_heap *heap, uint64_t size, unsigned owner,
                            struct tsm_block_snapshot *out);
bool tsm_heap_free_large(struct tsm_heap *heap, struct tsm_block_snapshot snapshot,
                         unsigned caller);

/* Free a block, unless its state has changed. `caller` owns it while its pages are given back. */
TSM_HOT bool tsm_heap_free(struct tsm_heap *heap, struct tsm_block_snapshot snapshot,
                           unsigned caller)
{
    if (UNLIKELY(tsm_is_large(snapshot.ref)))
        return tsm_heap_free_large(heap, snapshot, caller);
    return CAS(snapshot.block->state, snapshot.state, tsm_state(snapshot.state, TSM_BLOCK_FREE, 0),
               release);
}

/* Give back the pages of free large blocks. */
void tsm_heap_trim(struct tsm_heap *heap, unsigned caller);

/* The same, for blocks that have been free for about a tick. It is cheap enough to call often. */
void tsm_heap_trim_idle(struct tsm_heap *heap, unsigned caller);

/* Call `visit` for each block that is not free, until it gives something other than 0. */
int tsm_heap_for_each(struct tsm_heap *heap,
                      int (*visit)(void *context, struct tsm_block_snapshot snapshot),
                      void *context);

/*
 * Find a block whose phase has its bit in `phases`, going once round the heap from the block
 * `*cursor`, which it moves. So finding many takes one lap. 1 if there is one.
 */
int tsm_heap_find(struct tsm_heap *heap, unsigned phases, _Atomic tsm_ref *cursor,
                  struct tsm_block_snapshot *out);

/* Where a block, or its prefix, lies in the file. */
uint64_t tsm_heap_offset(struct tsm_heap *heap, tsm_ref ref);

/* heap-hazards.c */
bool tsm_heap_has_hazard(struct tsm_heap *heap, tsm_ref ref);
int tsm_heap_read_large(struct tsm_heap *heap, struct tsm_block_snapshot snapshot, uint64_t offset,
                        void *to, size_t size);

/* Copy data from a block that may be freed meanwhile. The caller checks its generation after. */
TSM_HOT int tsm_heap_read(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot,
                          uint64_t offset, void *to, size_t size)
{
    if (UNLIKELY(tsm_is_large(snapshot->ref)))
        return tsm_heap_read_large(heap, *snapshot, offset, to, size);
    tsm_copy(to, snapshot->block->data + offset, size);
    return 0;
}
