/* The top level of a load: it turns source files into a dataset, or into a version of weights. */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>

#include "formats/catalog.h"
#include "formats/formats.h"

struct load_job {
    const char *name;
    const struct tenshm_source *sources;
    size_t count;
    struct tenshm_load_options options;
    bool joins_shards; /* Weights have no rows, so files with the same arrays are no shards. */
    struct tsm_progress_counter counter;
    struct tsm_catalog catalog;
    struct tenshm_dataset *dataset;
};

TSM_DEFINE_CLEANUP(struct tenshm_dataset, tenshm_dataset_close)

static void release_load(struct load_job *load)
{
    tsm_catalog_free(&load->catalog);
    tenshm_dataset_close(load->dataset);
}

static int scan_sources(void *context)
{
    struct load_job *load = context;
    if (load->count == 0)
        return tsm_fail(EINVAL, "there is nothing to load; give a source");
    load->catalog.counter = &load->counter;
    for (size_t i = 0; i < load->count; i++)
        TSM_TRY(tsm_catalog_scan(&load->catalog, &load->sources[i]));
    return 0;
}

static int check_names(const struct tsm_catalog *catalog)
{
    size_t unnamed = 0;
    for (size_t i = 0; i < catalog->arrays.count; i++)
        unnamed += strcmp(catalog->arrays.items[i].name, TSM_DEFAULT_ARRAY_NAME) == 0;
    if (unnamed > 1)
        return tsm_fail(EINVAL, "two arrays are called \"" TSM_DEFAULT_ARRAY_NAME
                                "\"; name each source, as in x=images.npy y=labels.npy");
    return 0;
}

static int note_left_out(struct tsm_catalog *catalog)
{
    enum { MAX_LISTED = 20 };
    const char *text = "";
    for (size_t i = 0; text && i < tsm_min(catalog->left_out.count, MAX_LISTED); i++)
        text =
            tsm_catalog_sprintf(catalog, "%s%s%s", text, i ? ", " : "", catalog->left_out.items[i]);
    char *note = text ? (char *)tsm_catalog_sprintf(
                            catalog, "left out %s%s: pickled Python objects can run code when read",
                            text, catalog->left_out.count > MAX_LISTED ? " and more" : "")
                      : NULL;
    if (!note)
        return -ENOMEM;
    /* Metadata must be UTF-8, and a path need not be. */
    json_auto_t *as_utf8 = json_string(note);
    for (char *c = note; !as_utf8 && *c; c++) {
        if (*c & 0x80)
            *c = '?';
    }
    return TSM_APPEND(&catalog->notes, (struct tenshm_note){TENSHM_LEFT_OUT, note});
}

/* Scan the sources, and make the options' metadata the files' notes followed by the caller's. */
static int list_arrays(void *context)
{
    struct load_job *load = context;
    struct tenshm_dataset_options *options = &load->options.dataset;
    TSM_TRY(scan_sources(load));
    TSM_TRY(load->joins_shards ? tsm_catalog_join(&load->catalog) : check_names(&load->catalog));
    if (load->catalog.left_out.count)
        TSM_TRY(note_left_out(&load->catalog));
    for (size_t i = 0; i < options->metadata_count; i++)
        TSM_TRY(TSM_APPEND(&load->catalog.notes, options->metadata[i]));
    options->metadata = load->catalog.notes.items;
    options->metadata_count = load->catalog.notes.count;
    return 0;
}

static int lock_if_asked(const struct load_job *load, struct tenshm_dataset *dataset)
{
    return load->options.must_lock ? tenshm_dataset_pin(dataset, TENSHM_PIN_RAM, TENSHM_HOST) : 0;
}

static int declare_and_fill(void *context)
{
    struct load_job *load = context;
    size_t count;
    TSM_TRY(list_arrays(load));
    TSM_TRY(tenshm_dataset_declare(load->name, load->catalog.arrays.items,
                                   load->catalog.arrays.count, &load->options.dataset,
                                   &load->dataset));
    TSM_TRY(lock_if_asked(load, load->dataset));
    return tsm_catalog_fill(&load->catalog, tenshm_dataset_arrays(load->dataset, &count),
                            load->dataset);
}

static int build_dataset(void *context, const char *name,
                         const struct tenshm_dataset_options *options, struct tenshm_dataset **out)
{
    TSM_CLEANUP(release_load) struct load_job load = *(const struct load_job *)context;
    load.name = name;
    load.options.dataset = *options;
    TSM_TRY(tsm_progress_run(&load.counter, &load.options.progress, declare_and_fill, &load));
    *out = TSM_TAKE(load.dataset);
    return 0;
}

/*
 * Compute the key by which a second load of the same files finds the first one's dataset. The key
 * leaves out the device and the lifetime, so that a script can use what the command loaded.
 */
static int make_key(const struct load_job *request, char key[static 17])
{
    TSM_CLEANUP(release_load) struct load_job load = *request;
    const struct tenshm_dataset_options *options = &load.options.dataset;
    load.catalog.key_only = true;
    load.catalog.key = 1 + (options->flags & (TENSHM_WRITABLE | TENSHM_PUBLIC));
    for (size_t i = 0; i < options->metadata_count; i++) {
        tsm_catalog_hash_text(&load.catalog, options->metadata[i].key);
        tsm_catalog_hash_text(&load.catalog, options->metadata[i].value);
    }
    TSM_TRY(tsm_progress_run(&load.counter, &load.options.progress, scan_sources, &load));
    snprintf(key, 17, "%016" PRIx64, load.catalog.key);
    return 0;
}

/* Another process may have loaded the same files with another device, lifetime or pinning. */
static int check_matches_request(const struct load_job *request, struct tenshm_dataset *dataset)
{
    const struct tenshm_dataset_options *options = &request->options.dataset;
    const char *name = tenshm_dataset_name(dataset);
    if (options->device != TENSHM_AUTO && options->device != tenshm_dataset_device(dataset))
        return tsm_fail(EEXIST, "'%s' is loaded already, on another device; ask to replace it",
                        name);
    struct tenshm_object object;
    if ((options->flags & TENSHM_KEEP) && tenshm_inspect(name, &object) == 0 && !object.kept)
        return tsm_fail(
            EEXIST, "'%s' is loaded already, but only while its program runs; ask to replace it",
            name);
    return lock_if_asked(request, dataset);
}

int tsm_load_dataset(const char *name, const struct tenshm_source *sources, size_t count,
                     const struct tenshm_load_options *options, double timeout,
                     struct tenshm_dataset **out)
{
    struct load_job request = {name, sources, count, .joins_shards = true};
    if (options)
        request.options = *options;
    char key[17] = "";
    if (name)
        TSM_TRY(make_key(&request, key));
    TSM_CLEANUP(tenshm_dataset_close_pointer) struct tenshm_dataset *dataset = NULL;
    TSM_TRY(tenshm_dataset_once(name, key, build_dataset, &request, &request.options.dataset,
                                timeout, &dataset));
    TSM_TRY(check_matches_request(&request, dataset));
    *out = TSM_TAKE(dataset);
    return 0;
}

int tsm_source_files(const struct tenshm_source *source, tenshm_file_fn on_file, void *context)
{
    struct tsm_progress_counter counter = {0};
    TSM_CLEANUP(tsm_catalog_free)
    struct tsm_catalog catalog = {&counter, .key_only = true, .on_file = on_file,
                                  .on_file_context = context};
    return tsm_catalog_scan(&catalog, source);
}

struct version_load {
    struct load_job *load;
    struct tenshm_dataset *dataset;
};

static int read_version(void *context)
{
    const struct version_load *version = context;
    struct tsm_catalog *catalog = &version->load->catalog;
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(version->dataset, &count);
    /* A version's arrays are in the order of the first version, which may not be this file's. */
    for (size_t i = 0; i < catalog->ranges.count; i++) {
        size_t *index = &catalog->ranges.items[i].array;
        *index =
            (size_t)(tenshm_dataset_array(version->dataset, catalog->arrays.items[*index].name) -
                     arrays);
    }
    return tsm_catalog_fill(catalog, arrays, version->dataset);
}

static int fill_version(void *context, struct tenshm_dataset *dataset)
{
    struct load_job *load = context;
    return tsm_progress_run(&load->counter, &load->options.progress, read_version,
                            &(struct version_load){load, dataset});
}

int tsm_load_weights(const char *name, const struct tenshm_source *sources, size_t count,
                     const struct tenshm_load_options *options, __typeof__(tsm_weights_put) *put,
                     struct tenshm_weights **out)
{
    TSM_CLEANUP(release_load) struct load_job load = {name, sources, count};
    if (options)
        load.options = *options;
    TSM_TRY(tsm_progress_run(&load.counter, &load.options.progress, list_arrays, &load));
    return put(name, load.catalog.arrays.items, load.catalog.arrays.count, &load.options.dataset,
               &(struct tsm_filler){fill_version, &load}, out);
}
