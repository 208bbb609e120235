#include "channel/common/heap.h"

/* Blocks that a process takes from the shared cursor at a time. */
#define RUN_BLOCKS 32
#define SHORT_CLASS 1024
/* The first few blocks of each class from this size up serve the smaller of those classes too. */
#define SHARED_FROM 4096
#define SHARED_BLOCKS 8
/* A class of this size grows by huge pages, since its blocks outrun the TLB. */
#define HUGE_FROM (8 * TSM_MIB)

static bool always_reusable(struct tsm_heap *heap, tsm_ref ref, struct tsm_block *block)
{
    (void)heap, (void)ref, (void)block;
    return true;
}

void tsm_heap_attach(struct tsm_heap *heap, struct tsm_channel_file *file,
                     struct tsm_shared_heap *shared)
{
    heap->shared = shared;
    heap->reusable = always_reusable;
    for (unsigned i = 0; i < TSM_CLASSES; i++)
        tsm_slab_array_attach(&heap->classes[i].blocks, file, &shared->classes[i].blocks,
                              tsm_class_stride(i));
}

uint64_t tsm_heap_offset(struct tsm_heap *heap, tsm_ref ref)
{
    return tsm_slab_array_offset(tsm_heap_blocks_of(heap, ref), tsm_index_of(ref));
}

int tsm_heap_grow(struct tsm_heap *heap, unsigned size_class, uint32_t count)
{
    struct tsm_slab_array *blocks = &heap->classes[size_class].blocks;
    uint64_t bytes = tsm_page_size(), so_far = count * blocks->stride;
    if (size_class < TSM_SMALL_CLASSES)
        bytes = so_far >= HUGE_FROM ? TSM_HUGE_PAGE
                                    : tsm_max(tsm_max(bytes, blocks->stride), so_far / 8);
    return tsm_slab_array_grow(blocks, count, bytes);
}

static uint32_t count_busy(struct tsm_heap *heap, unsigned size_class, uint32_t count)
{
    uint32_t busy = 0;
    for (uint32_t i = 0; i < count; i++)
        busy += !tsm_heap_is_free(heap, tsm_ref_to(size_class, i), &(struct tsm_block_snapshot){0});
    return busy;
}

/*
 * Whether the search has been once round the class and found two thirds of it busy. Processes whose
 * runs overlap count the same busy block more than once, which would sooner or later make a short
 * class grow for nothing. So the busy blocks of a short class are counted again here.
 */
static bool is_crowded(struct tsm_heap *heap, unsigned size_class, uint32_t count)
{
    __auto_type shared = &heap->shared->classes[size_class];
    return LOAD(shared->cursor, relaxed) >= count &&
           (uint64_t)LOAD(shared->skipped, relaxed) * 3 >= (uint64_t)count * 2 &&
           (count > SHORT_CLASS || count_busy(heap, size_class, count) * 3 >= count * 2);
}

/* Take the run that starts at `next`, or the class's first if that is past its end. */
static int start_run(struct tsm_heap *heap, unsigned size_class, uint32_t next)
{
    __auto_type shared = &heap->shared->classes[size_class];
    struct tsm_size_class *local = &heap->classes[size_class];
    uint32_t count = tsm_slab_array_count(&local->blocks);
    if (next >= count) {
        STORE(shared->skipped, 0, relaxed);
        next = 0;
    }
    if (!tsm_heap_at(heap, tsm_ref_to(size_class, next)))
        return tsm_map_error();
    uint32_t stop =
        (uint32_t)tsm_min(next + (size_class < TSM_SMALL_CLASSES ? RUN_BLOCKS : 1), count);
    STORE(shared->cursor, stop, relaxed);
    STORE(local->next, next, relaxed);
    /* Passes on to our other threads what tsm_slab_array_count() acquired. */
    STORE(local->stop, stop, release);
    return 0;
}

TSM_HOT bool allocate_from_run(struct tsm_heap *heap, unsigned size_class, unsigned owner,
                               struct tsm_block_snapshot *out)
{
    struct tsm_size_class *local = &heap->classes[size_class];
    uint32_t stop = LOAD(local->stop, acquire), first = LOAD(local->next, relaxed), next = first;
    bool found = false;
    while (!found && next < stop)
        found = tsm_heap_try_allocate(heap, tsm_ref_to(size_class, next++), owner, out);
    STORE(local->next, next, relaxed);
    if (UNLIKELY(next - first > found))
        FETCH(add, heap->shared->classes[size_class].skipped, next - first - found, relaxed);
    return found;
}

static bool allocate_any(struct tsm_heap *heap, unsigned size_class, unsigned owner,
                         struct tsm_block_snapshot *out)
{
    for (uint32_t i = tsm_slab_array_count(&heap->classes[size_class].blocks); i-- > 0;)
        if (tsm_heap_try_allocate(heap, tsm_ref_to(size_class, i), owner, out)) {
            STORE(heap->shared->classes[size_class].cursor, i, relaxed);
            return true;
        }
    return false;
}

/* Rare sizes share their blocks. Otherwise each class would keep enough for its own peak. */
static bool allocate_shared(struct tsm_heap *heap, unsigned size_class, unsigned owner,
                            struct tsm_block_snapshot *out)
{
    const struct tsm_slab_array *own = &heap->classes[size_class].blocks;
    if (own->stride < SHARED_FROM || tsm_slab_array_count(own) > SHARED_BLOCKS)
        return false;
    for (; size_class < TSM_SMALL_CLASSES; size_class++) {
        uint32_t count =
            tsm_min(tsm_slab_array_count(&heap->classes[size_class].blocks), SHARED_BLOCKS);
        for (uint32_t i = 0; i < count; i++)
            if (tsm_heap_try_allocate(heap, tsm_ref_to(size_class, i), owner, out))
                return true;
    }
    return false;
}

static int grow_and_start_run(struct tsm_heap *heap, unsigned size_class, uint32_t count,
                              unsigned owner)
{
    int result = tsm_heap_grow(heap, size_class, count);
    if (result == -ENOSPC) {
        tsm_heap_trim(heap, owner);
        result = tsm_heap_grow(heap, size_class, count);
    }
    return result < 0 ? result : start_run(heap, size_class, count);
}

/*
 * The search goes round the class, which in a queue finds the oldest block first. It grows the
 * class until a third of it is free, so it takes three tries on average at worst.
 */
int tsm_heap_search(struct tsm_heap *heap, unsigned size_class, unsigned owner,
                    struct tsm_block_snapshot *out)
{
    do {
        uint32_t count = tsm_slab_array_count(&heap->classes[size_class].blocks);
        bool crowded = is_crowded(heap, size_class, count);
        if (crowded && allocate_shared(heap, size_class, owner, out))
            return 0;
        int result = crowded ? grow_and_start_run(heap, size_class, count, owner)
                             : start_run(heap, size_class,
                                         LOAD(heap->shared->classes[size_class].cursor, relaxed));
        if (result < 0)
            return allocate_any(heap, size_class, owner, out) ? 0 : result;
    } while (!allocate_from_run(heap, size_class, owner, out));
    return 0;
}

int tsm_heap_allocate(struct tsm_heap *heap, uint64_t size, unsigned owner,
                      struct tsm_block_snapshot *out)
{
    if (UNLIKELY(size > TSM_LARGEST_SMALL))
        return tsm_heap_allocate_large(heap, size, owner, out);
    unsigned size_class = tsm_class_for(size);
    return allocate_from_run(heap, size_class, owner, out)
               ? 0
               : tsm_heap_search(heap, size_class, owner, out);
}

static int for_each_from(struct tsm_heap *heap, tsm_ref first,
                         int (*visit)(void *context, struct tsm_block_snapshot snapshot),
                         void *context)
{
    uint32_t i = first ? tsm_index_of(first) : 0;
    for (unsigned size_class = tsm_class_of(first); size_class < TSM_CLASSES; size_class++, i = 0)
        for (uint32_t count = tsm_slab_array_count(&heap->classes[size_class].blocks); i < count;
             i++) {
            struct tsm_block_snapshot snapshot = {.ref = tsm_ref_to(size_class, i)};
            if (!(snapshot.block = tsm_heap_at(heap, snapshot.ref)))
                return tsm_map_error();
            /* Acquire, so that the block's other fields are at least as new as this state. */
            snapshot.state = LOAD(snapshot.block->state, acquire);
            int result = tsm_phase(snapshot.state) == TSM_BLOCK_FREE ? 0 : visit(context, snapshot);
            if (result)
                return result;
        }
    return 0;
}

int tsm_heap_for_each(struct tsm_heap *heap,
                      int (*visit)(void *context, struct tsm_block_snapshot snapshot),
                      void *context)
{
    return for_each_from(heap, 0, visit, context);
}

struct phase_search {
    unsigned phases;
    struct tsm_block_snapshot *out;
};

static int match_phase(void *context, struct tsm_block_snapshot snapshot)
{
    const struct phase_search *phase_search = context;
    *phase_search->out = snapshot;
    return (int)(phase_search->phases >> tsm_phase(snapshot.state) & 1);
}

int tsm_heap_find(struct tsm_heap *heap, unsigned phases, _Atomic tsm_ref *cursor,
                  struct tsm_block_snapshot *out)
{
    struct phase_search phase_search = {phases, out};
    tsm_ref first = LOAD(*cursor, relaxed);
    int found = for_each_from(heap, first, match_phase, &phase_search);
    if (!found && first)
        found = for_each_from(heap, 0, match_phase, &phase_search);
    STORE(*cursor, found > 0 ? out->ref : 0, relaxed);
    return found;
}
