/* Allocating the regions of a server's segment that hold its clients' requests and answers. */
#pragma once

#include "serve/wire.h"

struct tsm_region_allocator {
    struct tsm_segment *segment;
    int device;   /* The engine's device. If it is a GPU, regions are registered with CUDA. */
    uint64_t end; /* The end of the last region. No offset is used twice. */
};

/* The server's mapping of a region. All zeros means that there is no region. */
struct tsm_served_region {
    struct tsm_region mapping;
    char *for_engine; /* The same memory, as the engine's device addresses it. */
};

/* Replace a region with a new one of at least `need` bytes. On failure, the old one stays. */
int tsm_served_region_replace(struct tsm_region_allocator *allocator,
                              struct tsm_served_region *region, uint64_t need);

/* Unmap a region, and give its pages back to the system. */
void tsm_served_region_free(const struct tsm_region_allocator *allocator,
                            struct tsm_served_region *region);

/* Unmap a region but keep its pages, which its client may still be reading. */
void tsm_served_region_unmap(const struct tsm_region_allocator *allocator,
                             struct tsm_served_region *region);
