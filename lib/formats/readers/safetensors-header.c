#include "formats/readers/safetensors-header.h"

#include "core/util.h"
#include "data/layout/json.h"

struct tensor_bounds {
    uint64_t begin, end;
    const char *tensor;
};

static bool read_size(const json_t *list, size_t index, uint64_t *out)
{
    const json_t *number = json_array_get(list, index);
    *out = (uint64_t)json_integer_value(number);
    return json_is_integer(number) && *out <= INT64_MAX;
}

static int read_tensor(struct tsm_layout *layout, const char *name, const json_t *entry,
                       struct tensor_bounds *bounds)
{
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *range = json_object_get(entry, "data_offsets");
    struct tenshm_array tensor = {name, .ndim = (unsigned)json_array_size(shape)};
    bounds->tensor = name;
    if (!dtype || !json_is_array(shape) || json_array_size(range) != 2 ||
        !read_size(range, 0, &bounds->begin) || !read_size(range, 1, &bounds->end))
        return tsm_fail_array(name, "lacks a valid dtype, shape or data_offsets");
    if (tenshm_dtype_parse(dtype, &tensor.dtype) < 0)
        return tsm_fail(EINVAL, "the array \"%.200s\" has the unknown dtype \"%.40s\"", name,
                        dtype);
    for (unsigned axis = 0; axis < tsm_min(tensor.ndim, TENSHM_MAX_DIMS); axis++)
        if (!read_size(shape, axis, &tensor.shape[axis]))
            return tsm_fail_array(name, "has an axis whose length is no count");
    return tsm_layout_add(layout, &tensor, bounds->begin, bounds->end);
}

static int compare_bounds(const void *left, const void *right)
{
    const struct tensor_bounds *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static int check_contiguous(struct tensor_bounds *bounds, size_t count)
{
    qsort(bounds, count, sizeof(*bounds), compare_bounds);
    uint64_t end = 0;
    for (size_t i = 0; i < count; end = bounds[i++].end) {
        if (bounds[i].begin < end)
            return tsm_fail_array(bounds[i].tensor, "overlaps another");
        if (bounds[i].begin > end)
            return tsm_fail_array(bounds[i].tensor, "follows bytes that belong to no array");
    }
    return 0;
}

static int read_document(struct tsm_layout *layout, json_t *document)
{
    TSM_AUTO_FREE struct tensor_bounds *bounds =
        calloc(json_object_size(document) + 1, sizeof(*bounds));
    if (!bounds)
        return tsm_fail_memory();
    layout->metadata = json_incref(json_object_get(document, TSM_METADATA));
    size_t count = 0;
    const char *name;
    json_t *entry;
    json_object_foreach (document, name, entry) {
        if (strcmp(name, TSM_METADATA) != 0)
            TSM_TRY(read_tensor(layout, name, entry, &bounds[count++]));
    }
    TSM_TRY(tsm_layout_finish(layout));
    return check_contiguous(bounds, count);
}

int tsm_safetensors_parse_header(struct tsm_layout *layout, const char *text, size_t size)
{
    if (size == 0 || text[0] != '{')
        return tsm_fail(EINVAL, "the header does not start with '{'");
    json_error_t error;
    json_auto_t *document =
        json_loadb(text, size, JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &error);
    if (!document)
        return tsm_fail(EINVAL, "the header is bad JSON at byte %d (%s)", error.position,
                        error.text);
    for (size_t i = (size_t)error.position; i < size; i++)
        if (!text[i] || !strchr(" \t\r\n", text[i]))
            return tsm_fail(EINVAL, "the header has more than spaces after the JSON");
    return read_document(layout, document);
}
