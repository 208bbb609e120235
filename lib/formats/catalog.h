/*
 * A load has two steps. The readers of formats look at headers and list every array in a catalog,
 * with the place of its bytes. Once memory for all of them exists, tsm_catalog_fill() reads those.
 */
#pragma once

#include "core/list.h"
#include "formats/input/input.h"

#define TSM_LONE_ARRAY "data"

/* The bytes of one array's data, or of its offsets. */
struct tsm_input_range {
    struct tsm_input *input;
    uint64_t start;
    unsigned swap; /* Reverse the bytes of each unit of this size. 0 leaves them. */
    bool fortran;  /* The first axis varies fastest. */
    /* The catalog sets the rest. */
    bool is_offsets;
    size_t array;
    uint64_t size;
};

struct tsm_possession {
    void *object;
    void (*release)(void *object);
};

/* All zeros, and a meter, is an empty one. */
struct tsm_catalog {
    struct tsm_progress_counter *counter;
    TSM_LIST(struct tenshm_array) arrays;
    TSM_LIST(struct tsm_input_range) ranges;
    TSM_LIST(struct tenshm_note) notes;
    TSM_LIST(struct tsm_input *) inputs;
    TSM_LIST(struct tsm_possession) possessions;
    uint64_t key;  /* A hash of which files these are, and of how they are to be loaded. */
    bool key_only; /* Read no more than the key needs, and consume no pipe. */
};

void tsm_catalog_free(struct tsm_catalog *catalog);

/* Have `object` released with the catalog, or at once on failure. NULL means out of memory. */
int tsm_catalog_own(struct tsm_catalog *catalog, void *object, void (*release)(void *object));

/* A string that lasts as long as the catalog. NULL, with the message set, on failure. */
const char *tsm_catalog_print(struct tsm_catalog *catalog, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Take over `input`, even on failure. `label` must last as long as the catalog. */
int tsm_catalog_adopt(struct tsm_catalog *catalog, struct tsm_input *input, const char *label);

/* List an array, whose strings must last as long as the catalog. `offsets` is for a ragged one. */
int tsm_catalog_add(struct tsm_catalog *catalog, const struct tenshm_array *array,
                    struct tsm_input_range data, const struct tsm_input_range *offsets);

/* List an array that takes up the rest of its input. */
int tsm_catalog_add_last(struct tsm_catalog *catalog, const struct tenshm_array *array,
                         struct tsm_input_range data);

/* Mix into the key. */
void tsm_catalog_hash(struct tsm_catalog *catalog, const void *bytes, size_t size);
void tsm_catalog_hash_text(struct tsm_catalog *catalog, const char *text);

/* What tells one state of a file from another. */
struct tsm_identity {
    uint64_t inode, size, seconds, nanoseconds;
};

static inline struct tsm_identity tsm_identify(const struct stat *status)
{
    return (struct tsm_identity){status->st_ino, (uint64_t)status->st_size,
                                 (uint64_t)status->st_mtim.tv_sec,
                                 (uint64_t)status->st_mtim.tv_nsec};
}

/* List the arrays of a source of any format. */
int tsm_catalog_scan(struct tsm_catalog *catalog, const struct tenshm_source *source);

/* List the arrays of a safetensors file, which may be compressed. */
int tsm_catalog_scan_shard(struct tsm_catalog *catalog, const char *path);

/* Read the arrays into `to`, which the extents index. On a GPU they must be those of `dataset`. */
int tsm_catalog_fill(struct tsm_catalog *catalog, const struct tenshm_array *to,
                     struct tenshm_dataset *dataset);

/* ---- The readers. Each input has been peeked at, and is the catalog's. ---- */

#define TSM_NPY_MAGIC "\x93NUMPY"

int tsm_scan_npy(struct tsm_catalog *catalog, struct tsm_input *input, const char *name);
int tsm_scan_npz(struct tsm_catalog *catalog, struct tsm_input *input);
int tsm_scan_safetensors(struct tsm_catalog *catalog, struct tsm_input *input);
int tsm_scan_shards(struct tsm_catalog *catalog, struct tsm_input *index, const char *path);
int tsm_scan_folder(struct tsm_catalog *catalog, const char *path, const char *name);

bool tsm_input_is_idx(const struct tsm_input *input);
int tsm_scan_idx(struct tsm_catalog *catalog, struct tsm_input *input);

/* Bare elements. The axis `open_axis` is decided by the size, unless it is negative. */
struct tsm_raw {
    struct tenshm_array array;
    int open_axis;
};

int tsm_raw_parse(const char *text, struct tsm_raw *out);
int tsm_scan_raw(struct tsm_catalog *catalog, struct tsm_input *input, const struct tsm_raw *raw);

/* Fail, saying what an input that no reader knows seems to be, and what to do with it. */
int tsm_refuse(struct tsm_input *input);
int tsm_refuse_checkpoint(void);

/* Read a Fortran-order extent into `to`, in C order, with its bytes not yet swapped. */
int tsm_transpose(const struct tsm_input_range *range, const struct tenshm_array *array, void *to,
                  struct tsm_progress_counter *counter);
