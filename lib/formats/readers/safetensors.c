/*
 * Reads safetensors. A file has the length of a JSON header, the header, and then the arrays' bytes
 * with no gaps.
 */
#include <inttypes.h>

#include "formats/readers/npy-header.h"
#include "formats/readers/readers.h"
#include "formats/readers/safetensors-header.h"

static void release_layout(void *layout)
{
    tsm_layout_free(layout);
    free(layout);
}

static int read_header(struct tsm_input *input, struct tsm_layout *layout, uint64_t *data_start)
{
    uint64_t size = tsm_read_little_endian(input->head, sizeof(size));
    if (size > TSM_MAX_HEADER)
        return tsm_fail_corrupt("it claims a header of %" PRIu64 " bytes, over the limit of %d",
                                size, TSM_MAX_HEADER);
    TSM_AUTO_FREE char *text = NULL;
    TSM_TRY(tsm_input_read_text(input, sizeof(size), size, &text));
    int code = tsm_safetensors_parse_header(layout, text, size);
    if (code == -EINVAL)
        return tsm_fail(EINVAL, "it is not valid safetensors: %s" TSM_GET_IT_AGAIN, tenshm_error());
    TSM_TRY(code);
    *data_start = sizeof(size) + size;
    return 0;
}

/*
 * Python will pass this text to NumPy, so it must match the size of an element, and must not
 * describe objects, which NumPy would treat as pointers.
 */
static int check_numpy_dtype(const struct tenshm_array *array)
{
    struct tsm_descr descr;
    TSM_TRY(tsm_npy_parse_descr(array->numpy_dtype, &descr));
    if (descr.item_size != array->shape[array->ndim - 1])
        return tsm_fail_corrupt("its NumPy dtype does not match its last axis");
    return 0;
}

int tsm_scan_safetensors(struct tsm_catalog *catalog, struct tsm_input *input)
{
    struct tsm_layout *layout = calloc(1, sizeof(*layout));
    TSM_TRY(tsm_catalog_own(catalog, layout, release_layout));
    uint64_t start;
    TSM_TRY(read_header(input, layout, &start));
    const char *version = tsm_layout_note(layout, TSM_FORMAT_KEY);
    if (version && !tsm_version_is_known(version))
        return tsm_fail(
            EINVAL, "it was saved in format %.20s, and this tenshm reads 1 and 2; upgrade tenshm",
            version);
    TSM_TRY(tsm_input_expect_data(input, start, layout->data_size));

    for (size_t i = 0; i < layout->count; i++) {
        const struct tenshm_array *array = &layout->arrays[i];
        if (array->numpy_dtype)
            TSM_TRY(tsm_prefix_error(array->name, check_numpy_dtype(array)));
        struct tsm_input_range data = {input, start + layout->places[i].data};
        struct tsm_input_range offsets = {input, start + layout->places[i].offsets};
        TSM_TRY(tsm_catalog_add(catalog, array, data, &offsets));
    }
    for (size_t i = 0; i < layout->user_note_count; i++)
        TSM_TRY(TSM_APPEND(&catalog->notes, layout->notes[i]));
    return 0;
}
