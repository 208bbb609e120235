/* Changing one key of a dict, or clearing it. */
#include "channel/dict/write.h"

#include "core/reserved.h"

TSM_HOT int check_version(const struct dict_lookup *lookup, bool found, uint64_t expected)
{
    if (LIKELY(expected == TENSHM_ANY_VERSION) ||
        expected == (found ? LOAD(lookup->snapshot.block->version, relaxed) : TENSHM_ABSENT))
        return 0;
    return tsm_fail(EAGAIN, "the key's version is not the one expected");
}

TSM_HOT void commit(const struct dict_lookup *lookup, tsm_slot slot)
{
    STORE(lookup->table.shared->slots[lookup->slot], slot, release); /* Pairs with table_slot(). */
    tsm_fault_point("dict-committed");
}

/* Before the lookup's slot gains or loses a key. */
TSM_HOT void prepare_length(const struct dict_lookup *lookup, bool is_live)
{
    const struct dict_table *table = &lookup->table;
    uint32_t others = table_length(table, LOAD(table->shared->length, relaxed)) - is_live;
    STORE(table->shared->length, (uint64_t)lookup->slot << 32 | others, release);
    tsm_fault_point("dict-counted");
}

static int insert(struct tenshm_dict *dict, const struct tenshm_item *item,
                  struct dict_lookup lookup)
{
    if (item->labels_seen)
        TSM_TRY(tsm_dict_check_labels(dict, &lookup.table, item->labels_seen));
    if (!has_room_for(&lookup.table, 1)) {
        TSM_TRY(tsm_dict_rebuild(dict, &lookup.table, 0));
        TSM_TRY(find(dict, item->key, &lookup));
    }
    struct tsm_block_snapshot snapshot;
    uint64_t number = count_up(&dict->shared->insertions);
    TSM_TRY(write_block(dict, item, item->label, number, &snapshot));
    append_to_order(&lookup, number);
    prepare_length(&lookup, false);
    commit(&lookup, (tsm_slot)lookup.hash << 32 | snapshot.ref);
    tsm_wakeup_all(&dict->shared->inserted);
    return 0;
}

TSM_HOT int overwrite(struct tenshm_dict *dict, const struct tenshm_item *item,
                      const struct dict_lookup *lookup)
{
    struct tsm_block_snapshot snapshot;
    TSM_TRY(write_successor(dict, item, lookup, &snapshot));
    commit(lookup, (tsm_slot)lookup->hash << 32 | snapshot.ref);
    free_block(dict, lookup->snapshot);
    return 0;
}

void tsm_dict_trim_order(struct tenshm_dict *dict, const struct dict_table *table)
{
    struct dict_lookup lookup = {.table = *table};
    uint32_t end = tsm_min(LOAD(table->shared->order_end, relaxed), table_capacity(table));
    uint32_t first = LOAD(table->shared->order_begin, relaxed);
    while (first < end && tsm_dict_begin_read_at(dict, &lookup, end - 1) == DICT_MISSING)
        end--;
    while (first < end && tsm_dict_begin_read_at(dict, &lookup, first) == DICT_MISSING)
        first++;
    STORE(table->shared->order_begin, first, relaxed);
    STORE(table->shared->order_end, end, release);
}

static void remove_key(struct tenshm_dict *dict, const struct dict_lookup *lookup)
{
    prepare_length(lookup, true);
    commit(lookup, SLOT_TOMBSTONE);
    free_block(dict, lookup->snapshot);
    tsm_dict_trim_order(dict, &lookup->table);
}

/* ---- The calls ----------------------------------------------------------------------------- */

TSM_HOT int swap(struct tenshm_dict *dict, const struct tenshm_item *item, uint64_t expected)
{
    struct dict_lookup lookup;
    int found = find(dict, item->key, &lookup);
    TSM_TRY(found);
    TSM_TRY(check_version(&lookup, found, expected));
    return found ? overwrite(dict, item, &lookup) : insert(dict, item, lookup);
}

int tenshm_dict_swap(struct tenshm_dict *dict, const struct tenshm_item *item, uint64_t expected,
                     double timeout)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_item, item));
    return WITH_LOCK(dict, timeout, swap(dict, item, expected));
}

int tenshm_dict_set(struct tenshm_dict *dict, const void *key, size_t key_size, const void *value,
                    size_t size, double timeout)
{
    struct tenshm_item item = {
        .key = {key, key_size}, .pieces = &(struct tenshm_bytes){value, size}, .count = 1};
    return WITH_LOCK(dict, timeout, swap(dict, &item, TENSHM_ANY_VERSION));
}

static int add(struct tenshm_dict *dict, const struct tenshm_item *named, int64_t amount,
               int64_t *sum)
{
    struct dict_lookup lookup;
    int64_t value = 0;
    int found = find(dict, named->key, &lookup);
    TSM_TRY(found);
    if (found) {
        const struct tsm_block *block = lookup.snapshot.block;
        if (LOAD(block->tag, relaxed) != TENSHM_TAG_INT64 || lookup.size != sizeof(value))
            return tsm_fail(EDOM, "the key's value is not a 64-bit integer");
        memcpy(&value, block->data + lookup.key_size + lookup.label_size, sizeof(value));
    }
    if (__builtin_add_overflow(value, amount, &value))
        return tsm_fail(ERANGE, "the sum does not fit in 64 bits");
    struct tenshm_item item = *named;
    item.pieces = &(struct tenshm_bytes){&value, sizeof(value)};
    item.count = 1;
    item.tag = TENSHM_TAG_INT64;
    TSM_TRY(found ? overwrite(dict, &item, &lookup) : insert(dict, &item, lookup));
    if (sum)
        *sum = value;
    return 0;
}

int tenshm_dict_add(struct tenshm_dict *dict, const struct tenshm_item *item, int64_t amount,
                    double timeout, int64_t *sum)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_item, item));
    return WITH_LOCK(dict, timeout, add(dict, item, amount, sum));
}

/* With no `out`, nothing is copied. */
static int pop(struct tenshm_dict *dict, struct tenshm_bytes key, uint64_t expected, void *buffer,
               size_t capacity, struct tenshm_entry *out)
{
    struct dict_lookup lookup;
    int found = find(dict, key, &lookup);
    if (found != DICT_FOUND)
        return found < 0 ? found : tsm_dict_fail_missing();
    TSM_TRY(check_version(&lookup, true, expected));
    if (out)
        TSM_TRY(tsm_dict_copy(dict, &lookup, DICT_VALUE, buffer, capacity, out));
    remove_key(dict, &lookup);
    return 0;
}

int tenshm_dict_delete(struct tenshm_dict *dict, const void *key, size_t key_size,
                       uint64_t expected, double timeout)
{
    return WITH_LOCK(dict, timeout,
                     pop(dict, (struct tenshm_bytes){key, key_size}, expected, NULL, 0, NULL));
}

int tenshm_dict_pop(struct tenshm_dict *dict, const void *key, size_t key_size, void *buffer,
                    size_t capacity, double timeout, struct tenshm_entry *out)
{
    return WITH_LOCK(
        dict, timeout,
        pop(dict, (struct tenshm_bytes){key, key_size}, TENSHM_ANY_VERSION, buffer, capacity, out));
}

static int pop_last(struct tenshm_dict *dict, void *buffer, size_t capacity,
                    struct tenshm_entry *out)
{
    struct dict_lookup lookup = {0};
    TSM_TRY(dict_current_table(dict, &lookup.table));
    tsm_dict_trim_order(dict, &lookup.table); /* A writer may have died before it could. */
    uint32_t end = LOAD(lookup.table.shared->order_end, relaxed);
    int found = end ? tsm_dict_begin_read_at(dict, &lookup, end - 1) : DICT_MISSING;
    if (found != DICT_FOUND)
        return found < 0 ? found : tsm_fail(ENOENT, "the dict is empty");
    TSM_TRY(tsm_dict_copy(dict, &lookup, DICT_KEY | DICT_VALUE, buffer, capacity, out));
    remove_key(dict, &lookup);
    return 0;
}

int tenshm_dict_pop_last(struct tenshm_dict *dict, void *buffer, size_t capacity, double timeout,
                         struct tenshm_entry *out)
{
    return WITH_LOCK(dict, timeout, pop_last(dict, buffer, capacity, out));
}

static int clear(struct tenshm_dict *dict)
{
    TSM_TRY(tsm_dict_rebuild(dict, NULL, 0));
    tsm_fault_point("dict-cleared");
    TSM_TRY(tsm_dict_free_unreferenced(dict));
    tsm_heap_trim(&dict->channel.heap, TSM_NO_PARTICIPANT);
    return 0;
}

int tenshm_dict_clear(struct tenshm_dict *dict, double timeout)
{
    return WITH_LOCK(dict, timeout, clear(dict));
}
