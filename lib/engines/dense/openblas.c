/* The dense engine's module for the CPU. */
#include <cblas.h>
#include <string.h>

#include "core/error.h"
#include "core/os/module.h"
#include "core/util.h"
#include "engines/dense/backend.h"
#include "engines/dense/blas-fork.h"
#include "engines/dense/few-rows.h"

/*
 * With more than FEW_THREADS threads, BLAS beats few-rows.c on its one core, unless the layer has
 * too few outputs to divide among them.
 */
enum { FEW_THREADS = 4, FEW_OUTPUTS = 64 };

struct cpu_backend {
    float *activations[2]; /* Layers read one and write the other. */
    float *parameters;
};

static int create(const struct tsm_backend_setup *setup, void **state, float **parameters)
{
    struct cpu_backend *cpu = *state = calloc(1, sizeof(*cpu));
    if (!cpu)
        return tsm_fail_memory();
    cpu->activations[0] = calloc(setup->max_rows * setup->widest, sizeof(float));
    cpu->activations[1] = calloc(setup->max_rows * setup->widest, sizeof(float));
    *parameters = cpu->parameters = calloc(setup->parameter_count + 1, sizeof(float));
    return cpu->activations[0] && cpu->activations[1] && cpu->parameters ? 0 : tsm_fail_memory();
}

static void destroy(void *state)
{
    struct cpu_backend *cpu = state;
    free(cpu->activations[0]);
    free(cpu->activations[1]);
    free(cpu->parameters);
    free(cpu);
}

static void activate(enum tsm_activation activation, float *values, size_t count)
{
    /* ReLU is the commonest case. With a constant activation, the compiler vectorises its loop. */
    for (size_t i = 0; activation == TSM_RELU && i < count; i++)
        values[i] = tsm_activate(TSM_RELU, values[i]);
    for (size_t i = 0; activation > TSM_RELU && i < count; i++)
        values[i] = tsm_activate(activation, values[i]);
}

enum method { BY_ROW, BY_TILES, BY_MATRIX };

static enum method method_for(const struct tsm_layer *layer, uint64_t rows)
{
    if (rows <= 2)
        return BY_ROW;
    bool one_core_is_enough =
        layer->outputs <= FEW_OUTPUTS || openblas_get_num_threads() <= FEW_THREADS;
    return rows <= TSM_FEW_ROWS && one_core_is_enough ? BY_TILES : BY_MATRIX;
}

/*
 * The rows that a layer reads. For BY_MATRIX they are contiguous from `starts[0]`. For the other
 * methods each has its own start.
 */
struct rows {
    int count;
    enum method method;
    const float *starts[TSM_FEW_ROWS];
};

static struct rows rows_for(const struct tsm_layer *layer, const float *values, int count)
{
    struct rows rows = {count, method_for(layer, count)};
    for (int i = 0; i < count && i < TSM_FEW_ROWS; i++)
        rows.starts[i] = values + (size_t)i * layer->inputs;
    return rows;
}

static void multiply(const struct tsm_layer *layer, const struct rows *in, float *out)
{
    int inputs = (int)layer->inputs, outputs = (int)layer->outputs;
    if (in->method == BY_TILES) {
        tsm_multiply_few(layer, in->starts, in->count, out);
        return;
    }
    tsm_blas_enter();
    if (in->method == BY_MATRIX)
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, in->count, outputs, inputs, 1,
                    in->starts[0], inputs, layer->weight, inputs, 1, out, outputs);
    for (int row = 0; in->method == BY_ROW && row < in->count; row++)
        cblas_sgemv(CblasRowMajor, CblasNoTrans, outputs, inputs, 1, layer->weight, inputs,
                    in->starts[row], 1, 1, out + (size_t)row * outputs, 1);
    tsm_blas_leave();
}

static void run_layer(const struct tsm_layer *layer, const struct rows *in, float *out)
{
    int rows = in->count, outputs = (int)layer->outputs;
    if (!layer->bias)
        memset(out, 0, (size_t)rows * outputs * sizeof(float));
    for (int row = 0; layer->bias && row < rows; row++)
        memcpy(out + (size_t)row * outputs, layer->bias, outputs * sizeof(float));
    multiply(layer, in, out);
    activate(layer->activation, out, (size_t)rows * outputs);
}

/*
 * Get the batch's rows as scaled floats. They are used in place if possible, and are otherwise
 * converted into `buffer`.
 */
static int load_inputs(const struct tsm_model *model, const struct tenshm_batch *batch,
                       float *buffer, struct rows *out)
{
    size_t count, width = model->layers[0].inputs;
    const struct tenshm_array *input = tenshm_batch_inputs(batch, &count);
    const struct tenshm_piece *pieces = tenshm_batch_pieces(batch, &count);
    *out = rows_for(model->layers, buffer, (int)input->shape[0]);
    bool in_place = input->dtype == TENSHM_F32 && model->input_scale == 1 &&
                    (count == 1 || out->method != BY_MATRIX);
    for (size_t i = 0, row = 0; i < count; row += pieces[i++].rows) {
        for (size_t k = 0; in_place && k < pieces[i].rows && row + k < TSM_FEW_ROWS; k++)
            out->starts[row + k] = (const float *)pieces[i].inputs[0] + k * width;
        if (!in_place)
            TSM_TRY(tenshm_convert(buffer + row * width, TENSHM_F32, pieces[i].inputs[0],
                                   input->dtype, pieces[i].rows * width, model->input_scale));
    }
    return 0;
}

static int start(void *state, const struct tsm_model *model, const struct tenshm_batch *batch)
{
    const struct cpu_backend *cpu = state;
    struct rows rows;
    TSM_TRY(load_inputs(model, batch, cpu->activations[0], &rows));
    for (size_t i = 0; i < model->count; i++) {
        if (i > 0)
            rows = rows_for(&model->layers[i], cpu->activations[i % 2], rows.count);
        run_layer(&model->layers[i], &rows, cpu->activations[(i + 1) % 2]);
    }
    size_t count;
    const struct tenshm_piece *pieces = tenshm_batch_pieces(batch, &count);
    const float *values = cpu->activations[model->count % 2];
    for (size_t i = 0; i < count; i++) {
        size_t size = pieces[i].rows * model->layers[model->count - 1].outputs;
        memcpy(pieces[i].outputs[0], values, size * sizeof(float));
        values += size;
    }
    return 0;
}

TSM_MODULE(struct tsm_backend) = {
    .version = PACKAGE_VERSION,
    .create = create,
    .start = start,
    .destroy = destroy,
};
