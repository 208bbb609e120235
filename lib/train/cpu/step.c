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

/* Gradients are made this many floats at a time, and used while they are still in the cache. */
enum { GRADIENT_FLOATS = 1 << 16, LEAST_GRADIENT_ROWS = 64 };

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
    /* Each block packs the whole batch again, so it has at least as many rows. */
    uint64_t least = tsm_max(batch, LEAST_GRADIENT_ROWS);
    uint64_t rows = tsm_max(GRADIENT_FLOATS / tsm_pitch(layer->inputs) / 16 * 16, least);
    return (uint32_t)tsm_min(rows, layer->outputs);
}

/* The widest that signal `index` is in any team. 0 past the deepest. */
static uint64_t widest_signal(const struct tsm_train_plan *plan, size_t index)
{
    uint64_t widest = 0;
    for (const struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++)
        if (index <= network->depth)
            widest = tsm_max(widest,
                             index ? network->layers[index - 1].outputs : network->layers->inputs);
    return tsm_pitch((uint32_t)widest);
}

int tsm_desk_create(struct tsm_desk *desk, const struct tsm_train_plan *plan, unsigned parts)
{
    size_t signals = 1;
    for (const struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++) {
        signals = tsm_max(signals, network->depth + 1);
        for (const struct tsm_train_layer *layer = network->layers;
             layer < network->layers + network->depth; layer++) {
            uint64_t rows = tsm_max(gradient_rows(layer, plan->batch), plan->batch);
            uint64_t floats = tsm_max(rows * tsm_pitch(layer->inputs), tsm_pitch(layer->outputs));
            desk->scratch_floats = tsm_max(desk->scratch_floats, floats);
        }
    }
    desk->labels = tsm_allocate_floats((uint64_t)plan->batch * tsm_pitch(plan->label_width));
    desk->scratch = tsm_allocate_floats(desk->scratch_floats * parts);
    desk->values = calloc(signals, sizeof(float *));
    desk->deltas = calloc(signals, sizeof(float *));
    if (!desk->labels || !desk->scratch || !desk->values || !desk->deltas)
        return tsm_fail_memory();
    for (size_t i = 0; i < signals; i++, desk->signals++) {
        uint64_t floats = plan->batch * widest_signal(plan, i);
        if (!(desk->values[i] = tsm_allocate_floats(i ? 2 * floats : floats)))
            return tsm_fail_memory();
        desk->deltas[i] = desk->values[i] + floats;
    }
    return 0;
}

void tsm_desk_destroy(struct tsm_desk *desk)
{
    for (size_t i = 0; i < desk->signals; i++)
        free(desk->values[i]);
    free(desk->values);
    free(desk->deltas);
    free(desk->labels);
    free(desk->scratch);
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
    return step->desk->scratch + step->part * step->desk->scratch_floats;
}

struct share {
    size_t first, count;
};

/* This part's share of `total` rows or columns, in whole cache lines. */
static struct share share_of(const struct tsm_step *step, uint32_t total)
{
    size_t first = tsm_min(tsm_pitch(total * step->part / step->parts), total);
    size_t end = tsm_min(tsm_pitch(total * (step->part + 1) / step->parts), total);
    return (struct share){first, end - first};
}

static void stage_row(float *batch, size_t index, const struct tsm_example_array *column,
                      uint64_t row)
{
    tenshm_convert(batch + index * tsm_pitch(column->width), TENSHM_F32,
                   column->data + row * column->row_bytes, column->dtype, column->width,
                   column->scale);
}

static void stage(const struct tsm_step *step)
{
    const struct tsm_step_range *range = step->range;
    struct share rows = share_of(step, rows_of(step));
    for (size_t i = rows.first; i < rows.first + rows.count; i++) {
        uint64_t row = range->first_row + step->index * step->plan->batch + i;
        if (range->first_step && step->plan->shuffle)
            row = tsm_shuffled_row(step->plan->hyperparameters[step->trial].seed, range->epoch, row,
                                   range->examples.rows);
        stage_row(step->desk->values[0], i, &range->examples.inputs, row);
        stage_row(step->desk->labels, i, &range->examples.labels, row);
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
    float *sums = step->desk->deltas[index + 1] + columns.first;
    float *values = step->desk->values[index + 1] + columns.first, *state = state_of(step);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, columns.count, layer->inputs, 1,
                step->desk->values[index], in, state + layer->weight + columns.first * in, in, 0,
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
        struct tsm_output_row output_row = {step->desk->values[depth] + row * pitch,
                                            step->desk->labels + row * label_pitch,
                                            step->desk->deltas[depth] + row * pitch,
                                            layer->outputs,
                                            rows_of(step),
                                            layer->activation};
        tsm_score_sum_add(score_sum, tsm_score_row(step->plan->loss, &output_row));
    }
}

VECTORIZED static void pass_back(int activation, const float *kept, const float *restrict sums,
                                 float *deltas, int count)
{
    TSM_WITH_ACTIVATION(activation, i, count,
                        deltas[i] = tsm_activation_backward(known, kept[i], sums[i]));
}

static void backward(const struct tsm_step *step, size_t index)
{
    const struct tsm_train_layer *layer = &step->network->layers[index];
    size_t rows = rows_of(step), in = tsm_pitch(layer->inputs);
    struct share columns = share_of(step, layer->inputs);
    float *sums = scratch_of(step), *deltas = step->desk->deltas[index] + columns.first;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, columns.count, layer->outputs, 1,
                step->desk->deltas[index + 1], tsm_pitch(layer->outputs),
                state_of(step) + layer->weight + columns.first, in, 0, sums, in);
    int activation = layer[-1].activation;
    const float *kept =
        tsm_derivative_needs_input(activation) ? deltas : step->desk->values[index] + columns.first;
    for (size_t row = 0; row < rows; row++)
        pass_back(activation, kept + row * in, sums + row * in, deltas + row * in, columns.count);
}

/* Whether the weights are still finite. */
VECTORIZED static bool optimize(int optimizer, struct tsm_coefficients coefficients,
                                const float *restrict gradients, float *restrict weights,
                                float *restrict means, float *restrict squares, size_t count)
{
    int broken = 0;
    for (size_t i = 0; optimizer == TENSHM_SGD && i < count; i++)
        tsm_sgd(coefficients, gradients[i], &weights[i], &means[i]);
    for (size_t i = 0; optimizer != TENSHM_SGD && i < count; i++)
        tsm_adam(coefficients, gradients[i], &weights[i], &means[i], &squares[i]);
    for (size_t i = 0; i < count; i++)
        broken |= !(fabsf(weights[i]) <= FLT_MAX);
    return !broken;
}

struct update {
    const struct tsm_step *step;
    struct tsm_coefficients coefficients;
    struct tsm_score_sum *score_sum;
};

static void apply(const struct update *update, const float *gradients, uint64_t first, size_t count)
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
    const float *deltas = step->desk->deltas[index + 1] + units.first;
    float *gradients = scratch_of(step);
    size_t block = gradient_rows(layer, step->plan->batch);
    for (size_t done = 0; done < units.count; done += block) {
        size_t count = tsm_min(block, units.count - done);
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, count, layer->inputs, rows, 1,
                    deltas + done, out, step->desk->values[index], in, 0, gradients, in);
        for (size_t i = 0; i < count; i++)
            apply(update, gradients + i * in, layer->weight + (units.first + done + i) * in,
                  layer->inputs);
    }
    memset(gradients, 0, units.count * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        cblas_saxpy(units.count, 1, deltas + row * out, 1, gradients, 1);
    apply(update, gradients, layer->bias + units.first, units.count);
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
        stage(step);
    else if (phase <= depth)
        forward(step, phase - 1);
    else if (phase == depth + 1)
        score(step, score_sum);
    else if (phase <= 2 * depth)
        backward(step, 2 * depth + 1 - phase);
    else
        update_layers(step, score_sum);
}
