/* Finding one record of a ragged array. */
#include <inttypes.h>

#include "core/error.h"
#include "data/array.h"

int tenshm_array_record(const struct tenshm_array *array, uint64_t index, const void **data,
                        uint64_t *rows)
{
    if (!array->ragged || array->device != TENSHM_HOST)
        return tsm_fail(EINVAL, "'%s' is not a ragged array on the host", array->name);
    if (index >= array->records)
        return tsm_fail(ERANGE, "'%s' has %" PRIu64 " records, so there is no record %" PRIu64,
                        array->name, array->records, index);
    int64_t first = array->offsets[index], end = array->offsets[index + 1];
    if (first < 0 || end < first || (uint64_t)end > array->shape[0])
        return tsm_fail(EPROTO, "the offsets of record %" PRIu64 " of '%s' lie outside its values",
                        index, array->name);
    *data = (const char *)array->data + (uint64_t)first * tsm_array_row_bytes(array);
    *rows = (uint64_t)(end - first);
    return 0;
}
