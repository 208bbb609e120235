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

static _Atomic tsm_ref *warm_slots(struct tsm_heap *heap, unsigned bin)
{
    return heap->shared->warm[bin - TSM_SMALL_CLASSES];
}

static bool try_warm(struct tsm_heap *heap, unsigned bin, unsigned owner, struct tsm_claim *out)
{
    _Atomic tsm_ref *slots = warm_slots(heap, bin);
    for (unsigned i = 0; i < TSM_WARM_SLOTS; i++) {
        tsm_ref ref = LOAD(slots[i], acquire); /* Pairs with list(): its slab is placed. */
        if (tsm_class_of(ref) == bin && tsm_heap_try(heap, ref, owner, out))
            return true;
    }
    return false;
}

/* Only a block's owner lists it or unlists it, so a list has it at most once. */
static void unlist(struct tsm_heap *heap, const struct tsm_claim *claim)
{
    _Atomic tsm_ref *slots = warm_slots(heap, tsm_class_of(claim->ref));
    CAS(slots[prefix_of(claim->block)->warm_slot % TSM_WARM_SLOTS], claim->ref, 0, relaxed);
}

static bool list(struct tsm_heap *heap, const struct tsm_claim *claim, uint64_t allowed)
{
    _Atomic tsm_ref *slots = warm_slots(heap, tsm_class_of(claim->ref));
    for (unsigned i = 0; i < tsm_min(allowed, TSM_WARM_SLOTS); i++) {
        prefix_of(claim->block)->warm_slot = i;
        if (!LOAD(slots[i], relaxed) && CAS(slots[i], 0, claim->ref, release))
            return true;
    }
    return false;
}

static bool list_as_warm(struct tsm_heap *heap, const struct tsm_claim *claim)
{
    uint64_t bytes = prefix_of(claim->block)->reserved;
    STORE(prefix_of(claim->block)->is_recent, true, relaxed);
    return bytes && bytes <= LARGEST_WARM_BLOCK &&
           list(heap, claim, tsm_max(WARM_BYTES / bytes, 1));
}

/* The block is unlisted, and has a new generation that tells stale readers to try again. */
static void drop_pages(struct tsm_heap *heap, const struct tsm_claim *claim)
{
    if (tsm_heap_is_borrowed(heap, claim->ref)) {
        list(heap, claim, TSM_WARM_SLOTS); /* For a later trim. */
        return;
    }
    struct tsm_shelf *shelf = tsm_shelf_of(heap, claim->ref);
    prefix_of(claim->block)->reserved = 0;
    tsm_fault_point("heap-dropping-pages");
    tsm_segment_release(&shelf->space->segment, tsm_heap_offset(heap, claim->ref) + tsm_page_size(),
                        shelf->stride - tsm_page_size());
}

static void give_up(const struct tsm_claim *claim)
{
    STORE(claim->block->state, tsm_state(claim->state, TSM_FREE, 0), release);
}

bool tsm_heap_free_large(struct tsm_heap *heap, struct tsm_claim claim, unsigned caller)
{
    uint64_t draft = tsm_state(claim.state, TSM_DRAFT, caller);
    if (!CAS(claim.block->state, claim.state, draft, acq_rel))
        return false;
    claim.state = draft;
    unlist(heap, &claim); /* It is still listed if its last owner died just here. */
    if (!list_as_warm(heap, &claim) && tsm_heap_seize(&claim, caller))
        drop_pages(heap, &claim);
    give_up(&claim);
    return true;
}

static void trim(struct tsm_heap *heap, unsigned caller, bool spares_the_recent)
{
    for (unsigned bin = TSM_SMALL_CLASSES; bin < TSM_CLASSES; bin++)
        for (unsigned i = 0; i < TSM_WARM_SLOTS; i++) {
            struct tsm_claim claim = {.ref = LOAD(warm_slots(heap, bin)[i], acquire)};
            if (tsm_class_of(claim.ref) != bin || !(claim.block = tsm_heap_at(heap, claim.ref)))
                continue;
            if (spares_the_recent && EXCHANGE(prefix_of(claim.block)->is_recent, false, relaxed))
                continue;
            claim.state = LOAD(claim.block->state, relaxed);
            if (tsm_phase(claim.state) == TSM_FREE && tsm_heap_seize(&claim, caller)) {
                unlist(heap, &claim);
                drop_pages(heap, &claim);
                give_up(&claim);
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

static int add_pages(struct tsm_heap *heap, const struct tsm_claim *claim, uint64_t size)
{
    struct tsm_large_prefix *prefix = prefix_of(claim->block);
    uint64_t needed = tsm_round_up(sizeof(*prefix) + sizeof(*claim->block) + size, tsm_page_size());
    if (prefix->reserved >= needed)
        return 0;
    TSM_TRY(tsm_shelf_reserve(tsm_shelf_of(heap, claim->ref), tsm_index_of(claim->ref),
                              prefix->reserved, needed));
    prefix->reserved = needed;
    return 0;
}

/* Make a large block that we have just seized ready for `size` bytes, or else give it up. */
static int furnish(struct tsm_heap *heap, const struct tsm_claim *claim, uint64_t size)
{
    unlist(heap, claim);
    int result = add_pages(heap, claim, size);
    if (result == -ENOSPC) {
        tsm_heap_trim(heap, tsm_owner(claim->state));
        result = add_pages(heap, claim, size);
    }
    if (result < 0) {
        drop_pages(heap, claim);
        give_up(claim);
    }
    return result;
}

int tsm_heap_allocate_large(struct tsm_heap *heap, uint64_t size, unsigned owner,
                            struct tsm_claim *out)
{
    if (size > TSM_LARGEST_PAYLOAD)
        return tsm_fail(ENOSPC, "a payload of over 4 TiB cannot be stored; check its size");
    unsigned bin = tsm_class_for(size);
    if (!try_warm(heap, bin, owner, out))
        TSM_TRY(tsm_heap_search(heap, bin, owner, out));
    return furnish(heap, out, size);
}

enum tsm_supply tsm_heap_allocate_among(struct tsm_heap *heap, uint64_t size, uint32_t first,
                                        uint32_t width, unsigned owner, struct tsm_claim *out)
{
    unsigned bin = tsm_class_for(size);
    enum tsm_supply supply = TSM_NONE_OFFERED;
    for (uint32_t i = 0; i < width; i++) {
        uint32_t index = (first + i) % width, count;
        while ((count = tsm_shelf_count(&heap->classes[bin].shelf)) <= index)
            if (tsm_heap_grow(heap, bin, count) < 0)
                return supply;
        if (tsm_heap_try(heap, tsm_ref_to(bin, index), owner, out))
            return furnish(heap, out, size) < 0 ? supply : TSM_ALLOCATED;
        if (out->block && tsm_phase(out->state) == TSM_OFFERED)
            supply = TSM_SOME_OFFERED;
    }
    return supply;
}
