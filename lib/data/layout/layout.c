/*
 * Turns a header's tensors and metadata into arrays, for both readers of headers. A tensor is an
 * entry of the header. An array is one tensor, or two if it is ragged.
 */
#include <stdio.h>
#include <sys/auxv.h>

#include "core/list.h"
#include "core/reserved.h"
#include "data/layout/json.h"

int tsm_layout_check_count(size_t count)
{
    if (count > TENSHM_MAX_ARRAYS)
        return tsm_fail(EINVAL, "%zu arrays are over the limit of %d; join them into a ragged one",
                        count, TENSHM_MAX_ARRAYS);
    return 0;
}

int tsm_layout_check_array(const struct tenshm_array *array)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_array, array));
    const char *name = array->name;
    if (!tenshm_dtype_name(array->dtype))
        return tsm_fail_array(name, "has no valid dtype");
    if (array->ndim > TENSHM_MAX_DIMS)
        return tsm_fail(EINVAL, "the array \"%.200s\" has %u axes, over the limit of %d", name,
                        array->ndim, TENSHM_MAX_DIMS);
    if (tenshm_array_bytes(array) == UINT64_MAX)
        return tsm_fail_array(name,
                              "has a shape that is too large, or is no whole number of bytes");
    if (array->numpy_dtype && (array->dtype != TENSHM_U8 || array->ndim < 1U + !!array->ragged))
        return tsm_fail_array(name,
                              "has a NumPy dtype, so it must be U8 with an axis for the bytes");
    if (!array->ragged)
        return 0;
    if ((unsigned)array->ragged > TENSHM_RAGGED_ARRAYS)
        return tsm_fail_array(name, "is ragged in no known way");
    if (array->ndim == 0 || array->records >= UINT64_MAX / 64)
        return tsm_fail_array(name,
                              "is ragged, so it needs an axis and a possible number of records");
    if (array->ragged != TENSHM_RAGGED_ARRAYS && (array->dtype != TENSHM_U8 || array->ndim != 1))
        return tsm_fail_array(name, "holds strings, so its values must be U8 with one axis");
    return 0;
}

int tsm_layout_add(struct tsm_layout *layout, const struct tenshm_array *tensor, uint64_t begin,
                   uint64_t end)
{
    /* Each note may join two tensors into one array, so allow one more tensor for each note. */
    size_t count = layout->count + 1, name_size = strlen(tensor->name) + 1;
    TSM_TRY(tsm_layout_check_count(count - tsm_min(count, json_object_size(layout->metadata))));
    TSM_TRY(tsm_layout_check_array(tensor));
    if (end != begin + tenshm_array_bytes(tensor))
        return tsm_fail_array(tensor->name,
                              "has data_offsets that do not match its dtype and shape");
    if (!tsm_list_reserve(&layout->arrays, &layout->arrays_capacity, count, sizeof(*tensor)) ||
        !tsm_list_reserve(&layout->places, &layout->places_capacity, count,
                          sizeof(*layout->places)) ||
        !tsm_list_reserve(&layout->names, &layout->names_capacity, layout->names_size + name_size,
                          1))
        return tsm_fail_memory();
    memcpy(layout->names + layout->names_size, tensor->name, name_size);
    layout->names_size += name_size;
    layout->arrays[layout->count] = *tensor;
    layout->places[layout->count++] = (struct tsm_place){begin};
    layout->data_size = tsm_max(layout->data_size, end);
    return 0;
}

/* The hash is keyed by the process's random bytes, so that no file can make its names collide. */
static uint64_t hash_name(const char *name)
{
    uint64_t key[2], hash = 0;
    memcpy(key, (const void *)getauxval(AT_RANDOM), sizeof(key));
    while (*name) {
        uint64_t word = 0;
        for (unsigned i = 0; i < sizeof(word) && *name; i++)
            word = word << 8 | (unsigned char)*name++;
        __uint128_t product = (__uint128_t)(hash ^ word ^ key[0]) * (key[1] | 1);
        hash = (uint64_t)(product >> 64 ^ product) * 0x9e3779b97f4a7c15;
    }
    return hash >> 32;
}

/*
 * Find the slot of the hash table that has `name`, or is free for it. A slot holds the array's
 * position plus one, or 0 if it is free.
 */
static uint32_t *find_slot(const struct tsm_layout *layout, const char *name)
{
    for (size_t at = hash_name(name);; at++) {
        uint32_t *slot = &layout->index[at & (layout->index_size - 1)];
        if (!*slot || strcmp(layout->arrays[*slot - 1].name, name) == 0)
            return slot;
    }
}

static struct tenshm_array *find_array(const struct tsm_layout *layout, const char *name)
{
    uint32_t slot = layout->index ? *find_slot(layout, name) : 0;
    return slot ? &layout->arrays[slot - 1] : NULL;
}

static int build_index(struct tsm_layout *layout)
{
    for (layout->index_size = 1; layout->index_size < 4 * layout->count;)
        layout->index_size *= 2;
    free(layout->index);
    if (!(layout->index = calloc(layout->index_size, sizeof(*layout->index))))
        return tsm_fail_memory();
    for (size_t i = 0; i < layout->count; i++) {
        uint32_t *slot = find_slot(layout, layout->arrays[i].name);
        if (*slot)
            return tsm_fail(EINVAL, "two arrays are called \"%.200s\"; rename one",
                            layout->arrays[i].name);
        *slot = (uint32_t)i + 1;
    }
    return 0;
}

static int find_part(const struct tsm_layout *layout, const char *name, const char *suffix,
                     struct tenshm_array **out)
{
    char *tensor;
    if (asprintf(&tensor, "%s%s", name, suffix) < 0)
        return tsm_fail_memory();
    *out = find_array(layout, tensor);
    free(tensor);
    return 0;
}

/*
 * Join the tensors NAME.values and NAME.offsets: the first becomes the ragged array, and the second
 * loses its dtype, which marks it for drop_joined_offsets(). Both keep their names for now.
 */
static int join_ragged(struct tsm_layout *layout, const char *name, const char *kind)
{
    struct tenshm_array *values, *offsets;
    TSM_TRY(find_part(layout, name, TSM_VALUES_SUFFIX, &values));
    TSM_TRY(find_part(layout, name, TSM_OFFSETS_SUFFIX, &offsets));
    if (!values && !offsets)
        return 0;
    if (!values || !offsets)
        return tsm_fail_array(name, "is ragged, but lacks its values or its offsets");
    if (offsets->dtype != TENSHM_I64 || offsets->ndim != 1 || offsets->shape[0] == 0)
        return tsm_fail_array(offsets->name, "must be I64, with one axis that is not empty");
    offsets->dtype = 0;
    layout->places[values - layout->arrays].offsets = layout->places[offsets - layout->arrays].data;
    values->records = offsets->shape[0] - 1;
    values->ragged = TENSHM_RAGGED_TEXT;
    while (values->ragged <= TENSHM_RAGGED_ARRAYS &&
           strcmp(kind, tsm_ragged_name(values->ragged)) != 0)
        values->ragged++;
    return 0;
}

static int drop_joined_offsets(struct tsm_layout *layout)
{
    size_t kept = 0;
    for (size_t i = 0; i < layout->count; i++) {
        struct tenshm_array *array = &layout->arrays[i];
        if (!array->dtype)
            continue;
        if (array->ragged) {
            *strrchr((char *)array->name, '.') = '\0';
            TSM_TRY(tsm_layout_check_array(array));
        }
        layout->places[kept] = layout->places[i];
        layout->arrays[kept++] = *array;
    }
    layout->count = kept;
    return build_index(layout);
}

static int give_numpy_dtype(struct tsm_layout *layout, const char *name, const char *dtype)
{
    struct tenshm_array *array = find_array(layout, name);
    if (!array)
        return 0;
    array->numpy_dtype = dtype;
    return tsm_layout_check_array(array);
}

/* Call `apply` with each note whose key is `prefix` and an array's name. Returns how many. */
static int apply_notes(struct tsm_layout *layout, const char *prefix,
                       int (*apply)(struct tsm_layout *layout, const char *name, const char *note))
{
    int count = 0;
    const char *key;
    json_t *value;
    json_object_foreach (layout->metadata, key, value) {
        if (tsm_starts_with(key, prefix)) {
            TSM_TRY(apply(layout, key + strlen(prefix), json_string_value(value)));
            count++;
        }
    }
    return count;
}

static int list_notes(struct tsm_layout *layout, bool ours)
{
    const char *key;
    json_t *value;
    json_object_foreach (layout->metadata, key, value) {
        if (!json_is_string(value))
            return tsm_fail(EINVAL, "the metadata \"%.200s\" is not a string", key);
        bool is_ours = tsm_starts_with(key, "tenshm.") && !tsm_key_describes_table(key);
        if (!tsm_key_describes_array(key) && is_ours == ours)
            layout->notes[layout->note_count++] =
                (struct tenshm_note){key, json_string_value(value)};
    }
    return 0;
}

static int read_notes(struct tsm_layout *layout)
{
    if (layout->metadata && !json_is_object(layout->metadata) && !json_is_null(layout->metadata))
        return tsm_fail(EINVAL, "the header's " TSM_METADATA " is not an object");
    if (!(layout->notes = calloc(json_object_size(layout->metadata) + 1, sizeof(*layout->notes))))
        return tsm_fail_memory();
    TSM_TRY(list_notes(layout, false));
    layout->user_note_count = layout->note_count;
    return list_notes(layout, true);
}

int tsm_layout_finish(struct tsm_layout *layout)
{
    const char *name = layout->names;
    for (size_t i = 0; i < layout->count; i++, name += strlen(name) + 1)
        layout->arrays[i].name = name;
    TSM_TRY(read_notes(layout));
    TSM_TRY(build_index(layout));
    int ragged = apply_notes(layout, TSM_RAGGED_PREFIX, join_ragged);
    TSM_TRY(ragged > 0 ? drop_joined_offsets(layout) : ragged);
    TSM_TRY(apply_notes(layout, TSM_NUMPY_PREFIX, give_numpy_dtype));
    return tsm_layout_check_count(layout->count);
}

const char *tsm_notes_version(const struct tenshm_note *notes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (notes[i].key && tsm_key_describes_table(notes[i].key))
            return "2";
    }
    return "1";
}

bool tsm_version_is_known(const char *version)
{
    return strcmp(version, "1") == 0 || strcmp(version, "2") == 0;
}

void tsm_layout_free(struct tsm_layout *layout)
{
    json_decref(layout->metadata);
    free(layout->index);
    free(layout->names);
    free(layout->arrays);
    free(layout->places);
    free(layout->notes);
    free(layout->text);
    *layout = (struct tsm_layout){0};
}

const struct tenshm_array *tsm_layout_array(const struct tsm_layout *layout, const char *name)
{
    return find_array(layout, name);
}

const char *tsm_layout_note(const struct tsm_layout *layout, const char *key)
{
    return json_string_value(json_object_get(layout->metadata, key));
}
