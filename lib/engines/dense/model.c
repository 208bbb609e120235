#include "engines/dense/model.h"

#include <locale.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/util.h"
#include "data/array.h"

#define DIGITS "0123456789"
#define MAX_WIDTH (1 << 24)

/*
 * Returns the length of "PREFIX." if `name` is "PREFIX.role", 0 if it is just "role", and otherwise
 * -1.
 */
static int prefix_before(const char *name, const char *role)
{
    const char *dot = strrchr(name, '.');
    const char *last = dot ? dot + 1 : name;
    return strcmp(last, role) == 0 ? (int)(last - name) : -1;
}

static int refuse(const struct tenshm_array *array, const char *reason)
{
    return tsm_fail(
        EINVAL,
        "cannot run the tensor '%s', %s: %s; the dense engine runs only Linear layers, so "
        "serve other models with a callback engine",
        array->name, tsm_array_describe(array).text, reason);
}

static int find_in_same_layer(const struct tenshm_dataset *state, const struct tenshm_array *array,
                              int prefix, const char *role, const struct tenshm_array **out)
{
    TSM_AUTO_FREE char *name = NULL;
    if (asprintf(&name, "%.*s%s", prefix, array->name, role) < 0) {
        name = NULL;
        return tsm_fail_memory();
    }
    *out = tenshm_dataset_array(state, name);
    return 0;
}

static int read_layer(const struct tenshm_dataset *state, const struct tenshm_array *weight,
                      int prefix, struct tsm_layer *out)
{
    if (weight->ndim != 2)
        return refuse(weight, "a Linear layer's weight has two axes");
    if (weight->shape[0] - 1 >= MAX_WIDTH || weight->shape[1] - 1 >= MAX_WIDTH)
        return refuse(weight, "a layer is from 1 to 16,777,216 wide");
    const struct tenshm_array *bias;
    TSM_TRY(find_in_same_layer(state, weight, prefix, "bias", &bias));
    if (bias && (bias->ndim != 1 || bias->shape[0] != weight->shape[0]))
        return refuse(bias, "it does not have one element for each row of its weight");
    *out = (struct tsm_layer){.weight_array = weight,
                              .bias_array = bias,
                              .inputs = (uint32_t)weight->shape[1],
                              .outputs = (uint32_t)weight->shape[0]};
    return 0;
}

static int read_tensor(const struct tenshm_dataset *state, const struct tenshm_array *array,
                       struct tsm_model *model)
{
    int as_weight = prefix_before(array->name, "weight"),
        as_bias = prefix_before(array->name, "bias");
    if (as_weight < 0 && as_bias < 0)
        return refuse(array, "it is neither a weight nor a bias");
    if (!tsm_dtype_is_float(array->dtype) || array->ragged)
        return refuse(array, "it is not F32, F16, BF16 or F64");
    if (as_weight >= 0)
        return read_layer(state, array, as_weight, &model->layers[model->count++]);
    const struct tenshm_array *weight;
    TSM_TRY(find_in_same_layer(state, array, as_bias, "weight", &weight));
    return weight ? 0 : refuse(array, "it is a bias with no weight");
}

static const char *name_of(const struct tsm_layer *layer)
{
    return layer->weight_array->name;
}

/* Returns the length of the layer's name without ".weight". */
static int name_length(const struct tsm_layer *layer)
{
    int prefix = prefix_before(name_of(layer), "weight");
    return prefix > 0 ? prefix - 1 : 0;
}

static bool differ_only_in_numbers(const char *a, const char *b)
{
    while (*a || *b) {
        size_t in_a = strspn(a, DIGITS), in_b = strspn(b, DIGITS);
        if (in_a && in_b) {
            a += in_a;
            b += in_b;
        } else if (*a++ != *b++) {
            return false;
        }
    }
    return true;
}

static int compare_by_numbers(const void *a, const void *b)
{
    return strverscmp(name_of(a), name_of(b));
}

static int order_by_numbers(struct tsm_model *model)
{
    const struct tsm_layer *first = model->layers;
    for (const struct tsm_layer *other = first + 1; other < first + model->count; other++)
        if (!differ_only_in_numbers(name_of(first), name_of(other)))
            return tsm_fail(
                EINVAL,
                "the names do not say whether the layer '%.*s' or '%.*s' comes first; list "
                "all the layers in order, with --layers A,B,...",
                name_length(first), name_of(first), name_length(other), name_of(other));
    qsort(model->layers, model->count, sizeof(*model->layers), compare_by_numbers);
    return 0;
}

static int order_as_listed(struct tsm_model *model, const char *list)
{
    struct tsm_layer *placed = model->layers, *end = placed + model->count;
    for (const char *item = list, *comma; item; item = *comma ? comma + 1 : NULL) {
        comma = strchrnul(item, ',');
        item += strspn(item, " ");
        int length = (int)(comma - item);
        struct tsm_layer *found = placed;
        while (found < end &&
               (name_length(found) != length || strncmp(name_of(found), item, length) != 0))
            found++;
        if (found == end)
            return tsm_fail(EINVAL,
                            "the list of layers names '%.*s', which is not a layer or is named "
                            "twice; a layer's name is its tensor's, without '.weight'",
                            length, item);
        struct tsm_layer layer = *found;
        *found = *placed;
        *placed++ = layer;
    }
    if (placed < end)
        return tsm_fail(EINVAL, "the list of layers leaves out '%.*s'; list them all",
                        name_length(placed), name_of(placed));
    return 0;
}

static int check_chain(struct tsm_model *model)
{
    for (size_t i = 0; i < model->count; i++) {
        const struct tsm_layer *layer = &model->layers[i];
        if (i > 0 && layer->inputs != layer[-1].outputs)
            return tsm_fail(
                EINVAL,
                "the tensor '%s' takes %u inputs, but '%s' before it gives %u; the layers must "
                "form one chain, whose order --layers A,B,... can give",
                name_of(layer), layer->inputs, name_of(layer - 1), layer[-1].outputs);
        model->widest = (uint32_t)tsm_max(model->widest, tsm_max(layer->inputs, layer->outputs));
    }
    return 0;
}

static const char *option_or_note(const struct tenshm_dataset *state, const char *given,
                                  const char *key)
{
    return given ? given : tenshm_dataset_note(state, key);
}

static const char *const activation_names[] = {[TSM_NONE] = "none",
                                               [TSM_RELU] = "relu",
                                               [TSM_TANH] = "tanh",
                                               [TSM_SIGMOID] = "sigmoid",
                                               [TSM_GELU] = "gelu"};

const char *tsm_activation_name(enum tsm_activation activation)
{
    return activation_names[activation];
}

int tsm_activation_parse(const char *name, enum tsm_activation *out)
{
    for (size_t i = 0; i < TSM_COUNT(activation_names); i++) {
        if (strcasecmp(name ? name : "none", activation_names[i]) == 0) {
            *out = (enum tsm_activation)i;
            return 0;
        }
    }
    return tsm_fail(EINVAL, "unknown activation '%s'; use relu, tanh, sigmoid, gelu or none", name);
}

static int set_activations(const struct tenshm_dataset *state,
                           const struct tenshm_dense_options *options, struct tsm_model *model)
{
    const char *between = option_or_note(state, options->activation, "activation");
    if (!between && model->count > 1)
        return tsm_fail(EINVAL, "the weights do not say what lies between their layers; give "
                                "--activation relu, tanh, sigmoid, gelu or none");
    for (size_t i = 0; i < model->count; i++)
        TSM_TRY(tsm_activation_parse(between, &model->layers[i].activation));
    return tsm_activation_parse(
        option_or_note(state, options->output_activation, "output_activation"),
        &model->layers[model->count - 1].activation);
}

/* Parse a number or a fraction, whatever the program's locale is. Returns NaN for other text. */
static double parse_scale(const char *text)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL);
    char *end;
    double scale = strtod_l(text, &end, plain);
    if (*end == '/')
        scale /= strtod_l(end + 1, &end, plain);
    freelocale(plain);
    return *end ? NAN : scale;
}

static int set_scale(const struct tenshm_dataset *state, double given, struct tsm_model *model)
{
    const char *noted = tenshm_dataset_note(state, "input_scale");
    model->input_scale = given != 0 ? given : noted ? parse_scale(noted) : 1;
    if (isfinite(model->input_scale) && model->input_scale != 0)
        return 0;
    return tsm_fail(EINVAL, "the input scale must be a number other than 0, such as 1/255");
}

int tsm_model_read(const struct tenshm_dataset *state, const struct tenshm_dense_options *options,
                   struct tsm_model *out)
{
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(state, &count);
    TSM_AUTO_FREE struct tsm_layer *layers = calloc(count + 1, sizeof(*layers));
    if (!layers)
        return tsm_fail_memory();
    struct tsm_model model = {.layers = layers};
    for (size_t i = 0; i < count; i++)
        TSM_TRY(read_tensor(state, &arrays[i], &model));
    if (model.count == 0)
        return tsm_fail(EINVAL, "there are no tensors; publish a state_dict of Linear layers");

    const char *order = option_or_note(state, options->layers, "layers");
    TSM_TRY(order ? order_as_listed(&model, order) : order_by_numbers(&model));
    TSM_TRY(check_chain(&model));
    TSM_TRY(set_activations(state, options, &model));
    TSM_TRY(set_scale(state, options->input_scale, &model));
    *out = model;
    out->layers = TSM_TAKE(layers);
    return 0;
}
