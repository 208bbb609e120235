#include "channel/common/heap.h"

/* Blocks that a process takes from the shared cursor at a time. */
#define RUN 32
#define SHORT_CLASS 1024
/* The first few blocks of each class from this size up serve the smaller of those classes too. */
#define SHARED_FROM 4096
#define SHARED_BLOCKS 8
/* A class of this size grows by huge pages, since its blocks outrun the TLB. */
#define HUGE_FROM (8 * TSM_MIB)

static bool always(struct tsm_heap *heap, tsm_ref ref, struct tsm_block *block)
{
    (void)heap, (void)ref, (void)block;
    return true;
}

void tsm_heap_attach(struct tsm_heap *heap, struct tsm_space *space, struct tsm_shared_heap *shared)
{
    heap->shared = shared;
    heap->reusable = always;
    for (unsigned i = 0; i < TSM_CLASSES; i++)
        tsm_shelf_attach(&heap->classes[i].shelf, space, &shared->classes[i].shelf,
                         tsm_class_stride(i));
}

uint64_t tsm_heap_offset(struct tsm_heap *heap, tsm_ref ref)
{
    return tsm_shelf_offset(tsm_shelf_of(heap, ref), tsm_index_of(ref));
}

int tsm_heap_grow(struct tsm_heap *heap, unsigned bin, uint32_t count)
{
    struct tsm_shelf *shelf = &heap->classes[bin].shelf;
    uint64_t bytes = tsm_page_size(), so_far = count * shelf->stride;
    if (bin < TSM_SMALL_CLASSES)
        bytes = so_far >= HUGE_FROM ? TSM_HUGE_PAGE
                                    : tsm_max(tsm_max(bytes, shelf->stride), so_far / 8);
    return tsm_shelf_grow(shelf, count, bytes);
}

static uint32_t count_busy(struct tsm_heap *heap, unsigned bin, uint32_t count)
{
    uint32_t busy = 0;
    for (uint32_t i = 0; i < count; i++)
        busy += !tsm_heap_is_free(heap, tsm_ref_to(bin, i), &(struct tsm_claim){0});
    return busy;
}

/*
 * Whether the search is at the end of a lap, with two thirds of the class busy. Processes whose
 * runs overlap each report the same blocks, and in a short class that would add up, sooner or
 * later, to growth that nothing needs. So there the blocks are counted.
 */
static bool is_crowded(struct tsm_heap *heap, unsigned bin, uint32_t count)
{
    __auto_type shared = &heap->shared->classes[bin];
    return LOAD(shared->cursor, relaxed) >= count &&
           (uint64_t)LOAD(shared->skipped, relaxed) * 3 >= (uint64_t)count * 2 &&
           (count > SHORT_CLASS || count_busy(heap, bin, count) * 3 >= count * 2);
}

/* Take the run that starts at `next`, or the class's first if that is past its end. */
static int start_run(struct tsm_heap *heap, unsigned bin, uint32_t next)
{
    __auto_type shared = &heap->shared->classes[bin];
    struct tsm_class *local = &heap->classes[bin];
    uint32_t count = tsm_shelf_count(&local->shelf);
    if (next >= count) {
        STORE(shared->skipped, 0, relaxed);
        next = 0;
    }
    if (!tsm_heap_at(heap, tsm_ref_to(bin, next)))
        return tsm_unmapped();
    uint32_t stop = (uint32_t)tsm_min(next + (bin < TSM_SMALL_CLASSES ? RUN : 1), count);
    STORE(shared->cursor, stop, relaxed);
    STORE(local->next, next, relaxed);
    STORE(local->stop, stop, release); /* Passes on what tsm_shelf_count() acquired. */
    return 0;
}

TSM_HOT bool try_run(struct tsm_heap *heap, unsigned bin, unsigned owner, struct tsm_claim *out)
{
    struct tsm_class *local = &heap->classes[bin];
    uint32_t stop = LOAD(local->stop, acquire), first = LOAD(local->next, relaxed), next = first;
    bool found = false;
    while (!found && next < stop)
        found = tsm_heap_try(heap, tsm_ref_to(bin, next++), owner, out);
    STORE(local->next, next, relaxed);
    if (UNLIKELY(next - first > found))
        FETCH(add, heap->shared->classes[bin].skipped, next - first - found, relaxed);
    return found;
}

static bool try_all(struct tsm_heap *heap, unsigned bin, unsigned owner, struct tsm_claim *out)
{
    for (uint32_t i = tsm_shelf_count(&heap->classes[bin].shelf); i-- > 0;)
        if (tsm_heap_try(heap, tsm_ref_to(bin, i), owner, out)) {
            STORE(heap->shared->classes[bin].cursor, i, relaxed);
            return true;
        }
    return false;
}

/* Sizes that are rare share their blocks, or each would come to keep enough for its worst moment.
 */
static bool try_shared(struct tsm_heap *heap, unsigned bin, unsigned owner, struct tsm_claim *out)
{
    const struct tsm_shelf *own = &heap->classes[bin].shelf;
    if (own->stride < SHARED_FROM || tsm_shelf_count(own) > SHARED_BLOCKS)
        return false;
    for (; bin < TSM_SMALL_CLASSES; bin++) {
        uint32_t count = tsm_min(tsm_shelf_count(&heap->classes[bin].shelf), SHARED_BLOCKS);
        for (uint32_t i = 0; i < count; i++)
            if (tsm_heap_try(heap, tsm_ref_to(bin, i), owner, out))
                return true;
    }
    return false;
}

static int grow_and_start_run(struct tsm_heap *heap, unsigned bin, uint32_t count, unsigned owner)
{
    int result = tsm_heap_grow(heap, bin, count);
    if (result == -ENOSPC) {
        tsm_heap_trim(heap, owner);
        result = tsm_heap_grow(heap, bin, count);
    }
    return result < 0 ? result : start_run(heap, bin, count);
}

/*
 * The search goes round the class, which in a queue finds the oldest block first. It grows the
 * class until a third of it is free, so it takes three tries on average at worst.
 */
int tsm_heap_search(struct tsm_heap *heap, unsigned bin, unsigned owner, struct tsm_claim *out)
{
    do {
        uint32_t count = tsm_shelf_count(&heap->classes[bin].shelf);
        bool crowded = is_crowded(heap, bin, count);
        if (crowded && try_shared(heap, bin, owner, out))
            return 0;
        int result = crowded
                         ? grow_and_start_run(heap, bin, count, owner)
                         : start_run(heap, bin, LOAD(heap->shared->classes[bin].cursor, relaxed));
        if (result < 0)
            return try_all(heap, bin, owner, out) ? 0 : result;
    } while (!try_run(heap, bin, owner, out));
    return 0;
}

int tsm_heap_allocate(struct tsm_heap *heap, uint64_t size, unsigned owner, struct tsm_claim *out)
{
    if (UNLIKELY(size > TSM_LARGEST_SMALL))
        return tsm_heap_allocate_large(heap, size, owner, out);
    unsigned bin = tsm_class_for(size);
    return try_run(heap, bin, owner, out) ? 0 : tsm_heap_search(heap, bin, owner, out);
}

static int each_from(struct tsm_heap *heap, tsm_ref first,
                     int (*visit)(void *context, struct tsm_claim claim), void *context)
{
    uint32_t i = first ? tsm_index_of(first) : 0;
    for (unsigned bin = tsm_class_of(first); bin < TSM_CLASSES; bin++, i = 0)
        for (uint32_t count = tsm_shelf_count(&heap->classes[bin].shelf); i < count; i++) {
            struct tsm_claim claim = {.ref = tsm_ref_to(bin, i)};
            if (!(claim.block = tsm_heap_at(heap, claim.ref)))
                return tsm_unmapped();
            claim.state = LOAD(claim.block->state, acquire); /* Its fields are as new as it is. */
            int result = tsm_phase(claim.state) == TSM_FREE ? 0 : visit(context, claim);
            if (result)
                return result;
        }
    return 0;
}

int tsm_heap_each(struct tsm_heap *heap, int (*visit)(void *context, struct tsm_claim claim),
                  void *context)
{
    return each_from(heap, 0, visit, context);
}

struct quest {
    unsigned phases;
    struct tsm_claim *out;
};

static int match_phase(void *context, struct tsm_claim claim)
{
    const struct quest *quest = context;
    *quest->out = claim;
    return (int)(quest->phases >> tsm_phase(claim.state) & 1);
}

int tsm_heap_find(struct tsm_heap *heap, unsigned phases, _Atomic tsm_ref *cursor,
                  struct tsm_claim *out)
{
    struct quest quest = {phases, out};
    tsm_ref first = LOAD(*cursor, relaxed);
    int found = each_from(heap, first, match_phase, &quest);
    if (!found && first)
        found = each_from(heap, 0, match_phase, &quest);
    STORE(*cursor, found > 0 ? out->ref : 0, relaxed);
    return found;
}
