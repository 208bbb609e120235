/*
 * The second step of a load: reading a catalog's arrays into their memory.
 *
 * If any thread can read any part of a range, the range is cut into chunks, and all cores read
 * those. The remaining ranges of each input form a single task, which reads them in order.
 */
#include <byteswap.h>

#include "core/os/threads.h"
#include "formats/catalog.h"

/* Both sizes are multiples of the size of the LZ4 frames that tenshm saves. */
enum { CHUNK = 2 << 20, IN_ORDER_CHUNK = 8 << 20 };

/*
 * If `count` is 0, a task reads the chunk of `range` at `offset`. Otherwise it reads `count` whole
 * ranges of one input, starting with `range`.
 */
struct task {
    const struct tsm_input_range *range;
    size_t count;
    uint64_t offset;
};

struct fill {
    struct tsm_catalog *catalog;
    const struct tenshm_array *to;
    TSM_LIST(struct task) tasks;
    /* On a GPU only: each array's range, if that is read in parallel. */
    const struct tsm_input_range **by_array;
};

#define SWAP_ALL(type, swap)                                                                       \
    for (size_t i = 0; i < size; i += sizeof(type)) {                                              \
        type value;                                                                                \
        memcpy(&value, bytes + i, sizeof(value));                                                  \
        value = swap(value);                                                                       \
        memcpy(bytes + i, &value, sizeof(value));                                                  \
    }

static void swap_bytes(char *bytes, size_t size, unsigned unit)
{
    if (unit == 2) {
        SWAP_ALL(uint16_t, bswap_16)
    } else if (unit == 4) {
        SWAP_ALL(uint32_t, bswap_32)
    } else if (unit == 8) {
        SWAP_ALL(uint64_t, bswap_64)
    } else if (unit > 8) {
        for (char *number = bytes; number < bytes + size; number += unit) {
            for (char *low = number, *high = number + unit - 1; low < high; low++, high--) {
                char byte = *low;
                *low = *high;
                *high = byte;
            }
        }
    }
}

/* Transposing needs the whole array, and a chunk's end could split a 12-byte long double. */
static bool must_be_read_whole(const struct tsm_input_range *range)
{
    return range->fortran || range->swap > 8;
}

static bool is_read_in_parallel(const struct tsm_input_range *range)
{
    enum tsm_access access = range->input->access;
    return !must_be_read_whole(range) && !range->is_offsets && !range->is_gpu_shard &&
           (access == TSM_RANDOM || (access == TSM_BY_BLOCKS && range->size >= TSM_MIB));
}

static int read_chunk(const struct fill *fill, const struct tsm_input_range *range, uint64_t offset,
                      void *buffer, size_t size)
{
    TSM_TRY(tsm_input_read(range->input, range->start + offset, buffer, size));
    swap_bytes(buffer, size, range->swap);
    return tsm_progress_add(fill->catalog->counter, size);
}

/*
 * Check one chunk of a ragged array's offsets. `*last` is the offset before the chunk, or -1 for
 * the first chunk.
 */
static int check_offsets(const struct tenshm_array *array, const int64_t *offsets, size_t count,
                         bool is_end, int64_t *last)
{
    bool valid = *last >= 0 || offsets[0] == 0;
    for (size_t i = 0; i < count; i++) {
        valid &= offsets[i] >= *last;
        *last = offsets[i];
    }
    if (!valid || (is_end && (uint64_t)*last != array->shape[0]))
        return tsm_fail_corrupt("the offsets of \"%.200s\" do not rise from 0 to its length",
                                array->name);
    return 0;
}

/*
 * Copy a chunk to its place. A shard's offsets count on from the rows before it. Its first offset
 * is left out, since that is the last one of the shard before.
 */
static int copy_staged(const struct tsm_input_range *range, char *to, int device, char *staging,
                       uint64_t done, size_t size)
{
    size_t skip = 0;
    if (range->is_offsets && range->is_shard) {
        for (size_t i = 0; i < size / sizeof(uint64_t); i++)
            ((uint64_t *)staging)[i] += range->first_row;
        skip = done ? 0 : sizeof(uint64_t);
    }
    return tenshm_copy(to + done + skip, device, staging + skip, TENSHM_HOST, size - skip, NULL);
}

static int read_range(const struct fill *fill, const struct tsm_input_range *range)
{
    struct tenshm_array in_file = fill->to[range->array], *array = &in_file;
    in_file.shape[0] = range->rows;
    char *to = (range->is_offsets ? (char *)array->offsets : (char *)array->data) + range->position;
    bool is_staged = array->device != TENSHM_HOST || (range->is_offsets && range->is_shard);
    uint64_t step = must_be_read_whole(range) ? range->size : tsm_min(range->size, IN_ORDER_CHUNK);
    TSM_AUTO_FREE char *staging = NULL;
    if (is_staged && !(staging = malloc(step)))
        return tsm_fail_memory();

    int64_t last_offset = -1;
    for (uint64_t done = 0; done < range->size; done += step) {
        size_t size = tsm_min(step, range->size - done);
        void *buffer = staging ? staging : to + done;
        if (range->fortran) {
            TSM_TRY(tsm_transpose(range, array, buffer, fill->catalog->counter));
            swap_bytes(buffer, size, range->swap);
        } else {
            TSM_TRY(read_chunk(fill, range, done, buffer, size));
        }
        if (range->is_offsets)
            TSM_TRY(check_offsets(array, buffer, size / sizeof(int64_t), done + size == range->size,
                                  &last_offset));
        if (staging)
            TSM_TRY(copy_staged(range, to, array->device, staging, done, size));
    }
    return 0;
}

static int read_task(const struct fill *fill, const struct task *task)
{
    const struct tsm_input_range *range = task->range;
    if (task->count == 0)
        return read_chunk(fill, range, task->offset,
                          (char *)fill->to[range->array].data + range->position + task->offset,
                          tsm_min(CHUNK, range->size - task->offset));
    for (size_t i = 0; i < task->count; i++)
        TSM_TRY(read_range(fill, &range[i]));
    return tsm_input_check_end(range->input);
}

static int run_task(void *context, size_t index, unsigned thread)
{
    (void)thread;
    const struct fill *fill = context;
    const struct task *task = &fill->tasks.items[index];
    return tsm_prefix_error(task->range->input->label, read_task(fill, task));
}

/*
 * The callback of tenshm_dataset_fill(). An array that is not read in parallel is skipped here, and
 * a task copies it to the GPU afterwards.
 */
static int read_for_gpu(void *context, size_t index, uint64_t offset, void *buffer, size_t size)
{
    const struct fill *fill = context;
    const struct tsm_input_range *range = fill->by_array[index];
    if (!range)
        return 0;
    return tsm_prefix_error(range->input->label, read_chunk(fill, range, offset, buffer, size));
}

#define ORDER_BY(a, b)                                                                             \
    do {                                                                                           \
        if ((a) != (b))                                                                            \
            return (a) < (b) ? -1 : 1;                                                             \
    } while (0)

/*
 * Ranges that are read in order make long tasks. They sort first, so that the short chunks can even
 * out the threads' work at the end.
 */
static int compare_ranges(const void *left, const void *right)
{
    const struct tsm_input_range *a = left, *b = right;
    ORDER_BY(is_read_in_parallel(a), is_read_in_parallel(b));
    ORDER_BY((uintptr_t)a->input, (uintptr_t)b->input);
    ORDER_BY(a->start, b->start);
    return 0;
}

static int add_tasks(struct fill *fill, const struct tsm_input_range *range)
{
    if (!is_read_in_parallel(range)) {
        struct task *last = fill->tasks.count ? &fill->tasks.items[fill->tasks.count - 1] : NULL;
        if (!last || last->range->input != range->input)
            return TSM_APPEND(&fill->tasks, (struct task){range, .count = 1});
        last->count++;
    } else if (fill->by_array) {
        fill->by_array[range->array] = range;
    } else {
        for (uint64_t offset = 0; offset < range->size; offset += CHUNK)
            TSM_TRY(TSM_APPEND(&fill->tasks, (struct task){range, .offset = offset}));
    }
    return 0;
}

static int verify_inputs(const struct tsm_catalog *catalog)
{
    for (size_t i = 0; i < catalog->inputs.count; i++) {
        for (struct tsm_input *layer = catalog->inputs.items[i]; layer; layer = layer->base) {
            if (layer->verify)
                TSM_TRY(tsm_prefix_error(catalog->inputs.items[i]->label, layer->verify(layer)));
        }
    }
    return 0;
}

static void release_fill(struct fill *fill)
{
    free(fill->tasks.items);
    free(fill->by_array);
}

int tsm_catalog_fill(struct tsm_catalog *catalog, const struct tenshm_array *to,
                     struct tenshm_dataset *dataset)
{
    struct tsm_input_range *ranges = catalog->ranges.items;
    size_t count = catalog->ranges.count;
    if (count == 0)
        return 0;
    TSM_CLEANUP(release_fill) struct fill fill = {catalog, to};
    if (to->device != TENSHM_HOST &&
        !(fill.by_array = calloc(catalog->arrays.count, sizeof(const struct tsm_input_range *))))
        return tsm_fail_memory();
    for (size_t i = 0; i < count; i++)
        ranges[i].is_gpu_shard = ranges[i].is_shard && fill.by_array;
    qsort(ranges, count, sizeof(*ranges), compare_ranges);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        TSM_TRY(add_tasks(&fill, &ranges[i]));
        total += ranges[i].size;
    }
    tsm_progress_restart(catalog->counter, total);
    if (fill.by_array && is_read_in_parallel(&ranges[count - 1]))
        TSM_TRY(tenshm_dataset_fill(dataset, read_for_gpu, &fill));
    TSM_TRY(tsm_parallel(fill.tasks.count, tsm_parallel_width(), run_task, &fill));
    return verify_inputs(catalog);
}
