/* Choosing the kernels of a lane's steps, and queueing them. */
#include <stdio.h>

#include "core/util.h"
#include "train/gpu/trial-group.h"

TSM_EMBED_KERNELS(train_kernels, "lib/train/gpu/kernels.fatbin");

/*
 * From this size on, cuBLAS's faster products repay a second kernel to finish them. For an update
 * they never do, as the gradient would have to go through memory.
 */
enum { CUBLAS_SIDE = 384, CUBLAS_WORK = 1 << 29 };

/* Enough for four large blocks, in percent. The rest is the cache that loads wait in. */
enum { SHARED_MEMORY_SHARE = 70 };

static const struct {
    const char *name;
    uint32_t rows, columns;
} tiles[TSM_TILINGS] = {
    [TSM_SMALL] = {"small", TSM_SMALL_TILE, TSM_SMALL_TILE},
    [TSM_MEDIUM] = {"medium", TSM_MEDIUM_TILE, TSM_MEDIUM_TILE},
    [TSM_LARGE] = {"large", TSM_LARGE_TILE, TSM_LARGE_TILE},
    [TSM_READY] = {"ready", TSM_READY_ROWS, TSM_READY_COLUMNS},
};

static int load_kernel(CUmodule module, const char *name, struct tsm_kernel *out)
{
    TSM_TRY(TSM_CUDA(cuModuleGetFunction, &out->function, module, name));
    /* Kernels share a multiprocessor only if they split its cache and shared memory alike. */
    TSM_TRY(TSM_CUDA(cuFuncSetAttribute, out->function,
                     CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, SHARED_MEMORY_SHARE));
    return TSM_CUDA(cuFuncGetAttribute, &out->threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                    out->function);
}

int tsm_toolkit_load(struct tsm_toolkit *toolkit)
{
    static const char *const passes[] = {"forward", "backward", "update"};
    TSM_TRY(TSM_CUDA(cuModuleLoadData, &toolkit->module, train_kernels));
    for (size_t pass = 0; pass < TSM_PASSES; pass++) {
        for (size_t tiling = 0; tiling < (pass == TSM_UPDATE ? TSM_READY : TSM_TILINGS); tiling++) {
            char name[64];
            snprintf(name, sizeof(name), "%s_%s", passes[pass], tiles[tiling].name);
            TSM_TRY(load_kernel(toolkit->module, name, &toolkit->products[pass][tiling]));
        }
    }
    TSM_TRY(load_kernel(toolkit->module, "stage", &toolkit->stage));
    TSM_TRY(load_kernel(toolkit->module, "score", &toolkit->score));
    toolkit->stage.threads = TSM_STAGE_THREADS;
    toolkit->score.threads = TSM_SCORE_THREADS;

    CUdevice device;
    TSM_TRY(TSM_CUDA(cuCtxGetDevice, &device));
    TSM_TRY(TSM_CUDA(cuDeviceGetAttribute, &toolkit->multiprocessors,
                     CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    return TSM_CUDA(cuCtxGetStreamPriorityRange, NULL, &toolkit->urgent_priority);
}

static struct tsm_extent extent_of(const struct tsm_train_layer *layer, enum tsm_pass pass,
                                   uint32_t rows)
{
    /* Kernels finish four columns at once, and the inputs' padding makes the rest zero. */
    uint32_t inputs = (uint32_t)tsm_round_up(layer->inputs, 4);
    if (pass == TSM_FORWARD)
        return (struct tsm_extent){rows, layer->outputs, inputs};
    if (pass == TSM_BACKWARD)
        return (struct tsm_extent){rows, inputs, layer->outputs};
    return (struct tsm_extent){layer->outputs, inputs, rows};
}

static uint32_t pieces(uint32_t size, uint32_t piece)
{
    return (size + piece - 1) / piece;
}

/* In all lanes, were they like this one. */
static uint64_t count_tiles(const struct tsm_lane *lane, struct tsm_extent extent, uint32_t side)
{
    return (uint64_t)pieces(extent.rows, side) * pieces(extent.columns, side) * lane->plan->trials;
}

enum tsm_tiling tsm_lane_tiling(const struct tsm_lane *lane, size_t layer, enum tsm_pass pass)
{
    struct tsm_extent extent = extent_of(&lane->network->layers[layer], pass, lane->plan->batch);
    uint32_t narrowest = (uint32_t)tsm_min(extent.rows, extent.columns);
    if (pass != TSM_UPDATE && tsm_min(narrowest, extent.depth) >= CUBLAS_SIDE &&
        (uint64_t)extent.rows * extent.columns * extent.depth >= CUBLAS_WORK)
        return TSM_READY;
    /* The largest tile of which there are enough to go round, unless padding wastes much work. */
    uint64_t processors = lane->toolkit->multiprocessors;
    bool shallow = extent.depth <= TSM_LARGE_TILE;
    if ((narrowest > TSM_MEDIUM_TILE || shallow) &&
        2 * count_tiles(lane, extent, TSM_LARGE_TILE) >= 3 * processors)
        return TSM_LARGE;
    if ((narrowest > TSM_SMALL_TILE || shallow) &&
        4 * count_tiles(lane, extent, TSM_MEDIUM_TILE) >= 3 * processors)
        return TSM_MEDIUM;
    return TSM_SMALL;
}

uint64_t tsm_lane_product_floats(const struct tsm_lane *lane)
{
    uint64_t most = 0;
    for (size_t layer = 0; layer < lane->network->depth; layer++) {
        for (enum tsm_pass pass = 0; pass < TSM_PASSES; pass++) {
            struct tsm_extent extent =
                extent_of(&lane->network->layers[layer], pass, lane->plan->batch);
            if ((layer > 0 || pass != TSM_BACKWARD) &&
                tsm_lane_tiling(lane, layer, pass) == TSM_READY)
                most = tsm_max(most, (uint64_t)extent.rows * tsm_pitch(extent.columns));
        }
    }
    return most;
}

struct grid {
    uint32_t x, y, z;
};

/* An urgent kernel's blocks go ahead of the many that another lane's update has waiting. */
static int launch(const struct tsm_lane *lane, const struct tsm_kernel *kernel, struct grid grid,
                  bool urgent, void *job)
{
    CUlaunchAttribute priority = {.id = CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                  .value.priority = urgent ? lane->toolkit->urgent_priority : 0};
    CUlaunchConfig config = {grid.x,
                             grid.y,
                             grid.z,
                             kernel->threads,
                             1,
                             1,
                             .hStream = lane->stream,
                             .attrs = &priority,
                             .numAttrs = 1};
    return TSM_CUDA(cuLaunchKernelEx, &config, kernel->function, &job, NULL);
}

static int multiply_on_cublas(const struct tsm_lane *lane, struct tsm_layer_job *job,
                              enum tsm_pass pass, struct tsm_extent extent)
{
    const struct tsm_matrix *left = pass == TSM_FORWARD ? &job->in.values : &job->out.deltas;
    const struct tsm_matrix *right = &job->weight;
    struct tsm_matrix *product = &job->product;
    product->pitch = tsm_pitch(extent.columns);
    const float one = 1, zero = 0;
    /* cuBLAS is column-major, so it sees each matrix transposed. */
    return TSM_CUBLAS(cublasSgemmStridedBatched, lane->toolkit->cublas,
                      pass == TSM_FORWARD ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N, extent.columns,
                      extent.rows, extent.depth, &one, right->data, right->pitch,
                      right->trial_stride, left->data, left->pitch, left->trial_stride, &zero,
                      product->data, product->pitch, product->trial_stride, lane->trials);
}

/* One step of a round. */
struct step {
    uint32_t index, rows;
};

static struct tsm_layer_job job_for(const struct tsm_lane *lane, size_t layer, struct step step)
{
    struct tsm_layer_job job = lane->layers[layer];
    uint64_t first_row = (uint64_t)step.index * lane->plan->batch;
    if (layer == 0)
        job.in.values.data += first_row * job.in.values.pitch;
    job.labels.data += first_row * job.labels.pitch;
    job.coefficients += step.index * lane->trials;
    job.rows = step.rows;
    return job;
}

static int enqueue_pass(const struct tsm_lane *lane, size_t layer, enum tsm_pass pass,
                        struct step step)
{
    struct tsm_layer_job job = job_for(lane, layer, step);
    struct tsm_extent extent = extent_of(&lane->network->layers[layer], pass, step.rows);
    job.extent = extent;
    enum tsm_tiling tiling = tsm_lane_tiling(lane, layer, pass);
    if (tiling == TSM_READY)
        TSM_TRY(multiply_on_cublas(lane, &job, pass, extent));
    struct grid grid = {pieces(extent.columns, tiles[tiling].columns) + (pass == TSM_UPDATE),
                        pieces(extent.rows, tiles[tiling].rows), lane->trials};
    bool urgent = pass != TSM_UPDATE || grid.y == 1;
    return launch(lane, &lane->toolkit->products[pass][tiling], grid, urgent, &job);
}

static int enqueue_step(const struct tsm_lane *lane, struct step step, bool learning)
{
    size_t depth = lane->network->depth;
    for (size_t layer = 0; layer < depth; layer++)
        TSM_TRY(enqueue_pass(lane, layer, TSM_FORWARD, step));
    struct tsm_layer_job last = job_for(lane, depth - 1, step);
    struct grid grid = {pieces(step.rows, TSM_SCORE_THREADS / 32), 1, lane->trials};
    TSM_TRY(launch(lane, &lane->toolkit->score, grid, true, &last));
    /* A layer is updated while its weights are still in the cache from passing the gradient on. */
    for (size_t layer = depth; learning && layer-- > 0;) {
        if (layer > 0)
            TSM_TRY(enqueue_pass(lane, layer, TSM_BACKWARD, step));
        TSM_TRY(enqueue_pass(lane, layer, TSM_UPDATE, step));
    }
    return 0;
}

static int enqueue_steps(const struct tsm_lane *lane, uint32_t rows, bool learning)
{
    if (lane->workspace)
        TSM_TRY(tsm_cublas_use(lane->toolkit->cublas, lane->stream, lane->workspace,
                               TSM_WORKSPACE_BYTES));
    uint32_t batch = lane->plan->batch;
    for (uint32_t index = 0; index * batch < rows; index++) {
        struct step step = {index, (uint32_t)tsm_min(batch, rows - index * batch)};
        TSM_TRY(enqueue_step(lane, step, learning));
    }
    return 0;
}

int tsm_lane_capture(struct tsm_lane *lane)
{
    TSM_TRY(TSM_CUDA(cuStreamBeginCapture, lane->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    int code = enqueue_steps(lane, lane->steps * lane->plan->batch, true);
    CUgraph graph = NULL;
    CUresult ended = cuStreamEndCapture(lane->stream, &graph);
    if (code == 0)
        code = tsm_cuda_check(ended, "cuStreamEndCapture");
    if (code == 0)
        code = TSM_CUDA(cuGraphInstantiateWithFlags, &lane->round, graph,
                        CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    if (graph)
        cuGraphDestroy(graph);
    return code;
}

int tsm_lane_enqueue(const struct tsm_lane *lane, const struct tsm_step_range *range)
{
    bool learning = range->first_step > 0;
    uint32_t rows = (uint32_t)range->rows, batch = lane->plan->batch;
    struct tsm_stage_job job = lane->stage;
    job.range = *range;
    job.steps = learning ? pieces(rows, batch) : 0;
    job.shuffle = learning && lane->plan->shuffle;
    struct grid grid = {rows, 1, job.inputs.trial_stride ? lane->trials : 1};
    TSM_TRY(launch(lane, &lane->toolkit->stage, grid, true, &job));
    if (learning && rows == lane->steps * batch)
        return TSM_CUDA(cuGraphLaunch, lane->round, lane->stream);
    return enqueue_steps(lane, rows, learning);
}
