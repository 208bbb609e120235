/* Replacing a dict's table, and freeing the blocks that it does not hold. */
#include "channel/dict/dict.h"

static uint64_t staging_bytes(unsigned extent)
{
    return sizeof(tsm_slot) << extent / 2;
}

static uint64_t bytes_before_staging(unsigned extent)
{
    uint64_t slots = (uint64_t)1 << extent / 2;
    return sizeof(struct shared_dict_table) + slots * sizeof(tsm_slot) +
           slots / 4 * 3 * sizeof(struct dict_order_entry);
}

static uint64_t extent_bytes(unsigned extent)
{
    return bytes_before_staging(extent) + staging_bytes(extent);
}

int tsm_dict_map(struct tenshm_dict *dict, unsigned extent)
{
    if (extent / 2 < DICT_MIN_LOG2_SLOTS || extent / 2 > DICT_MAX_LOG2_SLOTS)
        return tsm_channel_damaged(&dict->channel);
    return tsm_extent_map(&dict->channel.file, &dict->shared->extents[extent], extent_bytes(extent),
                          &dict->extents[extent]);
}

/* Its pages are never given back, since a reader may be in an old table for any length of time. */
static int reserve_extent(struct tenshm_dict *dict, unsigned extent)
{
    struct tsm_channel_file *file = &dict->channel.file;
    _Atomic uint64_t *offset = &dict->shared->extents[extent];
    TSM_TRY(tsm_extent_place(file, offset, extent_bytes(extent)));
    return tsm_segment_reserve(&file->segment, LOAD(*offset, relaxed),
                               bytes_before_staging(extent));
}

int tsm_dict_reserve_staging(struct tenshm_dict *dict, const struct dict_table *table)
{
    unsigned extent = table->table_id % DICT_EXTENTS;
    uint64_t offset = LOAD(dict->shared->extents[extent], relaxed) + bytes_before_staging(extent);
    if (!table->shared->has_staging_pages)
        TSM_TRY(tsm_segment_reserve(&dict->channel.file.segment, offset, staging_bytes(extent)));
    table->shared->has_staging_pages = true;
    return 0;
}

/* A table that `keys` fill at most half of, so that as many again can arrive before the next. */
static int start_table(struct tenshm_dict *dict, uint64_t keys, struct dict_table *out)
{
    uint64_t table_id = LOAD(dict->shared->table_id, relaxed);
    unsigned log2_slots = DICT_MIN_LOG2_SLOTS;
    while (log2_slots <= DICT_MAX_LOG2_SLOTS && keys > ((uint64_t)3 << log2_slots) / 8)
        log2_slots++;
    if (log2_slots > DICT_MAX_LOG2_SLOTS)
        return tsm_fail(ENOSPC, "'%s' has reached its limit of keys", tenshm_dict_name(dict));
    unsigned extent = 2 * log2_slots + (table_id % DICT_EXTENTS == 2 * log2_slots);
    int result = reserve_extent(dict, extent);
    if (result == -ENOSPC) {
        tsm_heap_trim(&dict->channel.heap, TSM_NO_PARTICIPANT);
        result = reserve_extent(dict, extent);
    }
    TSM_TRY(result);
    TSM_TRY(
        dict_table_of(dict, (table_id & -DICT_NEXT_TABLE_ID) + DICT_NEXT_TABLE_ID + extent, out));
    FENCE(release); /* A stale reader who sees this table change sees that it is not current. */
    for (uint32_t i = 0; i <= out->mask; i++)
        STORE(out->shared->slots[i], 0, relaxed);
    return 0;
}

static void add_key(const struct dict_table *table, uint32_t position, tsm_slot slot,
                    uint64_t number)
{
    uint32_t index = slot >> 32 & table->mask;
    while (LOAD(table->shared->slots[index], relaxed))
        index = (index + 1) & table->mask;
    STORE(table->shared->slots[index], slot, relaxed);
    STORE(table_order(table)[position].number, number, relaxed);
    STORE(table_order(table)[position].slot, index, relaxed);
}

static int move_keys(struct tenshm_dict *dict, const struct dict_table *from,
                     const struct dict_table *to, uint32_t *count)
{
    const struct dict_order_entry *order = table_order(from);
    uint32_t end = tsm_min(LOAD(from->shared->order_end, relaxed), table_capacity(from));
    /* If every order entry is live, there is no need to look at each one's block. */
    bool all_live = end == table_length(from, LOAD(from->shared->length, relaxed));
    struct dict_lookup lookup = {.table = *from};
    for (uint32_t i = 0; i < end; i++) {
        int live = all_live ? DICT_FOUND : tsm_dict_begin_read_at(dict, &lookup, i);
        TSM_TRY(live);
        if (live != DICT_FOUND)
            continue;
        if (*count == table_capacity(to))
            return tsm_channel_damaged(&dict->channel);
        add_key(to, (*count)++,
                LOAD(from->shared->slots[LOAD(order[i].slot, relaxed) & from->mask], relaxed),
                LOAD(order[i].number, relaxed));
    }
    return 0;
}

int tsm_dict_rebuild(struct tenshm_dict *dict, const struct dict_table *from, uint64_t more)
{
    struct dict_table table;
    uint32_t count = 0;
    uint64_t keys = from ? table_length(from, LOAD(from->shared->length, relaxed)) : 0;
    TSM_TRY(start_table(dict, keys + more, &table));
    if (from)
        TSM_TRY(move_keys(dict, from, &table, &count));
    table.shared->filled = count;
    STORE(table.shared->order_begin, 0, relaxed);
    STORE(table.shared->order_end, count, relaxed);
    STORE(table.shared->length, count - table_length(&table, 0), relaxed);
    tsm_fault_point("dict-rebuilt");
    STORE(dict->shared->table_id, table.table_id, release); /* Pairs with dict_current_table(). */
    return 0;
}

static int free_if_unreferenced(void *context, struct tsm_block_snapshot snapshot)
{
    struct tenshm_dict *dict = context;
    struct tenshm_bytes key = {snapshot.block->data, LOAD(snapshot.block->key_size, relaxed)};
    if (tsm_phase(snapshot.state) == TSM_BLOCK_FILLED) {
        if (!tsm_heap_fits(&dict->channel.heap, snapshot.ref, key.size))
            return tsm_channel_damaged(&dict->channel);
        struct dict_lookup lookup = {0};
        int found = dict_find(dict, key, &lookup);
        if (found < 0 || (found == DICT_FOUND && lookup.snapshot.ref == snapshot.ref))
            return found < 0 ? found : 0;
    }
    tsm_heap_free(&dict->channel.heap, snapshot, TSM_NO_PARTICIPANT);
    return 0;
}

int tsm_dict_free_unreferenced(struct tenshm_dict *dict)
{
    return tsm_heap_for_each(&dict->channel.heap, free_if_unreferenced, dict);
}
