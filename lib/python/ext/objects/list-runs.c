#include "python/ext/objects/list-runs.h"

/* So few items are moved within their run, since a split would save little. */
#define FEW_MOVES 16

bool runs_read(struct handle *handle, struct runs *out)
{
    struct tenshm_entry entry = {0};
    uint64_t keys = 0;
    out->at[0] = (struct run){0};
    int found = tenshm_dict_get(handle->pointer, "", 0, out->at, sizeof(out->at), 0, &entry);
    int code = found < 0 && found != -ENOENT ? found : tenshm_dict_length(handle->pointer, &keys);
    out->length = (Py_ssize_t)keys - (found == 0);
    out->count = code < 0 ? 1 : tsm_max(entry.size / sizeof(struct run), 1);
    out->current = 0;
    out->current_start = 0;
    out->has_changed = false;
    uint32_t rest = (uint32_t)out->length;
    for (size_t i = 0; i + 1 < out->count; i++)
        rest -= out->at[i].length;
    out->at[out->count - 1].length = rest;
    return code == 0 || raise_code(code);
}

struct item_key runs_find(struct runs *runs, Py_ssize_t index)
{
    while (index < runs->current_start)
        runs->current_start -= runs->at[--runs->current].length;
    while (runs->current + 1 < runs->count &&
           index >= runs->current_start + runs->at[runs->current].length)
        runs->current_start += runs->at[runs->current++].length;
    const struct run *run = &runs->at[runs->current];
    return (struct item_key){run->first + index - runs->current_start, run->id};
}

/* ---- Splicing ------------------------------------------------------------------------------ */

struct splice {
    struct runs *runs;
    struct batch *batch;
    struct item_key *vacated; /* The keys to remove. */
    size_t vacated_count;
    PyObject *new_runs; /* NULL, or the bytes that the batch stores under the empty key. */
};

static void splice_release(struct splice *splice)
{
    PyMem_Free(splice->vacated);
    Py_XDECREF(splice->new_runs);
}

/* Remove a run's positions from `start` up to `stop`, if there are any. */
static bool vacate(struct splice *splice, uint32_t run, int64_t start, int64_t stop)
{
    if (start >= stop)
        return true;
    size_t count = splice->vacated_count + (size_t)(stop - start);
    void *keys = PyMem_Realloc(splice->vacated, count * sizeof(struct item_key));
    if (!keys)
        return PyErr_NoMemory();
    splice->vacated = keys;
    for (int64_t position = start; position < stop; position++)
        splice->vacated[splice->vacated_count++] = (struct item_key){position, run};
    return true;
}

static bool move_items(struct batch *batch, struct item_key from, struct item_key to, int64_t count)
{
    for (; count > 0; count--, from.position++, to.position++)
        if (!batch_add_moved(batch, &(struct tenshm_item){.key = key_bytes(&to)}, key_bytes(&from)))
            return false;
    return true;
}

/* Insert a run at `place`, and give the key of its first item. */
static struct item_key insert_run(struct runs *runs, size_t place, int64_t length)
{
    bool is_used[MAX_RUNS] = {0};
    uint32_t id = 0;
    for (size_t i = 0; i < runs->count; i++)
        is_used[runs->at[i].id % MAX_RUNS] = true;
    while (is_used[id])
        id++;
    memmove(&runs->at[place + 1], &runs->at[place], (runs->count++ - place) * sizeof(struct run));
    runs->at[place] = (struct run){.id = id, .length = (uint32_t)length};
    return (struct item_key){0, id};
}

/* The bound grows with the list, so that runs are seldom split only to be joined again. */
static bool is_worth_a_run(const struct runs *runs, int64_t moves)
{
    return runs->count < MAX_RUNS && moves > FEW_MOVES && moves > runs->length / MAX_RUNS;
}

/*
 * Replace a run's items from `start` up to `stop` with the batch's first `values` items. The
 * shorter side makes way, by moving along or into a run of its own.
 */
static bool splice_run(struct splice *splice, size_t place, int64_t start, int64_t stop,
                       int64_t values)
{
    struct runs *runs = splice->runs;
    const struct run old = runs->at[place];
    int64_t growth = values - (stop - start), after = old.length - stop;
    bool moves_front = growth && start < after;
    int64_t moves = !growth ? 0 : moves_front ? start : after;
    int64_t first = moves_front ? old.first - growth : old.first, length = old.length + growth;

    for (int64_t i = 0; i < values; i++)
        memcpy((void *)splice->batch->items[i].key.data,
               &(struct item_key){first + start + i, old.id}, sizeof(struct item_key));
    for (int64_t i = start; i < stop; i++)
        if (!batch_drop(splice->batch, key_bytes(&(struct item_key){old.first + i, old.id})))
            return false;

    struct item_key from = {moves_front ? old.first : old.first + stop, old.id};
    struct item_key to = {moves_front ? first : first + start + values, old.id};
    if (is_worth_a_run(runs, moves)) {
        to = insert_run(runs, place + !moves_front, moves);
        place += moves_front;
        first += moves_front ? moves : 0;
        length -= moves;
    }
    runs->at[place] = (struct run){first, old.id, (uint32_t)length};
    runs->has_changed |= growth && (moves_front || place + 1 < runs->count);
    int64_t old_end = old.first + old.length;
    return move_items(splice->batch, from, to, moves) &&
           vacate(splice, old.id, old.first, first < old_end ? first : old_end) &&
           vacate(splice, old.id, first + length > old.first ? first + length : old.first, old_end);
}

/* Drop the empty runs, and add the rest to the batch if they have changed. */
static bool add_runs(struct splice *splice)
{
    struct runs *runs = splice->runs;
    size_t count = 0;
    for (size_t i = 0; i < runs->count; i++)
        if (runs->at[i].length || (!count && i + 1 == runs->count))
            runs->at[count++] = runs->at[i];
    if (!runs->has_changed && count == runs->count)
        return true;
    splice->new_runs =
        PyBytes_FromStringAndSize((char *)runs->at, (Py_ssize_t)(count * sizeof(struct run)));
    return splice->new_runs &&
           batch_add(splice->batch, &(struct tenshm_item){.key = {"", 0}}, splice->new_runs);
}

static bool commit(const struct splice *splice)
{
    size_t count = splice->vacated_count;
    struct tenshm_bytes *removals = count ? PyMem_Malloc(count * sizeof(*removals)) : NULL;
    if (count && !removals)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        removals[i] = key_bytes(&splice->vacated[i]);
    int code = batch_commit(splice->batch, removals, count);
    PyMem_Free(removals);
    return code == 0 || raise_code(code);
}

/* Join the two neighbours that have the fewest items. This update leaves the list as it is. */
static bool join_shortest(struct runs *runs, struct handle *handle)
{
    BATCH(batch, handle);
    TSM_CLEANUP(splice_release) struct splice splice = {runs, &batch};
    struct run *left = runs->at;
    for (struct run *run = runs->at; run + 1 < &runs->at[runs->count]; run++)
        if (run[0].length + run[1].length < left[0].length + left[1].length)
            left = run;
    const struct run right = left[1];
    struct item_key end = {left->first + left->length, left->id};
    left[0].length += right.length;
    left[1].length = 0;
    return move_items(&batch, (struct item_key){right.first, right.id}, end, right.length) &&
           vacate(&splice, right.id, right.first, right.first + right.length) &&
           add_runs(&splice) && commit(&splice) && runs_read(handle, runs);
}

bool runs_splice(struct runs *runs, struct batch *batch, Py_ssize_t start, Py_ssize_t stop)
{
    if (runs->count == MAX_RUNS && !join_shortest(runs, batch->handle))
        return false;
    TSM_CLEANUP(splice_release) struct splice splice = {runs, batch};
    int64_t values = (int64_t)batch->count;
    /* Go backwards, so that a split leaves the runs that are still to come where they are. */
    for (bool is_first = false; !is_first; stop = runs->current_start) {
        runs_find(runs, start < stop ? stop - 1 : start);
        Py_ssize_t base = runs->current_start;
        is_first = start >= base;
        if (!splice_run(&splice, runs->current, is_first ? start - base : 0, stop - base,
                        is_first ? values : 0))
            return false;
    }
    return add_runs(&splice) && commit(&splice);
}
