/*
 * A dict is a hash table of references to heap blocks, each a key, a label and a value. A block is
 * never changed: a writer fills a new one, and one store to a slot commits it. So readers need no
 * lock, and a writer that dies leaves nothing worse than a block to free. update.c explains how one
 * store commits a change to many keys.
 */
#pragma once

#include <pthread.h>

#include "channel/common/channel.h"

/* The high half of a key's hash, above its block. With no block, it is empty or a tombstone. */
typedef uint64_t tsm_slot;
#define SLOT_TOMBSTONE ((tsm_slot)1 << 32)
#define NO_SLOT UINT32_MAX

/* Keys in the order of insertion. One whose slot now has a block of another number is gone. */
struct dict_order_entry {
    _Atomic uint64_t number;
    _Atomic uint32_t slot;
};

/*
 * Whoever has the lock writes a table. Its slots are followed by three quarters as many order
 * entries, and then by a staged slot for each slot. Those are zero except during an update.
 */
struct shared_dict_table {
    /*
     * The slot of the latest insertion or removal, above the count of keys in all other slots.
     * Stored before that slot is, so the length is right whether or not the writer gets there.
     */
    _Atomic uint64_t length;
    /* Only the order entries between these can be of live keys. */
    _Atomic uint32_t order_begin, order_end;
    uint32_t filled;                /* At least the slots that are not empty. */
    _Atomic uint32_t staged_length; /* The count of keys once the staged slots are applied. */
    bool has_staging_pages;         /* The staged slots get their pages at the first update. */
    TSM_CACHE_ALIGNED _Atomic tsm_slot slots[];
};

/*
 * A table of each size has two extents, and a rebuild goes into one that is not in use. From the
 * top down, a table's id is a count of rebuilds and updates, the flag DICT_STAGED, the log of the
 * number of slots, and which of the two extents it is in.
 */
#define DICT_EXTENTS 64
/* With this flag, a staged slot that is not zero replaces its slot. */
#define DICT_STAGED ((uint64_t)DICT_EXTENTS)
#define DICT_NEXT_TABLE_ID (2 * DICT_STAGED)
#define DICT_MIN_LOG2_SLOTS 7
#define DICT_MAX_LOG2_SLOTS 30
#define DICT_RETAINED 16

struct shared_dict {
    struct tsm_shared_channel channel;
    uint64_t seed; /* Written once, by the creator. */
    _Atomic uint64_t extents[DICT_EXTENTS];

    TSM_CACHE_ALIGNED _Atomic uint64_t lock; /* The writer's member id, or 0. */
    struct tsm_wakeup unlocked;
    _Atomic uint64_t writes, insertions;
    /* The block of each class that was freed last, and so is in the cache. */
    tsm_ref last_freed[TSM_SMALL_CLASSES];

    /* Read by every call, and seldom written. */
    TSM_CACHE_ALIGNED _Atomic uint64_t table_id;
    struct tsm_wakeup inserted;
    /* Blocks that slow readers ask writers not to use again yet. A hint. */
    _Atomic tsm_ref retained[DICT_RETAINED];

    TSM_CACHE_ALIGNED struct tsm_wakeup changed; /* For tenshm_dict_wait(). */
};

struct tenshm_dict {
    struct tsm_channel channel;
    struct shared_dict *shared;
    uint64_t seed;
    _Atomic(char *) extents[DICT_EXTENTS];
    /* Since this handle last had to wait for the lock. Hints, written under it. */
    TSM_CACHE_ALIGNED _Atomic uint64_t turn_writes;
    _Atomic int64_t turn_began;
    /* Who has called tenshm_dict_lock(), and how often. Written under the lock. */
    _Atomic pthread_t locking_thread;
    _Atomic unsigned locking_epoch; /* That thread's fork epoch, or 0 if there is none. */
    unsigned lock_depth;
};

/* A table, as a process sees it. It may stop being the current one at any time. */
struct dict_table {
    struct shared_dict_table *shared;
    uint64_t table_id;
    uint32_t mask;
    bool is_staged; /* Its staged slots count. An update's writer sees them before it commits. */
};

TSM_HOT uint32_t table_capacity(const struct dict_table *table)
{
    return (table->mask + 1) / 4 * 3;
}

TSM_HOT struct dict_order_entry *table_order(const struct dict_table *table)
{
    return (struct dict_order_entry *)&table->shared->slots[(size_t)table->mask + 1];
}

TSM_HOT _Atomic tsm_slot *table_staged(const struct dict_table *table)
{
    return (_Atomic tsm_slot *)&table_order(table)[table_capacity(table)];
}

/* Pairs with the releases in commit() and stage(): the slot's block is written. */
TSM_HOT tsm_slot table_slot(const struct dict_table *table, uint32_t index)
{
    tsm_slot staged = UNLIKELY(table->is_staged) ? LOAD(table_staged(table)[index], acquire) : 0;
    return UNLIKELY(staged) ? staged : LOAD(table->shared->slots[index], acquire);
}

int tsm_dict_map(struct tenshm_dict *dict, unsigned extent);

TSM_HOT int dict_table_of(struct tenshm_dict *dict, uint64_t table_id, struct dict_table *out)
{
    unsigned extent = table_id % DICT_EXTENTS;
    if (UNLIKELY(!LOAD(dict->extents[extent], acquire))) /* Pairs with tsm_extent_map(). */
        TSM_TRY(tsm_dict_map(dict, extent));
    *out = (struct dict_table){(struct shared_dict_table *)LOAD(dict->extents[extent], relaxed),
                               table_id, (1U << extent / 2) - 1, table_id & DICT_STAGED};
    return 0;
}

TSM_HOT int dict_current_table(struct tenshm_dict *dict, struct dict_table *out)
{
    /* Pairs with the releases in tsm_dict_rebuild() and update.c: the table is written. */
    return dict_table_of(dict, LOAD(dict->shared->table_id, acquire), out);
}

/* Whether all that we have read from `table` was read while it was current. */
TSM_HOT bool dict_is_current(struct tenshm_dict *dict, const struct dict_table *table)
{
    FENCE(acquire); /* Pairs with the fence in start_table(), and the releases in update.c. */
    return LOAD(dict->shared->table_id, relaxed) == table->table_id;
}

TSM_HOT uint32_t table_length(const struct dict_table *table, uint64_t length)
{
    return (uint32_t)length +
           !!(tsm_ref)LOAD(table->shared->slots[length >> 32 & table->mask], acquire);
}

TSM_HOT uint64_t fold(uint64_t a, uint64_t b)
{
    __extension__ unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

TSM_HOT uint64_t read_word(const char *bytes, size_t size)
{
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return word;
}

/* A multiply-and-fold hash, 16 bytes a step. Each dict has its own random seed. */
TSM_HOT uint32_t dict_hash(const struct tenshm_dict *dict, struct tenshm_bytes key)
{
    const char *bytes = key.data;
    uint64_t a = 0, b = 0, state = dict->seed * 0x9e3779b97f4a7c15 + key.size;
    if (key.size >= 8) {
        size_t at = 0;
        for (; at + 16 < key.size; at += 16)
            state =
                fold(read_word(bytes + at, 8) ^ dict->seed, read_word(bytes + at + 8, 8) ^ state);
        a = read_word(bytes + tsm_min(at, key.size - 8), 8);
        b = read_word(bytes + key.size - 8, 8);
    } else if (key.size >= 4) {
        a = read_word(bytes, 4);
        b = read_word(bytes + key.size - 4, 4);
    } else if (key.size) {
        a = read_word(bytes, 1) << 8 | read_word(bytes + key.size / 2, 1);
        b = read_word(bytes + key.size - 1, 1);
    }
    return (uint32_t)fold(fold(a ^ dict->seed, b ^ state) ^ key.size, 0xd6e8feb86659fd93);
}

/* One attempt to read an entry. A writer, who has the lock, never gets DICT_AGAIN. */
enum { DICT_MISSING, DICT_FOUND, DICT_AGAIN };

struct dict_lookup {
    struct dict_table table;
    struct tsm_block_snapshot snapshot;
    uint64_t size, key_size, label_size;
    uint32_t hash;
    uint32_t slot;    /* The key's, or else the one that it would go in. */
    bool is_retrying; /* Writers have outrun this reader before. */
    tsm_ref retained;
};

TSM_HOT bool lookup_is_intact(const struct dict_lookup *lookup)
{
    FENCE(acquire); /* Pairs with the one in tsm_heap_try_own(). */
    return tsm_same_generation(LOAD(lookup->snapshot.block->state, relaxed),
                               lookup->snapshot.state);
}

/* Ask writers to spare the block `ref` instead of the last one; 0 for none. */
void tsm_dict_retain(struct tenshm_dict *dict, struct dict_lookup *lookup, tsm_ref ref);

/* Start on the block that a slot held just now. What is read of it counts if it stays intact. */
TSM_HOT int dict_begin_read(struct tenshm_dict *dict, struct dict_lookup *lookup, uint32_t index,
                            tsm_slot slot)
{
    struct tsm_block_snapshot *snapshot = &lookup->snapshot;
    snapshot->ref = (tsm_ref)slot;
    if (UNLIKELY(lookup->is_retrying))
        tsm_dict_retain(dict, lookup, snapshot->ref);
    if (UNLIKELY(!(snapshot->block = tsm_heap_at(&dict->channel.heap, snapshot->ref))))
        return tsm_map_error();
    /* If the slot still has the block after this, then this generation of it was committed. */
    snapshot->state = LOAD(snapshot->block->state, acquire);
    if (UNLIKELY(table_slot(&lookup->table, index) != slot ||
                 !dict_is_current(dict, &lookup->table)))
        return DICT_AGAIN;
    lookup->size = LOAD(snapshot->block->size, relaxed);
    lookup->key_size = LOAD(snapshot->block->key_size, relaxed);
    lookup->label_size = LOAD(snapshot->block->label_size, relaxed);
    if (UNLIKELY(lookup->size > TSM_LARGEST_PAYLOAD ||
                 !tsm_heap_fits(&dict->channel.heap, snapshot->ref,
                                lookup->size + lookup->key_size + lookup->label_size)))
        return lookup_is_intact(lookup) ? tsm_channel_damaged(&dict->channel) : DICT_AGAIN;
    return DICT_FOUND;
}

int tsm_dict_has_long_key(struct tenshm_dict *dict, const struct tsm_block_snapshot *snapshot,
                          struct tenshm_bytes key);

TSM_HOT int dict_has_key(struct tenshm_dict *dict, const struct dict_lookup *lookup,
                         struct tenshm_bytes key)
{
    const char *own = lookup->snapshot.block->data, *other = key.data;
    if (lookup->key_size != key.size)
        return 0;
    if (key.size - 8 <= 8)
        return read_word(own, 8) == read_word(other, 8) &&
               read_word(own + key.size - 8, 8) == read_word(other + key.size - 8, 8);
    if (UNLIKELY(key.size > 2048)) /* Only a block's first page is always safe to touch. */
        return tsm_dict_has_long_key(dict, &lookup->snapshot, key);
    return !key.size || memcmp(own, other, key.size) == 0;
}

/* Look `key` up in the lookup's table. */
TSM_HOT int dict_find_in_table(struct tenshm_dict *dict, struct tenshm_bytes key,
                               struct dict_lookup *lookup)
{
    const struct dict_table *table = &lookup->table;
    lookup->hash = dict_hash(dict, key);
    lookup->slot = NO_SLOT;
    for (uint32_t probes = 0; probes <= table->mask; probes++) {
        uint32_t index = (lookup->hash + probes) & table->mask;
        tsm_slot slot = table_slot(table, index);
        if (!(tsm_ref)slot) {
            lookup->slot = lookup->slot == NO_SLOT ? index : lookup->slot;
            if (!slot)
                return dict_is_current(dict, table) ? DICT_MISSING : DICT_AGAIN;
        } else if (slot >> 32 == lookup->hash) {
            int result = dict_begin_read(dict, lookup, index, slot);
            if (UNLIKELY(result != DICT_FOUND))
                return result;
            if (LIKELY(result = dict_has_key(dict, lookup, key))) {
                lookup->slot = index;
                return result;
            }
            if (!lookup_is_intact(lookup))
                return DICT_AGAIN;
        }
    }
    return dict_is_current(dict, table) ? tsm_channel_damaged(&dict->channel) : DICT_AGAIN;
}

/* Look `key` up in the current table. */
TSM_HOT int dict_find(struct tenshm_dict *dict, struct tenshm_bytes key, struct dict_lookup *lookup)
{
    TSM_TRY(dict_current_table(dict, &lookup->table));
    return dict_find_in_table(dict, key, lookup);
}

/* read.c */
enum { DICT_VALUE = 1 << 0, DICT_KEY = 1 << 1 };
/* Copy the `parts` of the entry that `lookup` has found. */
int tsm_dict_copy(struct tenshm_dict *dict, const struct dict_lookup *lookup, unsigned parts,
                  void *buffer, size_t capacity, struct tenshm_entry *out);
/* Start on the key at `position` in the order of the lookup's table, unless it is gone. */
int tsm_dict_begin_read_at(struct tenshm_dict *dict, struct dict_lookup *lookup, uint32_t position);
int tsm_dict_fail_missing(void);

/* -ESTALE if a key with a label lies past the cursor. The caller has the lock. */
int tsm_dict_check_labels(struct tenshm_dict *dict, const struct dict_table *table,
                          const struct tenshm_cursor *cursor);

/* table.c. The caller has the lock. */
/* Move to a table with the keys of `from`, or none if that is NULL, and room for `more`. */
int tsm_dict_rebuild(struct tenshm_dict *dict, const struct dict_table *from, uint64_t more);
int tsm_dict_reserve_staging(struct tenshm_dict *dict, const struct dict_table *table);
/* Free every block that is not in the table. */
int tsm_dict_free_unreferenced(struct tenshm_dict *dict);
