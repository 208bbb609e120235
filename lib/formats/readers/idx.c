/*
 * Reads IDX, the format of MNIST. A file has two zero bytes, a type, the number of axes, the length
 * of each axis, and then big-endian elements.
 */
#include <endian.h>

#include "formats/readers/readers.h"

static enum tenshm_dtype dtype_of(const struct tsm_input *input)
{
    static const enum tenshm_dtype dtypes[] = {
        [0x08] = TENSHM_U8,  [0x09] = TENSHM_I8,  [0x0B] = TENSHM_I16,
        [0x0C] = TENSHM_I32, [0x0D] = TENSHM_F32, [0x0E] = TENSHM_F64,
    };
    return input->head[2] < TSM_COUNT(dtypes) ? dtypes[input->head[2]] : 0;
}

bool tsm_input_is_idx(const struct tsm_input *input)
{
    return input->head_size >= 4 && !input->head[0] && !input->head[1] && dtype_of(input);
}

int tsm_scan_idx(struct tsm_catalog *catalog, struct tsm_input *input)
{
    struct tenshm_array array = {TSM_DEFAULT_ARRAY_NAME, dtype_of(input), input->head[3]};
    if (array.ndim > TENSHM_MAX_DIMS)
        return tsm_fail_corrupt("it claims %u axes, over the limit of %d", array.ndim,
                                TENSHM_MAX_DIMS);
    uint32_t words[1 + TENSHM_MAX_DIMS];
    size_t header_size = (1 + array.ndim) * sizeof(uint32_t);
    TSM_TRY(tsm_input_read(input, 0, words, header_size));
    for (unsigned axis = 0; axis < array.ndim; axis++)
        array.shape[axis] = be32toh(words[1 + axis]);
    struct tsm_input_range data = {input, header_size, .swap = tenshm_dtype_bits(array.dtype) / 8};
    return tsm_catalog_add_last(catalog, &array, data);
}
