#include "channel/common/slab-array.h"

#include "core/fault.h"

#define SMALLEST_SLAB ((uint64_t)64 << 10)

void tsm_slab_array_attach(struct tsm_slab_array *array, struct tsm_channel_file *file,
                           struct tsm_shared_slab_array *shared, uint64_t stride)
{
    array->file = file;
    array->shared = shared;
    array->stride = stride;
    array->first_slab_length = 1U << tsm_log2(tsm_max(SMALLEST_SLAB / stride, 1));
}

char *tsm_slab_array_map(struct tsm_slab_array *array, unsigned slab)
{
    int result = tsm_extent_map(array->file, &array->shared->slabs[slab], array->stride << slab,
                                &array->slabs[slab]);
    errno = -result;
    return LOAD(array->slabs[slab], acquire);
}

uint64_t tsm_slab_array_offset(const struct tsm_slab_array *array, uint32_t index)
{
    uint32_t position = index + array->first_slab_length;
    unsigned slab = tsm_log2(position);
    return LOAD(array->shared->slabs[slab], acquire) + (position - (1U << slab)) * array->stride;
}

int tsm_slab_array_reserve(struct tsm_slab_array *array, uint32_t index, uint64_t from, uint64_t to)
{
    unsigned slab = tsm_log2(index + array->first_slab_length);
    TSM_TRY(tsm_extent_place(array->file, &array->shared->slabs[slab], array->stride << slab));
    return tsm_segment_reserve(&array->file->segment, tsm_slab_array_offset(array, index) + from,
                               to - from);
}

int tsm_slab_array_grow(struct tsm_slab_array *array, uint32_t count, uint64_t bytes)
{
    if (count >= TSM_SLAB_ARRAY_LIMIT)
        return tsm_fail(ENOSPC, "'%s' has reached its limit of %u items of one size; remove some",
                        array->file->segment.name.text, TSM_SLAB_ARRAY_LIMIT);
    uint32_t position = count + array->first_slab_length;
    uint64_t left_in_slab =
        tsm_min((2U << tsm_log2(position)) - position, TSM_SLAB_ARRAY_LIMIT - count);
    uint64_t start = (position - (1U << tsm_log2(position))) * array->stride;
    /* End on a huge page's boundary, so that the kernel can supply a whole one. */
    if (bytes >= TSM_HUGE_PAGE)
        bytes = tsm_round_up(start + array->stride, TSM_HUGE_PAGE) - start;
    bytes = tsm_min(bytes, left_in_slab * array->stride);
    uint64_t added = bytes / array->stride;
    TSM_TRY(tsm_slab_array_reserve(array, count, 0, bytes));
    tsm_fault_point("slab-reserved");
    CAS(array->shared->count, count, count + (uint32_t)tsm_max(added, 1), release);
    return 0;
}
