/*
 * Checks the options and turns them into a plan: the layout of each network, and a trial for each
 * combination of hidden widths, learning rate, weight decay and seed.
 */
#include <inttypes.h>
#include <string.h>

#include "train/trainer.h"

enum { DEFAULT_BATCH = 64, PLANE_ALIGNMENT = 64 };

static int check_rates(const char *what, const double *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!(values[i] >= 0) || isinf(values[i]))
            return tsm_fail(EINVAL, "%s is %g; give a finite number that is not negative", what,
                            values[i]);
    return 0;
}

static int check_options(const struct tenshm_train_options *options)
{
    if ((unsigned)options->optimizer > TENSHM_SGD || (unsigned)options->loss > TENSHM_MSE)
        return tsm_fail(EINVAL, "unknown optimiser or loss; use a constant of tenshm.h");
    if (options->momentum != 0 && options->optimizer != TENSHM_SGD)
        return tsm_fail(EINVAL, "only SGD has a momentum; give --optimizer sgd, or leave it out");
    if (options->classes && options->loss != TENSHM_CROSS_ENTROPY)
        return tsm_fail(EINVAL, "only cross-entropy has classes; leave their number out");
    if (options->batch > TENSHM_MAX_WIDTH || options->classes > TENSHM_MAX_WIDTH)
        return tsm_fail(EINVAL, "give at most %d rows a batch, and as many classes",
                        TENSHM_MAX_WIDTH);
    for (size_t i = 0; i < options->seed_count; i++)
        if (options->seeds[i] > INT64_MAX)
            return tsm_fail(EINVAL, "a seed is %" PRIu64 "; give one below 2^63",
                            options->seeds[i]);
    TSM_TRY(check_rates("the momentum", &options->momentum, 1));
    TSM_TRY(check_rates("a weight decay", options->weight_decays, options->weight_decay_count));
    return check_rates("a learning rate", options->learning_rates, options->learning_rate_count);
}

/* Check that the model's first and last layers fit the data, and give its number of outputs. */
static int count_outputs(const struct tenshm_trainer *trainer,
                         const struct tenshm_train_options *options, const struct tsm_model *init,
                         uint32_t *out)
{
    const struct tsm_examples *train = &trainer->train.examples, *test = &trainer->test.examples;
    if (test->rows &&
        (test->inputs.width != train->inputs.width || test->labels.width != train->labels.width))
        return tsm_fail(EINVAL,
                        "a row has %u inputs and %u label(s) in the test set, but %u and %u in the "
                        "training set; give a test set of the same form",
                        test->inputs.width, test->labels.width, train->inputs.width,
                        train->labels.width);
    bool classify = options->loss == TENSHM_CROSS_ENTROPY;
    uint64_t needed =
        classify ? tsm_max(trainer->train.classes, trainer->test.classes) : train->labels.width;
    uint64_t given = init->count ? init->layers[init->count - 1].outputs : options->classes;
    if (init->count && options->classes && options->classes != given)
        return tsm_fail(
            EINVAL, "the initial weights have %" PRIu64 " classes; leave their number out", given);
    if (init->count && init->layers->inputs != train->inputs.width)
        return tsm_fail(EINVAL,
                        "the initial weights take %u inputs, and a row of '%s' has %u; give "
                        "weights that fit",
                        init->layers->inputs, options->input, train->inputs.width);
    if (given && (classify ? given < needed : given != needed))
        return tsm_fail(EINVAL,
                        "the model has %" PRIu64 " outputs, and the labels need %" PRIu64
                        "; give a model that fits",
                        given, needed);
    *out = (uint32_t)(given ? given : needed);
    return 0;
}

static int check_hidden(const struct tenshm_hidden *hidden)
{
    if (hidden->count >= TENSHM_MAX_LAYERS)
        return tsm_fail(EINVAL, "a model has %zu layers; give at most %d", hidden->count + 1,
                        TENSHM_MAX_LAYERS);
    for (size_t i = 0; i < hidden->count; i++)
        if (hidden->widths[i] - 1 >= TENSHM_MAX_WIDTH)
            return tsm_fail(EINVAL, "a hidden layer is %" PRIu64 " wide; give 1 to %d",
                            hidden->widths[i], TENSHM_MAX_WIDTH);
    return 0;
}

static int read_common_shape(const struct tenshm_trainer *trainer,
                             const struct tenshm_train_options *options,
                             const struct tsm_model *init, struct tsm_common_shape *common)
{
    common->inputs = trainer->train.examples.inputs.width;
    TSM_TRY(count_outputs(trainer, options, init, &common->outputs));
    if (init->count) {
        common->hidden_activation = init->layers->activation;
        common->output_activation = init->layers[init->count - 1].activation;
        common->input_scale = init->input_scale;
        return 0;
    }
    common->input_scale = options->input_scale != 0 ? options->input_scale : 1;
    if (!isfinite(common->input_scale))
        return tsm_fail(EINVAL, "the input scale must be a finite number, such as 1/255");
    TSM_TRY(tsm_activation_parse(options->activation ? options->activation : "relu",
                                 &common->hidden_activation));
    return tsm_activation_parse(options->output_activation, &common->output_activation);
}

static int lay_out_network(struct tsm_network *network, const struct tsm_common_shape *common,
                           const struct tenshm_hidden *hidden)
{
    TSM_TRY(check_hidden(hidden));
    network->depth = hidden->count + 1;
    if (!(network->layers = calloc(network->depth, sizeof(*network->layers))))
        return tsm_fail_memory();
    for (size_t i = 0; i < network->depth; i++) {
        struct tsm_train_layer *layer = &network->layers[i];
        layer->inputs = i ? layer[-1].outputs : common->inputs;
        layer->outputs = i < hidden->count ? (uint32_t)hidden->widths[i] : common->outputs;
        layer->activation =
            i < hidden->count ? common->hidden_activation : common->output_activation;
        layer->weight = network->plane;
        layer->bias = layer->weight + (uint64_t)layer->outputs * tsm_pitch(layer->inputs);
        network->plane = tsm_round_up(layer->bias + layer->outputs, PLANE_ALIGNMENT);
    }
    return 0;
}

static int shape_from_init(const struct tenshm_train_options *options, const struct tsm_model *init,
                           uint64_t widths[static TENSHM_MAX_LAYERS], struct tenshm_hidden *out)
{
    if (init->count > TENSHM_MAX_LAYERS || init->widest > TENSHM_MAX_WIDTH)
        return tsm_fail(EINVAL, "give initial weights of at most %d layers, at most %d wide",
                        TENSHM_MAX_LAYERS, TENSHM_MAX_WIDTH);
    *out = (struct tenshm_hidden){widths, init->count - 1};
    for (size_t i = 0; i < init->count; i++) {
        widths[i] = init->layers[i].outputs;
        if (!init->layers[i].bias_array)
            return tsm_fail(EINVAL,
                            "'%s' has no bias, and the trainer's layers do; add one of zeros",
                            init->layers[i].weight_array->name);
    }
    const struct tenshm_hidden *given = options->hidden;
    if (options->hidden_count > 1 ||
        (options->hidden_count == 1 &&
         (given->count != out->count ||
          (given->count && memcmp(given->widths, widths, given->count * sizeof(*widths)) != 0))))
        return tsm_fail(EINVAL, "the initial weights have other hidden widths; leave --hidden out");
    return 0;
}

/*
 * The snapshot keeps every trial on the host, so the trials must fit into its memory even if they
 * train on a GPU. This limit also keeps all sizes far from overflow.
 */
static int check_size(const struct tsm_train_plan *plan)
{
    double bytes = 0, memory = (double)sysconf(_SC_PHYS_PAGES) * (double)tsm_page_size();
    for (const struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++)
        bytes += (double)network->trials * (double)tsm_state_floats(plan, network) * sizeof(float);
    if (bytes <= memory)
        return 0;
    return tsm_fail(ENOMEM,
                    "the sweep's weights and moments take %.0f MiB, and this machine has %.0f; run "
                    "fewer or smaller trials",
                    bytes / TSM_MIB, memory / TSM_MIB);
}

static size_t at_least_one(size_t count)
{
    return tsm_max(tsm_min(count, TENSHM_MAX_TRIALS + 1), 1);
}

uint64_t tsm_plan_count_trials(const struct tenshm_train_options *options)
{
    return (uint64_t)at_least_one(options->hidden_count) *
           at_least_one(options->learning_rate_count) * at_least_one(options->weight_decay_count) *
           at_least_one(options->seed_count);
}

static struct tsm_hyperparameters hyperparameters_at(const struct tenshm_train_options *options,
                                                     size_t index)
{
    size_t seeds = at_least_one(options->seed_count);
    size_t decays = at_least_one(options->weight_decay_count);
    double usual_decay = options->optimizer == TENSHM_ADAMW ? 0.01 : 0;
    return (struct tsm_hyperparameters){
        options->seed_count ? options->seeds[index % seeds] : 0,
        options->learning_rate_count ? options->learning_rates[index / seeds / decays] : 1e-3,
        options->weight_decay_count ? options->weight_decays[index / seeds % decays] : usual_decay,
        options->momentum,
    };
}

static int list_trials(struct tenshm_trainer *trainer, const struct tenshm_train_options *options)
{
    struct tsm_train_plan *plan = &trainer->plan;
    size_t layers = 1;
    for (size_t i = 0; i < plan->network_count; i++)
        layers += plan->networks[i].depth;
    uint64_t *widths = trainer->widths = calloc(layers, sizeof(*widths));
    plan->hyperparameters = calloc(plan->trials, sizeof(*plan->hyperparameters));
    trainer->trials = calloc(plan->trials, sizeof(*trainer->trials));
    if (!widths || !plan->hyperparameters || !trainer->trials)
        return tsm_fail_memory();
    for (const struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++) {
        struct tenshm_hidden hidden = {widths, network->depth - 1};
        for (size_t i = 0; i < hidden.count; i++)
            *widths++ = network->layers[i].outputs;
        for (size_t i = 0; i < network->trials; i++) {
            struct tsm_hyperparameters hyperparameters =
                plan->hyperparameters[network->first_trial + i] = hyperparameters_at(options, i);
            trainer->trials[network->first_trial + i] =
                (struct tenshm_trial){hidden,
                                      hyperparameters.learning_rate,
                                      hyperparameters.weight_decay,
                                      hyperparameters.seed,
                                      .train = {NAN, NAN},
                                      .test = {NAN, NAN}};
        }
    }
    return 0;
}

static int make_networks(struct tsm_train_plan *plan, const struct tenshm_train_options *options,
                         const struct tsm_common_shape *common, const struct tenshm_hidden *shapes)
{
    size_t networks = at_least_one(options->hidden_count);
    uint64_t each = tsm_plan_count_trials(options) / networks;
    if (networks * each > TENSHM_MAX_TRIALS)
        return tsm_fail(EINVAL, "the lists make more than %d trials; split the sweep",
                        TENSHM_MAX_TRIALS);
    if (!(plan->networks = calloc(networks, sizeof(*plan->networks))))
        return tsm_fail_memory();
    for (size_t i = 0; i < networks; i++) {
        plan->networks[plan->network_count++] =
            (struct tsm_network){.first_trial = plan->trials, .trials = each};
        plan->trials += each;
        TSM_TRY(lay_out_network(&plan->networks[i], common, &shapes[i]));
    }
    return check_size(plan);
}

int tsm_plan_create(struct tenshm_trainer *trainer, const struct tenshm_train_options *options,
                    const struct tsm_model *init)
{
    TSM_TRY(check_options(options));
    const struct tsm_examples *examples = &trainer->train.examples;
    trainer->plan = (struct tsm_train_plan){
        .optimizer = options->optimizer,
        .loss = options->loss,
        .batch = (uint32_t)tsm_min(options->batch ? options->batch : DEFAULT_BATCH, examples->rows),
        .label_width = examples->labels.width,
        .shuffle = !options->no_shuffle,
    };
    uint64_t widths[TENSHM_MAX_LAYERS];
    struct tenshm_hidden only = {0};
    if (init->count)
        TSM_TRY(shape_from_init(options, init, widths, &only));
    TSM_TRY(read_common_shape(trainer, options, init, &trainer->common));
    TSM_TRY(make_networks(&trainer->plan, options, &trainer->common,
                          options->hidden_count ? options->hidden : &only));
    return list_trials(trainer, options);
}

const struct tsm_network *tsm_plan_network_of(const struct tenshm_trainer *trainer, size_t trial)
{
    return &trainer->plan.networks[trial / trainer->plan.networks->trials];
}

void tsm_plan_free(struct tenshm_trainer *trainer)
{
    for (size_t i = 0; i < trainer->plan.network_count; i++)
        free(trainer->plan.networks[i].layers);
    free(trainer->plan.networks);
    free(trainer->plan.hyperparameters);
    free(trainer->trials);
    free(trainer->widths);
}
