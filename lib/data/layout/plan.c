/*
 * Places arrays in memory, and writes the header that describes them. The layout is then read back
 * from that header, so the creator sees exactly what other processes will.
 */
#include <inttypes.h>
#include <stdio.h>

#include "core/error.h"
#include "core/util.h"
#include "data/layout/json.h"

/*
 * Arrays are placed in falling order of tsm_alignment_bits(), so each gets its alignment with no
 * gaps. That is always a multiple of its element's size. `next` holds, for each alignment, the
 * offset of the next array that has it.
 */
struct placer {
    uint64_t next[TSM_BEST_ALIGNMENT_BITS + 1];
    uint64_t alignment;
};

static uint64_t take_place(struct placer *placer, uint64_t size)
{
    uint64_t padded = tsm_round_up(size, placer->alignment);
    uint64_t *next = &placer->next[tsm_alignment_bits(padded)];
    *next += padded;
    return *next - padded;
}

static int start_placer(struct placer *placer, const struct tenshm_array *arrays, size_t count)
{
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (!arrays[i].name)
            return tsm_fail(EINVAL, "array %zu has no name; give each array one", i);
        TSM_TRY(tsm_layout_check_array(&arrays[i]));
        const uint64_t sizes[] = {tenshm_array_bytes(&arrays[i]), tsm_offsets_bytes(&arrays[i])};
        for (size_t part = 0; part < TSM_COUNT(sizes); part++) {
            take_place(placer, sizes[part]);
            total += tsm_round_up(sizes[part], placer->alignment);
        }
        if (total > INT64_MAX / 2)
            return tsm_fail(EINVAL, "the arrays are too large for any memory; check their shapes");
    }
    /* So far, `next` has the total size for each alignment. Turn that into the first offset. */
    for (unsigned bits = 0; bits <= TSM_BEST_ALIGNMENT_BITS; bits++) {
        total -= placer->next[bits];
        placer->next[bits] = total;
    }
    return 0;
}

static int add_note(json_t *metadata, const char *prefix, const char *name, const char *value)
{
    TSM_AUTO_FREE char *key = NULL;
    if (asprintf(&key, "%s%s", prefix, name) < 0)
        return key = NULL, tsm_fail_memory();
    if (json_object_set_new(metadata, key, json_string(value)) < 0)
        return tsm_fail(EINVAL, "the metadata \"%.200s\" is not UTF-8; convert it", key);
    return 0;
}

static int describe_array(json_t *metadata, const struct tenshm_array *array)
{
    if (array->numpy_dtype)
        TSM_TRY(add_note(metadata, TSM_NUMPY_PREFIX, array->name, array->numpy_dtype));
    if (array->ragged)
        TSM_TRY(add_note(metadata, TSM_RAGGED_PREFIX, array->name, tsm_ragged_name(array->ragged)));
    return 0;
}

static int write_name(FILE *header, const char *name, const char *suffix)
{
    const char *end = name;
    while (tsm_is_plain_in_json(*end))
        end++;
    if (!*end) {
        fprintf(header, "\"%s%s\"", name, suffix);
        return 0;
    }
    json_auto_t *string = json_pack("s+", name, suffix);
    if (!string)
        return tsm_fail(EINVAL, "the array name \"%.200s\" is not UTF-8; rename it", name);
    return json_dumpf(string, header, JSON_ENCODE_ANY) < 0 ? tsm_fail_memory() : 0;
}

static int write_tensor(FILE *header, struct placer *placer, const struct tenshm_array *array,
                        const char *suffix)
{
    if (!*suffix && strcmp(array->name, TSM_METADATA) == 0)
        return tsm_fail(EINVAL,
                        "safetensors reserves the name \"" TSM_METADATA "\"; rename the array");
    fputc(',', header);
    TSM_TRY(write_name(header, array->name, suffix));
    fprintf(header, ":{\"dtype\":\"%s\",\"shape\":[", tenshm_dtype_name(array->dtype));
    for (unsigned axis = 0; axis < array->ndim; axis++)
        fprintf(header, "%s%" PRIu64, axis ? "," : "", array->shape[axis]);
    uint64_t size = tenshm_array_bytes(array), begin = take_place(placer, size);
    fprintf(header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", begin, begin + size);
    return 0;
}

static int write_header(FILE *header, const json_t *metadata, struct placer *placer,
                        const struct tenshm_array *arrays, size_t count)
{
    fputs("{\"" TSM_METADATA "\":", header);
    if (json_dumpf(metadata, header, JSON_COMPACT) < 0)
        return tsm_fail_memory();
    for (const struct tenshm_array *array = arrays; count-- > 0; array++) {
        TSM_TRY(write_tensor(header, placer, array, array->ragged ? TSM_VALUES_SUFFIX : ""));
        if (!array->ragged)
            continue;
        const struct tenshm_array offsets = {array->name, TENSHM_I64, 1, {array->records + 1}};
        TSM_TRY(write_tensor(header, placer, &offsets, TSM_OFFSETS_SUFFIX));
    }
    fputc('}', header);
    return fflush(header) < 0 || ferror(header) ? tsm_fail_memory() : 0;
}

static int add_notes(json_t *metadata, const struct tenshm_note *notes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!notes[i].key || !notes[i].value)
            return tsm_fail(EINVAL, "metadata entry %zu lacks a key or a value; give both", i);
        if (tsm_key_describes_array(notes[i].key))
            return tsm_fail(EINVAL, "the metadata key \"%.200s\" is the library's; rename it",
                            notes[i].key);
        TSM_TRY(add_note(metadata, "", notes[i].key, notes[i].value));
    }
    return 0;
}

struct tenshm_note *tsm_notes_join(const struct tenshm_note *first, size_t first_count,
                                   const struct tenshm_note *second, size_t second_count)
{
    struct tenshm_note *notes = calloc(first_count + second_count + 1, sizeof(*notes));
    for (size_t i = 0; notes && i < first_count + second_count; i++)
        notes[i] = i < first_count ? first[i] : second[i - first_count];
    return notes;
}

int tsm_layout_plan(struct tsm_layout *layout, const struct tenshm_array *arrays, size_t count,
                    const struct tenshm_note *notes, size_t note_count, uint64_t alignment)
{
    struct placer placer = {.alignment = alignment};
    TSM_TRY(tsm_layout_check_count(count));
    TSM_TRY(start_placer(&placer, arrays, count));
    json_auto_t *metadata = json_object();
    if (!metadata)
        return tsm_fail_memory();
    TSM_TRY(add_notes(metadata, notes, note_count));
    for (size_t i = 0; i < count; i++)
        TSM_TRY(describe_array(metadata, &arrays[i]));

    FILE *header = open_memstream(&layout->text, &layout->text_size);
    if (!header)
        return tsm_fail_memory();
    int code = write_header(header, metadata, &placer, arrays, count);
    fclose(header);
    TSM_TRY(layout->text ? code : tsm_fail_memory());
    if (layout->text_size > TSM_MAX_HEADER)
        return tsm_fail(EINVAL,
                        "the names and metadata take %zu bytes, over the limit of %d; shorten "
                        "them, or join the arrays into a ragged one",
                        layout->text_size, TSM_MAX_HEADER);
    return tsm_layout_scan(layout, layout->text, layout->text_size);
}
