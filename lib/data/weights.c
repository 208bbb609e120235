/*
 * Weights: arrays that can be published again and again under one name.
 *
 * The named segment is only a header, whose word `current` says which version is current. Each
 * version is a dataset in a hidden file, a part of that segment. A publisher links a finished part,
 * swaps its number into `current`, and unlinks the part that it displaced. The kernel frees that
 * one when its last reader has closed it. So no publisher takes a lock or counts readers.
 */
#include "data/weights.h"

#include <sys/mman.h>

#include "core/error.h"
#include "core/fault.h"
#include "core/os/wait.h"
#include "core/reserved.h"
#include "data/dataset/dataset.h"

enum { LAYOUT = 1 };

struct tenshm_weights {
    struct tsm_segment segment;
    struct tsm_header *header;
    struct tenshm_dataset *dataset;
    uint64_t version;
};

TSM_DEFINE_CLEANUP(struct tenshm_weights, tenshm_weights_close)
#define AUTO_WEIGHTS TSM_CLEANUP(tenshm_weights_close_pointer)

static uint64_t load_current(const struct tenshm_weights *weights)
{
    /* Pairs with the release in make_current(); that version's part is then linked. */
    return atomic_load_explicit(&weights->header->current, memory_order_acquire);
}

static void name_part(const struct tenshm_weights *weights, uint64_t word, struct tsm_name *out)
{
    tsm_name_of_part(&weights->segment.name, weights->segment.link_number, word & TSM_PART_MASK,
                     out);
}

static int prefix_error(const struct tenshm_weights *weights, int code)
{
    return tsm_fail(-code, "weights '%s': %s", weights->segment.name.text, tenshm_error());
}

static int attach_current(const struct tenshm_weights *weights, struct tenshm_dataset **out,
                          uint64_t *version)
{
    for (uint64_t current = load_current(weights);;) {
        struct tsm_name name;
        name_part(weights, current, &name);
        int code = tsm_dataset_attach(&name, 0, out);
        *version = current >> TSM_PART_BITS;
        if (code == 0)
            return 0;
        /*
         * If the version was displaced meanwhile, its name was free for anything to take, so the
         * error means nothing. Try the new version.
         */
        uint64_t missed = current;
        if ((current = load_current(weights)) != missed)
            continue;
        if (code != -ENOENT)
            return code;
        return tsm_fail(ENOENT, "the current version's file was deleted from " TSM_SHM_DIR
                                ", perhaps by systemd's RemoveIPC; publish again");
    }
}

/*
 * Returns the new version's number. It never waits: of two publishers, the later one wins. The
 * exchange's release pairs with the acquire in load_current().
 */
static uint64_t make_current(struct tenshm_weights *weights, uint64_t part)
{
    uint64_t old = load_current(weights), version;
    do
        version = (old >> TSM_PART_BITS) + 1;
    while (!atomic_compare_exchange_weak_explicit(&weights->header->current, &old,
                                                  version << TSM_PART_BITS | part,
                                                  memory_order_acq_rel, memory_order_acquire));
    tsm_fault_point("weights.current");
    struct tsm_name displaced;
    name_part(weights, old, &displaced);
    if (old != 0)
        unlink(displaced.path);
    return version;
}

static uint64_t take_part(struct tenshm_weights *weights, struct tsm_name *name)
{
    /* Relaxed: the number only has to differ from those of the parts that exist now. */
    uint64_t part =
        atomic_fetch_add_explicit(&weights->header->last_member_id, 1, memory_order_relaxed);
    name_part(weights, part, name);
    return part & TSM_PART_MASK;
}

/*
 * Link the version, skipping part numbers whose names are taken: by another user, or by an old part
 * from before the numbers wrapped around.
 */
static int link_version(struct tenshm_weights *weights, struct tenshm_dataset *version,
                        uint64_t *part)
{
    int code;
    while ((code = tenshm_dataset_publish(version)) == -EEXIST)
        *part = take_part(weights, &version->segment.name);
    return code;
}

/* Build and link a version, without making it current. We hold it, so no reaper removes it. */
static int prepare_version(struct tenshm_weights *weights, struct tsm_dataset_spec spec,
                           const struct tsm_filler *filler, uint64_t *part,
                           struct tenshm_dataset **out)
{
    struct tsm_name name;
    *part = take_part(weights, &name);
    spec.name = &name;
    spec.is_version = true;
    spec.options.flags = 0;
    TSM_AUTO_DATASET struct tenshm_dataset *version = NULL;
    TSM_TRY(tsm_dataset_declare(&spec, &version));
    if (filler)
        TSM_TRY(filler->fill(filler->context, version));
    else if (version->has_unfilled_arrays)
        return tsm_fail(EINVAL, "an array has no data; give every array's");
    /* A handle that only publishes never needs the GPU's memory mapped again. */
    tsm_vram_unmap(&version->vram, filler ? TSM_ALL_GPU_WORK : TSM_NO_GPU_WORK);
    tsm_dataset_set_pointers(version);
    TSM_TRY(link_version(weights, version, part));
    version->writable = false;
    tsm_fault_point("weights.linked");
    *out = TSM_TAKE(version);
    return 0;
}

/*
 * The caller closes `*out` on failure too. If only the last step failed, which gives the weights
 * their name, `*out` has its first version, which tsm_weights_put() reuses.
 */
static int create(const char *name, struct tsm_dataset_spec spec, const struct tsm_filler *filler,
                  struct tenshm_weights **out)
{
    struct tsm_name parsed;
    TSM_TRY(tsm_name_new(name, &parsed));
    struct tenshm_weights *weights = *out = calloc(1, sizeof(*weights));
    if (!weights)
        return tsm_fail_memory();
    TSM_TRY(tsm_segment_create_mapped(&weights->segment, &parsed, spec.options.flags,
                                      TENSHM_WEIGHTS, LAYOUT, sizeof(*weights->header),
                                      (void **)&weights->header));
    TSM_TRY(tsm_segment_add_lifetime_link(&weights->segment));
    uint64_t part;
    int code = prepare_version(weights, spec, filler, &part, &weights->dataset);
    if (code < 0)
        return prefix_error(weights, code);
    weights->version = make_current(weights, part);
    return tsm_segment_publish(&weights->segment, spec.options.flags);
}

int tenshm_weights_create(const char *name, const struct tenshm_array *arrays, size_t count,
                          const struct tenshm_dataset_options *options, struct tenshm_weights **out)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_dataset_options, options));
    AUTO_WEIGHTS struct tenshm_weights *weights = NULL;
    TSM_TRY(create(name, tsm_dataset_spec_of(arrays, count, options), NULL, &weights));
    *out = TSM_TAKE(weights);
    return 0;
}

int tenshm_weights_open(const char *name, double timeout, struct tenshm_weights **out)
{
    struct tsm_name parsed;
    TSM_TRY(tsm_name_parse(name, &parsed));
    AUTO_WEIGHTS struct tenshm_weights *weights = calloc(1, sizeof(*weights));
    if (!weights)
        return tsm_fail_memory();
    struct tsm_segment *segment = &weights->segment;
    TSM_TRY(tsm_segment_open(segment, &parsed, TENSHM_WEIGHTS, LAYOUT, tsm_deadline(timeout)));
    TSM_TRY(tsm_segment_map(segment, 0, sizeof(*weights->header), true, (void **)&weights->header));
    int code = attach_current(weights, &weights->dataset, &weights->version);
    if (code < 0)
        return prefix_error(weights, code);
    *out = TSM_TAKE(weights);
    return 0;
}

void tenshm_weights_close(struct tenshm_weights *weights)
{
    if (!weights)
        return;
    tenshm_dataset_close(weights->dataset);
    if (weights->header)
        munmap(weights->header, sizeof(*weights->header));
    tsm_segment_close(&weights->segment);
    free(weights);
}

/* Put `arrays` into the order of the first version, which they must match. */
static int match_arrays(const struct tsm_layout *layout, const struct tenshm_array *arrays,
                        size_t count, struct tenshm_array *ordered)
{
    const char *remedy =
        "names, dtypes and shapes are fixed, so replace the weights to change them";
    for (size_t i = 0; i < count; i++) {
        const char *name = arrays[i].name ? arrays[i].name : "";
        const struct tenshm_array *known = tsm_layout_array(layout, name);
        if (!known)
            return tsm_fail(EINVAL, "'%s' is a new array; %s", name, remedy);
        if (!tsm_array_is_like(known, &arrays[i]))
            return tsm_fail(EINVAL, "'%s' was %s and is now %s; %s", name,
                            tsm_array_describe(known).text, tsm_array_describe(&arrays[i]).text,
                            remedy);
        if (ordered[known - layout->arrays].name)
            return tsm_fail(EINVAL, "'%s' is given twice", name);
        ordered[known - layout->arrays] = arrays[i];
    }
    for (size_t i = 0; i < layout->count; i++)
        if (!ordered[i].name)
            return tsm_fail(EINVAL, "'%s' is missing; %s", layout->arrays[i].name, remedy);
    return 0;
}

static int find_device(const struct tenshm_dataset *dataset, int *device)
{
    *device = dataset->vram.device;
    if (!dataset->on_gpu || *device != TENSHM_HOST)
        return 0;
    const struct tsm_cuda *cuda;
    TSM_TRY(tsm_cuda_load(&cuda));
    return cuda->find(&dataset->vram.uuid, device);
}

static int publish(struct tenshm_weights *weights, struct tsm_dataset_spec spec,
                   const struct tsm_filler *filler)
{
    struct tenshm_dataset *dataset = weights->dataset;
    TSM_AUTO_FREE struct tenshm_array *ordered =
        calloc(dataset->layout.count + 1, sizeof(*ordered));
    if (!ordered)
        return tsm_fail_memory();
    TSM_TRY(match_arrays(&dataset->layout, spec.arrays, spec.count, ordered));
    spec.arrays = ordered;
    spec.data_offset = dataset->data_offset;
    if (!spec.options.metadata)
        spec.options.metadata = tenshm_dataset_metadata(dataset, &spec.options.metadata_count);
    TSM_TRY(find_device(dataset, &spec.options.device));

    uint64_t part;
    TSM_AUTO_DATASET struct tenshm_dataset *next = NULL;
    TSM_TRY(prepare_version(weights, spec, filler, &part, &next));
    /* The last step that can fail comes first, so that a failure publishes nothing. */
    TSM_TRY(tsm_dataset_advance(dataset, next, TSM_ALL_GPU_WORK));
    weights->version = make_current(weights, part);
    return 0;
}

int tenshm_weights_publish(struct tenshm_weights *weights, const struct tenshm_array *arrays,
                           size_t count, const struct tenshm_dataset_options *options)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_dataset_options, options));
    int code = publish(weights, tsm_dataset_spec_of(arrays, count, options), NULL);
    return code < 0 ? prefix_error(weights, code) : 0;
}

static int publish_adding_notes(struct tenshm_weights *weights, struct tsm_dataset_spec spec,
                                const struct tsm_filler *filler)
{
    size_t count;
    const struct tenshm_note *old = tenshm_dataset_metadata(weights->dataset, &count);
    TSM_AUTO_FREE struct tenshm_note *notes =
        tsm_notes_join(old, count, spec.options.metadata, spec.options.metadata_count);
    if (!notes)
        return tsm_fail_memory();
    spec.options.metadata = notes;
    spec.options.metadata_count += count;
    int code = publish(weights, spec, filler);
    return code < 0 ? prefix_error(weights, code) : 0;
}

int tsm_weights_put(const char *name, const struct tenshm_array *arrays, size_t count,
                    const struct tenshm_dataset_options *options, const struct tsm_filler *filler,
                    struct tenshm_weights **out)
{
    struct tsm_dataset_spec spec = tsm_dataset_spec_of(arrays, count, options);
    AUTO_WEIGHTS struct tenshm_weights *existing = NULL, *created = NULL;
    bool is_new = !name || (spec.options.flags & TENSHM_REPLACE);
    int code = is_new ? -ENOENT : tenshm_weights_open(name, 0, &existing);
    if (code == -ENOENT) {
        if ((code = create(name, spec, filler, &created)) == 0)
            *out = TSM_TAKE(created);
        if (code != -EEXIST || tenshm_weights_open(name, 0, &existing) < 0)
            return code;
    }
    if (!existing)
        return code;
    /*
     * Another process created the weights meanwhile. Publish a copy of the version that we have
     * filled, since the filler may have read from a pipe, and cannot run again.
     */
    if (created && created->dataset) {
        TSM_TRY(tsm_dataset_map(created->dataset));
        spec.arrays = created->dataset->layout.arrays;
        filler = NULL;
    }
    TSM_TRY(publish_adding_notes(existing, spec, filler));
    *out = TSM_TAKE(existing);
    return 0;
}

int tenshm_weights_map(struct tenshm_weights *weights, struct tenshm_dataset **out)
{
    int code = tsm_dataset_map(weights->dataset);
    if (code < 0)
        return tsm_fail(-code, "the weights '%s' are on a GPU, but %s", weights->segment.name.text,
                        tenshm_error());
    *out = weights->dataset;
    return 0;
}

static int refresh(struct tenshm_weights *weights, const struct tsm_gpu_work *pending)
{
    if (tenshm_weights_latest(weights) == weights->version)
        return 0;
    uint64_t version;
    TSM_AUTO_DATASET struct tenshm_dataset *next = NULL;
    int code = attach_current(weights, &next, &version);
    if (code < 0 || (code = tsm_dataset_advance(weights->dataset, next, pending)) < 0)
        return prefix_error(weights, code);
    weights->version = version;
    return 0;
}

int tenshm_weights_refresh(struct tenshm_weights *weights)
{
    return refresh(weights, TSM_ALL_GPU_WORK);
}

int tenshm_weights_refresh_after(struct tenshm_weights *weights, void *const *streams, size_t count)
{
    return refresh(weights, &(struct tsm_gpu_work){.streams = streams, .count = count});
}

const struct tenshm_dataset *tenshm_weights_describe(const struct tenshm_weights *weights)
{
    return weights->dataset;
}

uint64_t tenshm_weights_version(const struct tenshm_weights *weights)
{
    return weights->version;
}

uint64_t tenshm_weights_latest(const struct tenshm_weights *weights)
{
    return load_current(weights) >> TSM_PART_BITS;
}

const char *tenshm_weights_name(const struct tenshm_weights *weights)
{
    return weights->segment.name.text;
}

uint64_t tenshm_weights_id(const struct tenshm_weights *weights)
{
    return weights->segment.id;
}
