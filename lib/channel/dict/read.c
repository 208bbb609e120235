/* Reading a dict with no lock: copy first, and then check that the copy counts. */
#include "channel/dict/dict.h"
#include "core/reserved.h"

void tsm_dict_retain(struct tenshm_dict *dict, struct dict_lookup *lookup, tsm_ref ref)
{
    _Atomic tsm_ref *retained = dict->shared->retained;
    if (lookup->retained)
        CAS(retained[lookup->retained % DICT_RETAINED], lookup->retained, 0, relaxed);
    if (ref)
        STORE(retained[ref % DICT_RETAINED], ref, seq_cst);
    lookup->retained = ref;
}

int tsm_dict_has_long_key(struct tenshm_dict *dict, const struct tsm_block_snapshot *snapshot,
                          struct tenshm_bytes key)
{
    char part[8192];
    for (size_t at = 0; at < key.size; at += sizeof(part)) {
        size_t size = tsm_min(key.size - at, sizeof(part));
        TSM_TRY(tsm_heap_read(&dict->channel.heap, snapshot, at, part, size));
        if (memcmp(part, (const char *)key.data + at, size) != 0)
            return 0;
    }
    return 1;
}

int tsm_dict_fail_missing(void)
{
    return tsm_fail(ENOENT, "the dict has no such key");
}

TSM_HOT int copy(struct tenshm_dict *dict, const struct dict_lookup *lookup, unsigned parts,
                 char *buffer, size_t capacity, struct tenshm_entry *out)
{
    struct tsm_heap *heap = &dict->channel.heap;
    const struct tsm_block_snapshot *snapshot = &lookup->snapshot;
    uint64_t key_and_label = lookup->key_size + lookup->label_size;
    uint64_t size = parts & DICT_VALUE ? lookup->size : 0;
    uint64_t needed = size + (parts & DICT_KEY ? key_and_label : 0);
    uint64_t tag = LOAD(snapshot->block->tag, relaxed),
             version = LOAD(snapshot->block->version, relaxed);
    if (LIKELY(needed <= capacity)) {
        TSM_TRY(tsm_heap_read(heap, snapshot, key_and_label, buffer, size));
        if ((parts & DICT_KEY) && key_and_label)
            TSM_TRY(tsm_heap_read(heap, snapshot, 0, buffer + size, key_and_label));
    }
    if (UNLIKELY(!lookup_is_intact(lookup)))
        return DICT_AGAIN;
    *out = (struct tenshm_entry){.size = size, .tag = tag, .version = version, .needed = needed};
    if (parts & DICT_KEY) {
        bool copied = buffer && needed <= capacity;
        out->key = (struct tenshm_bytes){copied ? buffer + size : NULL, lookup->key_size};
        out->label = (struct tenshm_bytes){copied ? buffer + size + lookup->key_size : NULL,
                                           lookup->label_size};
    }
    return LIKELY(needed <= capacity) ? DICT_FOUND : tsm_fail_too_small(needed, capacity);
}

int tsm_dict_copy(struct tenshm_dict *dict, const struct dict_lookup *lookup, unsigned parts,
                  void *buffer, size_t capacity, struct tenshm_entry *out)
{
    return copy(dict, lookup, parts, buffer, capacity, out);
}

struct dict_query {
    struct tenshm_dict *dict;
    struct tenshm_bytes key;
    void *buffer;
    size_t capacity;
    struct tenshm_entry *out;
};

TSM_HOT int try_get(const struct dict_query *query, struct dict_lookup *lookup)
{
    int result = dict_find(query->dict, query->key, lookup);
    if (result != DICT_FOUND)
        return result;
    return copy(query->dict, lookup, DICT_VALUE, query->buffer, query->capacity, query->out);
}

static int poll_key(void *context)
{
    const struct dict_query *query = context;
    struct dict_lookup lookup = {0};
    int creator = tsm_channel_check_creator(&query->dict->channel), result;
    while ((result = try_get(query, &lookup)) == DICT_AGAIN)
        lookup.is_retrying = true;
    tsm_dict_retain(query->dict, &lookup, 0);
    return result ? result : creator;
}

static int check_peers(void *context)
{
    struct tenshm_dict *dict = ((struct dict_query *)context)->dict;
    if (tsm_channel_begin_peer_check(&dict->channel) &&
        LOAD(dict->channel.shared->creator_killed, relaxed))
        tsm_wakeup_all(&dict->shared->inserted);
    return 0;
}

static __attribute__((noinline)) int get_slowly(struct dict_query query, double timeout)
{
    int result = poll_key(&query);
    if (timeout == 0 && (result == DICT_MISSING || result == -EOWNERDEAD))
        return tsm_dict_fail_missing();
    if (result == DICT_MISSING)
        result = tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = &query.dict->shared->inserted,
                                                      .poll = poll_key,
                                                      .check_peers = check_peers,
                                                      .context = &query,
                                                      .timeout_message = ""},
                                 &(struct tsm_time_limit){timeout});
    if (result == -ETIMEDOUT)
        return tsm_dict_fail_missing();
    return result < 0 ? result : 0;
}

int tenshm_dict_get(struct tenshm_dict *dict, const void *key, size_t key_size, void *buffer,
                    size_t capacity, double timeout, struct tenshm_entry *out)
{
    struct dict_query query = {dict, {key, key_size}, buffer, capacity, out};
    struct dict_lookup lookup;
    lookup.is_retrying = false;
    int result = try_get(&query, &lookup);
    if (LIKELY(result == DICT_FOUND))
        return 0;
    if (result == DICT_MISSING && timeout == 0)
        return tsm_dict_fail_missing();
    return result < 0 ? result : get_slowly(query, timeout);
}

int tsm_dict_begin_read_at(struct tenshm_dict *dict, struct dict_lookup *lookup, uint32_t position)
{
    const struct dict_order_entry *entry = &table_order(&lookup->table)[position];
    uint64_t number = LOAD(entry->number, relaxed);
    lookup->slot = LOAD(entry->slot, relaxed) & lookup->table.mask;
    tsm_slot slot = table_slot(&lookup->table, lookup->slot);
    if (!(tsm_ref)slot)
        return DICT_MISSING;
    int result = dict_begin_read(dict, lookup, lookup->slot, slot);
    if (result != DICT_FOUND || LOAD(lookup->snapshot.block->number, relaxed) == number)
        return result;
    return lookup_is_intact(lookup) ? DICT_MISSING : DICT_AGAIN;
}

/* What a cursor holds: the number of the last key seen, its position plus 1, and where to stop. */
enum { SEEN, POSITION, END };

/* The first position whose number is above `seen`. Numbers rise, and survive a rebuild. */
static uint32_t order_position_after(const struct dict_table *table, const uint64_t *place,
                                     uint32_t count)
{
    const struct dict_order_entry *order = table_order(table);
    if (place[POSITION] - 1 < count &&
        LOAD(order[place[POSITION] - 1].number, relaxed) == place[SEEN])
        return (uint32_t)place[POSITION];
    uint32_t low = LOAD(table->shared->order_begin, relaxed), high = count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (LOAD(order[middle].number, relaxed) <= place[SEEN])
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static int try_next(const struct dict_query *query, struct tenshm_cursor *cursor,
                    struct dict_lookup *lookup)
{
    struct tenshm_dict *dict = query->dict;
    const struct dict_table *table = &lookup->table;
    TSM_TRY(dict_current_table(dict, &lookup->table));
    /* Pairs with append_to_order(): the entries before the count are written. */
    uint32_t count = tsm_min(LOAD(table->shared->order_end, acquire), table_capacity(table));
    for (uint32_t at = order_position_after(table, cursor->place, count); at < count; at++) {
        int result = tsm_dict_begin_read_at(dict, lookup, at);
        if (result == DICT_MISSING)
            continue;
        if (result != DICT_FOUND)
            return result;
        uint64_t number = LOAD(lookup->snapshot.block->number, relaxed);
        if (number >= cursor->place[END])
            return lookup_is_intact(lookup) ? DICT_MISSING : DICT_AGAIN;
        result = tsm_dict_copy(dict, lookup, cursor->keys_only ? DICT_KEY : DICT_KEY | DICT_VALUE,
                               query->buffer, query->capacity, query->out);
        if (result == DICT_FOUND) {
            cursor->place[SEEN] = number;
            cursor->place[POSITION] = at + 1;
        }
        return result;
    }
    return dict_is_current(dict, table) ? DICT_MISSING : DICT_AGAIN;
}

int tenshm_dict_next(struct tenshm_dict *dict, struct tenshm_cursor *cursor, void *buffer,
                     size_t capacity, struct tenshm_entry *out)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_cursor, cursor));
    struct dict_query query = {.dict = dict, .buffer = buffer, .capacity = capacity, .out = out};
    struct dict_lookup lookup = {0};
    if (!cursor->place[END]) /* Pairs with count_up(): only the last write may not be committed. */
        cursor->place[END] = LOAD(dict->shared->insertions, acquire) + 1;
    int result;
    while ((result = try_next(&query, cursor, &lookup)) == DICT_AGAIN)
        lookup.is_retrying = true;
    tsm_dict_retain(dict, &lookup, 0);
    if (result != DICT_MISSING)
        return result < 0 ? result : 0;
    cursor->place[END] = 0;
    return tsm_fail(ENOENT, "the dict has no more keys");
}

int tsm_dict_check_labels(struct tenshm_dict *dict, const struct dict_table *table,
                          const struct tenshm_cursor *cursor)
{
    struct dict_lookup lookup = {.table = *table};
    uint32_t count = tsm_min(LOAD(table->shared->order_end, relaxed), table_capacity(table));
    for (uint32_t at = order_position_after(table, cursor->place, count); at < count; at++) {
        int result = tsm_dict_begin_read_at(dict, &lookup, at);
        TSM_TRY(result);
        if (result == DICT_FOUND && lookup.label_size)
            return tsm_fail(ESTALE, "a key with a label has been inserted; read on, and try again");
    }
    return 0;
}
