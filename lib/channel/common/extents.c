#include "channel/common/extents.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "core/fault.h"

#define SMALLEST_SLAB ((uint64_t)64 << 10)

/*
 * Narrow extents share windows on the file, so that meeting a new size costs no mapping. Windows
 * overlap, so an extent lies wholly in the one that it starts in. A wide one is mapped by itself,
 * and starts on a huge page.
 */
#define WINDOW (32 * TSM_MIB)
#define WIDE_EXTENT (4 * TSM_MIB)

struct tsm_extent_mapping {
    void *address;
    uint64_t offset, size;
    struct tsm_extent_mapping *next;
};

int tsm_extent_place(struct tsm_channel_file *file, _Atomic uint64_t *offset, uint64_t size)
{
    if (LOAD(*offset, acquire))
        return 0;
    size = tsm_round_up(size, tsm_page_size());
    uint64_t alignment = size < WIDE_EXTENT ? tsm_page_size() : TSM_HUGE_PAGE;
    uint64_t start = tsm_round_up(
        FETCH(add, *file->end, size + alignment - tsm_page_size(), relaxed), alignment);
    /* Lengthens the file. Unlike ftruncate(), it cannot undo a longer one by another process. */
    uint64_t last_page = start + size - tsm_page_size();
    TSM_TRY(tsm_segment_reserve(&file->segment, last_page, tsm_page_size()));
    tsm_segment_release(&file->segment, last_page, tsm_page_size());
    tsm_fault_point("extent-unplaced");
    /* Pairs with the acquires here and in tsm_extent_map(): the file is long enough. */
    CAS(*offset, 0, start, release);
    return 0;
}

/* It may reach past the end of the file, which is harmless while nothing touches it there. */
static int map_window(const struct tsm_segment *segment, struct tsm_extent_mapping *window)
{
    window->offset -= window->offset % WINDOW;
    window->size = WINDOW + WIDE_EXTENT;
    window->address = mmap(NULL, window->size, PROT_READ | PROT_WRITE, MAP_SHARED, segment->fd,
                           (off_t)window->offset);
    return window->address == MAP_FAILED ? tsm_fail_errno("cannot map '%s'", segment->name.text)
                                         : 0;
}

static int add_mapping(struct tsm_channel_file *file, uint64_t offset, uint64_t size)
{
    TSM_AUTO_FREE struct tsm_extent_mapping *mapping = malloc(sizeof(*mapping));
    if (!mapping)
        return tsm_fail_memory();
    *mapping = (struct tsm_extent_mapping){.offset = offset, .size = size, .next = file->mappings};
    TSM_TRY(size < WIDE_EXTENT
                ? map_window(&file->segment, mapping)
                : tsm_segment_map(&file->segment, offset, size, true, &mapping->address));
    file->mappings = TSM_TAKE(mapping);
    return 0;
}

/* In the newest mapping that has all of it. */
static char *find_mapped(const struct tsm_channel_file *file, uint64_t offset, uint64_t size)
{
    for (const struct tsm_extent_mapping *at = file->mappings; at; at = at->next)
        if (offset >= at->offset && offset + size <= at->offset + at->size)
            return (char *)at->address + (offset - at->offset);
    return NULL;
}

static bool is_in_file(const struct tsm_channel_file *file, uint64_t offset, uint64_t size)
{
    struct stat status;
    return offset && offset % tsm_page_size() == 0 && fstat(file->segment.fd, &status) == 0 &&
           offset <= (uint64_t)status.st_size && size <= (uint64_t)status.st_size - offset;
}

static int map_locked(struct tsm_channel_file *file, uint64_t offset, uint64_t size,
                      _Atomic(char *) *address)
{
    if (LOAD(*address, relaxed))
        return 0;
    if (!is_in_file(file, offset, size))
        return tsm_segment_damaged(&file->segment);
    if (size >= WIDE_EXTENT || !find_mapped(file, offset, size))
        TSM_TRY(add_mapping(file, offset, size));
    STORE(*address, find_mapped(file, offset, size), release); /* For our other threads. */
    return 0;
}

int tsm_extent_map(struct tsm_channel_file *file, _Atomic uint64_t *offset, uint64_t size,
                   _Atomic(char *) *address)
{
    tsm_fork_lock();
    int result = map_locked(file, LOAD(*offset, acquire), size, address);
    tsm_fork_unlock();
    return result;
}

void tsm_channel_file_close(struct tsm_channel_file *file)
{
    while (file->mappings) {
        struct tsm_extent_mapping *mapping = file->mappings;
        file->mappings = mapping->next;
        munmap(mapping->address, mapping->size);
        free(mapping);
    }
    tsm_segment_close(&file->segment);
}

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
    if (bytes >= TSM_HUGE_PAGE) /* Up to the end of one, which the kernel can then give whole. */
        bytes = tsm_round_up(start + array->stride, TSM_HUGE_PAGE) - start;
    bytes = tsm_min(bytes, left_in_slab * array->stride);
    uint64_t added = bytes / array->stride;
    TSM_TRY(tsm_slab_array_reserve(array, count, 0, bytes));
    tsm_fault_point("slab-reserved");
    CAS(array->shared->count, count, count + (uint32_t)tsm_max(added, 1), release);
    return 0;
}
