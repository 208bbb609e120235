#include "channel/common/extents.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "core/fault.h"

/*
 * Small extents are reached through shared windows on the file, so that a new size class seldom
 * costs another mapping. Windows overlap, so an extent lies wholly in the one that it starts in. A
 * wide extent is mapped by itself, and starts on a huge page.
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

/* The range's address in the newest mapping that covers all of it, or NULL. */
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
