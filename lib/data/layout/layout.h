/* A dataset's description: where each array lies, and the safetensors header that says so. */
#pragma once

#include "tenshm.h"

#define TSM_MAX_HEADER 100000000  /* The limit of safetensors. */
#define TSM_BEST_ALIGNMENT_BITS 8 /* 256 bytes, as cudaMalloc() gives. */

/* Byte offsets from the start of the data, which follows the header. */
struct tsm_place {
    uint64_t data;
    uint64_t offsets; /* For a ragged array. */
};

/* A layout owns all that it points to. A zeroed one is empty. */
struct tsm_layout {
    struct tenshm_array *arrays; /* In the header's order, with no data, offsets or device. */
    struct tsm_place *places;
    size_t count;
    /* The user's entries come first. The rest start with "tenshm.", but describe no array. */
    struct tenshm_note *notes;
    size_t note_count, user_note_count;
    uint64_t data_size;
    char *text; /* Once planned: the header's JSON, without its length or padding. */
    size_t text_size;

    /* Private to the layout. */
    struct json_t *metadata;
    char *names; /* The arrays' names, one after another. */
    uint32_t *index;
    size_t names_size, names_capacity, arrays_capacity, places_capacity, index_size;
};

/* A saved file has this note, which gives the version of tenshm's conventions. */
#define TSM_FORMAT_KEY "tenshm.format"

/* The oldest version of the conventions that can hold these notes, and whether one is known. */
const char *tsm_notes_version(const struct tenshm_note *notes, size_t count);
bool tsm_version_is_known(const char *version);

/* Join two lists of notes. Returns NULL if memory ran out. Release the result with free(). */
struct tenshm_note *tsm_notes_join(const struct tenshm_note *first, size_t first_count,
                                   const struct tenshm_note *second, size_t second_count);

/*
 * Check `arrays` and `notes`, and lay the arrays out. With an `alignment` of 1 there are no gaps,
 * as safetensors demands, and the order in memory gives each array the best alignment it can have.
 * Of notes with the same key, the last wins. Here and below, `layout` starts empty, and is
 * the caller's to free even on failure.
 */
int tsm_layout_plan(struct tsm_layout *layout, const struct tenshm_array *arrays, size_t count,
                    const struct tenshm_note *notes, size_t note_count, uint64_t alignment);

/*
 * Read a header that tsm_layout_plan() wrote, though it may since have been damaged or forged. What
 * follows its JSON in `text` is never looked at. On success the arrays lie within `data_size`, and
 * are as aligned as a plan makes them. They may overlap, and the values of their `offsets` are
 * unchecked. On -EINVAL, the message says what is wrong.
 */
int tsm_layout_scan(struct tsm_layout *layout, const char *text, size_t size);

void tsm_layout_free(struct tsm_layout *layout);

/* These take constant time. They return NULL, with no message set, if there is no such name. */
const struct tenshm_array *tsm_layout_array(const struct tsm_layout *layout, const char *name);
const char *tsm_layout_note(const struct tsm_layout *layout, const char *key);

/* Bytes at a ragged array's `offsets`; 0 for any other array. */
static inline uint64_t tsm_offsets_bytes(const struct tenshm_array *array)
{
    return array->ragged ? (array->records + 1) * sizeof(int64_t) : 0;
}
