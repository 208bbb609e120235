/* The datasets that a server has open, for requests that name a range of one. */
#pragma once

#include "data/dataset/dataset.h"

struct tsm_cached_dataset {
    struct tsm_cached_dataset *next;
    struct tenshm_dataset *dataset;
    unsigned users; /* The requests that are reading it. Each decrements this when it ends. */
};

enum { TSM_DATASET_CACHE_BUCKETS = 64 };

/* A hash table by dataset id. All zeros is an empty cache. */
struct tsm_dataset_cache {
    struct tsm_cached_dataset *buckets[TSM_DATASET_CACHE_BUCKETS];
    size_t count;
};

/* Find or open the dataset `name`, whose id must be `id`, and count one more user of it. */
int tsm_dataset_cache_acquire(struct tsm_dataset_cache *cache, const char *name, uint64_t id,
                              struct tsm_cached_dataset **out);

/* Close the idle datasets that no other process has any more. Call it at each tick. */
void tsm_dataset_cache_evict_unwanted(struct tsm_dataset_cache *cache);

/* Close every dataset that no request is reading. */
void tsm_dataset_cache_evict_idle(struct tsm_dataset_cache *cache);
