/*
 * The trainer's module for a GPU. It divides the trials into groups, lays out the memory of each,
 * and runs them round by round. launch.c queues the kernels.
 */
#include "core/os/module.h"
#include "core/util.h"
#include "train/gpu/trial-group.h"

enum { TARGET_GROUPS = 16, ALIGNMENT = 256 };
/* The most bytes that one trial's batches may take in a round of several steps. */
#define STAGED_BYTES (4 * TSM_MIB)

struct gpu_trainer {
    struct tsm_train_plan *plan;
    struct tsm_train_resources resources;
    struct tsm_trial_group *groups;
    size_t group_count;
    uint32_t round_steps;
    struct tsm_score_sum *score_sums; /* In host memory: [trial][row of a batch]. */
};

/*
 * A bump allocator for a group's device memory. Started at address 0, it measures the size needed.
 */
struct arena {
    const struct tsm_trial_group *group;
    CUdeviceptr next;
};

static void *arena_take(struct arena *arena, uint64_t bytes)
{
    CUdeviceptr start = arena->next;
    arena->next += tsm_round_up(bytes, ALIGNMENT);
    return (void *)start;
}

static struct tsm_matrix arena_take_matrix(struct arena *arena, uint64_t rows, uint32_t width,
                                           bool shared)
{
    uint64_t floats = rows * tsm_pitch(width), copies = shared ? 1 : arena->group->trials;
    return (struct tsm_matrix){arena_take(arena, copies * floats * sizeof(float)),
                               shared ? 0 : floats, tsm_pitch(width)};
}

static bool shares_batches(const struct tsm_trial_group *group)
{
    const struct tsm_hyperparameters *hyperparameters =
        group->plan->hyperparameters + group->first_trial;
    for (size_t i = 1; group->plan->shuffle && i < group->trials; i++)
        if (hyperparameters[i].seed != hyperparameters[0].seed)
            return false;
    return true;
}

static void lay_out_stage(struct tsm_trial_group *group, struct arena *arena)
{
    const struct tsm_train_plan *plan = group->plan;
    struct tsm_stage_job *stage = &group->stage;
    uint64_t rows = (uint64_t)group->steps * plan->batch;
    bool shared = shares_batches(group);
    stage->inputs = arena_take_matrix(arena, rows, group->network->layers[0].inputs, shared);
    stage->labels = arena_take_matrix(arena, rows, plan->label_width, shared);
    stage->hyperparameters = arena_take(arena, group->trials * sizeof(struct tsm_hyperparameters));
    stage->coefficients =
        arena_take(arena, sizeof(struct tsm_coefficients) * group->steps * group->trials);
    stage->trials = group->trials;
    stage->optimizer = plan->optimizer;
}

/* Lay out the group's buffers, starting at `memory`. Returns the number of bytes that they take. */
static uint64_t lay_out(struct tsm_trial_group *group, CUdeviceptr memory)
{
    const struct tsm_train_plan *plan = group->plan;
    const struct tsm_network *network = group->network;
    struct arena arena = {group, memory};
    lay_out_stage(group, &arena);
    group->score_sums =
        arena_take(&arena, sizeof(struct tsm_score_sum) * group->trials * plan->batch);
    uint64_t product = tsm_trial_group_product_floats(group),
             stride = tsm_state_floats(plan, network);
    group->workspace = product ? arena_take(&arena, TSM_WORKSPACE_BYTES) : NULL;
    struct tsm_layer_job job = {
        .out = {.values = group->stage.inputs, .width = network->layers[0].inputs},
        .labels = group->stage.labels,
        .product = {arena_take(&arena, group->trials * product * sizeof(float)), product},
        .plane = network->plane,
        .coefficients = group->stage.coefficients,
        .score_sums = group->score_sums,
        .batch = plan->batch,
        .optimizer = plan->optimizer,
        .loss = plan->loss,
    };
    float *state = network->state + (group->first_trial - network->first_trial) * stride;
    for (size_t i = 0; i < network->depth; i++) {
        const struct tsm_train_layer *layer = &network->layers[i];
        job.in = job.out;
        job.out.values = arena_take_matrix(&arena, plan->batch, layer->outputs, false);
        job.out.deltas = arena_take_matrix(&arena, plan->batch, layer->outputs, false);
        job.out.width = layer->outputs;
        job.out.activation = layer->activation;
        job.weight = (struct tsm_matrix){state + layer->weight, stride, tsm_pitch(layer->inputs)};
        job.bias = (struct tsm_matrix){state + layer->bias, stride};
        group->layers[i] = job;
    }
    return arena.next - memory;
}

static int start_group(struct gpu_trainer *gpu, struct tsm_trial_group *group)
{
    group->layers = calloc(group->network->depth, sizeof(*group->layers));
    if (!group->layers)
        return tsm_fail_memory();
    uint64_t bytes = lay_out(group, 0);
    TSM_TRY(TSM_CUDA(cuMemAlloc, &group->memory, bytes));
    lay_out(group, group->memory);
    TSM_TRY(TSM_CUDA(cuStreamCreate, &group->stream, CU_STREAM_NON_BLOCKING));
    TSM_TRY(TSM_CUDA(cuMemsetD8Async, group->memory, 0, bytes, group->stream));
    TSM_TRY(TSM_CUDA(cuMemcpyHtoDAsync, (CUdeviceptr)group->stage.hyperparameters,
                     group->plan->hyperparameters + group->first_trial,
                     group->trials * sizeof(struct tsm_hyperparameters), group->stream));
    if (group->workspace && !gpu->resources.cublas)
        TSM_TRY(TSM_CUBLAS(cublasCreate, &gpu->resources.cublas));
    return tsm_trial_group_capture(group);
}

static void split_into_groups(struct gpu_trainer *gpu, const struct tsm_network *network)
{
    size_t networks = gpu->plan->network_count,
           groups = tsm_min(network->trials, (TARGET_GROUPS + networks - 1) / networks);
    for (size_t i = 0; i < groups; i++) {
        size_t first = network->trials * i / groups, end = network->trials * (i + 1) / groups;
        gpu->groups[gpu->group_count++] = (struct tsm_trial_group){
            .resources = &gpu->resources,
            .plan = gpu->plan,
            .network = network,
            .first_trial = network->first_trial + first,
            .trials = (uint32_t)(end - first),
            .steps = gpu->round_steps,
        };
    }
}

static uint32_t choose_round_steps(const struct tsm_train_plan *plan)
{
    uint64_t row = tsm_pitch(plan->networks->layers->inputs) + tsm_pitch(plan->label_width);
    uint32_t steps = TSM_ROUND_STEPS;
    while (steps > 1 && row * sizeof(float) * plan->batch * steps > STAGED_BYTES)
        steps /= 2;
    return steps;
}

static int create(struct tsm_train_plan *plan, void **state)
{
    struct gpu_trainer *gpu = *state = calloc(1, sizeof(*gpu));
    if (!gpu)
        return tsm_fail_memory();
    gpu->plan = plan;
    gpu->round_steps = choose_round_steps(plan);
    gpu->groups = calloc(plan->network_count + TARGET_GROUPS, sizeof(*gpu->groups));
    if (!gpu->groups)
        return tsm_fail_memory();
    TSM_TRY(tsm_train_resources_load(&gpu->resources));
    for (struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++) {
        TSM_TRY(TSM_CUDA(cuMemAlloc, (CUdeviceptr *)&network->state,
                         network->trials * tsm_state_floats(plan, network) * sizeof(float)));
        split_into_groups(gpu, network);
    }
    for (size_t i = 0; i < gpu->group_count; i++)
        TSM_TRY(start_group(gpu, &gpu->groups[i]));
    return TSM_CUDA(cuMemHostAlloc, (void **)&gpu->score_sums,
                    plan->trials * plan->batch * sizeof(*gpu->score_sums), 0);
}

static void destroy(void *state)
{
    struct gpu_trainer *gpu = state;
    for (size_t i = 0; i < gpu->group_count && gpu->groups[i].stream; i++)
        cuStreamSynchronize(gpu->groups[i].stream);
    if (gpu->resources.cublas)
        cublasDestroy(gpu->resources.cublas);
    for (size_t i = 0; i < gpu->group_count; i++) {
        const struct tsm_trial_group *group = &gpu->groups[i];
        if (group->round)
            cuGraphExecDestroy(group->round);
        if (group->stream)
            cuStreamDestroy(group->stream);
        if (group->memory)
            cuMemFree(group->memory);
        free(group->layers);
    }
    for (size_t i = 0; i < gpu->plan->network_count && gpu->plan->networks[i].state; i++)
        cuMemFree((CUdeviceptr)gpu->plan->networks[i].state);
    if (gpu->score_sums)
        cuMemFreeHost(gpu->score_sums);
    tsm_kernels_unload(&gpu->resources.kernels);
    free(gpu->groups);
    free(gpu);
}

/* Queue a copy of a group's score sums to the host, and then their reset to zero. */
static int fetch_score_sums(const struct gpu_trainer *gpu, const struct tsm_trial_group *group)
{
    uint64_t batch = gpu->plan->batch, bytes = group->trials * batch * sizeof(struct tsm_score_sum);
    TSM_TRY(TSM_CUDA(cuMemcpyDtoHAsync, gpu->score_sums + group->first_trial * batch,
                     (CUdeviceptr)group->score_sums, bytes, group->stream));
    return TSM_CUDA(cuMemsetD8Async, (CUdeviceptr)group->score_sums, 0, bytes, group->stream);
}

static int run(void *state, const struct tsm_step_range *range, struct tsm_score_sum *score_sums)
{
    const struct gpu_trainer *gpu = state;
    uint64_t batch = gpu->plan->batch, round_rows = gpu->round_steps * batch;
    struct tsm_step_range round = *range;
    for (uint64_t done = 0; done < range->rows; done += round_rows) {
        round.first_row = range->first_row + done;
        round.rows = tsm_min(round_rows, range->rows - done);
        round.first_step = range->first_step ? range->first_step + done / batch : 0;
        for (size_t i = 0; i < gpu->group_count; i++)
            TSM_TRY(tsm_trial_group_enqueue(&gpu->groups[i], &round));
    }
    for (size_t i = 0; i < gpu->group_count; i++)
        TSM_TRY(fetch_score_sums(gpu, &gpu->groups[i]));
    for (size_t i = 0; i < gpu->group_count; i++)
        TSM_TRY(TSM_CUDA(cuStreamSynchronize, gpu->groups[i].stream));
    for (size_t i = 0; i < gpu->plan->trials * batch; i++)
        tsm_score_sum_add(&score_sums[i / batch], gpu->score_sums[i]);
    return 0;
}

TSM_MODULE(struct tsm_train_backend) = {
    .version = PACKAGE_VERSION,
    .create = create,
    .run = run,
    .destroy = destroy,
};
