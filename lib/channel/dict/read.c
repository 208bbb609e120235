/* Reading a dict with no lock: copy first, and then check that the copy counts. */
#include "channel/dict/dict.h"
#include "core/reserved.h"

void tsm_dict_want(struct tenshm_dict *dict, struct visit *visit, tsm_ref ref)
{
    _Atomic tsm_ref *wanted = dict->shared->wanted;
    if (visit->wanted)
        CAS(wanted[visit->wanted % DICT_WANTED], visit->wanted, 0, relaxed);
    if (ref)
        STORE(wanted[ref % DICT_WANTED], ref, seq_cst);
    visit->wanted = ref;
}

int tsm_dict_has_long_key(struct tenshm_dict *dict, const struct tsm_claim *claim,
                          struct tenshm_bytes key)
{
    char part[8192];
    for (size_t at = 0; at < key.size; at += sizeof(part)) {
        size_t size = tsm_min(key.size - at, sizeof(part));
        TSM_TRY(tsm_heap_read(&dict->channel.heap, claim, at, part, size));
        if (memcmp(part, (const char *)key.data + at, size) != 0)
            return 0;
    }
    return 1;
}

int tsm_dict_fail_missing(void)
{
    return tsm_fail(ENOENT, "the dict has no such key");
}

TSM_HOT int copy(struct tenshm_dict *dict, const struct visit *visit, unsigned parts, char *buffer,
                 size_t capacity, struct tenshm_entry *out)
{
    struct tsm_heap *heap = &dict->channel.heap;
    const struct tsm_claim *claim = &visit->claim;
    uint64_t names = visit->key_size + visit->label_size;
    uint64_t size = parts & DICT_VALUE ? visit->size : 0;
    uint64_t needed = size + (parts & DICT_KEY ? names : 0);
    uint64_t tag = LOAD(claim->block->tag, relaxed), version = LOAD(claim->block->version, relaxed);
    if (LIKELY(needed <= capacity)) {
        TSM_TRY(tsm_heap_read(heap, claim, names, buffer, size));
        if ((parts & DICT_KEY) && names)
            TSM_TRY(tsm_heap_read(heap, claim, 0, buffer + size, names));
    }
    if (UNLIKELY(!visit_is_intact(visit)))
        return DICT_AGAIN;
    *out = (struct tenshm_entry){.size = size, .tag = tag, .version = version, .needed = needed};
    if (parts & DICT_KEY) {
        bool copied = buffer && needed <= capacity;
        out->key = (struct tenshm_bytes){copied ? buffer + size : NULL, visit->key_size};
        out->label = (struct tenshm_bytes){copied ? buffer + size + visit->key_size : NULL,
                                           visit->label_size};
    }
    return LIKELY(needed <= capacity) ? DICT_FOUND : tsm_fail_too_small(needed, capacity);
}

int tsm_dict_copy(struct tenshm_dict *dict, const struct visit *visit, unsigned parts, void *buffer,
                  size_t capacity, struct tenshm_entry *out)
{
    return copy(dict, visit, parts, buffer, capacity, out);
}

struct query {
    struct tenshm_dict *dict;
    struct tenshm_bytes key;
    void *buffer;
    size_t capacity;
    struct tenshm_entry *out;
};

TSM_HOT int try_get(const struct query *query, struct visit *visit)
{
    int result = dict_find(query->dict, query->key, visit);
    if (result != DICT_FOUND)
        return result;
    return copy(query->dict, visit, DICT_VALUE, query->buffer, query->capacity, query->out);
}

static int poll_key(void *context)
{
    const struct query *query = context;
    struct visit visit = {0};
    int creator = tsm_channel_check_creator(&query->dict->channel), result;
    while ((result = try_get(query, &visit)) == DICT_AGAIN)
        visit.insists = true;
    tsm_dict_want(query->dict, &visit, 0);
    return result ? result : creator;
}

static int patrol(void *context)
{
    struct tenshm_dict *dict = ((struct query *)context)->dict;
    if (tsm_channel_patrol(&dict->channel) && LOAD(dict->channel.shared->creator_killed, relaxed))
        tsm_bell_ring(&dict->shared->inserted);
    return 0;
}

static __attribute__((noinline)) int get_slowly(struct query query, double timeout)
{
    int result = poll_key(&query);
    if (timeout == 0 && (result == DICT_MISSING || result == -EOWNERDEAD))
        return tsm_dict_fail_missing();
    if (result == DICT_MISSING)
        result = tsm_bell_wait(&(struct tsm_waiter){.bell = &query.dict->shared->inserted,
                                                    .poll = poll_key,
                                                    .patrol = patrol,
                                                    .context = &query,
                                                    .timed_out = ""},
                               &(struct tsm_limit){timeout});
    if (result == -ETIMEDOUT)
        return tsm_dict_fail_missing();
    return result < 0 ? result : 0;
}

int tenshm_dict_get(struct tenshm_dict *dict, const void *key, size_t key_size, void *buffer,
                    size_t capacity, double timeout, struct tenshm_entry *out)
{
    struct query query = {dict, {key, key_size}, buffer, capacity, out};
    struct visit visit;
    visit.insists = false;
    int result = try_get(&query, &visit);
    if (LIKELY(result == DICT_FOUND))
        return 0;
    if (result == DICT_MISSING && timeout == 0)
        return tsm_dict_fail_missing();
    return result < 0 ? result : get_slowly(query, timeout);
}

int tsm_dict_enter_arrival(struct tenshm_dict *dict, struct visit *visit, uint32_t position)
{
    const struct arrival *arrival = &table_arrivals(&visit->table)[position];
    uint64_t number = LOAD(arrival->number, relaxed);
    visit->slot = LOAD(arrival->slot, relaxed) & visit->table.mask;
    tsm_slot slot = LOAD(visit->table.shared->slots[visit->slot], relaxed);
    if (!(tsm_ref)slot)
        return DICT_MISSING;
    int result = dict_enter(dict, visit, visit->slot, slot);
    if (result != DICT_FOUND || LOAD(visit->claim.block->number, relaxed) == number)
        return result;
    return visit_is_intact(visit) ? DICT_MISSING : DICT_AGAIN;
}

/* What a cursor holds: the number of the last key seen, its position plus 1, and where to stop. */
enum { SEEN, POSITION, END };

/* The first position whose number is above `seen`. Numbers rise, and survive a rebuild. */
static uint32_t position_after(const struct table *table, const uint64_t *place, uint32_t count)
{
    const struct arrival *arrivals = table_arrivals(table);
    if (place[POSITION] - 1 < count &&
        LOAD(arrivals[place[POSITION] - 1].number, relaxed) == place[SEEN])
        return (uint32_t)place[POSITION];
    uint32_t low = LOAD(table->shared->first, relaxed), high = count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (LOAD(arrivals[middle].number, relaxed) <= place[SEEN])
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static int try_next(const struct query *query, struct tenshm_cursor *cursor, struct visit *visit)
{
    struct tenshm_dict *dict = query->dict;
    const struct table *table = &visit->table;
    TSM_TRY(dict_table(dict, &visit->table));
    /* Pairs with note_arrival(): the arrivals before the count are written. */
    uint32_t count = tsm_min(LOAD(table->shared->arrivals, acquire), table_capacity(table));
    for (uint32_t at = position_after(table, cursor->place, count); at < count; at++) {
        int result = tsm_dict_enter_arrival(dict, visit, at);
        if (result == DICT_MISSING)
            continue;
        if (result != DICT_FOUND)
            return result;
        uint64_t number = LOAD(visit->claim.block->number, relaxed);
        if (number >= cursor->place[END])
            return visit_is_intact(visit) ? DICT_MISSING : DICT_AGAIN;
        result = tsm_dict_copy(dict, visit, cursor->keys_only ? DICT_KEY : DICT_KEY | DICT_VALUE,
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
    struct query query = {.dict = dict, .buffer = buffer, .capacity = capacity, .out = out};
    struct visit visit = {0};
    if (!cursor->place[END]) /* Pairs with count_up(): only the last may not be committed yet. */
        cursor->place[END] = LOAD(dict->shared->insertions, acquire) + 1;
    int result;
    while ((result = try_next(&query, cursor, &visit)) == DICT_AGAIN)
        visit.insists = true;
    tsm_dict_want(dict, &visit, 0);
    if (result != DICT_MISSING)
        return result < 0 ? result : 0;
    cursor->place[END] = 0;
    return tsm_fail(ENOENT, "the dict has no more keys");
}

int tsm_dict_check_labels(struct tenshm_dict *dict, const struct table *table,
                          const struct tenshm_cursor *cursor)
{
    struct visit visit = {.table = *table};
    uint32_t count = tsm_min(LOAD(table->shared->arrivals, relaxed), table_capacity(table));
    for (uint32_t at = position_after(table, cursor->place, count); at < count; at++) {
        int result = tsm_dict_enter_arrival(dict, &visit, at);
        TSM_TRY(result);
        if (result == DICT_FOUND && visit.label_size)
            return tsm_fail(ESTALE, "a key with a label has been inserted; read on, and try again");
    }
    return 0;
}
