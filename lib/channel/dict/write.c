/* Changing a dict, under a lock that passes on when its holder dies. */
#include "channel/dict/dict.h"
#include "core/reserved.h"

/* A stream is this many writes, each this soon after the last. One that is interrupted rests. */
#define STREAM_WRITES 16
#define STREAM_PERIOD 250 /* In nanoseconds. */
#define STREAM_BACK_OFF TSM_MILLISECOND

/* ---- The lock ------------------------------------------------------------------------------ */

struct dict_lock_wait {
    struct tenshm_dict *dict;
    bool inherited;
};

TSM_HOT bool try_lock(struct tenshm_dict *dict, uint64_t owner)
{
    return CAS(dict->shared->lock, owner, dict->channel.member_id, acquire); /* From unlock(). */
}

TSM_HOT int unlock(struct tenshm_dict *dict, int result)
{
    STORE(dict->shared->lock, 0, release);
    tsm_wakeup_one(&dict->shared->unlocked);
    return result < 0 ? result : 0;
}

static int poll_lock(void *context)
{
    const struct dict_lock_wait *wait = context;
    struct tenshm_dict *dict = wait->dict;
    return wait->inherited || (!LOAD(dict->shared->lock, relaxed) && try_lock(dict, 0));
}

static int inherit_lock_if_owner_died(void *context)
{
    struct dict_lock_wait *wait = context;
    struct tenshm_dict *dict = wait->dict;
    uint64_t owner = LOAD(dict->shared->lock, relaxed);
    wait->inherited =
        owner && !tsm_channel_is_alive(&dict->channel, owner) && try_lock(dict, owner);
    return 0;
}

/*
 * Each time that the lock changes cores, the entries follow it, at several times the cost of a
 * write. So writers that do nothing else take long turns. One that writes now and then never rests.
 */
static int back_off_after_stream(struct tenshm_dict *dict, struct tsm_time_limit *limit)
{
    int64_t now = tsm_now(), writes = (int64_t)LOAD(dict->turn_writes, relaxed);
    if (writes < STREAM_WRITES || now - LOAD(dict->turn_began, relaxed) > writes * STREAM_PERIOD ||
        !tsm_time_limit_exceeds(limit, 2.0 * STREAM_BACK_OFF / TSM_SECOND))
        return 0;
    _Atomic uint32_t never = 0;
    return tsm_futex_wait(&never, 0, TSM_EVERYONE, now + STREAM_BACK_OFF) < 0
               ? tsm_fail_interrupted()
               : 0;
}

static __attribute__((noinline)) int lock_slowly(struct tenshm_dict *dict, double timeout)
{
    struct dict_lock_wait wait = {dict};
    struct tsm_time_limit limit = {timeout};
    if (!tsm_channel_has_joined(&dict->channel))
        TSM_TRY(tsm_channel_join(&dict->channel));
    TSM_TRY(back_off_after_stream(dict, &limit));
    TSM_TRY(tsm_wakeup_wait(
        &(struct tsm_waiter){.wakeup = &dict->shared->unlocked,
                             .poll = poll_lock,
                             .check_peers = inherit_lock_if_owner_died,
                             .context = &wait,
                             .timeout_message = "another writer has the dict; it may be stopped",
                             .wakes_one = true,
                             .pauses = 4 * TSM_PAUSES_PER_MICROSECOND},
        &limit));
    STORE(dict->turn_writes, 0, relaxed);
    STORE(dict->turn_began, tsm_now(), relaxed);
    int result = wait.inherited ? tsm_dict_free_unreferenced(dict) : 0;
    return result < 0 ? unlock(dict, result) : 0;
}

TSM_HOT int lock(struct tenshm_dict *dict, double timeout)
{
    if (LIKELY(tsm_channel_has_joined(&dict->channel) && try_lock(dict, 0)))
        return 0;
    return lock_slowly(dict, timeout);
}

/* ---- Steps under the lock ------------------------------------------------------------------ */

TSM_HOT uint64_t count_up(_Atomic uint64_t *counter)
{
    uint64_t count = LOAD(*counter, relaxed) + 1; /* The lock makes us its only writer. */
    STORE(*counter, count, release);              /* Pairs with tenshm_dict_next(). */
    return count;
}

TSM_HOT int find(struct tenshm_dict *dict, struct tenshm_bytes key, struct dict_lookup *lookup)
{
    lookup->is_retrying = false;
    int found = dict_find(dict, key, lookup);
    return UNLIKELY(found == DICT_AGAIN) ? tsm_channel_damaged(&dict->channel) : found;
}

TSM_HOT int check_version(const struct dict_lookup *lookup, bool found, uint64_t expected)
{
    if (LIKELY(expected == TENSHM_ANY_VERSION) ||
        expected == (found ? LOAD(lookup->snapshot.block->version, relaxed) : TENSHM_ABSENT))
        return 0;
    return tsm_fail(EAGAIN, "the key's version is not the one expected");
}

TSM_HOT int allocate(struct tenshm_dict *dict, uint64_t size, struct tsm_block_snapshot *out)
{
    unsigned size_class = size <= TSM_LARGEST_PAYLOAD ? tsm_class_for(size) : TSM_CLASSES;
    tsm_ref last_freed = size_class < TSM_SMALL_CLASSES ? dict->shared->last_freed[size_class] : 0;
    if (last_freed && tsm_class_of(last_freed) == size_class) {
        dict->shared->last_freed[size_class] = 0;
        if (tsm_heap_try_allocate(&dict->channel.heap, last_freed, TSM_NO_PARTICIPANT, out))
            return 0;
    }
    return tsm_heap_allocate(&dict->channel.heap, size, TSM_NO_PARTICIPANT, out);
}

TSM_HOT void free_block(struct tenshm_dict *dict, struct tsm_block_snapshot snapshot)
{
    if (UNLIKELY(tsm_is_large(snapshot.ref))) {
        tsm_heap_free(&dict->channel.heap, snapshot, TSM_NO_PARTICIPANT);
        return;
    }
    STORE(snapshot.block->state, tsm_state(snapshot.state, TSM_BLOCK_FREE, 0), release);
    dict->shared->last_freed[tsm_class_of(snapshot.ref)] = snapshot.ref;
}

TSM_HOT int write_block(struct tenshm_dict *dict, const struct tenshm_item *item,
                        struct tenshm_bytes label, uint64_t number, struct tsm_block_snapshot *out)
{
    if (UNLIKELY(item->key.size > TENSHM_MAX_KEY || label.size > TENSHM_MAX_KEY))
        return tsm_fail(EINVAL, "a key or its label has over 1 GiB; use a digest of it");
    uint64_t size = tsm_min(tsm_pieces_size(item->pieces, item->count), TSM_LARGEST_PAYLOAD + 1);
    TSM_TRY(allocate(dict, item->key.size + label.size + size, out));
    tsm_fault_point("dict-allocated");
    uint64_t version = count_up(&dict->shared->writes);
    count_up(&dict->turn_writes);
    /* Nobody patrols a dict, so its writers do this now and then. */
    if (UNLIKELY(version % 256 == 0 || tsm_is_large(out->ref)))
        tsm_heap_trim_idle(&dict->channel.heap, TSM_NO_PARTICIPANT);
    struct tsm_block *block = out->block;
    STORE(block->size, size, relaxed);
    STORE(block->tag, item->tag, relaxed);
    STORE(block->number, number, relaxed);
    STORE(block->version, version, relaxed);
    STORE(block->key_size, item->key.size, relaxed);
    STORE(block->label_size, label.size, relaxed);
    tsm_copy(block->data, item->key.data, item->key.size);
    tsm_copy(block->data + item->key.size, label.data, label.size);
    tsm_pieces_copy(block->data + item->key.size + label.size, item->pieces, item->count);
    /* Now it has a key, by which a sweep can tell whether it was committed. */
    STORE(block->state, tsm_state(out->state, TSM_BLOCK_FILLED, TSM_NO_PARTICIPANT), release);
    tsm_fault_point("dict-written");
    return 0;
}

TSM_HOT void commit(const struct dict_lookup *lookup, tsm_slot slot)
{
    STORE(lookup->table.shared->slots[lookup->slot], slot, release); /* Pairs with dict_enter(). */
    tsm_fault_point("dict-committed");
}

/* Before the visit's slot gains or loses a key. */
TSM_HOT void prepare_length(const struct dict_lookup *lookup, bool is_live)
{
    const struct dict_table *table = &lookup->table;
    uint32_t others = table_length(table, LOAD(table->shared->length, relaxed)) - is_live;
    STORE(table->shared->length, (uint64_t)lookup->slot << 32 | others, release);
    tsm_fault_point("dict-counted");
}

TSM_HOT void append_to_order(const struct dict_lookup *lookup, uint64_t number)
{
    struct shared_dict_table *table = lookup->table.shared;
    uint32_t position = LOAD(table->order_end, relaxed);
    STORE(table_order(&lookup->table)[position].number, number, relaxed);
    STORE(table_order(&lookup->table)[position].slot, lookup->slot, relaxed);
    table->filled += !LOAD(table->slots[lookup->slot], relaxed);
    STORE(table->order_end, position + 1, release);
}

static int insert(struct tenshm_dict *dict, const struct tenshm_item *item,
                  struct dict_lookup lookup)
{
    const struct shared_dict_table *table = lookup.table.shared;
    if (item->labels_seen)
        TSM_TRY(tsm_dict_check_labels(dict, &lookup.table, item->labels_seen));
    if (tsm_max(LOAD(table->order_end, relaxed), table->filled) >= table_capacity(&lookup.table)) {
        TSM_TRY(tsm_dict_rebuild(dict, &lookup.table));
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
    struct tsm_block *old = lookup->snapshot.block;
    struct tenshm_bytes label = {old->data + lookup->key_size, lookup->label_size};
    struct tsm_block_snapshot snapshot;
    TSM_TRY(write_block(dict, item, label, LOAD(old->number, relaxed), &snapshot));
    commit(lookup, (tsm_slot)lookup->hash << 32 | snapshot.ref);
    free_block(dict, lookup->snapshot);
    return 0;
}

/* Drop the arrivals that are gone from both ends, so that neither end is searched twice. */
static void trim_order(struct tenshm_dict *dict, const struct dict_table *table)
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
    trim_order(dict, &lookup->table);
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
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, swap(dict, item, expected));
}

int tenshm_dict_set(struct tenshm_dict *dict, const void *key, size_t key_size, const void *value,
                    size_t size, double timeout)
{
    struct tenshm_item item = {
        .key = {key, key_size}, .pieces = &(struct tenshm_bytes){value, size}, .count = 1};
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, swap(dict, &item, TENSHM_ANY_VERSION));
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
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, add(dict, item, amount, sum));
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
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, pop(dict, (struct tenshm_bytes){key, key_size}, expected, NULL, 0, NULL));
}

int tenshm_dict_pop(struct tenshm_dict *dict, const void *key, size_t key_size, void *buffer,
                    size_t capacity, double timeout, struct tenshm_entry *out)
{
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, pop(dict, (struct tenshm_bytes){key, key_size}, TENSHM_ANY_VERSION, buffer,
                            capacity, out));
}

static int pop_last(struct tenshm_dict *dict, void *buffer, size_t capacity,
                    struct tenshm_entry *out)
{
    struct dict_lookup lookup = {0};
    TSM_TRY(dict_current_table(dict, &lookup.table));
    trim_order(dict, &lookup.table); /* A writer may have died before it could. */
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
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, pop_last(dict, buffer, capacity, out));
}

static int clear(struct tenshm_dict *dict)
{
    TSM_TRY(tsm_dict_rebuild(dict, NULL));
    tsm_fault_point("dict-cleared");
    TSM_TRY(tsm_dict_free_unreferenced(dict));
    tsm_heap_trim(&dict->channel.heap, TSM_NO_PARTICIPANT);
    return 0;
}

int tenshm_dict_clear(struct tenshm_dict *dict, double timeout)
{
    TSM_TRY(lock(dict, timeout));
    return unlock(dict, clear(dict));
}
