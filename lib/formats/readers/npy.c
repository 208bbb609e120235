/*
 * Reads NumPy's .npy format, versions 1 to 3. A file has a magic string, a version, the header's
 * length, the header, and then the elements.
 */
#include <inttypes.h>

#include "formats/readers/npy-header.h"
#include "formats/readers/readers.h"

enum { VERSION_AT = 6, LENGTH_AT = 8, LARGEST_HEADER = 1 << 20 };

/*
 * Copy the dtype's literal as UTF-8; versions 1 and 2 store it as Latin-1. If the load swaps the
 * bytes, the copy says little-endian.
 */
static int copy_descr(struct tsm_catalog *catalog, const struct tsm_descr *descr, bool is_latin1,
                      const char **out)
{
    char *text = malloc(2 * descr->text_size + 1), *end = text;
    TSM_TRY(tsm_catalog_own(catalog, text, free));
    for (size_t i = 0; i < descr->text_size; i++) {
        unsigned char c = (unsigned char)descr->text[i];
        if (is_latin1 && c >= 0x80) {
            *end++ = (char)(0xC0 | c >> 6);
            c = 0x80 | (c & 0x3F);
        }
        *end++ = (char)(descr->swap && c == '>' ? '<' : c);
    }
    *end = '\0';
    *out = text;
    return 0;
}

static int make_array(struct tsm_catalog *catalog, const struct tsm_npy_header *header,
                      unsigned version, struct tenshm_array *array)
{
    array->dtype = header->descr.dtype;
    array->ndim = header->ndim;
    memcpy(array->shape, header->shape, sizeof(array->shape));
    if (array->dtype)
        return 0;
    if (array->ndim == TENSHM_MAX_DIMS)
        return tsm_fail(EINVAL, "it has %d axes, and its dtype needs one more; reshape it",
                        TENSHM_MAX_DIMS);
    array->dtype = TENSHM_U8;
    array->shape[array->ndim++] = header->descr.item_size;
    return copy_descr(catalog, &header->descr, version < 3, &array->numpy_dtype);
}

int tsm_scan_npy(struct tsm_catalog *catalog, struct tsm_input *input, const char *name,
                 bool *is_pickled)
{
    unsigned char start[LENGTH_AT + 4];
    unsigned version = input->head[VERSION_AT];
    size_t text_at = LENGTH_AT + (version == 1 ? 2 : 4);
    TSM_TRY(tsm_input_read(input, 0, start, text_at));
    if (version < 1 || version > 3)
        return tsm_fail(
            EINVAL, "it is .npy version %u, and 1 to 3 are known; save it as one of them", version);
    uint64_t text_size = tsm_read_little_endian(start + LENGTH_AT, text_at - LENGTH_AT);
    if (text_size > LARGEST_HEADER)
        return tsm_fail_corrupt("it claims a header of %" PRIu64 " bytes, over the limit of %d",
                                text_size, LARGEST_HEADER);
    TSM_AUTO_FREE char *text = NULL;
    TSM_TRY(tsm_input_read_text(input, text_at, text_size, &text));
    struct tsm_npy_header header;
    int code = tsm_npy_parse_header(text, &header);
    *is_pickled = header.descr.has_objects;
    TSM_TRY(code);

    struct tenshm_array array = {.name = name};
    TSM_TRY(make_array(catalog, &header, version, &array));
    struct tsm_input_range data = {input, text_at + text_size, header.descr.swap,
                                   .fortran = header.fortran && header.ndim > 1};
    return tsm_catalog_add_last(catalog, &array, data);
}
