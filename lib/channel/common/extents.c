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
#define WIDE (4 * TSM_MIB)

struct tsm_mapping {
    void *address;
    uint64_t offset, size;
    struct tsm_mapping *next;
};

int tsm_extent_place(struct tsm_space *space, _Atomic uint64_t *offset, uint64_t size)
{
    if (LOAD(*offset, acquire))
        return 0;
    size = tsm_round_up(size, tsm_page_size());
    uint64_t alignment = size < WIDE ? tsm_page_size() : TSM_HUGE_PAGE;
    uint64_t start = tsm_round_up(
        FETCH(add, *space->end, size + alignment - tsm_page_size(), relaxed), alignment);
    /* Lengthens the file. Unlike ftruncate(), it cannot undo a longer one by another process. */
    uint64_t last_page = start + size - tsm_page_size();
    TSM_TRY(tsm_segment_reserve(&space->segment, last_page, tsm_page_size()));
    tsm_segment_release(&space->segment, last_page, tsm_page_size());
    tsm_fault_point("extent-unplaced");
    /* Pairs with the acquires here and in tsm_extent_map(): the file is long enough. */
    CAS(*offset, 0, start, release);
    return 0;
}

/* It may reach past the end of the file, which is harmless while nothing touches it there. */
static int map_window(const struct tsm_segment *segment, struct tsm_mapping *window)
{
    window->offset -= window->offset % WINDOW;
    window->size = WINDOW + WIDE;
    window->address = mmap(NULL, window->size, PROT_READ | PROT_WRITE, MAP_SHARED, segment->fd,
                           (off_t)window->offset);
    return window->address == MAP_FAILED ? tsm_fail_errno("cannot map '%s'", segment->name.text)
                                         : 0;
}

static int add_mapping(struct tsm_space *space, uint64_t offset, uint64_t size)
{
    TSM_AUTO_FREE struct tsm_mapping *mapping = malloc(sizeof(*mapping));
    if (!mapping)
        return tsm_fail_memory();
    *mapping = (struct tsm_mapping){.offset = offset, .size = size, .next = space->mappings};
    TSM_TRY(size < WIDE ? map_window(&space->segment, mapping)
                        : tsm_segment_map(&space->segment, offset, size, true, &mapping->address));
    space->mappings = TSM_TAKE(mapping);
    return 0;
}

/* In the newest mapping that has all of it. */
static char *find_mapped(const struct tsm_space *space, uint64_t offset, uint64_t size)
{
    for (const struct tsm_mapping *at = space->mappings; at; at = at->next)
        if (offset >= at->offset && offset + size <= at->offset + at->size)
            return (char *)at->address + (offset - at->offset);
    return NULL;
}

static bool is_in_file(const struct tsm_space *space, uint64_t offset, uint64_t size)
{
    struct stat file;
    return offset && offset % tsm_page_size() == 0 && fstat(space->segment.fd, &file) == 0 &&
           offset <= (uint64_t)file.st_size && size <= (uint64_t)file.st_size - offset;
}

static int map_locked(struct tsm_space *space, uint64_t offset, uint64_t size,
                      _Atomic(char *) *address)
{
    if (LOAD(*address, relaxed))
        return 0;
    if (!is_in_file(space, offset, size))
        return tsm_segment_damaged(&space->segment);
    if (size >= WIDE || !find_mapped(space, offset, size))
        TSM_TRY(add_mapping(space, offset, size));
    STORE(*address, find_mapped(space, offset, size), release); /* For our other threads. */
    return 0;
}

int tsm_extent_map(struct tsm_space *space, _Atomic uint64_t *offset, uint64_t size,
                   _Atomic(char *) *address)
{
    tsm_fork_lock();
    int result = map_locked(space, LOAD(*offset, acquire), size, address);
    tsm_fork_unlock();
    return result;
}

void tsm_space_close(struct tsm_space *space)
{
    while (space->mappings) {
        struct tsm_mapping *mapping = space->mappings;
        space->mappings = mapping->next;
        munmap(mapping->address, mapping->size);
        free(mapping);
    }
    tsm_segment_close(&space->segment);
}

void tsm_shelf_attach(struct tsm_shelf *shelf, struct tsm_space *space,
                      struct tsm_shared_shelf *shared, uint64_t stride)
{
    shelf->space = space;
    shelf->shared = shared;
    shelf->stride = stride;
    shelf->first = 1U << tsm_log2(tsm_max(SMALLEST_SLAB / stride, 1));
}

char *tsm_shelf_map(struct tsm_shelf *shelf, unsigned slab)
{
    int result = tsm_extent_map(shelf->space, &shelf->shared->slabs[slab], shelf->stride << slab,
                                &shelf->slabs[slab]);
    errno = -result;
    return LOAD(shelf->slabs[slab], acquire);
}

uint64_t tsm_shelf_offset(const struct tsm_shelf *shelf, uint32_t index)
{
    uint32_t place = index + shelf->first;
    unsigned slab = tsm_log2(place);
    return LOAD(shelf->shared->slabs[slab], acquire) + (place - (1U << slab)) * shelf->stride;
}

int tsm_shelf_reserve(struct tsm_shelf *shelf, uint32_t index, uint64_t from, uint64_t to)
{
    unsigned slab = tsm_log2(index + shelf->first);
    TSM_TRY(tsm_extent_place(shelf->space, &shelf->shared->slabs[slab], shelf->stride << slab));
    return tsm_segment_reserve(&shelf->space->segment, tsm_shelf_offset(shelf, index) + from,
                               to - from);
}

int tsm_shelf_grow(struct tsm_shelf *shelf, uint32_t count, uint64_t bytes)
{
    if (count >= TSM_SHELF_LIMIT)
        return tsm_fail(ENOSPC, "'%s' has reached its limit of %u items of one size; remove some",
                        shelf->space->segment.name.text, TSM_SHELF_LIMIT);
    uint32_t place = count + shelf->first;
    uint64_t room = tsm_min((2U << tsm_log2(place)) - place, TSM_SHELF_LIMIT - count);
    uint64_t start = (place - (1U << tsm_log2(place))) * shelf->stride;
    if (bytes >= TSM_HUGE_PAGE) /* Up to the end of one, which the kernel can then give whole. */
        bytes = tsm_round_up(start + shelf->stride, TSM_HUGE_PAGE) - start;
    bytes = tsm_min(bytes, room * shelf->stride);
    uint64_t added = bytes / shelf->stride;
    TSM_TRY(tsm_shelf_reserve(shelf, count, 0, bytes));
    tsm_fault_point("shelf-reserved");
    CAS(shelf->shared->count, count, count + (uint32_t)tsm_max(added, 1), release);
    return 0;
}
