/* Reads a file of elements with no header, which the user describes as DTYPE[:SHAPE]. */
#include <inttypes.h>
#include <stdio.h>

#include "formats/readers/readers.h"

/* This accepts NumPy's and PyTorch's names too, such as "float32" for "F32". */
static int parse_dtype(const char *text, size_t length, enum tenshm_dtype *out)
{
    static const char *const stems[][2] = {
        {"uint", "U"}, {"int", "I"}, {"float", "F"}, {"bfloat", "BF"}, {"complex", "C"}};
    char given[32], shortened[sizeof(given)];
    snprintf(given, sizeof(given), "%.*s", (int)tsm_min(length, sizeof(given)), text);
    for (size_t i = 0; i < TSM_COUNT(stems); i++) {
        size_t stem = strlen(stems[i][0]);
        if (strncmp(given, stems[i][0], stem) != 0)
            continue;
        snprintf(shortened, sizeof(shortened), "%s%.20s", stems[i][1], given + stem);
        if (tenshm_dtype_parse(shortened, out) == 0)
            return 0;
    }
    return tenshm_dtype_parse(given, out);
}

/* The axis given as -1 gets a length of 1, until tsm_scan_raw() knows the file's size. */
static bool parse_shape(const char *text, struct tsm_raw *raw)
{
    struct tenshm_array *array = &raw->array;
    for (char *end; array->ndim < TENSHM_MAX_DIMS; text = end + 1) {
        errno = 0;
        long long length = strtoll(text, &end, 10);
        if (end == text || errno || length < -1 || (length == -1 && raw->open_axis >= 0))
            return false;
        if (length == -1)
            raw->open_axis = (int)array->ndim;
        array->shape[array->ndim++] = (uint64_t)llabs(length);
        if (*end != ',' && *end != 'x')
            return *end == '\0';
    }
    return false;
}

int tsm_raw_parse(const char *text, struct tsm_raw *out)
{
    *out = (struct tsm_raw){.array.name = TSM_DEFAULT_ARRAY_NAME, .open_axis = -1};
    const char *colon = strchrnul(text, ':');
    TSM_TRY(parse_dtype(text, (size_t)(colon - text), &out->array.dtype));
    if (!parse_shape(*colon ? colon + 1 : "-1", out))
        return tsm_fail(EINVAL,
                        "\"%.100s\" is no shape; give up to %d lengths, of which one may be -1, "
                        "as in F32:-1,28,28",
                        colon + 1, TENSHM_MAX_DIMS);
    return 0;
}

int tsm_scan_raw(struct tsm_catalog *catalog, struct tsm_input *input, const struct tsm_raw *raw)
{
    /* The size in bytes of a U8 array of the same shape is the number of elements. */
    struct tenshm_array array = raw->array, counted = raw->array;
    counted.dtype = TENSHM_U8;
    uint64_t elements = tenshm_array_bytes(&counted), bits = tenshm_dtype_bits(array.dtype);
    if (elements > UINT64_MAX / 64)
        return tsm_fail(EINVAL, "the raw shape is too large for any memory; check it");
    if (raw->open_axis >= 0)
        array.shape[raw->open_axis] = elements ? input->size * 8 / (elements * bits) : 0;
    if (input->size != TSM_UNKNOWN_SIZE && input->size != tenshm_array_bytes(&array))
        return tsm_fail(EINVAL,
                        "it holds %" PRIu64 " bytes, which is not %s%" PRIu64 " %s elements; "
                        "check the raw dtype and shape, where -1 stands for any length",
                        input->size, raw->open_axis >= 0 ? "a multiple of " : "", elements,
                        tenshm_dtype_name(array.dtype));
    return tsm_catalog_add_last(catalog, &array, (struct tsm_input_range){input});
}
