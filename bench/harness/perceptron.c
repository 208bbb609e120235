#include "perceptron.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"
#include "tools/common/device.h"
#include "tools/common/errors.h"
#include "tools/common/options.h"

struct perceptron_shape perceptron_parse_shape(char *text)
{
    struct perceptron_shape shape = {0};
    unsigned count = 0;
    for (; text && count <= PERCEPTRON_MAX_LAYERS; count++)
        shape.widths[count] =
            cli_parse_count("--shape", strsep(&text, ","), 1, PERCEPTRON_MAX_WIDTH);
    if (text || count < 2)
        cli_misuse("--shape takes 2 to %d widths", PERCEPTRON_MAX_LAYERS + 1);
    shape.layers = count - 1;
    return shape;
}

float perceptron_random(uint64_t *state)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (float)(*state >> 40) * 0x1p-24F;
}

/* Add an array that is uniform within 1 / sqrt(inputs), as torch.nn.Linear initialises it. */
static void add_array(struct perceptron *model, const char *kind, struct tenshm_array array,
                      uint64_t inputs, uint64_t *seed)
{
    size_t index = model->count++;
    snprintf(model->names[index], sizeof(model->names[index]), "%u.%s", (unsigned)index / 2, kind);
    array.name = model->names[index];
    array.dtype = TENSHM_F32;
    uint64_t bytes = tenshm_array_bytes(&array);
    float *values = array.data = malloc(bytes);
    BENCH_REQUIRE(values);
    float bound = 1 / sqrtf((float)inputs);
    for (uint64_t i = 0; i < bytes / sizeof(float); i++)
        values[i] = (2 * perceptron_random(seed) - 1) * bound;
    model->arrays[index] = array;
}

void perceptron_make(struct perceptron *model, const struct perceptron_shape *shape, uint64_t seed)
{
    model->count = 0;
    for (unsigned layer = 0; layer < shape->layers; layer++) {
        uint64_t inputs = shape->widths[layer], outputs = shape->widths[layer + 1];
        add_array(model, "weight", (struct tenshm_array){.ndim = 2, .shape = {outputs, inputs}},
                  inputs, &seed);
        add_array(model, "bias", (struct tenshm_array){.ndim = 1, .shape = {outputs}}, inputs,
                  &seed);
    }
}

void perceptron_free(struct perceptron *model)
{
    while (model->count > 0)
        free(model->arrays[--model->count].data);
}

/* Four sums, so that each addition need not wait for the last. */
static double dot(const float *weights, const double *values, uint64_t count)
{
    double sums[4] = {0};
    uint64_t i = 0;
    for (; i + 4 <= count; i += 4)
        for (unsigned part = 0; part < 4; part++)
            sums[part] += weights[i + part] * values[i + part];
    for (; i < count; i++)
        sums[0] += weights[i] * values[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

void perceptron_apply(const struct perceptron *model, double *values)
{
    double sums[PERCEPTRON_MAX_WIDTH];
    for (size_t index = 0; index < model->count; index += 2) {
        const float *weight = model->arrays[index].data, *bias = model->arrays[index + 1].data;
        uint64_t outputs = model->arrays[index].shape[0], inputs = model->arrays[index].shape[1];
        double floor = index + 2 < model->count ? 0 : -INFINITY;
        for (uint64_t i = 0; i < outputs; i++)
            sums[i] = fmax(floor, bias[i] + dot(weight + i * inputs, values, inputs));
        memcpy(values, sums, outputs * sizeof(double));
    }
}

int perceptron_serve(const struct perceptron *model, struct tenshm_dense_options *options,
                     struct workers *workers, struct perceptron_weights *out)
{
    struct tenshm_device_info info;
    CLI_TRY(cli_choose_device(&options->device));
    CLI_TRY(tenshm_device_inspect(options->device, &info));
    CLI_TRY(tenshm_device_shrink_context(options->device));
    out->device = info.shares_memory ? info.device : TENSHM_HOST;
    struct tenshm_dataset_options place = {.device = out->device};
    CLI_TRY(tenshm_weights_create(NULL, model->arrays, model->count, &place, &out->published));
    CLI_TRY(tenshm_weights_open(tenshm_weights_name(out->published), 0, &out->served));

    struct tenshm_engine engine;
    CLI_TRY(tenshm_dense_engine(out->served, options, &engine));
    return workers_serve(workers, &engine, false);
}

void perceptron_close(struct perceptron_weights *weights)
{
    tenshm_weights_close(weights->served);
    tenshm_weights_close(weights->published);
}
