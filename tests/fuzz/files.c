/* The readers of files, from the first byte to filled arrays. */
#include <fcntl.h>
#include <string.h>

#include "data/layout/layout.h"
#include "formats/catalog.h"
#include "formats/readers/npy-header.h"
#include "targets.h"

/* The input is written to the current folder, beside the shards that an index can name. */
#define INPUT "input"

/*
 * Larger inputs are not filled. The real loader leaves it to the size of /dev/shm to refuse them.
 */
#define MOST_BYTES (16 * TSM_MIB)

static bool is_small(const struct tsm_catalog *catalog)
{
    uint64_t total = 0;
    for (size_t i = 0; i < catalog->ranges.count; i++)
        total += tsm_min(catalog->ranges.items[i].size, MOST_BYTES);
    return total < MOST_BYTES;
}

/* Each array gets its own malloc(), so that AddressSanitizer sees a write of one byte too many. */
static void fill_arrays(struct tsm_catalog *catalog)
{
    struct tenshm_array *arrays = catalog->arrays.items;
    for (size_t i = 0; i < catalog->arrays.count; i++) {
        arrays[i].data = malloc(tenshm_array_bytes(&arrays[i]));
        arrays[i].offsets = arrays[i].ragged ? malloc(tsm_offsets_bytes(&arrays[i])) : NULL;
    }
    tsm_catalog_fill(catalog, arrays, NULL);
    for (size_t i = 0; i < catalog->arrays.count; i++) {
        free(arrays[i].data);
        free(arrays[i].offsets);
    }
}

static void load(const struct tenshm_source *source)
{
    struct tsm_progress_counter counter = {0};
    TSM_CLEANUP(tsm_catalog_free) struct tsm_catalog catalog = {.counter = &counter};
    TSM_CLEANUP(tsm_layout_free) struct tsm_layout layout = {0};
    if (tsm_catalog_scan(&catalog, source) == 0 &&
        tsm_layout_plan(&layout, catalog.arrays.items, catalog.arrays.count, catalog.notes.items,
                        catalog.notes.count, 1) == 0 &&
        is_small(&catalog))
        fill_arrays(&catalog);
}

/* A pipe is read in another way than a file is. */
static void load_from_pipe(const char *bytes, size_t size, const char *raw)
{
    int ends[2];
    EXPECT(pipe2(ends, O_NONBLOCK) == 0);
    bool fits = write(ends[1], bytes, size) == (ssize_t)size;
    EXPECT(close(ends[1]) == 0 && dup2(ends[0], STDIN_FILENO) == 0 && close(ends[0]) == 0);
    if (fits)
        load(&(struct tenshm_source){"-", .raw = raw});
}

static void load_both_ways(const char *bytes, size_t size, const char *raw)
{
    TSM_AUTO_CLOSE int file = open(INPUT, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    EXPECT(write(file, bytes, size) == (ssize_t)size && ftruncate(file, (off_t)size) == 0);
    load(&(struct tenshm_source){INPUT, .raw = raw});
    load_from_pipe(bytes, size, raw);
}

void fuzz_file(const char *bytes, size_t size)
{
    load_both_ways(bytes, size, NULL);
}

/* "DTYPE:SHAPE", a NUL, and the content. */
void fuzz_raw(const char *bytes, size_t size)
{
    size_t start = tsm_min(strlen(bytes) + 1, size);
    load_both_ways(bytes + start, size - start, bytes);
}

void fuzz_descr(const char *bytes, size_t size)
{
    struct tsm_descr descr, again;
    if (tsm_npy_parse_descr(bytes, &descr) < 0)
        return;
    EXPECT(descr.text >= bytes && descr.text + descr.text_size <= bytes + size);
    EXPECT(!descr.swap || descr.item_size % descr.swap == 0);
    TSM_AUTO_FREE char *alone = strndup(descr.text, descr.text_size);
    EXPECT(tsm_npy_parse_descr(alone, &again) == 0 && again.item_size == descr.item_size);
}
