/* Checks the training and test data, and puts it where the device can read it. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "train/trainer.h"

enum { LABELS_AT_ONCE = 1 << 16 };

static int read_example_array(struct tenshm_dataset *dataset, const char *name,
                              const struct tenshm_array **array_out, struct tsm_example_array *out)
{
    const struct tenshm_array *array = *array_out = tenshm_dataset_array(dataset, name);
    if (!array)
        return -EINVAL;
    if (!tsm_dtype_is_real(array->dtype) || array->ragged || array->numpy_dtype ||
        array->ndim == 0 || tenshm_array_bytes(array) == 0)
        return tsm_fail(EINVAL, "cannot train on '%s', %s%s; give rows of real numbers, all alike",
                        name, array->ragged ? "ragged " : "", tsm_array_describe(array).text);
    uint64_t row_bytes = tsm_array_row_bytes(array);
    uint64_t width = row_bytes * 8 / tenshm_dtype_bits(array->dtype);
    if (width > TENSHM_MAX_WIDTH)
        return tsm_fail(EINVAL, "a row of '%s' has %" PRIu64 " numbers; give at most %d", name,
                        width, TENSHM_MAX_WIDTH);
    *out = (struct tsm_example_array){NULL, row_bytes, 1, array->dtype, (uint32_t)width};
    return 0;
}

static int count_classes(struct tsm_split *split)
{
    const struct tenshm_array *array = split->labels;
    if (split->examples.labels.width != 1)
        return tsm_fail(EINVAL,
                        "cross-entropy takes one class for each row, and '%s' is %s; for rows of "
                        "targets, use --loss mse",
                        array->name, tsm_array_describe(array).text);
    TSM_AUTO_FREE double *labels = malloc(sizeof(double) * 2 * LABELS_AT_ONCE);
    if (!labels)
        return tsm_fail_memory();
    uint64_t size = split->examples.labels.row_bytes;
    for (uint64_t done = 0; done < array->shape[0]; done += LABELS_AT_ONCE) {
        uint64_t count = tsm_min(LABELS_AT_ONCE, array->shape[0] - done);
        void *stored = labels + LABELS_AT_ONCE;
        TSM_TRY(tenshm_copy(stored, TENSHM_HOST, (char *)array->data + done * size, array->device,
                            count * size, TSM_THREAD_STREAM));
        TSM_TRY(tenshm_convert(labels, TENSHM_F64, stored, array->dtype, count, 1));
        for (uint64_t i = 0; i < count; i++) {
            if (!(labels[i] >= 0 && labels[i] < TENSHM_MAX_WIDTH) ||
                labels[i] != (uint32_t)labels[i])
                return tsm_fail(EINVAL,
                                "row %" PRIu64 " of '%s' is %g, and a class is a whole number from "
                                "0 to %d; to fit numbers, use --loss mse",
                                done + i, array->name, labels[i], TENSHM_MAX_WIDTH - 1);
            split->classes = tsm_max(split->classes, (uint64_t)labels[i] + 1);
        }
    }
    return 0;
}

static int read_arrays(struct tsm_split *split, const struct tenshm_train_options *options)
{
    struct tsm_examples *examples = &split->examples;
    TSM_TRY(read_example_array(split->dataset, options->input, &split->inputs, &examples->inputs));
    TSM_TRY(read_example_array(split->dataset, options->labels, &split->labels, &examples->labels));
    if (!split->inputs->data)
        return tsm_fail(EINVAL, "its GPU memory is not mapped; open it with tenshm_dataset_open()");
    examples->rows = split->inputs->shape[0];
    if (split->labels->shape[0] != examples->rows)
        return tsm_fail(EINVAL,
                        "'%s' has %" PRIu64 " rows and '%s' has %" PRIu64
                        "; give one label for each row",
                        options->input, examples->rows, options->labels, split->labels->shape[0]);
    return options->loss == TENSHM_CROSS_ENTROPY ? count_classes(split) : 0;
}

int tsm_split_read(struct tsm_split *split, struct tenshm_dataset *dataset,
                   const struct tenshm_train_options *options)
{
    split->dataset = dataset;
    int code = read_arrays(split, options);
    if (code < 0)
        return tsm_fail(-code, "dataset '%s': %s", tenshm_dataset_name(dataset), tenshm_error());
    return 0;
}

static int build_copy(void *context, const char *name, const struct tenshm_dataset_options *options,
                      struct tenshm_dataset **out)
{
    const struct tsm_split *split = context;
    const struct tenshm_array arrays[] = {*split->inputs, *split->labels};
    size_t count = split->inputs == split->labels ? 1 : 2;
    uint64_t used,
        bytes = tenshm_array_bytes(arrays) + (count - 1) * tenshm_array_bytes(arrays + 1);
    struct tenshm_device_info info;
    TSM_TRY(tenshm_device_inspect(options->device, &info));
    TSM_TRY(tenshm_device_memory_used(options->device, &used));
    if (!info.shares_memory || used + bytes / 3 * 4 > info.total_bytes)
        return tsm_fail(ENOMEM, "the GPU has no room for it");
    return tenshm_dataset_declare(name, arrays, count, options, out);
}

static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = tsm_splitmix(hash, ((const uint8_t *)bytes)[i]);
    return tsm_splitmix(hash, size);
}

/*
 * The copy is named by a hash of the dataset, the GPU and the two arrays' names, so that trainers
 * in other processes find it and share it.
 */
static int copy_to_gpu(struct tsm_split *split, int device)
{
    const struct tsm_cuda *cuda;
    struct tsm_uuid uuid;
    TSM_TRY(tsm_cuda_load(&cuda));
    TSM_TRY(cuda->identify(device, &uuid));
    uint64_t hash = hash_bytes(tenshm_dataset_id(split->dataset), &uuid, sizeof(uuid));
    hash = hash_bytes(hash, split->inputs->name, strlen(split->inputs->name));
    hash = hash_bytes(hash, split->labels->name, strlen(split->labels->name));
    char name[32];
    snprintf(name, sizeof(name), "examples-%016" PRIx64, hash);
    struct tenshm_dataset_options options = {.device = device, .stream = TSM_THREAD_STREAM};
    return tenshm_dataset_once(name, NULL, build_copy, split, &options, TENSHM_FOREVER,
                               &split->copy);
}

static int find_device_address(const struct tsm_split *split, int device, const char *name,
                               const char **out)
{
    struct tenshm_dataset *dataset = split->copy ? split->copy : split->dataset;
    const struct tenshm_array *array = tenshm_dataset_array(dataset, name);
    return array ? tsm_dataset_address_on(dataset, device, array->data, (const void **)out)
                 : -EPROTO;
}

int tsm_split_place(struct tsm_split *split, int device, bool stream, double input_scale)
{
    /* A copy of a writable dataset would miss what is written to it. */
    if (device != TENSHM_HOST && !stream && !split->dataset->on_gpu &&
        !tenshm_dataset_writable(split->dataset)) {
        int code = copy_to_gpu(split, device);
        if (code < 0 && code != -ENOMEM)
            return code;
    }
    split->examples.inputs.scale = input_scale;
    TSM_TRY(find_device_address(split, device, split->inputs->name, &split->examples.inputs.data));
    return find_device_address(split, device, split->labels->name, &split->examples.labels.data);
}
