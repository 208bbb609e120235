/*
 * Reads the one form of header that plan.c writes, without building a JSON tree for the arrays.
 * Files from other writers go through jansson, in lib/formats/readers/safetensors-header.c.
 *
 * The second reader is deliberate, because every process that attaches to a dataset or refreshes
 * weights runs this code. With jansson, attaching takes 12 to 14 times the instructions and about
 * three times the private memory, in each worker. For 300 arrays that is 7.5 million instructions
 * against 0.64 million, and for 100,000 arrays a peak of 163 MB against 52 MB. The fuzzer in
 * tests/fuzz/headers.c checks that the two readers agree.
 */
#include "core/list.h"
#include "data/layout/json.h"

struct scanner {
    const char *at, *end;
    TSM_LIST(char) string; /* The last one read. */
};

static inline bool skip(struct scanner *scanner, const char *text)
{
    size_t length = strlen(text);
    if ((size_t)(scanner->end - scanner->at) < length || memcmp(scanner->at, text, length) != 0)
        return false;
    scanner->at += length;
    return true;
}

static bool scan_size(struct scanner *scanner, uint64_t *out)
{
    const char *start = scanner->at;
    uint64_t size = 0;
    for (; scanner->at < scanner->end && *scanner->at >= '0' && *scanner->at <= '9';
         scanner->at++) {
        if (size > INT64_MAX / 10)
            return false;
        size = size * 10 + (uint64_t)(*scanner->at - '0');
    }
    *out = size;
    return scanner->at > start && size <= INT64_MAX;
}

static json_t *scan_value(struct scanner *scanner)
{
    json_error_t error;
    json_t *value = json_loadb(scanner->at, (size_t)(scanner->end - scanner->at),
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
    scanner->at += value ? error.position : 0;
    return value;
}

static bool set_string(struct scanner *scanner, const char *text, size_t length)
{
    if (length >= TSM_MAX_HEADER ||
        !tsm_list_reserve(&scanner->string.items, &scanner->string.capacity, length + 1, 1))
        return false;
    *(char *)mempcpy(scanner->string.items, text, length) = '\0';
    return true;
}

static bool scan_string(struct scanner *scanner)
{
    struct scanner plain = *scanner;
    if (!skip(&plain, "\""))
        return false;
    const char *start = plain.at;
    while (plain.at < plain.end && tsm_is_plain_in_json(*plain.at))
        plain.at++;
    if (skip(&plain, "\"")) {
        scanner->at = plain.at;
        return set_string(scanner, start, (size_t)(plain.at - 1 - start));
    }
    json_auto_t *value = scan_value(scanner);
    return json_is_string(value) &&
           set_string(scanner, json_string_value(value), json_string_length(value));
}

/* `*dtype` starts as the previous tensor's, which is tried first because it usually matches. */
static bool scan_dtype(struct scanner *scanner, enum tenshm_dtype *dtype)
{
    char name[16];
    size_t length = 0;
    while (length < sizeof(name) - 1 && scanner->at < scanner->end && *scanner->at != '"')
        name[length++] = *scanner->at++;
    name[length] = '\0';
    return strcmp(name, tenshm_dtype_name(*dtype)) == 0 || tenshm_dtype_parse(name, dtype) == 0;
}

static bool scan_shape(struct scanner *scanner, struct tenshm_array *tensor)
{
    memset(tensor->shape, 0, tensor->ndim * sizeof(*tensor->shape));
    for (tensor->ndim = 0; !skip(scanner, "]"); tensor->ndim++)
        if (tensor->ndim == TENSHM_MAX_DIMS || (tensor->ndim > 0 && !skip(scanner, ",")) ||
            !scan_size(scanner, &tensor->shape[tensor->ndim]))
            return false;
    return true;
}

static int fail_form(void)
{
    return tsm_fail(EINVAL, "the header is not in the form that tenshm writes");
}

static int scan_header(struct scanner *scanner, struct tsm_layout *layout)
{
    if (!skip(scanner, "{\"" TSM_METADATA "\":") || !(layout->metadata = scan_value(scanner)))
        return fail_form();
    for (struct tenshm_array tensor = {.dtype = TENSHM_F32}; !skip(scanner, "}");) {
        uint64_t begin, end;
        if (!(skip(scanner, ",") && scan_string(scanner) && //
              skip(scanner, ":{\"dtype\":\"") && scan_dtype(scanner, &tensor.dtype) &&
              skip(scanner, "\",\"shape\":[") && scan_shape(scanner, &tensor) &&
              skip(scanner, ",\"data_offsets\":[") && scan_size(scanner, &begin) &&
              skip(scanner, ",") && scan_size(scanner, &end) && skip(scanner, "]}")))
            return fail_form();
        tensor.name = scanner->string.items;
        TSM_TRY(tsm_layout_add(layout, &tensor, begin, end));
        if (tsm_alignment_bits(begin) < tsm_alignment_bits(end - begin))
            return tsm_fail_array(tensor.name, "is misaligned");
    }
    return tsm_layout_finish(layout);
}

int tsm_layout_scan(struct tsm_layout *layout, const char *text, size_t size)
{
    struct scanner scanner = {text, text + tsm_min(size, TSM_MAX_HEADER)};
    int code = scan_header(&scanner, layout);
    free(scanner.string.items);
    return code;
}
