/* Large blocks, which have pages only while they are in use, or have been lately. */
#include "channel/common/heap.h"

#include "core/fault.h"
#include "core/os/wait.h"

/* Fresh pages are many times slower than used ones, so each large class keeps some. */
#define WARM_BYTES (64 * TSM_MIB)
#define LARGEST_WARM_BLOCK (256 * TSM_MIB)

static struct tsm_large_prefix *prefix_of(struct tsm_block *block)
{
    return (struct tsm_large_prefix *)block - 1;
}

static _Atomic tsm_ref *warm_slots(struct tsm_heap *heap, unsigned size_class)
{
    return heap->shared->warm[size_class - TSM_SMALL_CLASSES];
}

static bool allocate_warm(struct tsm_heap *heap, unsigned size_class, unsigned owner,
                          struct tsm_block_snapshot *out)
{
    _Atomic tsm_ref *slots = warm_slots(heap, size_class);
    for (unsigned i = 0; i < TSM_WARM_SLOTS; i++) {
        /* Pairs with add_to_warm_list(): the block's slab is placed. */
        tsm_ref ref = LOAD(slots[i], acquire);
        if (tsm_class_of(ref) == size_class && tsm_heap_try_allocate(heap, ref, owner, out))
            return true;
    }
    return false;
}

/* Only a block's owner adds it to the warm list or removes it, so it is listed at most once. */
static void remove_from_warm_list(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot)
{
    _Atomic tsm_ref *slots = warm_slots(heap, tsm_class_of(snapshot->ref));
    CAS(slots[prefix_of(snapshot->block)->warm_slot % TSM_WARM_SLOTS], snapshot->ref, 0, relaxed);
}

static bool add_to_warm_list(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot,
                             uint64_t allowed)
{
    _Atomic tsm_ref *slots = warm_slots(heap, tsm_class_of(snapshot->ref));
    for (unsigned i = 0; i < tsm_min(allowed, TSM_WARM_SLOTS); i++) {
        prefix_of(snapshot->block)->warm_slot = i;
        if (!LOAD(slots[i], relaxed) && CAS(slots[i], 0, snapshot->ref, release))
            return true;
    }
    return false;
}

static bool try_keep_warm(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot)
{
    uint64_t bytes = prefix_of(snapshot->block)->reserved;
    STORE(prefix_of(snapshot->block)->is_recent, true, relaxed);
    return bytes && bytes <= LARGEST_WARM_BLOCK &&
           add_to_warm_list(heap, snapshot, tsm_max(WARM_BYTES / bytes, 1));
}

/* The block must be off the warm list, with a new generation that makes stale readers retry. */
static void drop_pages(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot)
{
    if (tsm_heap_has_hazard(heap, snapshot->ref)) {
        add_to_warm_list(heap, snapshot, TSM_WARM_SLOTS); /* For a later trim. */
        return;
    }
    struct tsm_slab_array *blocks = tsm_heap_blocks_of(heap, snapshot->ref);
    prefix_of(snapshot->block)->reserved = 0;
    tsm_fault_point("heap-dropping-pages");
    tsm_segment_release(&blocks->file->segment,
                        tsm_heap_offset(heap, snapshot->ref) + tsm_page_size(),
                        blocks->stride - tsm_page_size());
}

static void mark_free(const struct tsm_block_snapshot *snapshot)
{
    STORE(snapshot->block->state, tsm_state(snapshot->state, TSM_BLOCK_FREE, 0), release);
}

bool tsm_heap_free_large(struct tsm_heap *heap, struct tsm_block_snapshot snapshot, unsigned caller)
{
    uint64_t owned = tsm_state(snapshot.state, TSM_BLOCK_PRIVATE, caller);
    if (!CAS(snapshot.block->state, snapshot.state, owned, acq_rel))
        return false;
    snapshot.state = owned;
    /* The block is still listed if its last owner died just after listing it. */
    remove_from_warm_list(heap, &snapshot);
    if (!try_keep_warm(heap, &snapshot) && tsm_heap_try_own(&snapshot, caller))
        drop_pages(heap, &snapshot);
    mark_free(&snapshot);
    return true;
}

static void trim(struct tsm_heap *heap, unsigned caller, bool keep_recent)
{
    for (unsigned size_class = TSM_SMALL_CLASSES; size_class < TSM_CLASSES; size_class++)
        for (unsigned i = 0; i < TSM_WARM_SLOTS; i++) {
            struct tsm_block_snapshot snapshot = {
                .ref = LOAD(warm_slots(heap, size_class)[i], acquire)};
            if (tsm_class_of(snapshot.ref) != size_class ||
                !(snapshot.block = tsm_heap_at(heap, snapshot.ref)))
                continue;
            if (keep_recent && EXCHANGE(prefix_of(snapshot.block)->is_recent, false, relaxed))
                continue;
            snapshot.state = LOAD(snapshot.block->state, relaxed);
            if (tsm_phase(snapshot.state) == TSM_BLOCK_FREE &&
                tsm_heap_try_own(&snapshot, caller)) {
                remove_from_warm_list(heap, &snapshot);
                drop_pages(heap, &snapshot);
                mark_free(&snapshot);
            }
        }
}

void tsm_heap_trim(struct tsm_heap *heap, unsigned caller)
{
    trim(heap, caller, false);
}

void tsm_heap_trim_idle(struct tsm_heap *heap, unsigned caller)
{
    int64_t last = LOAD(heap->shared->trimmed_at, relaxed), now = tsm_now();
    /* Unsigned, since the last caller's clock may be ahead of ours, in another time namespace. */
    if ((uint64_t)now - (uint64_t)last >= TSM_TICK_PERIOD / 2 &&
        CAS(heap->shared->trimmed_at, last, now, relaxed))
        trim(heap, caller, true);
}

static int add_pages(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot,
                     uint64_t size)
{
    struct tsm_large_prefix *prefix = prefix_of(snapshot->block);
    uint64_t needed =
        tsm_round_up(sizeof(*prefix) + sizeof(*snapshot->block) + size, tsm_page_size());
    if (prefix->reserved >= needed)
        return 0;
    TSM_TRY(tsm_slab_array_reserve(tsm_heap_blocks_of(heap, snapshot->ref),
                                   tsm_index_of(snapshot->ref), prefix->reserved, needed));
    prefix->reserved = needed;
    return 0;
}

/* Give a newly allocated large block the pages for `size` bytes. On failure, free it. */
static int prepare_large_block(struct tsm_heap *heap, const struct tsm_block_snapshot *snapshot,
                               uint64_t size)
{
    remove_from_warm_list(heap, snapshot);
    int result = add_pages(heap, snapshot, size);
    if (result == -ENOSPC) {
        tsm_heap_trim(heap, tsm_owner(snapshot->state));
        result = add_pages(heap, snapshot, size);
    }
    if (result < 0) {
        drop_pages(heap, snapshot);
        mark_free(snapshot);
    }
    return result;
}

int tsm_heap_allocate_large(struct tsm_heap *heap, uint64_t size, unsigned owner,
                            struct tsm_block_snapshot *out)
{
    if (size > TSM_LARGEST_PAYLOAD)
        return tsm_fail(ENOSPC, "a payload of over 4 TiB cannot be stored; check its size");
    unsigned size_class = tsm_class_for(size);
    if (!allocate_warm(heap, size_class, owner, out))
        TSM_TRY(tsm_heap_search(heap, size_class, owner, out));
    return prepare_large_block(heap, out, size);
}

enum tsm_allocation_result tsm_heap_allocate_among(struct tsm_heap *heap, uint64_t size,
                                                   uint32_t first, uint32_t width, unsigned owner,
                                                   struct tsm_block_snapshot *out)
{
    unsigned size_class = tsm_class_for(size);
    enum tsm_allocation_result outcome = TSM_NONE_FILLED;
    for (uint32_t i = 0; i < width; i++) {
        uint32_t index = (first + i) % width, count;
        while ((count = tsm_slab_array_count(&heap->classes[size_class].blocks)) <= index)
            if (tsm_heap_grow(heap, size_class, count) < 0)
                return outcome;
        if (tsm_heap_try_allocate(heap, tsm_ref_to(size_class, index), owner, out))
            return prepare_large_block(heap, out, size) < 0 ? outcome : TSM_ALLOCATED;
        if (out->block && tsm_phase(out->state) == TSM_BLOCK_FILLED)
            outcome = TSM_SOME_FILLED;
    }
    return outcome;
}
