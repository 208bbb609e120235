/*
 * Changing many keys at once, while readers go on without a lock.
 *
 *   1. Stage.   Write the new blocks, and put what each slot is to become in its staged slot.
 *   2. Commit.  Set DICT_STAGED in the table's id. Readers now prefer the staged slots.
 *   3. Apply.   Copy the staged slots to the slots. That changes nothing for readers.
 *   4. Finish.  Give the table a new id without the flag, and then zero the staged slots.
 *
 * A reader starts again if the id has changed, so it never mixes two states. If the writer dies,
 * the next one goes on from step 3 if the flag is set, and otherwise only zeroes the staged slots.
 * tests/models/update.pml checks this protocol.
 */
#include "channel/dict/write.h"
#include "core/reserved.h"

#define FEW_CHANGES 32

struct dict_update {
    const struct tenshm_item *items;
    const struct tenshm_bytes *removals;
    size_t count, removal_count;

    struct dict_table table; /* With its staged slots in view. */
    uint32_t length;
    uint32_t *changed; /* The indices of the staged slots that are not zero. */
    size_t changed_count;
};

/* The state is read afresh, as nobody else changes a block while we have the lock. */
static void free_block_of(struct tenshm_dict *dict, tsm_slot slot)
{
    tsm_ref ref = (tsm_ref)slot;
    struct tsm_block *block = ref ? tsm_heap_at(&dict->channel.heap, ref) : NULL;
    if (block)
        free_block(dict, (struct tsm_block_snapshot){block, LOAD(block->state, relaxed), ref});
}

static void stage(struct tenshm_dict *dict, struct dict_update *update, uint32_t index,
                  tsm_slot slot)
{
    _Atomic tsm_slot *staged = &table_staged(&update->table)[index];
    tsm_slot earlier = LOAD(*staged, relaxed);
    if (!earlier)
        update->changed[update->changed_count++] = index;
    /* A reader of an earlier update who sees this also sees that its table id is out of date. */
    STORE(*staged, slot, release);
    free_block_of(dict, earlier);
    tsm_fault_point("dict-staged");
}

static int find_staged(struct tenshm_dict *dict, const struct dict_update *update,
                       struct tenshm_bytes key, struct dict_lookup *lookup)
{
    lookup->table = update->table;
    lookup->is_retrying = false;
    int found = dict_find_in_table(dict, key, lookup);
    return found == DICT_AGAIN ? tsm_channel_damaged(&dict->channel) : found;
}

static int stage_item(struct tenshm_dict *dict, struct dict_update *update,
                      const struct tenshm_item *item)
{
    struct dict_lookup lookup;
    struct tsm_block_snapshot snapshot;
    int found = find_staged(dict, update, item->key, &lookup);
    TSM_TRY(found);
    if (found) {
        TSM_TRY(write_successor(dict, item, &lookup, &snapshot));
    } else {
        uint64_t number = count_up(&dict->shared->insertions);
        TSM_TRY(write_block(dict, item, item->label, number, &snapshot));
        append_to_order(&lookup, number);
        update->length++;
    }
    stage(dict, update, lookup.slot, (tsm_slot)lookup.hash << 32 | snapshot.ref);
    return 0;
}

static int stage_all(struct tenshm_dict *dict, struct dict_update *update)
{
    for (size_t i = 0; i < update->removal_count; i++) {
        struct dict_lookup lookup;
        int found = find_staged(dict, update, update->removals[i], &lookup);
        TSM_TRY(found);
        if (found) {
            stage(dict, update, lookup.slot, SLOT_TOMBSTONE);
            update->length--;
        }
    }
    for (size_t i = 0; i < update->count; i++)
        TSM_TRY(stage_item(dict, update, &update->items[i]));
    return 0;
}

/* Count the items that may need a new slot, and check their labels. */
static int count_insertions(struct tenshm_dict *dict, const struct dict_update *update,
                            uint64_t *out)
{
    /* If there is room even for all of them, we need not look up which are new. */
    bool all_fit = has_room_for(&update->table, update->count);
    *out = all_fit ? 0 : tsm_min(update->count, update->removal_count); /* Removed, and back. */
    for (size_t i = 0; i < update->count; i++) {
        const struct tenshm_item *item = &update->items[i];
        if (all_fit && !item->labels_seen)
            continue;
        struct dict_lookup lookup;
        int found = find(dict, item->key, &lookup);
        TSM_TRY(found);
        *out += !found;
        if (!found && item->labels_seen)
            TSM_TRY(tsm_dict_check_labels(dict, &lookup.table, item->labels_seen));
    }
    return 0;
}

/* A rebuild would drop the staged slots, so it has to come first. */
static int prepare_table(struct tenshm_dict *dict, struct dict_update *update)
{
    struct dict_table *table = &update->table;
    uint64_t insertions;
    TSM_TRY(dict_current_table(dict, table));
    TSM_TRY(count_insertions(dict, update, &insertions));
    if (!has_room_for(table, insertions)) {
        TSM_TRY(tsm_dict_rebuild(dict, table, insertions));
        TSM_TRY(dict_current_table(dict, table));
    }
    TSM_TRY(tsm_dict_reserve_staging(dict, table));
    update->length = table_length(table, LOAD(table->shared->length, relaxed));
    table->is_staged = true;
    return 0;
}

/* Gives what the slot held. */
static tsm_slot apply(const struct dict_table *table, uint32_t index)
{
    tsm_slot old = LOAD(table->shared->slots[index], relaxed);
    STORE(table->shared->slots[index], table_slot(table, index), release);
    return old;
}

static void finish(struct tenshm_dict *dict, struct dict_table *table)
{
    uint32_t length = LOAD(table->shared->staged_length, relaxed);
    STORE(table->shared->length, length - table_length(table, 0), release);
    table->table_id = (table->table_id & ~DICT_STAGED) + DICT_NEXT_TABLE_ID;
    table->is_staged = false;
    STORE(dict->shared->table_id, table->table_id, release);
    tsm_fault_point("dict-update-finished");
}

/* The release is there for the same reason as the one in stage(). */
static void unstage(const struct dict_table *table, uint32_t index)
{
    STORE(table_staged(table)[index], 0, release);
}

static int run_update(struct tenshm_dict *dict, struct dict_update *update)
{
    struct dict_table *table = &update->table;
    TSM_TRY(prepare_table(dict, update));
    int result = stage_all(dict, update);
    if (result == 0) {
        STORE(table->shared->staged_length, update->length, release);
        STORE(dict->shared->table_id, table->table_id | DICT_STAGED, release);
        tsm_fault_point("dict-update-committed");
        for (size_t i = 0; i < update->changed_count; i++) {
            free_block_of(dict, apply(table, update->changed[i]));
            tsm_fault_point("dict-update-applied");
        }
        finish(dict, table);
        tsm_wakeup_all(&dict->shared->inserted);
    }
    for (size_t i = 0; i < update->changed_count; i++) {
        if (result < 0)
            free_block_of(dict, LOAD(table_staged(table)[update->changed[i]], relaxed));
        unstage(table, update->changed[i]);
    }
    if (update->removal_count) /* So that the next search of either end is short. */
        tsm_dict_trim_order(dict, table);
    return result;
}

int tenshm_dict_update(struct tenshm_dict *dict, const struct tenshm_item *items, size_t count,
                       const struct tenshm_bytes *removals, size_t removal_count, double timeout)
{
    if (count == 1 && !removal_count)
        return tenshm_dict_swap(dict, items, TENSHM_ANY_VERSION, timeout);
    if (!count && !removal_count)
        return 0;
    for (size_t i = 0; i < count; i++)
        TSM_TRY(tsm_check_reserved(items[i].reserved, TSM_COUNT(items->reserved), "tenshm_item"));
    uint32_t few[FEW_CHANGES];
    TSM_AUTO_FREE uint32_t *many = NULL;
    if (count + removal_count > FEW_CHANGES &&
        !(many = reallocarray(NULL, count + removal_count, sizeof(*many))))
        return tsm_fail_memory();
    struct dict_update update = {items, removals, count, removal_count,
                                 .changed = many ? many : few};
    return WITH_LOCK(dict, timeout, run_update(dict, &update));
}

int tsm_dict_recover(struct tenshm_dict *dict)
{
    struct dict_table table;
    TSM_TRY(dict_current_table(dict, &table));
    if (table.is_staged) {
        for (uint32_t i = 0; i <= table.mask; i++)
            apply(&table, i);
        tsm_fault_point("dict-update-resumed");
        finish(dict, &table);
    }
    for (uint32_t i = 0; table.shared->has_staging_pages && i <= table.mask; i++)
        unstage(&table, i);
    return tsm_dict_free_unreferenced(dict);
}
