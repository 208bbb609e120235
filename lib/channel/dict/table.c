/* Replacing a dict's table, and freeing the blocks that it does not hold. */
#include "channel/dict/dict.h"

static uint64_t extent_bytes(unsigned extent)
{
    uint64_t slots = (uint64_t)1 << extent / 2;
    return sizeof(struct shared_table) + slots * sizeof(tsm_slot) +
           slots / 4 * 3 * sizeof(struct arrival);
}

int tsm_dict_map(struct tenshm_dict *dict, unsigned extent)
{
    if (extent / 2 < DICT_SMALLEST_LEVEL || extent / 2 > DICT_LARGEST_LEVEL)
        return tsm_channel_damaged(&dict->channel);
    return tsm_extent_map(&dict->channel.space, &dict->shared->extents[extent],
                          extent_bytes(extent), &dict->extents[extent]);
}

/* Its pages are never given back, since a reader may be in an old table for any length of time. */
static int reserve_extent(struct tenshm_dict *dict, unsigned extent)
{
    struct tsm_space *space = &dict->channel.space;
    _Atomic uint64_t *offset = &dict->shared->extents[extent];
    TSM_TRY(tsm_extent_place(space, offset, extent_bytes(extent)));
    return tsm_segment_reserve(&space->segment, LOAD(*offset, relaxed), extent_bytes(extent));
}

/* A table that `keys` fill at most half of, so that as many again can arrive before the next. */
static int start_table(struct tenshm_dict *dict, uint64_t keys, struct table *out)
{
    uint64_t edition = LOAD(dict->shared->edition, relaxed);
    unsigned level = DICT_SMALLEST_LEVEL;
    while (level <= DICT_LARGEST_LEVEL && keys > ((uint64_t)3 << level) / 8)
        level++;
    if (level > DICT_LARGEST_LEVEL)
        return tsm_fail(ENOSPC, "'%s' has reached its limit of keys", tenshm_dict_name(dict));
    unsigned extent = 2 * level + (edition % DICT_EXTENTS == 2 * level);
    int result = reserve_extent(dict, extent);
    if (result == -ENOSPC) {
        tsm_heap_trim(&dict->channel.heap, TSM_NO_SEAT);
        result = reserve_extent(dict, extent);
    }
    TSM_TRY(result);
    TSM_TRY(dict_table_of(dict, (edition / DICT_EXTENTS + 1) * DICT_EXTENTS + extent, out));
    FENCE(release); /* A stale reader who sees this table change sees that it is not current. */
    for (uint32_t i = 0; i <= out->mask; i++)
        STORE(out->shared->slots[i], 0, relaxed);
    return 0;
}

static void add_key(const struct table *table, uint32_t position, tsm_slot slot, uint64_t number)
{
    uint32_t index = slot >> 32 & table->mask;
    while (LOAD(table->shared->slots[index], relaxed))
        index = (index + 1) & table->mask;
    STORE(table->shared->slots[index], slot, relaxed);
    STORE(table_arrivals(table)[position].number, number, relaxed);
    STORE(table_arrivals(table)[position].slot, index, relaxed);
}

static int move_keys(struct tenshm_dict *dict, const struct table *from, const struct table *to,
                     uint32_t *count)
{
    const struct arrival *arrivals = table_arrivals(from);
    uint32_t end = tsm_min(LOAD(from->shared->arrivals, relaxed), table_capacity(from));
    /* With no arrival gone, there is no need to look at each one's block. */
    bool all_live = end == table_length(from, LOAD(from->shared->length, relaxed));
    struct visit visit = {.table = *from};
    for (uint32_t i = 0; i < end; i++) {
        int live = all_live ? DICT_FOUND : tsm_dict_enter_arrival(dict, &visit, i);
        TSM_TRY(live);
        if (live != DICT_FOUND)
            continue;
        if (*count == table_capacity(to))
            return tsm_channel_damaged(&dict->channel);
        add_key(to, (*count)++,
                LOAD(from->shared->slots[LOAD(arrivals[i].slot, relaxed) & from->mask], relaxed),
                LOAD(arrivals[i].number, relaxed));
    }
    return 0;
}

int tsm_dict_rebuild(struct tenshm_dict *dict, const struct table *from)
{
    struct table table;
    uint32_t count = 0;
    TSM_TRY(start_table(dict, from ? table_length(from, LOAD(from->shared->length, relaxed)) : 0,
                        &table));
    if (from)
        TSM_TRY(move_keys(dict, from, &table, &count));
    table.shared->filled = count;
    STORE(table.shared->first, 0, relaxed);
    STORE(table.shared->arrivals, count, relaxed);
    STORE(table.shared->length, count - table_length(&table, 0), relaxed);
    tsm_fault_point("dict-rebuilt");
    STORE(dict->shared->edition, table.edition, release); /* Pairs with dict_table(). */
    return 0;
}

static int free_if_unlisted(void *context, struct tsm_claim claim)
{
    struct tenshm_dict *dict = context;
    struct tenshm_bytes key = {claim.block->data, LOAD(claim.block->key_size, relaxed)};
    if (tsm_phase(claim.state) == TSM_OFFERED) {
        if (!tsm_heap_fits(&dict->channel.heap, claim.ref, key.size))
            return tsm_channel_damaged(&dict->channel);
        struct visit visit = {0};
        int found = dict_find(dict, key, &visit);
        if (found < 0 || (found == DICT_FOUND && visit.claim.ref == claim.ref))
            return found < 0 ? found : 0;
    }
    tsm_heap_free(&dict->channel.heap, claim, TSM_NO_SEAT);
    return 0;
}

int tsm_dict_sweep(struct tenshm_dict *dict)
{
    return tsm_heap_each(&dict->channel.heap, free_if_unlisted, dict);
}
