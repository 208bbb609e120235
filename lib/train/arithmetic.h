/* The arithmetic of training, as PyTorch defines it. Both the CPU and the GPU code use it. */
#pragma once

#include "engines/dense/activation.h"
#include "tenshm.h"

/* ---- Random numbers ------------------------------------------------------------------------ */

/* Returns number `index` of the SplitMix64 random stream whose seed is `key`. */
TSM_ANYWHERE uint64_t tsm_splitmix(uint64_t key, uint64_t index)
{
    uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/*
 * Returns the row at `position` in an epoch's random permutation of `rows` rows. The permutation is
 * a Feistel network, which is applied repeatedly until its result is a valid row. It needs no
 * memory, and any thread can compute any part of it.
 */
TSM_ANYWHERE uint64_t tsm_shuffled_row(uint64_t seed, uint64_t epoch, uint64_t position,
                                       uint64_t rows)
{
    uint64_t key = tsm_splitmix(seed, epoch);
    unsigned half = 2;
    while ((rows - 1) >> half >> half)
        half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        uint64_t left = position >> half, right = position & mask;
        for (unsigned round = 0; round < 8; round++) {
            uint64_t mixed = (left + tsm_splitmix(key, right * 8 + round)) & mask;
            left = right;
            right = mixed;
        }
        position = left << half | right;
    } while (position >= rows);
    return position;
}

/* ---- Activations --------------------------------------------------------------------------- */

/*
 * Run `statement` for each `i` below `count`, with the activation in the variable `known`. For
 * ReLU, the commonest one, `known` is a constant, so the compiler can specialise the loop.
 */
/* NOLINTBEGIN(bugprone-macro-parentheses): one argument is a name, and one a statement. */
#define TSM_WITH_ACTIVATION(activation, i, count, statement)                                       \
    do {                                                                                           \
        if ((activation) == TSM_RELU)                                                              \
            for (int known = TSM_RELU, i = 0; (i) < (count); (i)++)                                \
                statement;                                                                         \
        else                                                                                       \
            for (int known = (activation), i = 0; (i) < (count); (i)++)                            \
                statement;                                                                         \
    } while (0)
/* NOLINTEND(bugprone-macro-parentheses) */

/*
 * The derivative of most activations can be computed from their output. For the others, the forward
 * pass must save their input.
 */
TSM_ANYWHERE bool tsm_derivative_needs_input(int activation)
{
    return activation == TSM_GELU;
}

/*
 * Returns the gradient at an activation's input, given the gradient at its output. `saved` is the
 * activation's output, or its input if tsm_derivative_needs_input() says so.
 */
TSM_ANYWHERE float tsm_activation_backward(int activation, float saved, float gradient)
{
    switch (activation) {
    case TSM_RELU:
        return saved <= 0 ? 0 : gradient;
    case TSM_TANH:
        return gradient * (1 - saved * saved);
    case TSM_SIGMOID:
        return gradient * (1 - saved) * saved;
    case TSM_GELU:
        return gradient * (0.5F * (1 + erff(saved * 0.70710678F)) +
                           saved * 0.39894228F * expf(-0.5F * saved * saved));
    default:
        return gradient;
    }
}

/* ---- Losses -------------------------------------------------------------------------------- */

/*
 * On a GPU a warp shares a row: each thread takes every 32nd column, and TSM_WARP_REDUCE then
 * combines the threads' values. On the CPU one thread takes the whole row.
 */
#ifdef __CUDACC__
#define TSM_EACH_COLUMN(i, count) for (uint32_t i = threadIdx.x % 32; i < (count); i += 32)
#define TSM_WARP_REDUCE(value, expression)                                                         \
    for (int distance = 16; distance > 0; distance /= 2) {                                         \
        float other = __shfl_xor_sync(~0U, value, distance);                                       \
        value = expression;                                                                        \
    }
#else
#define TSM_EACH_COLUMN(i, count) for (uint32_t i = 0; (i) < (count); (i)++)
#define TSM_WARP_REDUCE(value, expression)
#endif

/* The loss and the number of correct predictions, each summed over rows. */
struct tsm_score_sum {
    double loss, correct;
};

TSM_ANYWHERE void tsm_score_sum_add(struct tsm_score_sum *total, struct tsm_score_sum more)
{
    total->loss += more.loss;
    total->correct += more.correct;
}

/*
 * One row of the last layer. On entry, `delta` holds the activation's input if the derivative needs
 * that. Scoring overwrites it with the gradient of the batch's mean loss at that input.
 */
struct tsm_output_row {
    const float *output, *label;
    float *delta;
    uint32_t width, batch_rows;
    int activation;
};

TSM_ANYWHERE void tsm_set_delta(const struct tsm_output_row *row, uint32_t i, float gradient)
{
    float saved = tsm_derivative_needs_input(row->activation) ? row->delta[i] : row->output[i];
    row->delta[i] =
        tsm_activation_backward(row->activation, saved, gradient / (float)row->batch_rows);
}

TSM_ANYWHERE struct tsm_score_sum tsm_squared_error(const struct tsm_output_row *row)
{
    float sum = 0;
    TSM_EACH_COLUMN (i, row->width) {
        float error = row->output[i] - row->label[i];
        sum += error * error;
        tsm_set_delta(row, i, 2 * error / (float)row->width);
    }
    TSM_WARP_REDUCE(sum, sum + other)
    struct tsm_score_sum score_sum = {sum / (float)row->width, 0};
    return score_sum;
}

/*
 * The label is only compared, and never used as an index, because another process can change a
 * writable dataset after its labels were checked.
 */
TSM_ANYWHERE struct tsm_score_sum tsm_cross_entropy(const struct tsm_output_row *row)
{
    float label = *row->label, max_logit = -INFINITY, predicted = INFINITY, sum = 0,
          label_logit = 0;
    TSM_EACH_COLUMN (i, row->width)
        max_logit = fmaxf(max_logit, row->output[i]);
    TSM_WARP_REDUCE(max_logit, fmaxf(max_logit, other))
    TSM_EACH_COLUMN (i, row->width) {
        sum += expf(row->output[i] - max_logit);
        predicted = row->output[i] == max_logit ? fminf(predicted, (float)i) : predicted;
        label_logit = (float)i == label ? row->output[i] - max_logit : label_logit;
    }
    TSM_WARP_REDUCE(sum, sum + other)
    TSM_WARP_REDUCE(predicted, fminf(predicted, other))
    TSM_WARP_REDUCE(label_logit, label_logit + other)
    TSM_EACH_COLUMN (i, row->width)
        tsm_set_delta(row, i,
                      expf(row->output[i] - max_logit) / sum - ((float)i == label ? 1.0F : 0.0F));
    struct tsm_score_sum score_sum = {logf(sum) - label_logit, predicted == label ? 1.0 : 0.0};
    return score_sum;
}

TSM_ANYWHERE struct tsm_score_sum tsm_score_row(int loss, const struct tsm_output_row *row)
{
    return loss == TENSHM_MSE ? tsm_squared_error(row) : tsm_cross_entropy(row);
}

/* ---- Optimisers ---------------------------------------------------------------------------- */

#define TSM_BETA1 0.9
#define TSM_BETA2 0.999
#define TSM_EPSILON 1e-8F

/* These are all that differ between two trials of the same network. */
struct tsm_hyperparameters {
    uint64_t seed;
    double learning_rate, weight_decay, momentum;
};

/* The numbers that the optimiser uses in one step, derived from a trial's hyperparameters. */
struct tsm_coefficients {
    float rate;
    /* For SGD, the momentum. For Adam, the bias correction of the root mean square. */
    float momentum_or_correction;
    float l2_decay;     /* The weight decay that SGD and Adam add to the gradient. */
    float decay_factor; /* AdamW multiplies each weight by this instead. */
};

/* Steps count from 1. */
TSM_ANYWHERE struct tsm_coefficients
tsm_coefficients_at(int optimizer, const struct tsm_hyperparameters *hyperparameters, uint64_t step)
{
    struct tsm_coefficients coefficients = {(float)hyperparameters->learning_rate,
                                            (float)hyperparameters->momentum,
                                            (float)hyperparameters->weight_decay, 1};
    if (optimizer == TENSHM_SGD)
        return coefficients;
    coefficients.rate =
        (float)(hyperparameters->learning_rate / (1 - pow(TSM_BETA1, (double)step)));
    coefficients.momentum_or_correction = (float)(1 / sqrt(1 - pow(TSM_BETA2, (double)step)));
    if (optimizer == TENSHM_ADAMW) {
        coefficients.l2_decay = 0;
        coefficients.decay_factor =
            (float)(1 - hyperparameters->learning_rate * hyperparameters->weight_decay);
    }
    return coefficients;
}

/*
 * The moments of a weight that gets no gradient decay into denormal numbers, on which many CPUs
 * take 100 cycles for each operation. So the CPU rounds tiny moments to zero.
 */
TSM_ANYWHERE float tsm_flush_denormal(float moment)
{
#ifdef __CUDACC__
    return moment;
#else
    return fabsf(moment) < 1e-30F ? 0 : moment;
#endif
}

/*
 * On a GPU, an exact square root and division would double the work of an update. The approximate
 * instructions are accurate to 2 ulp.
 */
TSM_ANYWHERE float tsm_adam_direction(float mean, float square, float correction)
{
#ifdef __CUDA_ARCH__
    float root, inverse;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(square));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(root * correction + TSM_EPSILON));
    return mean * inverse;
#else
    return mean / (sqrtf(square) * correction + TSM_EPSILON);
#endif
}

TSM_ANYWHERE void tsm_sgd(struct tsm_coefficients coefficients, float gradient, float *weight,
                          float *velocity)
{
    *velocity = tsm_flush_denormal(coefficients.momentum_or_correction * *velocity +
                                   (gradient + coefficients.l2_decay * *weight));
    *weight -= coefficients.rate * *velocity;
}

TSM_ANYWHERE void tsm_adam(struct tsm_coefficients coefficients, float gradient, float *weight,
                           float *mean, float *square)
{
    gradient += coefficients.l2_decay * *weight;
    *mean = tsm_flush_denormal(*mean + (float)(1 - TSM_BETA1) * (gradient - *mean));
    *square = tsm_flush_denormal((float)TSM_BETA2 * *square +
                                 (float)(1 - TSM_BETA2) * gradient * gradient);
    *weight =
        *weight * coefficients.decay_factor -
        coefficients.rate * tsm_adam_direction(*mean, *square, coefficients.momentum_or_correction);
}
