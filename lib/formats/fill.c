/*
 * Reading a catalog's arrays into place. An extent that any thread can read any part of is cut into
 * pieces, for all cores. The other extents of an input make one task, which reads them in order.
 */
#include <byteswap.h>

#include "core/os/threads.h"
#include "formats/catalog.h"

/* Both are multiples of a saved file's LZ4 frames. */
enum { PIECE = 2 << 20, IN_ORDER_PIECE = 8 << 20 };

/* A piece of one extent; or, with a `count`, that many extents of one input. */
struct task {
    const struct tsm_input_range *range;
    size_t count;
    uint64_t offset;
};

struct fill {
    struct tsm_catalog *catalog;
    const struct tenshm_array *to;
    TSM_LIST(struct task) tasks;
    const struct tsm_input_range **by_array; /* For a GPU: the extents that come in pieces. */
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

/* Whether it needs all of its bytes in one place: a piece could split a 12-byte long double. */
static bool comes_whole(const struct tsm_input_range *range)
{
    return range->fortran || range->swap > 8;
}

static bool comes_in_pieces(const struct tsm_input_range *range)
{
    enum tsm_access access = range->input->access;
    return !comes_whole(range) && !range->is_offsets &&
           (access == TSM_RANDOM || (access == TSM_BY_BLOCKS && range->size >= TSM_MIB));
}

static int read_piece(const struct fill *fill, const struct tsm_input_range *range, uint64_t offset,
                      void *buffer, size_t size)
{
    TSM_TRY(tsm_input_read(range->input, range->start + offset, buffer, size));
    swap_bytes(buffer, size, range->swap);
    return tsm_progress_add(fill->catalog->counter, size);
}

/* `last` is the offset before these, or -1 for the first ones. */
static int check_offsets(const struct tenshm_array *array, const int64_t *offsets, size_t count,
                         bool is_end, int64_t *last)
{
    bool sound = *last >= 0 || offsets[0] == 0;
    for (size_t i = 0; i < count; i++) {
        sound &= offsets[i] >= *last;
        *last = offsets[i];
    }
    if (!sound || (is_end && (uint64_t)*last != array->shape[0]))
        return tsm_fail_corrupt("the offsets of \"%.200s\" do not rise from 0 to its length",
                                array->name);
    return 0;
}

static int read_range(const struct fill *fill, const struct tsm_input_range *range)
{
    const struct tenshm_array *array = &fill->to[range->array];
    char *to = range->is_offsets ? (char *)array->offsets : array->data;
    uint64_t step = comes_whole(range) ? range->size : tsm_min(range->size, IN_ORDER_PIECE);
    TSM_AUTO_FREE char *staging = NULL;
    if (array->device != TENSHM_HOST && !(staging = malloc(step)))
        return tsm_fail_memory();

    int64_t last_offset = -1;
    for (uint64_t done = 0; done < range->size; done += step) {
        size_t size = tsm_min(step, range->size - done);
        void *buffer = staging ? staging : to + done;
        if (range->fortran) {
            TSM_TRY(tsm_transpose(range, array, buffer, fill->catalog->counter));
            swap_bytes(buffer, size, range->swap);
        } else {
            TSM_TRY(read_piece(fill, range, done, buffer, size));
        }
        if (range->is_offsets)
            TSM_TRY(check_offsets(array, buffer, size / sizeof(int64_t), done + size == range->size,
                                  &last_offset));
        if (staging)
            TSM_TRY(tenshm_copy(to + done, array->device, staging, TENSHM_HOST, size, NULL));
    }
    return 0;
}

static int do_task(const struct fill *fill, const struct task *task)
{
    const struct tsm_input_range *range = task->range;
    if (task->count == 0)
        return read_piece(fill, range, task->offset,
                          (char *)fill->to[range->array].data + task->offset,
                          tsm_min(PIECE, range->size - task->offset));
    for (size_t i = 0; i < task->count; i++)
        TSM_TRY(read_range(fill, &range[i]));
    return tsm_input_finish(range->input);
}

static int run_task(void *context, size_t index, unsigned thread)
{
    (void)thread;
    const struct fill *fill = context;
    const struct task *task = &fill->tasks.items[index];
    return tsm_blame(task->range->input->label, do_task(fill, task));
}

/* What is left blank here is copied in afterwards, by a task. */
static int feed_gpu(void *context, size_t index, uint64_t offset, void *buffer, size_t size)
{
    const struct fill *fill = context;
    const struct tsm_input_range *range = fill->by_array[index];
    if (!range)
        return 0;
    return tsm_blame(range->input->label, read_piece(fill, range, offset, buffer, size));
}

#define ORDER_BY(a, b)                                                                             \
    do {                                                                                           \
        if ((a) != (b))                                                                            \
            return (a) < (b) ? -1 : 1;                                                             \
    } while (0)

/* The long tasks come first, so that the pieces can fill in around them. */
static int compare_ranges(const void *left, const void *right)
{
    const struct tsm_input_range *a = left, *b = right;
    ORDER_BY(comes_in_pieces(a), comes_in_pieces(b));
    ORDER_BY((uintptr_t)a->input, (uintptr_t)b->input);
    ORDER_BY(a->start, b->start);
    return 0;
}

static int add_tasks(struct fill *fill, const struct tsm_input_range *range)
{
    if (!comes_in_pieces(range)) {
        struct task *last = fill->tasks.count ? &fill->tasks.items[fill->tasks.count - 1] : NULL;
        if (!last || last->range->input != range->input)
            return TSM_APPEND(&fill->tasks, (struct task){range, .count = 1});
        last->count++;
    } else if (fill->by_array) {
        fill->by_array[range->array] = range;
    } else {
        for (uint64_t offset = 0; offset < range->size; offset += PIECE)
            TSM_TRY(TSM_APPEND(&fill->tasks, (struct task){range, .offset = offset}));
    }
    return 0;
}

static int verify_inputs(const struct tsm_catalog *catalog)
{
    for (size_t i = 0; i < catalog->inputs.count; i++) {
        for (struct tsm_input *layer = catalog->inputs.items[i]; layer; layer = layer->base) {
            if (layer->verify)
                TSM_TRY(tsm_blame(catalog->inputs.items[i]->label, layer->verify(layer)));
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
    qsort(ranges, count, sizeof(*ranges), compare_ranges);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        TSM_TRY(add_tasks(&fill, &ranges[i]));
        total += ranges[i].size;
    }
    tsm_progress_restart(catalog->counter, total);
    if (fill.by_array && comes_in_pieces(&ranges[count - 1]))
        TSM_TRY(tenshm_dataset_fill(dataset, feed_gpu, &fill));
    TSM_TRY(tsm_parallel(fill.tasks.count, tsm_parallel_width(), run_task, &fill));
    return verify_inputs(catalog);
}
