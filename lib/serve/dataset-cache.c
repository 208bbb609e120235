#include "serve/dataset-cache.h"

#include "core/error.h"
#include "core/os/file-lock.h"

/* Each takes a descriptor, of which a process often has only 1,024. */
enum { MAX_IDLE_SOURCES = 256 };

static void close_where(struct tsm_sources *sources,
                        bool (*is_spent)(const struct tsm_source *source))
{
    for (size_t bucket = 0; bucket < TSM_SOURCE_BUCKETS; bucket++) {
        for (struct tsm_source **link = &sources->buckets[bucket], *source; (source = *link);) {
            if (source->users > 0 || !is_spent(source)) {
                link = &source->next;
                continue;
            }
            *link = source->next;
            tsm_dataset_close_after(source->dataset, TSM_NO_GPU_WORK);
            free(source);
            sources->count--;
        }
    }
}

/* Clients that hold a dataset go on with it, even if its name has been removed. */
static bool is_unwanted(const struct tsm_source *source)
{
    const struct tsm_segment *segment = &source->dataset->segment;
    return !tsm_is_held(segment->fd) && !tsm_segment_outlives_handle(segment);
}

static bool always(const struct tsm_source *source)
{
    (void)source;
    return true;
}

void tsm_sources_tidy(struct tsm_sources *sources)
{
    close_where(sources, is_unwanted);
}

void tsm_sources_close(struct tsm_sources *sources)
{
    close_where(sources, always);
}

static int open_source(const char *name, uint64_t id, struct tsm_source **out)
{
    TSM_AUTO_DATASET struct tenshm_dataset *dataset = NULL;
    int code = tenshm_dataset_open_on_host(name, 0, &dataset);
    if (code == -ENOENT || (code == 0 && tenshm_dataset_id(dataset) != id))
        return tsm_fail(ESTALE,
                        "the server cannot open the dataset '%s', which is unpublished, removed "
                        "or replaced; send its rows by value",
                        name);
    TSM_TRY(code);
    tsm_segment_drop_hold(&dataset->segment); /* Its name must not outlast its users. */
    if (!(*out = calloc(1, sizeof(**out))))
        return tsm_fail_memory();
    (*out)->dataset = TSM_TAKE(dataset);
    return 0;
}

int tsm_sources_use(struct tsm_sources *sources, const char *name, uint64_t id,
                    struct tsm_source **out)
{
    struct tsm_source **bucket = &sources->buckets[(id >> 32) % TSM_SOURCE_BUCKETS];
    struct tsm_source *source = *bucket;
    while (source && tenshm_dataset_id(source->dataset) != id)
        source = source->next;
    if (!source) {
        if (sources->count >= MAX_IDLE_SOURCES)
            tsm_sources_close(sources);
        TSM_TRY(open_source(name, id, &source));
        source->next = *bucket;
        *bucket = source;
        sources->count++;
    }
    source->users++;
    *out = source;
    return 0;
}
