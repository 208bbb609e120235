/*
 * Saves a dataset as safetensors. The file is cut into chunks, which all cores copy, compress and
 * write. In a compressed file each chunk is an LZ4 frame of its own, with its size and a checksum.
 * Any LZ4 program can read that, and input/lz4-indexed.c can decode it on all cores.
 */
#include <fcntl.h>
#include <lz4frame.h>

#include "core/list.h"
#include "core/os/threads.h"
#include "data/layout/json.h"
#include "formats/formats.h"
#include "formats/input/input.h"
#include "formats/write-all.h"
#include "formats/writers/atomic-file.h"

enum { CHUNK = 1 << 20, DATA_ALIGNMENT = 64 };

/* A part of the file that is contiguous in memory: the header, or an array's data or offsets. */
struct file_part {
    uint64_t start, size;
    const char *bytes;
    int device;
};

struct chunk {
    uint64_t start, size;
    const struct file_part *first;
};

struct save {
    const struct tenshm_dataset *dataset;
    bool compress;
    struct tsm_progress_counter counter;
    struct tsm_atomic_file output;
    char *header;
    TSM_LIST(struct file_part) parts;
    TSM_LIST(struct chunk) chunks;
    char *buffers; /* Each thread has room here for a chunk and its compressed form. */
    size_t buffer_size;

    pthread_mutex_t lock; /* It guards the fields below. */
    pthread_cond_t turn_changed;
    size_t turn; /* The next chunk to be given its offset in the compressed file. */
    uint64_t file_size;
};

static LZ4F_preferences_t frame_settings(uint64_t size)
{
    return (LZ4F_preferences_t){.frameInfo = {.blockSizeID = LZ4F_max1MB,
                                              .blockMode = LZ4F_blockIndependent,
                                              .contentChecksumFlag = LZ4F_contentChecksumEnabled,
                                              .contentSize = size}};
}

static int add_part(struct save *save, uint64_t start, uint64_t size, const void *bytes, int device)
{
    if (size && !bytes)
        return tsm_fail(EINVAL, "the dataset's GPU memory is not mapped; open or map it in full");
    return size ? TSM_APPEND(&save->parts, (struct file_part){start, size, bytes, device}) : 0;
}

static int plan_header(const struct save *save, struct tsm_layout *layout)
{
    size_t count, note_count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(save->dataset, &count);
    const struct tenshm_note *own = tenshm_dataset_metadata(save->dataset, &note_count);
    TSM_AUTO_FREE struct tenshm_note *notes = tsm_notes_join(
        own, note_count, &(struct tenshm_note){TSM_FORMAT_KEY, tsm_notes_version(own, note_count)},
        1);
    if (!notes)
        return tsm_fail_memory();
    return tsm_layout_plan(layout, arrays, count, notes, note_count + 1, 1);
}

static int list_parts(struct save *save)
{
    TSM_CLEANUP(tsm_layout_free) struct tsm_layout layout = {0};
    TSM_TRY(plan_header(save, &layout));
    uint64_t length =
        tsm_min(tsm_round_up(8 + layout.text_size, DATA_ALIGNMENT) - 8, TSM_MAX_HEADER);
    uint64_t start = sizeof(length) + length;
    if (!(save->header = malloc(start)))
        return tsm_fail_memory();
    memset(save->header, ' ', start);
    memcpy(mempcpy(save->header, &length, sizeof(length)), layout.text, layout.text_size);
    TSM_TRY(add_part(save, 0, start, save->header, TENSHM_HOST));

    size_t count;
    const struct tenshm_array *array = tenshm_dataset_arrays(save->dataset, &count);
    for (size_t i = 0; i < count; i++, array++) {
        TSM_TRY(add_part(save, start + layout.places[i].data, tenshm_array_bytes(array),
                         array->data, array->device));
        TSM_TRY(add_part(save, start + layout.places[i].offsets, tsm_offsets_bytes(array),
                         array->offsets, array->device));
    }
    tsm_progress_restart(&save->counter, start + layout.data_size);
    return 0;
}

static int compare_parts(const void *left, const void *right)
{
    const struct file_part *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/*
 * Small arrays share a chunk. A large array starts a new one, so that a load can decompress it
 * straight into the array's memory.
 */
static int cut_chunks(struct save *save)
{
    qsort(save->parts.items, save->parts.count, sizeof(struct file_part), compare_parts);
    struct chunk *last = NULL;
    for (size_t i = 0; i < save->parts.count; i++) {
        const struct file_part *part = &save->parts.items[i];
        if (last && last->size + part->size <= CHUNK) {
            last->size += part->size;
            continue;
        }
        for (uint64_t done = 0; done < part->size; done += CHUNK) {
            struct chunk chunk = {part->start + done, tsm_min(CHUNK, part->size - done), part};
            TSM_TRY(TSM_APPEND(&save->chunks, chunk));
            last = &save->chunks.items[save->chunks.count - 1];
        }
    }
    return 0;
}

/*
 * Compressing a copy also keeps a frame consistent with its checksum, if other processes write to
 * the dataset meanwhile.
 */
static int copy_chunk(const struct chunk *chunk, char *to)
{
    const struct file_part *part = chunk->first;
    for (uint64_t done = 0; done < chunk->size; part++) {
        uint64_t skip = chunk->start + done - part->start;
        uint64_t length = tsm_min(part->size - skip, chunk->size - done);
        TSM_TRY(
            tenshm_copy(to + done, TENSHM_HOST, part->bytes + skip, part->device, length, NULL));
        done += length;
    }
    return 0;
}

/*
 * A compressed chunk's offset depends on the sizes of all chunks before it, so wait for those. The
 * wait always ends, because chunks start in order and each one that starts calls this, even after a
 * failure.
 */
static off_t reserve_file_offset(struct save *save, size_t chunk, size_t size)
{
    pthread_mutex_lock(&save->lock);
    while (save->turn != chunk)
        pthread_cond_wait(&save->turn_changed, &save->lock);
    off_t offset = (off_t)save->file_size;
    save->file_size += size;
    save->turn++;
    pthread_cond_broadcast(&save->turn_changed);
    pthread_mutex_unlock(&save->lock);
    return offset;
}

/* Returns the chunk's bytes if they are contiguous in host memory, or else NULL. */
static const char *contiguous_bytes(const struct chunk *chunk)
{
    const struct file_part *part = chunk->first;
    uint64_t skip = chunk->start - part->start;
    bool is_whole = part->device == TENSHM_HOST && chunk->size <= part->size - skip;
    return is_whole ? part->bytes + skip : NULL;
}

static int write_chunk(void *context, size_t index, unsigned thread)
{
    struct save *save = context;
    const struct chunk *chunk = &save->chunks.items[index];
    char *buffer = save->buffers + thread * save->buffer_size;
    const char *direct = save->compress ? NULL : contiguous_bytes(chunk);
    const char *bytes = direct ? direct : buffer;
    size_t size = chunk->size;
    off_t offset = (off_t)chunk->start;
    int code = direct ? 0 : copy_chunk(chunk, buffer);
    if (save->compress) {
        LZ4F_preferences_t settings = frame_settings(size);
        size =
            LZ4F_compressFrame(buffer + CHUNK, save->buffer_size - CHUNK, bytes, size, &settings);
        if (LZ4F_isError(size))
            code = tsm_fail(EIO, "LZ4 cannot compress it: %s", LZ4F_getErrorName(size));
        bytes += CHUNK;
        offset = reserve_file_offset(save, index, code < 0 ? 0 : size);
    }
    TSM_TRY(code);
    if (!tsm_write_all(save->output.fd, bytes, size, offset))
        return tsm_fail_errno("cannot write it");
    /* Start writing the chunk to disk at once, so that the final fsync() is short. */
    sync_file_range(save->output.fd, offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return tsm_progress_add(&save->counter, chunk->size);
}

static int write_file(void *context)
{
    struct save *save = context;
    TSM_TRY(list_parts(save));
    TSM_TRY(cut_chunks(save));
    unsigned width = tsm_parallel_width();
    LZ4F_preferences_t settings = frame_settings(CHUNK);
    save->buffer_size = CHUNK + LZ4F_compressFrameBound(CHUNK, &settings);
    if (!(save->buffers = reallocarray(NULL, width, save->buffer_size)))
        return tsm_fail_memory();
    return tsm_parallel(save->chunks.count, width, write_chunk, save);
}

static void release_save(struct save *save)
{
    tsm_atomic_file_close(&save->output);
    free(save->header);
    free(save->parts.items);
    free(save->chunks.items);
    free(save->buffers);
}

static int save_to(const struct tenshm_dataset *dataset, const char *path,
                   const struct tenshm_progress *progress)
{
    bool compress = tsm_ends_with(path, ".safetensors.lz4");
    if (!compress && !tsm_ends_with(path, ".safetensors"))
        return tsm_fail(EINVAL, "its name says no format; end it in .safetensors or "
                                ".safetensors.lz4");
    TSM_CLEANUP(release_save)
    struct save save = {dataset, compress, .lock = PTHREAD_MUTEX_INITIALIZER,
                        .turn_changed = PTHREAD_COND_INITIALIZER};
    TSM_TRY(tsm_atomic_file_open(&save.output, path));
    TSM_TRY(tsm_progress_run(&save.counter, progress, write_file, &save));
    return tsm_atomic_file_commit(&save.output);
}

int tsm_save_dataset(const struct tenshm_dataset *dataset, const char *path,
                     const struct tenshm_progress *progress)
{
    return tsm_prefix_error(path, save_to(dataset, path, progress));
}
