#include "serve/regions.h"

#include "core/error.h"
#include "data/gpu/gpu.h"

/* This holds the specs of any call, a range request, or an error message. */
enum { SMALLEST_REGION = 8192 };
_Static_assert(SMALLEST_REGION >= sizeof(struct tsm_range_request), "a range fits any region");

void tsm_served_region_unmap(const struct tsm_region_allocator *allocator,
                             struct tsm_served_region *region)
{
    TSM_GPU_SCOPE(gpu);
    if (region->for_engine && allocator->device != TENSHM_HOST &&
        tsm_gpu_reenter(&gpu, allocator->device))
        gpu.cuda->unpin(region->mapping.base);
    tsm_region_unmap(&region->mapping);
    region->for_engine = NULL;
}

void tsm_served_region_free(const struct tsm_region_allocator *allocator,
                            struct tsm_served_region *region)
{
    struct tsm_region_bounds bounds = region->mapping.bounds;
    tsm_served_region_unmap(allocator, region);
    if (bounds.size > 0)
        tsm_segment_release(allocator->segment, bounds.offset, bounds.size);
}

static int map_region(const struct tsm_region_allocator *allocator,
                      struct tsm_served_region *region)
{
    struct tsm_region_bounds bounds = region->mapping.bounds;
    TSM_TRY(tsm_segment_reserve(allocator->segment, bounds.offset, bounds.size));
    TSM_TRY(tsm_segment_map(allocator->segment, bounds.offset, bounds.size, true,
                            (void **)&region->mapping.base));
    if (allocator->device == TENSHM_HOST) {
        region->for_engine = region->mapping.base;
        return 0;
    }
    TSM_GPU_SCOPE(gpu);
    TSM_TRY(tsm_gpu_enter(&gpu, allocator->device));
    return gpu.cuda->pin(region->mapping.base, bounds.size, true, (void **)&region->for_engine);
}

int tsm_served_region_replace(struct tsm_region_allocator *allocator,
                              struct tsm_served_region *region, uint64_t need)
{
    if (need >= (uint64_t)1 << 56)
        return tsm_fail(EINVAL, "the call's shapes are impossibly large");
    /* An eighth is added, so that slowly growing requests do not need a new region each time. */
    uint64_t step = need > TSM_HUGE_PAGE ? TSM_HUGE_PAGE : tsm_page_size();
    struct tsm_served_region fresh = {
        .mapping.bounds = {.offset = tsm_round_up(allocator->end, step),
                           .size = tsm_round_up(tsm_max(need + need / 8, SMALLEST_REGION), step)}};
    int code = map_region(allocator, &fresh);
    if (code < 0) {
        tsm_served_region_free(allocator, &fresh);
        return code;
    }
    allocator->end = fresh.mapping.bounds.offset + fresh.mapping.bounds.size;
    tsm_served_region_free(allocator, region);
    *region = fresh;
    return 0;
}
