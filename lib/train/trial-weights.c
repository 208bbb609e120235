/*
 * Gives a trial's weights the names and shapes that PyTorch uses, and returns them as a dataset or
 * publishes them by name.
 */
#include <float.h>
#include <stdio.h>
#include <string.h>

#include "train/trainer.h"

enum { MAX_NOTES = 16 };

struct trial_weights {
    struct tenshm_array *arrays;
    size_t count;
    float *values;
    json_t *names;
    struct tenshm_note notes[MAX_NOTES]; /* This struct owns their values. */
    struct tenshm_dataset_options options;
};

static void free_result(struct trial_weights *result)
{
    for (size_t i = 0; i < result->options.metadata_count; i++)
        free((char *)result->notes[i].value);
    json_decref(result->names);
    free(result->values);
    free(result->arrays);
}

static int add_note(struct trial_weights *result, const char *key, const json_t *value, int digits)
{
    char *text = json_is_string(value)
                     ? strdup(json_string_value(value))
                     : json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
    if (!text)
        return tsm_fail_memory();
    result->notes[result->options.metadata_count++] = (struct tenshm_note){key, text};
    return 0;
}

static int add_notes(struct trial_weights *result, const struct tenshm_trainer *trainer,
                     const struct tenshm_trial *trial)
{
    static const char *const shared[] = {
        "activation", "output_activation", "layers",   "input_scale", "input", "labels",
        "loss",       "optimizer",         TSM_ID_NOTE};
    static const char *const own[] = {"lr", "weight_decay", "seed", "epoch"};
    result->options.metadata = result->notes;
    for (size_t i = 0; i < TSM_COUNT(shared); i++) {
        const json_t *value = json_object_get(trainer->settings, shared[i]);
        if (value && !json_is_null(value))
            TSM_TRY(add_note(result, shared[i], value, DBL_DECIMAL_DIG));
    }
    json_auto_t *values = json_pack("[ffII]", trial->learning_rate, trial->weight_decay,
                                    (json_int_t)trial->seed, (json_int_t)trial->epochs);
    for (size_t i = 0; i < TSM_COUNT(own); i++)
        TSM_TRY(add_note(result, own[i], json_array_get(values, i), DBL_DIG));
    return 0;
}

/*
 * The arrays take the names of the initial weights. Without those, they are named as in an
 * nn.Sequential that has an activation after each Linear layer.
 */
static int name_arrays(struct trial_weights *result, const json_t *settings)
{
    result->names = json_copy(json_object_get(settings, "init"));
    for (size_t i = json_array_size(result->names); i < result->count; i++)
        if (json_array_append_new(result->names,
                                  json_sprintf("%zu.%s", i / 2 * 2, i % 2 ? "bias" : "weight")))
            return tsm_fail_memory();
    for (size_t i = 0; i < result->count; i++)
        result->arrays[i].name = json_string_value(json_array_get(result->names, i));
    return 0;
}

static int read_result(struct trial_weights *result, const struct tenshm_trainer *trainer,
                       size_t trial)
{
    if (trainer->snapshot_incomplete)
        return tsm_fail(EIO, TSM_INCOMPLETE_SNAPSHOT_MESSAGE);
    const struct tsm_network *network = tsm_plan_network_of(trainer, trial);
    result->count = 2 * network->depth;
    result->arrays = calloc(result->count, sizeof(*result->arrays));
    float *next = result->values = malloc(network->plane * sizeof(float));
    if (!result->arrays || !next)
        return tsm_fail_memory();
    float *state = trainer->snapshot_states[trial];
    for (size_t i = 0; i < network->depth; i++) {
        const struct tsm_train_layer *layer = &network->layers[i];
        result->arrays[2 * i] =
            (struct tenshm_array){NULL, TENSHM_F32, 2, {layer->outputs, layer->inputs}, next};
        result->arrays[2 * i + 1] =
            (struct tenshm_array){NULL, TENSHM_F32, 1, {layer->outputs}, state + layer->bias};
        for (uint64_t row = 0; row < layer->outputs; row++)
            next = mempcpy(next, state + layer->weight + row * tsm_pitch(layer->inputs),
                           layer->inputs * sizeof(float));
    }
    TSM_TRY(name_arrays(result, trainer->settings));
    return add_notes(result, trainer, &trainer->trials[trial]);
}

int tenshm_trainer_weights(const struct tenshm_trainer *trainer, size_t trial,
                           struct tenshm_dataset **out)
{
    if (trial >= trainer->plan.trials)
        return tsm_fail(EINVAL, "there is no trial %zu; the sweep has %zu, counted from 0", trial,
                        trainer->plan.trials);
    TSM_CLEANUP(free_result) struct trial_weights result = {0};
    TSM_TRY(read_result(&result, trainer, trial));
    return tenshm_dataset_create(NULL, result.arrays, result.count, &result.options, out);
}

struct weights_name {
    char text[2 * TENSHM_MAX_NAME];
};

static struct weights_name name_of(const struct tenshm_trainer *trainer, const char *stem,
                                   size_t trial)
{
    struct weights_name name;
    snprintf(name.text, sizeof(name.text), trainer->plan.trials > 1 ? "%s-%zu" : "%s", stem, trial);
    return name;
}

/*
 * Open the existing weights of this name, if there are any. If the result is to be kept, the
 * existing weights must be kept ones too, or else be replaced.
 */
static int find_existing(const char *name, const struct tenshm_train_options *options,
                         struct tenshm_weights **weights)
{
    int code = tenshm_weights_open(name, 0, weights);
    if (code < 0 || !(options->publish_flags & TENSHM_KEEP))
        return code == -ENOENT || code == -EINVAL ? 0 : code;
    struct tenshm_object object;
    TSM_TRY(tenshm_inspect(name, &object));
    if (object.kept)
        return 0;
    tenshm_weights_close(TSM_TAKE(*weights));
    if (options->replace)
        return 0;
    return tsm_fail(EEXIST,
                    "cannot publish as '%s': those weights last only while a program holds them, "
                    "so the result would be lost; give another name, or --replace",
                    name);
}

/* If the weights exist already, publish a new version, so that their readers follow this sweep. */
static int publish_first(struct tenshm_trainer *trainer, const struct tenshm_train_options *options,
                         const char *name, size_t trial)
{
    TSM_CLEANUP(free_result) struct trial_weights result = {0};
    TSM_TRY(read_result(&result, trainer, trial));
    struct tenshm_weights **weights = &trainer->published[trial];
    if (*weights) {
        int code = tenshm_weights_publish(*weights, result.arrays, result.count, &result.options);
        if (code != -EINVAL)
            return code;
        if (!options->replace)
            return tsm_fail(EINVAL, "cannot publish as '%s': %s; or give --replace", name,
                            tenshm_error());
        tenshm_weights_close(TSM_TAKE(*weights));
    }
    result.options.flags = options->publish_flags | (options->replace ? TENSHM_REPLACE : 0);
    return tenshm_weights_create(name, result.arrays, result.count, &result.options, weights);
}

int tsm_trial_weights_open(struct tenshm_trainer *trainer,
                           const struct tenshm_train_options *options)
{
    if (!(trainer->published = calloc(trainer->plan.trials, sizeof(struct tenshm_weights *))))
        return tsm_fail_memory();
    for (size_t i = 0; i < trainer->plan.trials; i++)
        TSM_TRY(find_existing(name_of(trainer, options->publish, i).text, options,
                              &trainer->published[i]));
    for (size_t i = 0; i < trainer->plan.trials; i++)
        TSM_TRY(publish_first(trainer, options, name_of(trainer, options->publish, i).text, i));
    return 0;
}

int tsm_trial_weights_publish(const struct tenshm_trainer *trainer, size_t trial)
{
    TSM_CLEANUP(free_result) struct trial_weights result = {0};
    TSM_TRY(read_result(&result, trainer, trial));
    return tenshm_weights_publish(trainer->published[trial], result.arrays, result.count,
                                  &result.options);
}
