#include "train/cpu/step.h"

#include <cblas.h>
#include <float.h>
#include <string.h>
#include <sys/mman.h>

#include "core/error.h"
#include "core/util.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

/* Gradients are computed in blocks of this many floats, and applied while still in the cache. */
enum { GRADIENT_FLOATS = 1 << 16, MIN_GRADIENT_ROWS = 64 };

float *tsm_allocate_floats(uint64_t count)
{
    uint64_t bytes = count * sizeof(float);
    uint64_t alignment = bytes < TSM_HUGE_PAGE ? TSM_CACHE_LINE : TSM_HUGE_PAGE;
    float *floats = aligned_alloc(alignment, tsm_round_up(bytes, alignment));
    if (floats && alignment == TSM_HUGE_PAGE)
        madvise(floats, bytes, MADV_HUGEPAGE);
    return floats;
}

static uint32_t gradient_rows(const struct tsm_train_layer *layer, uint32_t batch)
{
    /*
     * OpenBLAS packs the whole batch again for each block. To repay that, a block has at least as
     * many rows as the batch.
     */
    uint64_t least = tsm_max(batch, MIN_GRADIENT_ROWS);
    uint64_t rows = tsm_max(GRADIENT_FLOATS / tsm_pitch(layer->inputs) / 16 * 16, least);
    return (uint32_t)tsm_min(rows, layer->outputs);
}

/* Returns the largest pitch that level `index` has in any network, or 0 if none is that deep. */
static uint64_t widest_level(const struct tsm_train_plan *plan, size_t index)
{
    uint64_t widest = 0;
    for (const struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++)
        if (index <= network->depth)
            widest = tsm_max(widest,
                             index ? network->layers[index - 1].outputs : network->layers->inputs);
    return tsm_pitch((uint32_t)widest);
}

int tsm_step_buffers_create(struct tsm_step_buffers *buffers, const struct tsm_train_plan *plan,
                            unsigned parts)
{
    size_t levels = 1;
    for (const struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++) {
        levels = tsm_max(levels, network->depth + 1);
        for (const struct tsm_train_layer *layer = network->layers;
             layer < network->layers + network->depth; layer++) {
            uint64_t rows = tsm_max(gradient_rows(layer, plan->batch), plan->batch);
            uint64_t floats = tsm_max(rows * tsm_pitch(layer->inputs), tsm_pitch(layer->outputs));
            buffers->scratch_floats = tsm_max(buffers->scratch_floats, floats);
        }
    }
    buffers->labels = tsm_allocate_floats((uint64_t)plan->batch * tsm_pitch(plan->label_width));
    buffers->scratch = tsm_allocate_floats(buffers->scratch_floats * parts);
    buffers->values = calloc(levels, sizeof(float *));
    buffers->deltas = calloc(levels, sizeof(float *));
    if (!buffers->labels || !buffers->scratch || !buffers->values || !buffers->deltas)
        return tsm_fail_memory();
    for (size_t i = 0; i < levels; i++, buffers->levels++) {
        uint64_t floats = plan->batch * widest_level(plan, i);
        if (!(buffers->values[i] = tsm_allocate_floats(i ? 2 * floats : floats)))
            return tsm_fail_memory();
        buffers->deltas[i] = buffers->values[i] + floats;
    }
    return 0;
}

void tsm_step_buffers_destroy(struct tsm_step_buffers *buffers)
{
    for (size_t i = 0; i < buffers->levels; i++)
        free(buffers->values[i]);
    free(buffers->values);
    free(buffers->deltas);
    free(buffers->labels);
    free(buffers->scratch);
}

static uint32_t rows_of(const struct tsm_step *step)
{
    uint32_t batch = step->plan->batch;
    return (uint32_t)tsm_min(batch, step->range->rows - step->index * batch);
}

static float *state_of(const struct tsm_step *step)
{
    const struct tsm_network *network = step->network;
    return network->state +
           (step->trial - network->first_trial) * tsm_state_floats(step->plan, network);
}

static float *scratch_of(const struct tsm_step *step)
{
    return step->buffers->scratch + step->part * step->buffers->scratch_floats;
}

struct share {
    size_t first, count;
};

/* Returns this part's share of `total` rows or columns, in whole cache lines. */
static struct share share_of(const struct tsm_step *step, uint32_t total)
{
    size_t first = tsm_min(tsm_pitch(total * step->part / step->parts), total);
    size_t end = tsm_min(tsm_pitch(total * (step->part + 1) / step->parts), total);
    return (struct share){first, end - first};
}

static void load_row(float *batch, size_t index, const struct tsm_example_array *array,
                     uint64_t row)
{
    tenshm_convert(batch + index * tsm_pitch(array->width), TENSHM_F32,
                   array->data + row * array->row_bytes, array->dtype, array->width, array->scale);
}

static void load_batch(const struct tsm_step *step)
{
    const struct tsm_step_range *range = step->range;
    struct share rows = share_of(step, rows_of(step));
    for (size_t i = rows.first; i < rows.first + rows.count; i++) {
        uint64_t row = range->first_row + step->index * step->plan->batch + i;
        if (range->first_step && step->plan->shuffle)
            row = tsm_shuffled_row(step->plan->hyperparameters[step->trial].seed, range->epoch, row,
                                   range->examples.rows);
        load_row(step->buffers->values[0], i, &range->examples.inputs, row);
        load_row(step->buffers->labels, i, &range->examples.labels, row);
    }
}

VECTORIZED static void activate(int activation, const float *restrict bias, float *restrict sums,
                                float *restrict values, int count)
{
    TSM_WITH_ACTIVATION(activation, i, count, values[i] = tsm_activate(known, sums[i] += bias[i]));
}

static void forward(const struct tsm_step *step, size_t index)
{
    const struct tsm_train_layer *layer = &step->network->layers[index];
    size_t rows = rows_of(step), in = tsm_pitch(layer->inputs), out = tsm_pitch(layer->outputs);
    struct share columns = share_of(step, layer->outputs);
    float *sums = step->buffers->deltas[index + 1] + columns.first;
    float *values = step->buffers->values[index + 1] + columns.first, *state = state_of(step);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, columns.count, layer->inputs, 1,
                step->buffers->values[index], in, state + layer->weight + columns.first * in, in, 0,
                sums, out);
    for (size_t row = 0; row < rows; row++)
        activate(layer->activation, state + layer->bias + columns.first, sums + row * out,
                 values + row * out, columns.count);
}

static void score(const struct tsm_step *step, struct tsm_score_sum *score_sum)
{
    size_t depth = step->network->depth;
    const struct tsm_train_layer *layer = &step->network->layers[depth - 1];
    size_t pitch = tsm_pitch(layer->outputs), label_pitch = tsm_pitch(step->plan->label_width);
    struct share rows = share_of(step, rows_of(step));
    for (size_t row = rows.first; row < rows.first + rows.count; row++) {
        struct tsm_output_row output_row = {step->buffers->values[depth] + row * pitch,
                                            step->buffers->labels + row * label_pitch,
                                            step->buffers->deltas[depth] + row * pitch,
                                            layer->outputs,
                                            rows_of(step),
                                            layer->activation};
        tsm_score_sum_add(score_sum, tsm_score_row(step->plan->loss, &output_row));
    }
}

VECTORIZED static void activation_backward(int activation, const float *saved,
                                           const float *restrict sums, float *deltas, int count)
{
    TSM_WITH_ACTIVATION(activation, i, count,
                        deltas[i] = tsm_activation_backward(known, saved[i], sums[i]));
}

static void backward(const struct tsm_step *step, size_t index)
{
    const struct tsm_train_layer *layer = &step->network->layers[index];
    size_t rows = rows_of(step), in = tsm_pitch(layer->inputs);
    struct share columns = share_of(step, layer->inputs);
    float *sums = scratch_of(step), *deltas = step->buffers->deltas[index] + columns.first;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, columns.count, layer->outputs, 1,
                step->buffers->deltas[index + 1], tsm_pitch(layer->outputs),
                state_of(step) + layer->weight + columns.first, in, 0, sums, in);
    int activation = layer[-1].activation;
    const float *saved = tsm_derivative_needs_input(activation)
                             ? deltas
                             : step->buffers->values[index] + columns.first;
    for (size_t row = 0; row < rows; row++)
        activation_backward(activation, saved + row * in, sums + row * in, deltas + row * in,
                            columns.count);
}

/* Apply the optimiser, and return whether the weights are still finite. */
VECTORIZED static bool optimize(int optimizer, struct tsm_coefficients coefficients,
                                const float *restrict gradients, float *restrict weights,
                                float *restrict means, float *restrict squares, size_t count)
{
    int not_finite = 0;
    for (size_t i = 0; optimizer == TENSHM_SGD && i < count; i++)
        tsm_sgd(coefficients, gradients[i], &weights[i], &means[i]);
    for (size_t i = 0; optimizer != TENSHM_SGD && i < count; i++)
        tsm_adam(coefficients, gradients[i], &weights[i], &means[i], &squares[i]);
    for (size_t i = 0; i < count; i++)
        not_finite |= !(fabsf(weights[i]) <= FLT_MAX);
    return !not_finite;
}

struct update {
    const struct tsm_step *step;
    struct tsm_coefficients coefficients;
    struct tsm_score_sum *score_sum;
};

static void apply_gradients(const struct update *update, const float *gradients, uint64_t first,
                            size_t count)
{
    int optimizer = update->step->plan->optimizer;
    uint64_t plane = update->step->network->plane;
    float *weights = state_of(update->step) + first;
    if (!optimize(optimizer, update->coefficients, gradients, weights, weights + plane,
                  optimizer == TENSHM_SGD ? NULL : weights + 2 * plane, count))
        update->score_sum->loss = NAN;
}

static void update_layer(const struct update *update, size_t index)
{
    const struct tsm_step *step = update->step;
    const struct tsm_train_layer *layer = &step->network->layers[index];
    size_t rows = rows_of(step), in = tsm_pitch(layer->inputs), out = tsm_pitch(layer->outputs);
    struct share units = share_of(step, layer->outputs);
    const float *deltas = step->buffers->deltas[index + 1] + units.first;
    float *gradients = scratch_of(step);
    size_t block = gradient_rows(layer, step->plan->batch);
    for (size_t done = 0; done < units.count; done += block) {
        size_t count = tsm_min(block, units.count - done);
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, count, layer->inputs, rows, 1,
                    deltas + done, out, step->buffers->values[index], in, 0, gradients, in);
        for (size_t i = 0; i < count; i++)
            apply_gradients(update, gradients + i * in,
                            layer->weight + (units.first + done + i) * in, layer->inputs);
    }
    memset(gradients, 0, units.count * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        cblas_saxpy(units.count, 1, deltas + row * out, 1, gradients, 1);
    apply_gradients(update, gradients, layer->bias + units.first, units.count);
}

static void update_layers(const struct tsm_step *step, struct tsm_score_sum *score_sum)
{
    struct update update = {step,
                            tsm_coefficients_at(step->plan->optimizer,
                                                &step->plan->hyperparameters[step->trial],
                                                step->range->first_step + step->index),
                            score_sum};
    for (size_t i = 0; i < step->network->depth; i++)
        update_layer(&update, i);
}

size_t tsm_step_phases(const struct tsm_step *step)
{
    return (step->range->first_step ? 2 : 1) * step->network->depth + 2;
}

void tsm_step_run(const struct tsm_step *step, size_t phase, struct tsm_score_sum *score_sum)
{
    size_t depth = step->network->depth;
    if (phase == 0)
        load_batch(step);
    else if (phase <= depth)
        forward(step, phase - 1);
    else if (phase == depth + 1)
        score(step, score_sum);
    else if (phase <= 2 * depth)
        backward(step, 2 * depth + 1 - phase);
    else
        update_layers(step, score_sum);
}
