/*
 * The trainer's module for the CPU, which spreads the trials over the cores. Normally each core
 * runs whole trials. If there are more cores than trials, each phase of a step (see step.h) is
 * split into parts, and several cores share one trial.
 */
#include <cblas.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "core/error.h"
#include "core/os/module.h"
#include "core/os/threads.h"
#include "core/util.h"
#include "engines/dense/blas-fork.h"
#include "train/cpu/step.h"

/*
 * One more thread is worth its waiting between phases only if it gets this many multiply-adds of a
 * forward pass.
 */
#define MIN_WORK_PER_PART ((uint64_t)2 << 20)

/*
 * The work on a trial is a sequence of items, each of which is one part of one phase. A thread
 * takes the next item, and waits until all items of the earlier phases have finished.
 */
struct work_counters {
    _Alignas(TSM_CACHE_LINE) atomic_size_t taken, finished;
};

struct cpu_trainer {
    const struct tsm_train_plan *plan;
    unsigned threads, parts;
    /* There is a set for each thread, or for each trial if steps are split into parts. */
    struct tsm_step_buffers *buffer_sets;
    size_t buffer_set_count;
    const struct tsm_network **network_of; /* One for each trial. */
    struct work_counters *counters;        /* One for each trial. */
    struct tsm_score_sum *score_sums;      /* Indexed by [trial][part]. */
    const struct tsm_step_range *range;
    const struct tsm_score_sum *totals;
};

static unsigned choose_parts(const struct tsm_train_plan *plan, unsigned threads)
{
    uint64_t work = 0;
    for (size_t i = 0; i < plan->network_count; i++)
        work = tsm_max(work, plan->networks[i].plane * plan->batch);
    return (unsigned)tsm_max(1, tsm_min(threads / plan->trials, work / MIN_WORK_PER_PART));
}

static int create(struct tsm_train_plan *plan, void **state)
{
    struct cpu_trainer *cpu = *state = calloc(1, sizeof(*cpu));
    if (!cpu)
        return tsm_fail_memory();
    cpu->plan = plan;
    cpu->threads = tsm_parallel_width();
    cpu->parts = choose_parts(plan, cpu->threads);
    size_t buffer_sets = tsm_min(cpu->threads, plan->trials);
    cpu->buffer_sets = calloc(buffer_sets, sizeof(*cpu->buffer_sets));
    cpu->network_of = calloc(plan->trials, sizeof(const struct tsm_network *));
    cpu->counters = aligned_alloc(TSM_CACHE_LINE, plan->trials * sizeof(*cpu->counters));
    cpu->score_sums = calloc(plan->trials * cpu->parts, sizeof(*cpu->score_sums));
    if (!cpu->buffer_sets || !cpu->network_of || !cpu->counters || !cpu->score_sums)
        return tsm_fail_memory();
    while (cpu->buffer_set_count < buffer_sets)
        TSM_TRY(
            tsm_step_buffers_create(&cpu->buffer_sets[cpu->buffer_set_count++], plan, cpu->parts));
    for (struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++) {
        if (!(network->state =
                  tsm_allocate_floats(network->trials * tsm_state_floats(plan, network))))
            return tsm_fail_memory();
        for (size_t i = 0; i < network->trials; i++)
            cpu->network_of[network->first_trial + i] = network;
    }
    return 0;
}

static void destroy(void *state)
{
    struct cpu_trainer *cpu = state;
    for (size_t i = 0; i < cpu->plan->network_count; i++)
        free(cpu->plan->networks[i].state);
    for (size_t i = 0; i < cpu->buffer_set_count; i++)
        tsm_step_buffers_destroy(&cpu->buffer_sets[i]);
    free(cpu->buffer_sets);
    free(cpu->network_of);
    free(cpu->counters);
    free(cpu->score_sums);
    free(cpu);
}

static int work_on_trial(void *context, size_t index, unsigned thread)
{
    const struct cpu_trainer *cpu = context;
    size_t trial = index / cpu->parts;
    if (!isfinite(cpu->totals[trial].loss))
        return 0;
    struct tsm_step step = {
        .plan = cpu->plan,
        .network = cpu->network_of[trial],
        .buffers = &cpu->buffer_sets[cpu->parts > 1 ? trial : thread],
        .range = cpu->range,
        .trial = trial,
        .parts = cpu->parts,
    };
    struct work_counters *counters = &cpu->counters[trial];
    size_t phases = tsm_step_phases(&step);
    for (;;) {
        /* Relaxed suffices, because this only hands out numbers and guards no data. */
        size_t item = atomic_fetch_add_explicit(&counters->taken, 1, memory_order_relaxed);
        size_t phase = item / cpu->parts;
        step.index = phase / phases;
        step.part = item % cpu->parts;
        if (step.index * cpu->plan->batch >= cpu->range->rows)
            return 0;
        /*
         * Pairs with the release of `finished` below. What the earlier phases wrote is then
         * readable.
         */
        while (atomic_load_explicit(&counters->finished, memory_order_acquire) < phase * cpu->parts)
            sched_yield();
        tsm_step_run(&step, phase % phases, &cpu->score_sums[trial * cpu->parts + step.part]);
        /* Pairs with the acquire of `finished` above, and publishes what this item wrote. */
        atomic_fetch_add_explicit(&counters->finished, 1, memory_order_release);
    }
}

/*
 * Limit OpenBLAS to one thread while any trainer runs, because its threads would compete with ours.
 * The setting is global to the process, so the last trainer to finish restores it.
 */
static void limit_blas_threads(bool limit)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int users, saved;
    pthread_mutex_lock(&lock);
    if (limit && users++ == 0) {
        saved = openblas_get_num_threads();
        openblas_set_num_threads(1);
    } else if (!limit && --users == 0) {
        openblas_set_num_threads(saved);
    }
    pthread_mutex_unlock(&lock);
}

static int run(void *state, const struct tsm_step_range *range, struct tsm_score_sum *score_sums)
{
    struct cpu_trainer *cpu = state;
    size_t tasks = cpu->plan->trials * cpu->parts;
    cpu->range = range;
    cpu->totals = score_sums;
    memset(cpu->counters, 0, cpu->plan->trials * sizeof(*cpu->counters));
    memset(cpu->score_sums, 0, tasks * sizeof(*cpu->score_sums));
    tsm_blas_enter();
    limit_blas_threads(true);
    int code = tsm_parallel(tasks, cpu->threads, work_on_trial, cpu);
    limit_blas_threads(false);
    tsm_blas_leave();
    for (size_t i = 0; i < tasks; i++)
        tsm_score_sum_add(&score_sums[i / cpu->parts], cpu->score_sums[i]);
    return code;
}

TSM_MODULE(struct tsm_train_backend) = {
    .version = PACKAGE_VERSION,
    .create = create,
    .run = run,
    .destroy = destroy,
};
