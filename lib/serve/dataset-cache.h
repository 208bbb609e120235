/* The datasets that a server has open, for requests that name a range of one. */
#pragma once

#include "data/dataset/dataset.h"

struct tsm_source {
    struct tsm_source *next;
    struct tenshm_dataset *dataset;
    unsigned users; /* Requests that are reading it. */
};

enum { TSM_SOURCE_BUCKETS = 64 };

/* All zeros is an empty set. */
struct tsm_sources {
    struct tsm_source *buckets[TSM_SOURCE_BUCKETS];
    size_t count;
};

/* Find or open the dataset `name`, whose id must be `id`, and count one more user of it. */
int tsm_sources_use(struct tsm_sources *sources, const char *name, uint64_t id,
                    struct tsm_source **out);

/* Call it at each tick. Unmaps the datasets that nobody else has any more. */
void tsm_sources_tidy(struct tsm_sources *sources);

void tsm_sources_close(struct tsm_sources *sources);
