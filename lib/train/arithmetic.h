/* The arithmetic of training, as PyTorch defines it, for host and device code alike. */
#pragma once

#include "engines/dense/activation.h"
#include "tenshm.h"

/* ---- Random numbers ------------------------------------------------------------------------ */

/* Number `index` of the SplitMix64 stream `key`. */
TSM_ANYWHERE uint64_t tsm_mix(uint64_t key, uint64_t index)
{
    uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/*
 * The row at `position` in an epoch's order of `rows`. The order is a Feistel network, applied
 * until it lands on a row, so it takes no memory and any thread can read any part of it.
 */
TSM_ANYWHERE uint64_t tsm_shuffled(uint64_t seed, uint64_t epoch, uint64_t position, uint64_t rows)
{
    uint64_t key = tsm_mix(seed, epoch);
    unsigned half = 2;
    while ((rows - 1) >> half >> half)
        half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        uint64_t left = position >> half, right = position & mask;
        for (unsigned round = 0; round < 8; round++) {
            uint64_t mixed = (left + tsm_mix(key, right * 8 + round)) & mask;
            left = right;
            right = mixed;
        }
        position = left << half | right;
    } while (position >= rows);
    return position;
}

/* ---- Activations --------------------------------------------------------------------------- */

/* Loop over `statement` with the activation as `known`: a constant, in the commonest case. */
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

/* Most slopes follow from the activation's result. For the others, its argument is kept. */
TSM_ANYWHERE bool tsm_slope_needs_argument(int activation)
{
    return activation == TSM_GELU;
}

/* The gradient before an activation, from the one after it and the value that was kept. */
TSM_ANYWHERE float tsm_pass_back(int activation, float kept, float gradient)
{
    switch (activation) {
    case TSM_RELU:
        return kept <= 0 ? 0 : gradient;
    case TSM_TANH:
        return gradient * (1 - kept * kept);
    case TSM_SIGMOID:
        return gradient * (1 - kept) * kept;
    case TSM_GELU:
        return gradient * (0.5F * (1 + erff(kept * 0.70710678F)) +
                           kept * 0.39894228F * expf(-0.5F * kept * kept));
    default:
        return gradient;
    }
}

/* ---- Losses -------------------------------------------------------------------------------- */

/* On a GPU a warp shares a row, and each of its threads takes every 32nd column. */
#ifdef __CUDACC__
#define TSM_EACH_COLUMN(i, count) for (uint32_t i = threadIdx.x % 32; i < (count); i += 32)
#define TSM_COMBINE(value, expression)                                                             \
    for (int distance = 16; distance > 0; distance /= 2) {                                         \
        float other = __shfl_xor_sync(~0U, value, distance);                                       \
        value = expression;                                                                        \
    }
#else
#define TSM_EACH_COLUMN(i, count) for (uint32_t i = 0; (i) < (count); (i)++)
#define TSM_COMBINE(value, expression)
#endif

/* Sums over rows. */
struct tsm_tally {
    double loss, correct;
};

TSM_ANYWHERE void tsm_tally_add(struct tsm_tally *total, struct tsm_tally more)
{
    total->loss += more.loss;
    total->correct += more.correct;
}

/* One row of the last layer. `delta` gets the gradient of the batch's mean loss. */
struct tsm_outcome {
    const float *output, *label;
    float *delta;
    uint32_t width, batch_rows;
    int activation;
};

TSM_ANYWHERE void tsm_blame(const struct tsm_outcome *row, uint32_t i, float gradient)
{
    float kept = tsm_slope_needs_argument(row->activation) ? row->delta[i] : row->output[i];
    row->delta[i] = tsm_pass_back(row->activation, kept, gradient / (float)row->batch_rows);
}

TSM_ANYWHERE struct tsm_tally tsm_squared_error(const struct tsm_outcome *row)
{
    float sum = 0;
    TSM_EACH_COLUMN (i, row->width) {
        float error = row->output[i] - row->label[i];
        sum += error * error;
        tsm_blame(row, i, 2 * error / (float)row->width);
    }
    TSM_COMBINE(sum, sum + other)
    struct tsm_tally tally = {sum / (float)row->width, 0};
    return tally;
}

/* The label is compared and never used as an index, since a writable dataset can change. */
TSM_ANYWHERE struct tsm_tally tsm_cross_entropy(const struct tsm_outcome *row)
{
    float label = *row->label, top = -INFINITY, guess = INFINITY, sum = 0, chosen = 0;
    TSM_EACH_COLUMN (i, row->width)
        top = fmaxf(top, row->output[i]);
    TSM_COMBINE(top, fmaxf(top, other))
    TSM_EACH_COLUMN (i, row->width) {
        sum += expf(row->output[i] - top);
        guess = row->output[i] == top ? fminf(guess, (float)i) : guess;
        chosen = (float)i == label ? row->output[i] - top : chosen;
    }
    TSM_COMBINE(sum, sum + other)
    TSM_COMBINE(guess, fminf(guess, other))
    TSM_COMBINE(chosen, chosen + other)
    TSM_EACH_COLUMN (i, row->width)
        tsm_blame(row, i, expf(row->output[i] - top) / sum - ((float)i == label ? 1.0F : 0.0F));
    struct tsm_tally tally = {logf(sum) - chosen, guess == label ? 1.0 : 0.0};
    return tally;
}

TSM_ANYWHERE struct tsm_tally tsm_score(int loss, const struct tsm_outcome *row)
{
    return loss == TENSHM_MSE ? tsm_squared_error(row) : tsm_cross_entropy(row);
}

/* ---- Optimisers ---------------------------------------------------------------------------- */

#define TSM_BETA1 0.9
#define TSM_BETA2 0.999
#define TSM_EPSILON 1e-8F

/* What sets one trial apart from another of its shape. */
struct tsm_recipe {
    uint64_t seed;
    double learning_rate, weight_decay, momentum;
};

/* A recipe's coefficients for one step. */
struct tsm_rule {
    float rate;
    float inertia; /* SGD's momentum, or what corrects the bias of Adam's root mean square. */
    float penalty; /* Weight decay that joins the gradient. */
    float shrink;  /* Weight decay that does not. */
};

/* Steps count from 1. */
TSM_ANYWHERE struct tsm_rule tsm_rule_at(int optimizer, const struct tsm_recipe *recipe,
                                         uint64_t step)
{
    struct tsm_rule rule = {(float)recipe->learning_rate, (float)recipe->momentum,
                            (float)recipe->weight_decay, 1};
    if (optimizer == TENSHM_SGD)
        return rule;
    rule.rate = (float)(recipe->learning_rate / (1 - pow(TSM_BETA1, (double)step)));
    rule.inertia = (float)(1 / sqrt(1 - pow(TSM_BETA2, (double)step)));
    if (optimizer == TENSHM_ADAMW) {
        rule.penalty = 0;
        rule.shrink = (float)(1 - recipe->learning_rate * recipe->weight_decay);
    }
    return rule;
}

/* An idle weight's moments decay into denormal numbers, which many CPUs take 100 cycles over. */
TSM_ANYWHERE float tsm_flush(float moment)
{
#ifdef __CUDACC__
    return moment;
#else
    return fabsf(moment) < 1e-30F ? 0 : moment;
#endif
}

/* A GPU's exact root and quotient would double an update's work; these are good to 2 ulp. */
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

TSM_ANYWHERE void tsm_sgd(struct tsm_rule rule, float gradient, float *weight, float *velocity)
{
    *velocity = tsm_flush(rule.inertia * *velocity + (gradient + rule.penalty * *weight));
    *weight -= rule.rate * *velocity;
}

TSM_ANYWHERE void tsm_adam(struct tsm_rule rule, float gradient, float *weight, float *mean,
                           float *square)
{
    gradient += rule.penalty * *weight;
    *mean = tsm_flush(*mean + (float)(1 - TSM_BETA1) * (gradient - *mean));
    *square = tsm_flush((float)TSM_BETA2 * *square + (float)(1 - TSM_BETA2) * gradient * gradient);
    *weight = *weight * rule.shrink - rule.rate * tsm_adam_direction(*mean, *square, rule.inertia);
}
