/*
 * The trainer's module for the CPU. Each core takes whole trials. Where cores outnumber trials,
 * several share each phase of a trial's steps.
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

/* The multiply-adds of a forward pass that repay one more thread's waiting between phases. */
#define WORK_A_PART ((uint64_t)2 << 20)

/* Threads take tickets, each for one part of one phase, and wait for the phases before it. */
struct turns {
    _Alignas(TSM_CACHE_LINE) atomic_size_t taken, finished;
};

struct cpu {
    const struct tsm_train_plan *plan;
    unsigned threads, parts;
    struct tsm_desk *desks; /* One for each thread, or with several parts one for each trial. */
    size_t desk_count;
    const struct tsm_network **network_of; /* Each trial's. */
    struct turns *turns;                   /* Each trial's. */
    struct tsm_score_sum *score_sums;      /* [trial][part] */
    const struct tsm_step_range *range;
    const struct tsm_score_sum *totals;
};

static unsigned choose_parts(const struct tsm_train_plan *plan, unsigned threads)
{
    uint64_t work = 0;
    for (size_t i = 0; i < plan->network_count; i++)
        work = tsm_max(work, plan->networks[i].plane * plan->batch);
    return (unsigned)tsm_max(1, tsm_min(threads / plan->trials, work / WORK_A_PART));
}

static int create(struct tsm_train_plan *plan, void **state)
{
    struct cpu *cpu = *state = calloc(1, sizeof(*cpu));
    if (!cpu)
        return tsm_fail_memory();
    cpu->plan = plan;
    cpu->threads = tsm_parallel_width();
    cpu->parts = choose_parts(plan, cpu->threads);
    size_t desks = tsm_min(cpu->threads, plan->trials);
    cpu->desks = calloc(desks, sizeof(*cpu->desks));
    cpu->network_of = calloc(plan->trials, sizeof(const struct tsm_network *));
    cpu->turns = aligned_alloc(TSM_CACHE_LINE, plan->trials * sizeof(*cpu->turns));
    cpu->score_sums = calloc(plan->trials * cpu->parts, sizeof(*cpu->score_sums));
    if (!cpu->desks || !cpu->network_of || !cpu->turns || !cpu->score_sums)
        return tsm_fail_memory();
    while (cpu->desk_count < desks)
        TSM_TRY(tsm_desk_create(&cpu->desks[cpu->desk_count++], plan, cpu->parts));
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
    struct cpu *cpu = state;
    for (size_t i = 0; i < cpu->plan->network_count; i++)
        free(cpu->plan->networks[i].state);
    for (size_t i = 0; i < cpu->desk_count; i++)
        tsm_desk_destroy(&cpu->desks[i]);
    free(cpu->desks);
    free(cpu->network_of);
    free(cpu->turns);
    free(cpu->score_sums);
    free(cpu);
}

static int work_on_trial(void *context, size_t index, unsigned thread)
{
    const struct cpu *cpu = context;
    size_t trial = index / cpu->parts;
    if (!isfinite(cpu->totals[trial].loss))
        return 0;
    struct tsm_step step = {
        .plan = cpu->plan,
        .network = cpu->network_of[trial],
        .desk = &cpu->desks[cpu->parts > 1 ? trial : thread],
        .range = cpu->range,
        .trial = trial,
        .parts = cpu->parts,
    };
    struct turns *turns = &cpu->turns[trial];
    size_t phases = tsm_step_phases(&step);
    for (;;) {
        /* A ticket guards no data. */
        size_t ticket = atomic_fetch_add_explicit(&turns->taken, 1, memory_order_relaxed);
        size_t phase = ticket / cpu->parts;
        step.index = phase / phases;
        step.part = ticket % cpu->parts;
        if (step.index * cpu->plan->batch >= cpu->range->rows)
            return 0;
        /* Pairs with the release below; what the earlier phases wrote is then readable. */
        while (atomic_load_explicit(&turns->finished, memory_order_acquire) < phase * cpu->parts)
            sched_yield();
        tsm_step_run(&step, phase % phases, &cpu->score_sums[trial * cpu->parts + step.part]);
        atomic_fetch_add_explicit(&turns->finished, 1, memory_order_release);
    }
}

/* OpenBLAS has one setting for the whole process, and its threads would compete with ours. */
static void hold_blas_threads(bool hold)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int holders, saved;
    pthread_mutex_lock(&lock);
    if (hold && holders++ == 0) {
        saved = openblas_get_num_threads();
        openblas_set_num_threads(1);
    } else if (!hold && --holders == 0) {
        openblas_set_num_threads(saved);
    }
    pthread_mutex_unlock(&lock);
}

static int run(void *state, const struct tsm_step_range *range, struct tsm_score_sum *score_sums)
{
    struct cpu *cpu = state;
    size_t tasks = cpu->plan->trials * cpu->parts;
    cpu->range = range;
    cpu->totals = score_sums;
    memset(cpu->turns, 0, cpu->plan->trials * sizeof(*cpu->turns));
    memset(cpu->score_sums, 0, tasks * sizeof(*cpu->score_sums));
    tsm_blas_enter();
    hold_blas_threads(true);
    int code = tsm_parallel(tasks, cpu->threads, work_on_trial, cpu);
    hold_blas_threads(false);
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
