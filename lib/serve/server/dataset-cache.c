#include "serve/server/dataset-cache.h"

#include "core/error.h"
#include "core/os/file-lock.h"

/* Each open dataset takes a descriptor, and a process often has only 1,024 of those. */
enum { MAX_IDLE_DATASETS = 256 };

static void evict_where(struct tsm_dataset_cache *cache,
                        bool (*should_evict)(const struct tsm_cached_dataset *entry))
{
    for (size_t bucket = 0; bucket < TSM_DATASET_CACHE_BUCKETS; bucket++) {
        for (struct tsm_cached_dataset **link = &cache->buckets[bucket], *entry; (entry = *link);) {
            if (entry->users > 0 || !should_evict(entry)) {
                link = &entry->next;
                continue;
            }
            *link = entry->next;
            tsm_dataset_close_after(entry->dataset, TSM_NO_GPU_WORK);
            free(entry);
            cache->count--;
        }
    }
}

/* A client that holds a dataset may go on using it, even after its name has been removed. */
static bool is_unwanted(const struct tsm_cached_dataset *entry)
{
    const struct tsm_segment *segment = &entry->dataset->segment;
    return !tsm_is_held(segment->fd) && !tsm_segment_outlives_handle(segment);
}

static bool always(const struct tsm_cached_dataset *entry)
{
    (void)entry;
    return true;
}

void tsm_dataset_cache_evict_unwanted(struct tsm_dataset_cache *cache)
{
    evict_where(cache, is_unwanted);
}

void tsm_dataset_cache_evict_idle(struct tsm_dataset_cache *cache)
{
    evict_where(cache, always);
}

static int open_entry(const char *name, uint64_t id, struct tsm_cached_dataset **out)
{
    TSM_AUTO_DATASET struct tenshm_dataset *dataset = NULL;
    int code = tenshm_dataset_open_on_host(name, 0, &dataset);
    if (code == -ENOENT || (code == 0 && tenshm_dataset_id(dataset) != id))
        return tsm_fail(ESTALE,
                        "the server cannot open the dataset '%s', which is unpublished, removed "
                        "or replaced; send its rows by value",
                        name);
    TSM_TRY(code);
    /* The cache must not keep the dataset's name alive after its real users have gone. */
    tsm_segment_drop_hold(&dataset->segment);
    if (!(*out = calloc(1, sizeof(**out))))
        return tsm_fail_memory();
    (*out)->dataset = TSM_TAKE(dataset);
    return 0;
}

int tsm_dataset_cache_acquire(struct tsm_dataset_cache *cache, const char *name, uint64_t id,
                              struct tsm_cached_dataset **out)
{
    struct tsm_cached_dataset **bucket = &cache->buckets[(id >> 32) % TSM_DATASET_CACHE_BUCKETS];
    struct tsm_cached_dataset *entry = *bucket;
    while (entry && tenshm_dataset_id(entry->dataset) != id)
        entry = entry->next;
    if (!entry) {
        if (cache->count >= MAX_IDLE_DATASETS)
            tsm_dataset_cache_evict_idle(cache);
        TSM_TRY(open_entry(name, id, &entry));
        entry->next = *bucket;
        *bucket = entry;
        cache->count++;
    }
    entry->users++;
    *out = entry;
    return 0;
}
