/* What a dict's writers share: the lock, and the steps of a write. */
#pragma once

#include "channel/dict/dict.h"

/* ---- The lock, which passes on when its holder dies ---------------------------------------- */

enum { DICT_LOCK_TAKEN, DICT_LOCK_NESTED /* This thread had it already. */ };

TSM_HOT bool try_lock(struct tenshm_dict *dict, uint64_t owner)
{
    return CAS(dict->shared->lock, owner, dict->channel.member_id, acquire); /* From unlock(). */
}

int tsm_dict_lock_slowly(struct tenshm_dict *dict, double timeout);

/* Gives DICT_LOCK_TAKEN, DICT_LOCK_NESTED or an error. */
TSM_HOT int lock(struct tenshm_dict *dict, double timeout)
{
    if (LIKELY(tsm_channel_has_joined(&dict->channel) && try_lock(dict, 0)))
        return DICT_LOCK_TAKEN;
    return tsm_dict_lock_slowly(dict, timeout);
}

TSM_HOT void unlock(struct tenshm_dict *dict)
{
    STORE(dict->shared->lock, 0, release);
    tsm_wakeup_one(&dict->shared->unlocked);
}

/* Evaluate `step` under the lock, and give its error or 0. */
#define WITH_LOCK(dict, timeout, step)                                                             \
    __extension__({                                                                                \
        int locked_ = lock(dict, timeout);                                                         \
        int result_ = UNLIKELY(locked_ < 0) ? locked_ : (step);                                    \
        if (LIKELY(locked_ == DICT_LOCK_TAKEN))                                                    \
            unlock(dict);                                                                          \
        result_ < 0 ? result_ : 0;                                                                 \
    })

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
    /* No waiter checks on a dict, so its writers do this now and then. */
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

/* Write a new value for the key that `lookup` has found, which keeps its label and its place. */
TSM_HOT int write_successor(struct tenshm_dict *dict, const struct tenshm_item *item,
                            const struct dict_lookup *lookup, struct tsm_block_snapshot *out)
{
    struct tsm_block *old = lookup->snapshot.block;
    struct tenshm_bytes label = {old->data + lookup->key_size, lookup->label_size};
    return write_block(dict, item, label, LOAD(old->number, relaxed), out);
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

TSM_HOT bool has_room_for(const struct dict_table *table, uint64_t keys)
{
    uint64_t used = tsm_max(LOAD(table->shared->order_end, relaxed), table->shared->filled);
    return used + keys <= table_capacity(table);
}

/* write.c */
/* Drop the order entries that are gone from both ends, so that neither end is searched twice. */
void tsm_dict_trim_order(struct tenshm_dict *dict, const struct dict_table *table);

/* update.c */
/* Finish or undo whatever the lock's last holder was doing. It may be run again after a crash. */
int tsm_dict_recover(struct tenshm_dict *dict);
