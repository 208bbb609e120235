#include "model-options.h"

#include "device.h"
#include "errors.h"
#include "options.h"
#include "output.h"

enum { KEY_ACTIVATION = 0x200, KEY_OUTPUT_ACTIVATION, KEY_LAYERS, KEY_INPUT_SCALE, KEY_TF32 };

static const struct argp_option option_table[] = {
    {"activation", KEY_ACTIVATION, "NAME", 0, "Between layers: relu, tanh, sigmoid, gelu or none"},
    {"output-activation", KEY_OUTPUT_ACTIVATION, "NAME", 0, "After the last layer (default none)"},
    {"layers", KEY_LAYERS, "A,B,...", 0, "The layers in order, where their names do not tell"},
    {"input-scale", KEY_INPUT_SCALE, "NUMBER", 0, "Multiply the input by this, such as 1/255"},
    {"tf32", KEY_TF32, NULL, 0, "Let the GPU round products to TF32"},
    CLI_OPTION_DEVICE,
    {0},
};

const char *model_parse_activation(const char *option, const char *text)
{
    static const char *const names[] = {"relu", "tanh", "sigmoid", "gelu", "none", NULL};
    return names[cli_parse_choice(option, text, names)];
}

double model_parse_scale(const char *text)
{
    double scale = cli_parse_number("--input-scale", text);
    if (scale == 0)
        cli_misuse("an --input-scale of 0 would erase the input");
    return scale;
}

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct tenshm_dense_options *options = state->input;
    switch (key) {
    case ARGP_KEY_INIT:
        options->device = TENSHM_AUTO;
        return 0;
    case KEY_ACTIVATION:
        options->activation = model_parse_activation("--activation", value);
        return 0;
    case KEY_OUTPUT_ACTIVATION:
        options->output_activation = model_parse_activation("--output-activation", value);
        return 0;
    case KEY_LAYERS:
        options->layers = value;
        return 0;
    case KEY_INPUT_SCALE:
        options->input_scale = model_parse_scale(value);
        return 0;
    case KEY_TF32:
        options->tf32 = true;
        return 0;
    case CLI_KEY_DEVICE:
        options->device = cli_parse_device(value);
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static const struct argp parser = {option_table, parse_option};

const struct argp_child model_options[] = {
    {&parser, 0, "The model (these override the weights' metadata):", 1},
    {0},
};

/* If the weights are on a GPU, TENSHM_AUTO means that GPU and not the first one. */
static int choose_device(struct tenshm_weights *weights, int *device)
{
    struct tenshm_dataset *mapped;
    if (*device != TENSHM_AUTO ||
        tenshm_dataset_device(tenshm_weights_describe(weights)) == TENSHM_HOST)
        return cli_choose_device(device);
    CLI_TRY(tenshm_weights_map(weights, &mapped));
    *device = tenshm_dataset_device(mapped);
    cli_say("using %s (the weights are there)", cli_device_name(*device).text);
    return 0;
}

int model_build_engine(struct tenshm_weights *weights, struct tenshm_dense_options *options,
                       struct tenshm_engine *out)
{
    CLI_TRY(choose_device(weights, &options->device));
    CLI_TRY(tenshm_device_shrink_context(options->device));
    return tenshm_dense_engine(weights, options, out);
}
