/*
 * Where a list's items lie in the library's dict.
 *
 * A list is a sequence of runs. An item's key is the id of its run and a position, and the
 * positions in a run are consecutive, so a run can grow or shrink at either end without moving the
 * rest. The empty key holds the runs. Most lists have only one. A change in the middle of a long
 * run splits it there, so that later changes move few items. When there are too many runs, short
 * ones are joined.
 *
 * The caller holds the dict's lock throughout.
 */
#pragma once

#include "python/ext/objects/dict-batch.h"

#define MAX_RUNS 256

struct run {
    int64_t first;
    uint32_t id;
    uint32_t
        length; /* The last run's follows from the number of keys, so appending is one write. */
};

struct runs {
    Py_ssize_t length; /* Of the whole list. */
    size_t count;
    size_t current; /* The run that was looked at last, and the index of its first item. */
    Py_ssize_t current_start;
    bool has_changed;
    struct run at[MAX_RUNS];
};

struct item_key {
    int64_t position;
    uint64_t run;
};

static inline struct tenshm_bytes key_bytes(const struct item_key *key)
{
    return (struct tenshm_bytes){key, sizeof(*key)};
}

bool runs_read(struct handle *handle, struct runs *out);

/* Give the key of the item at an index. This is quick if it is near the one asked for last. */
struct item_key runs_find(struct runs *runs, Py_ssize_t index);

/*
 * Replace the items from `start` up to `stop` with the batch's values, in one update. Their keys,
 * which must have the size of an item_key, are filled in here.
 */
bool runs_splice(struct runs *runs, struct batch *batch, Py_ssize_t start, Py_ssize_t stop);
