/* The trainer's module for a GPU: dealing the trials out to lanes, and giving each its memory. */
#include "core/os/module.h"
#include "core/util.h"
#include "train/gpu/trial-group.h"

enum { LANES = 16, ALIGNMENT = 256 };
/* Of one trial's batches for a round. */
#define STAGED_BYTES (4 * TSM_MIB)

struct gpu {
    struct tsm_train_plan *plan;
    struct tsm_toolkit toolkit;
    struct tsm_lane *lanes;
    size_t lane_count;
    uint32_t round_steps;
    struct tsm_score_sum *score_sums; /* In host memory: [trial][row of a batch]. */
};

/* Hands out a lane's memory. From address 0, it measures how much that is. */
struct carver {
    const struct tsm_lane *lane;
    CUdeviceptr next;
};

static void *carve(struct carver *carver, uint64_t bytes)
{
    CUdeviceptr start = carver->next;
    carver->next += tsm_round_up(bytes, ALIGNMENT);
    return (void *)start;
}

static struct tsm_matrix carve_matrix(struct carver *carver, uint64_t rows, uint32_t width,
                                      bool shared)
{
    uint64_t floats = rows * tsm_pitch(width), copies = shared ? 1 : carver->lane->trials;
    return (struct tsm_matrix){carve(carver, copies * floats * sizeof(float)), shared ? 0 : floats,
                               tsm_pitch(width)};
}

static bool shares_batches(const struct tsm_lane *lane)
{
    const struct tsm_hyperparameters *hyperparameters =
        lane->plan->hyperparameters + lane->first_trial;
    for (size_t i = 1; lane->plan->shuffle && i < lane->trials; i++)
        if (hyperparameters[i].seed != hyperparameters[0].seed)
            return false;
    return true;
}

static void lay_out_stage(struct tsm_lane *lane, struct carver *carver)
{
    const struct tsm_train_plan *plan = lane->plan;
    struct tsm_stage_job *stage = &lane->stage;
    uint64_t rows = (uint64_t)lane->steps * plan->batch;
    bool shared = shares_batches(lane);
    stage->inputs = carve_matrix(carver, rows, lane->network->layers[0].inputs, shared);
    stage->labels = carve_matrix(carver, rows, plan->label_width, shared);
    stage->hyperparameters = carve(carver, lane->trials * sizeof(struct tsm_hyperparameters));
    stage->coefficients =
        carve(carver, sizeof(struct tsm_coefficients) * lane->steps * lane->trials);
    stage->trials = lane->trials;
    stage->optimizer = plan->optimizer;
}

/* Gives the bytes that the lane takes from `memory` on. */
static uint64_t lay_out(struct tsm_lane *lane, CUdeviceptr memory)
{
    const struct tsm_train_plan *plan = lane->plan;
    const struct tsm_network *network = lane->network;
    struct carver carver = {lane, memory};
    lay_out_stage(lane, &carver);
    lane->score_sums = carve(&carver, sizeof(struct tsm_score_sum) * lane->trials * plan->batch);
    uint64_t product = tsm_lane_product_floats(lane), stride = tsm_state_floats(plan, network);
    lane->workspace = product ? carve(&carver, TSM_WORKSPACE_BYTES) : NULL;
    struct tsm_layer_job job = {
        .out = {.values = lane->stage.inputs, .width = network->layers[0].inputs},
        .labels = lane->stage.labels,
        .product = {carve(&carver, lane->trials * product * sizeof(float)), product},
        .plane = network->plane,
        .coefficients = lane->stage.coefficients,
        .score_sums = lane->score_sums,
        .batch = plan->batch,
        .optimizer = plan->optimizer,
        .loss = plan->loss,
    };
    float *state = network->state + (lane->first_trial - network->first_trial) * stride;
    for (size_t i = 0; i < network->depth; i++) {
        const struct tsm_train_layer *layer = &network->layers[i];
        job.in = job.out;
        job.out.values = carve_matrix(&carver, plan->batch, layer->outputs, false);
        job.out.deltas = carve_matrix(&carver, plan->batch, layer->outputs, false);
        job.out.width = layer->outputs;
        job.out.activation = layer->activation;
        job.weight = (struct tsm_matrix){state + layer->weight, stride, tsm_pitch(layer->inputs)};
        job.bias = (struct tsm_matrix){state + layer->bias, stride};
        lane->layers[i] = job;
    }
    return carver.next - memory;
}

static int start_lane(struct gpu *gpu, struct tsm_lane *lane)
{
    lane->layers = calloc(lane->network->depth, sizeof(*lane->layers));
    if (!lane->layers)
        return tsm_fail_memory();
    uint64_t bytes = lay_out(lane, 0);
    TSM_TRY(TSM_CUDA(cuMemAlloc, &lane->memory, bytes));
    lay_out(lane, lane->memory);
    TSM_TRY(TSM_CUDA(cuStreamCreate, &lane->stream, CU_STREAM_NON_BLOCKING));
    TSM_TRY(TSM_CUDA(cuMemsetD8Async, lane->memory, 0, bytes, lane->stream));
    TSM_TRY(TSM_CUDA(cuMemcpyHtoDAsync, (CUdeviceptr)lane->stage.hyperparameters,
                     lane->plan->hyperparameters + lane->first_trial,
                     lane->trials * sizeof(struct tsm_hyperparameters), lane->stream));
    if (lane->workspace && !gpu->toolkit.cublas)
        TSM_TRY(TSM_CUBLAS(cublasCreate, &gpu->toolkit.cublas));
    return tsm_lane_capture(lane);
}

static void deal_network(struct gpu *gpu, const struct tsm_network *network)
{
    size_t networks = gpu->plan->network_count,
           lanes = tsm_min(network->trials, (LANES + networks - 1) / networks);
    for (size_t i = 0; i < lanes; i++) {
        size_t first = network->trials * i / lanes, end = network->trials * (i + 1) / lanes;
        gpu->lanes[gpu->lane_count++] = (struct tsm_lane){
            .toolkit = &gpu->toolkit,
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
    struct gpu *gpu = *state = calloc(1, sizeof(*gpu));
    if (!gpu)
        return tsm_fail_memory();
    gpu->plan = plan;
    gpu->round_steps = choose_round_steps(plan);
    gpu->lanes = calloc(plan->network_count + LANES, sizeof(*gpu->lanes));
    if (!gpu->lanes)
        return tsm_fail_memory();
    TSM_TRY(tsm_toolkit_load(&gpu->toolkit));
    for (struct tsm_network *network = plan->networks;
         network < plan->networks + plan->network_count; network++) {
        TSM_TRY(TSM_CUDA(cuMemAlloc, (CUdeviceptr *)&network->state,
                         network->trials * tsm_state_floats(plan, network) * sizeof(float)));
        deal_network(gpu, network);
    }
    for (size_t i = 0; i < gpu->lane_count; i++)
        TSM_TRY(start_lane(gpu, &gpu->lanes[i]));
    return TSM_CUDA(cuMemHostAlloc, (void **)&gpu->score_sums,
                    plan->trials * plan->batch * sizeof(*gpu->score_sums), 0);
}

static void destroy(void *state)
{
    struct gpu *gpu = state;
    for (size_t i = 0; i < gpu->lane_count && gpu->lanes[i].stream; i++)
        cuStreamSynchronize(gpu->lanes[i].stream);
    if (gpu->toolkit.cublas)
        cublasDestroy(gpu->toolkit.cublas);
    for (size_t i = 0; i < gpu->lane_count; i++) {
        const struct tsm_lane *lane = &gpu->lanes[i];
        if (lane->round)
            cuGraphExecDestroy(lane->round);
        if (lane->stream)
            cuStreamDestroy(lane->stream);
        if (lane->memory)
            cuMemFree(lane->memory);
        free(lane->layers);
    }
    for (size_t i = 0; i < gpu->plan->network_count && gpu->plan->networks[i].state; i++)
        cuMemFree((CUdeviceptr)gpu->plan->networks[i].state);
    if (gpu->score_sums)
        cuMemFreeHost(gpu->score_sums);
    if (gpu->toolkit.module)
        cuModuleUnload(gpu->toolkit.module);
    free(gpu->lanes);
    free(gpu);
}

/* Queue a copy of a lane's score sums to the host, and start them afresh. */
static int fetch_score_sums(const struct gpu *gpu, const struct tsm_lane *lane)
{
    uint64_t batch = gpu->plan->batch, bytes = lane->trials * batch * sizeof(struct tsm_score_sum);
    TSM_TRY(TSM_CUDA(cuMemcpyDtoHAsync, gpu->score_sums + lane->first_trial * batch,
                     (CUdeviceptr)lane->score_sums, bytes, lane->stream));
    return TSM_CUDA(cuMemsetD8Async, (CUdeviceptr)lane->score_sums, 0, bytes, lane->stream);
}

static int run(void *state, const struct tsm_step_range *range, struct tsm_score_sum *score_sums)
{
    const struct gpu *gpu = state;
    uint64_t batch = gpu->plan->batch, round_rows = gpu->round_steps * batch;
    struct tsm_step_range round = *range;
    for (uint64_t done = 0; done < range->rows; done += round_rows) {
        round.first_row = range->first_row + done;
        round.rows = tsm_min(round_rows, range->rows - done);
        round.first_step = range->first_step ? range->first_step + done / batch : 0;
        for (size_t i = 0; i < gpu->lane_count; i++)
            TSM_TRY(tsm_lane_enqueue(&gpu->lanes[i], &round));
    }
    for (size_t i = 0; i < gpu->lane_count; i++)
        TSM_TRY(fetch_score_sums(gpu, &gpu->lanes[i]));
    for (size_t i = 0; i < gpu->lane_count; i++)
        TSM_TRY(TSM_CUDA(cuStreamSynchronize, gpu->lanes[i].stream));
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
