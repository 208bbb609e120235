/* The command line of `tenshm train`. */
#include <string.h>

#include "core/util.h"
#include "tools/common/errors.h"
#include "tools/common/model-options.h"
#include "tools/common/options.h"
#include "train.h"

enum {
    KEY_INPUT = 0x100,
    KEY_LABELS,
    KEY_TEST,
    KEY_STREAM,
    KEY_HIDDEN,
    KEY_LR,
    KEY_WEIGHT_DECAY,
    KEY_SEED,
    KEY_INIT,
    KEY_CLASSES,
    KEY_LOSS,
    KEY_OPTIMIZER,
    KEY_MOMENTUM,
    KEY_BATCH,
    KEY_EPOCHS,
    KEY_NO_SHUFFLE,
    KEY_OUT,
    KEY_RESUME,
    KEY_REPLACE,
    KEY_PUBLISH,
    KEY_METRICS,
    KEY_LOG_EVERY,
};

enum { MAX_MODEL_OPTIONS = 16 };

static const struct argp_option option_table[] = {
    {NULL, 0, NULL, 0, "The data:", 1},
    {"input", KEY_INPUT, "ARRAY", 0, "The model's input (default x)"},
    {"labels", KEY_LABELS, "ARRAY", 0, "Each row's class, from 0, or its targets (default y)"},
    {"test", KEY_TEST, "DATASET", 0, "Score each epoch on the same arrays of this dataset"},
    {"stream", KEY_STREAM, NULL, 0, "Read the data from pinned memory, even if it fits on the GPU"},
    {NULL, 0, NULL, 0, "The sweep, with one trial for each combination:", 2},
    {"hidden", KEY_HIDDEN, "W,W,...", 0,
     "One model's hidden widths, or none (the default); repeat it for more models"},
    {"lr", KEY_LR, "LIST", 0, "Learning rates (default 1e-3)"},
    {"weight-decay", KEY_WEIGHT_DECAY, "LIST", 0, "Weight decays (default 0, and 0.01 for adamw)"},
    {"seed", KEY_SEED, "LIST", 0, "Seeds, for the initial weights and the order (default 0)"},
    {NULL, 0, NULL, 0, "Training:", 3},
    {"init", KEY_INIT, "FILE", 0, "Start from these weights, which also give the widths"},
    {"classes", KEY_CLASSES, "N", 0, "The model's outputs (default: the largest label, plus one)"},
    {"loss", KEY_LOSS, "NAME", 0, "cross-entropy (the default) or mse"},
    {"optimizer", KEY_OPTIMIZER, "NAME", 0, "adam (the default), adamw or sgd"},
    {"momentum", KEY_MOMENTUM, "NUMBER", 0, "For sgd (default 0)"},
    {"batch", KEY_BATCH, "ROWS", 0, "Rows in a step (default 64)"},
    {"epochs", KEY_EPOCHS, "N", 0, "Epochs in all (default 1)"},
    {"no-shuffle", KEY_NO_SHUFFLE, NULL, 0, "Take the rows in order"},
    {NULL, 0, NULL, 0, "Results:", 4},
    {"out", KEY_OUT, "DIR", 0, "Write DIR/trial-N.safetensors"},
    {"resume", KEY_RESUME, NULL, 0, "Go on from the sweep in DIR"},
    {"replace", KEY_REPLACE, NULL, 0, "Start again, and replace the sweep in DIR"},
    {"publish", KEY_PUBLISH, "NAME", 0,
     "Publish each epoch as the weights NAME, or NAME-N for several trials; kept until rm"},
    {"metrics", KEY_METRICS, "NAME", 0, "Name the ring of metrics, for `tenshm tail`"},
    {"log-every", KEY_LOG_EVERY, "STEPS", 0, "Also print the loss this often"},
    CLI_OPTION_JSON,
    {0},
};

struct train_parser {
    struct train_request *request;
    struct tenshm_dense_options model;
};

/* Resize a list to hold `count` items of `size` bytes. */
static void *resize_or_exit(const void *list, size_t count, size_t size)
{
    void *larger = reallocarray((void *)list, count, size);
    if (!larger)
        exit(cli_finish(cli_fail_memory()));
    return larger;
}

static size_t items_in(const char *text)
{
    size_t count = 1;
    for (; *text; text++)
        count += *text == ',';
    return count;
}

/*
 * Give a copy of the next item of a comma-separated list, and advance `*text`. The list is not cut
 * in place, because `ps` shows it. Release the copy with free().
 */
static char *next_item(const char **text)
{
    size_t length = strcspn(*text, ",");
    char *item = resize_or_exit(NULL, length + 1, 1);
    *(char *)mempcpy(item, *text, length) = '\0';
    *text += length + 1;
    return item;
}

static double parse_rate(const char *option, const char *text)
{
    double rate = cli_parse_number(option, text);
    if (rate < 0)
        cli_misuse("%s cannot be negative, as '%s' is", option, text);
    return rate;
}

static void add_rates(const char *option, const char *text, const double **list, size_t *count)
{
    size_t total = *count + items_in(text);
    double *rates = resize_or_exit(*list, total, sizeof(*rates));
    for (*list = rates; *count < total; ++*count) {
        TSM_AUTO_FREE char *item = next_item(&text);
        rates[*count] = parse_rate(option, item);
    }
}

static void add_counts(const char *option, const char *text, uint64_t least, uint64_t most,
                       const uint64_t **list, size_t *count)
{
    size_t total = *count + items_in(text);
    uint64_t *counts = resize_or_exit(*list, total, sizeof(*counts));
    for (*list = counts; *count < total; ++*count) {
        TSM_AUTO_FREE char *item = next_item(&text);
        counts[*count] = cli_parse_count(option, item, least, most);
    }
}

static void add_hidden(struct tenshm_train_options *options, const char *text)
{
    struct tenshm_hidden *list =
        resize_or_exit(options->hidden, options->hidden_count + 1, sizeof(*list));
    options->hidden = list;
    struct tenshm_hidden *hidden = &list[options->hidden_count++];
    *hidden = (struct tenshm_hidden){0};
    if (strcmp(text, "none") != 0)
        add_counts("--hidden", text, 1, TENSHM_MAX_WIDTH, &hidden->widths, &hidden->count);
}

static error_t parse_training(int key, const char *value, struct tenshm_train_options *options)
{
    static const char *const losses[] = {
        [TENSHM_CROSS_ENTROPY] = "cross-entropy", [TENSHM_MSE] = "mse", NULL};
    static const char *const optimizers[] = {
        [TENSHM_ADAM] = "adam", [TENSHM_ADAMW] = "adamw", [TENSHM_SGD] = "sgd", NULL};
    if (key == KEY_HIDDEN)
        add_hidden(options, value);
    else if (key == KEY_LR)
        add_rates("--lr", value, &options->learning_rates, &options->learning_rate_count);
    else if (key == KEY_WEIGHT_DECAY)
        add_rates("--weight-decay", value, &options->weight_decays, &options->weight_decay_count);
    else if (key == KEY_SEED)
        add_counts("--seed", value, 0, INT64_MAX, &options->seeds, &options->seed_count);
    else if (key == KEY_CLASSES)
        options->classes = cli_parse_count("--classes", value, 1, TENSHM_MAX_WIDTH);
    else if (key == KEY_LOSS)
        options->loss = cli_parse_choice("--loss", value, losses);
    else if (key == KEY_OPTIMIZER)
        options->optimizer = cli_parse_choice("--optimizer", value, optimizers);
    else if (key == KEY_MOMENTUM)
        options->momentum = parse_rate("--momentum", value);
    else if (key == KEY_BATCH)
        options->batch = cli_parse_count("--batch", value, 1, TENSHM_MAX_WIDTH);
    else if (key == KEY_EPOCHS)
        options->epochs = cli_parse_count("--epochs", value, 1, UINT32_MAX);
    else if (key == KEY_NO_SHUFFLE)
        options->no_shuffle = true;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct train_parser *parse = state->input;
    struct train_request *request = parse->request;
    struct tenshm_train_options *options = &request->options;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &parse->model;
    else if (key == KEY_INPUT)
        options->input = value;
    else if (key == KEY_LABELS)
        options->labels = value;
    else if (key == KEY_TEST)
        request->test = value;
    else if (key == KEY_STREAM)
        options->stream = true;
    else if (key == KEY_INIT)
        request->init = value;
    else if (key == KEY_OUT)
        options->out = value;
    else if (key == KEY_RESUME)
        options->resume = true;
    else if (key == KEY_REPLACE)
        options->replace = true;
    else if (key == KEY_PUBLISH)
        options->publish = value;
    else if (key == KEY_METRICS)
        request->metrics = value;
    else if (key == KEY_LOG_EVERY)
        options->report_steps = cli_parse_count("--log-every", value, 1, UINT32_MAX);
    else
        return parse_training(key, value, options);
    return 0;
}

static const char doc[] =
    "Train a sweep of multilayer perceptrons in one process, in fp32. Without --init the "
    "activation is relu. Ctrl-C keeps the last whole epoch.\v"
    "Example:\n"
    "  tenshm train fashion --input-scale 1/255 --hidden 512,512 --hidden 256 \\\n"
    "      --lr 1e-3,3e-4 --seed 0,1 --epochs 5 --test fashion-test --out sweep";

/* Copy model_options into `table`, leaving out --tf32: training is always in fp32. */
static struct argp model_options_in_fp32(struct argp_option table[static MAX_MODEL_OPTIONS])
{
    struct argp parser = *model_options->argp;
    size_t count = 0;
    for (const struct argp_option *option = parser.options; option->name; option++)
        if (strcmp(option->name, "tf32") != 0 && count + 1 < MAX_MODEL_OPTIONS)
            table[count++] = *option;
    table[count] = (struct argp_option){0};
    parser.options = table;
    return parser;
}

void train_parse(int argc, char **argv, struct train_request *request)
{
    struct tenshm_train_options *options = &request->options;
    *options = (struct tenshm_train_options){
        .input = "x", .labels = "y", .epochs = 1, .publish_flags = TENSHM_KEEP};
    struct argp_option table[MAX_MODEL_OPTIONS];
    const struct argp model = model_options_in_fp32(table);
    const struct argp_child children[] = {{&model, 0, "The model:", 1}, {0}};
    const struct argp argp = {option_table, parse_option, "DATASET", doc, children};
    struct train_parser parse = {request};
    struct cli_operands operands = cli_parse(&argp, argc, argv, &parse, 1, 1);
    request->dataset = operands.items[0];
    request->json = operands.json;
    if (options->resume && (!options->out || options->replace))
        cli_misuse("--resume needs the sweep's folder as --out, and no --replace");
    if (options->momentum != 0 && options->optimizer != TENSHM_SGD)
        cli_misuse("--momentum needs --optimizer sgd");
    options->device = parse.model.device;
    options->activation = parse.model.activation;
    options->output_activation = parse.model.output_activation;
    options->layers = parse.model.layers;
    options->input_scale = parse.model.input_scale;
}

void train_request_free(struct train_request *request)
{
    const struct tenshm_train_options *options = &request->options;
    for (size_t i = 0; i < options->hidden_count; i++)
        free((void *)options->hidden[i].widths);
    free((void *)options->hidden);
    free((void *)options->learning_rates);
    free((void *)options->weight_decays);
    free((void *)options->seeds);
}
