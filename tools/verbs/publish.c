/* `tenshm publish`: make files the next version of some weights. */
#include <inttypes.h>
#include <stdio.h>

#include "core/util.h"
#include "tools/common/describe.h"
#include "tools/common/device.h"
#include "tools/common/errors.h"
#include "tools/common/model-options.h"
#include "tools/common/open-arrays.h"
#include "tools/common/options.h"
#include "tools/common/progress.h"
#include "tools/common/sources.h"
#include "verbs.h"

/* The first four options are recorded in the weights' metadata, under `note_keys`. */
enum { KEY_ACTIVATION = 0x100, KEY_OUTPUT_ACTIVATION, KEY_LAYERS, KEY_INPUT_SCALE, KEY_REPLACE };
static const char *const note_keys[] = {"activation", "output_activation", "layers", "input_scale"};

struct publish_settings {
    struct tenshm_load_options options;
    const char *note_values[TSM_COUNT(note_keys)];
    char scale[32];
};

static const struct argp_option options[] = {
    {"activation", KEY_ACTIVATION, "NAME", 0,
     "Record what lies between the layers: relu, tanh, sigmoid, gelu or none"},
    {"output-activation", KEY_OUTPUT_ACTIVATION, "NAME", 0, "Record what follows the last layer"},
    {"layers", KEY_LAYERS, "A,B,...", 0, "Record the order of the layers"},
    {"input-scale", KEY_INPUT_SCALE, "NUMBER", 0,
     "Record what multiplies the input, such as 1/255"},
    {"replace", KEY_REPLACE, NULL, 0,
     "Start again at version 1, as a change of shapes or device needs; readers keep the old "
     "weights"},
    CLI_OPTION_DEVICE,
    CLI_OPTION_JSON,
    {0},
};

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct publish_settings *publish = state->input;
    if (key == KEY_ACTIVATION || key == KEY_OUTPUT_ACTIVATION)
        model_parse_activation(key == KEY_ACTIVATION ? "--activation" : "--output-activation",
                               value);
    if (key == KEY_INPUT_SCALE) {
        snprintf(publish->scale, sizeof(publish->scale), "%.17g", model_parse_scale(value));
        value = publish->scale;
    }
    if (key >= KEY_ACTIVATION && key <= KEY_INPUT_SCALE)
        publish->note_values[key - KEY_ACTIVATION] = value;
    else if (key == KEY_REPLACE)
        publish->options.dataset.flags |= TENSHM_REPLACE;
    else if (key == CLI_KEY_DEVICE)
        publish->options.dataset.device = cli_parse_device(value);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp argp = {
    options, parse_option, "NAME [ARRAY=]FILE...",
    "Make files the next version of the weights NAME, all at once; servers move to it between two "
    "batches. A FILE is what `tenshm load` reads, such as a checkpoint or a Hugging Face model's "
    "folder. The first version creates the weights, which stay until `tenshm rm`. The files' "
    "metadata and the options that record something carry over to later versions.\v"
    "Example:\n  tenshm publish policy epoch-3.safetensors --activation relu"};

/* Existing weights stay on their device. That is found without starting CUDA. */
static int choose_device(const char *name, struct tenshm_dataset_options *wanted)
{
    struct tenshm_object existing;
    if ((wanted->flags & TENSHM_REPLACE) || tenshm_inspect(name, &existing) < 0) {
        CLI_TRY(cli_choose_memory(&wanted->device));
        return tenshm_device_shrink_context(wanted->device);
    }
    if (existing.kind != TENSHM_WEIGHTS)
        return cli_fail(EEXIST, "'%s' is a %s; choose another name, or give --replace", name,
                        tenshm_kind_name(existing.kind));
    bool on_gpu = existing.device_bytes > 0;
    if (wanted->device != TENSHM_AUTO && on_gpu != (wanted->device != TENSHM_HOST))
        return cli_fail(EEXIST, "the weights '%s' are on %s; leave --device out, or give --replace",
                        name, on_gpu ? "a GPU" : "the cpu");
    return 0;
}

static int load_weights(const char *name, const struct sources *sources,
                        struct tenshm_load_options *settings, struct tenshm_weights **out)
{
    bool done;
    int code = sources_hand_over("publish", name, sources, settings, &done);
    if (code != 0 || done)
        return code != 0 ? code : tenshm_weights_open(name, 0, out);
    settings->progress = progress_start("reading");
    code = tenshm_weights_load(name, sources->items, sources->count, settings, out);
    progress_end();
    if (code == 0)
        sources_report_left_out(tenshm_weights_describe(*out));
    return code;
}

int verb_publish(int argc, char **argv)
{
    struct tenshm_note notes[TSM_COUNT(note_keys)];
    struct publish_settings publish = {.options.dataset = {TENSHM_KEEP, TENSHM_AUTO, notes}};
    struct cli_operands operands = cli_parse(&argp, argc, argv, &publish, 2, CLI_ANY_NUMBER);
    for (size_t i = 0; i < TSM_COUNT(note_keys); i++) {
        if (publish.note_values[i])
            notes[publish.options.dataset.metadata_count++] =
                (struct tenshm_note){note_keys[i], publish.note_values[i]};
    }
    const char *name = operands.items[0];
    TSM_CLEANUP(sources_free) struct sources sources = {0};
    CLI_TRY(sources_parse(operands.items + 1, operands.count - 1, &sources));
    CLI_TRY(choose_device(name, &publish.options.dataset));

    TSM_CLEANUP(arrays_close) struct opened_arrays published = {0};
    int code = load_weights(name, &sources, &publish.options, &published.weights);
    if (code != 0)
        return code;
    published.contents = tenshm_weights_describe(published.weights);
    if (operands.json)
        return describe_print_json(name, &published);
    printf("%s: version %" PRIu64 ", ", name, tenshm_weights_version(published.weights));
    describe_print_summary(published.contents);
    putchar('\n');
    return 0;
}
