/* Choosing the kernels for a trial group's steps, and queueing them. */
#include "core/util.h"
#include "train/gpu/trial-group.h"

TSM_EMBED_KERNELS(train_fatbin, "lib/train/gpu/kernels.fatbin");

/*
 * From this size on, cuBLAS is so much faster that it pays for a second kernel to apply the
 * epilogue. It never pays for an update, because the gradient would have to go through memory.
 */
enum { CUBLAS_SIDE = 384, CUBLAS_WORK = 1 << 29 };

/*
 * The percentage of a multiprocessor's on-chip memory to use as shared memory. It is enough for
 * four blocks with large tiles. The rest is L1 cache, which loads in flight need.
 */
enum { SHARED_MEMORY_SHARE = 70 };

static const struct {
    uint32_t rows, columns;
} tiles[TSM_TILINGS] = {
    [TSM_SMALL] = {TSM_SMALL_TILE, TSM_SMALL_TILE},
    [TSM_MEDIUM] = {TSM_MEDIUM_TILE, TSM_MEDIUM_TILE},
    [TSM_LARGE] = {TSM_LARGE_TILE, TSM_LARGE_TILE},
    [TSM_BY_CUBLAS] = {TSM_CUBLAS_TILE_ROWS, TSM_CUBLAS_TILE_COLUMNS},
};

enum { STAGE, SCORE, FIRST_PRODUCT };
#define PRODUCT(pass, tiling) (FIRST_PRODUCT + (pass)*TSM_TILINGS + (tiling))

/* An update never uses cuBLAS. */
static const char *const kernel_names[] = {
    [STAGE] = "stage",
    [SCORE] = "score",
    [PRODUCT(TSM_FORWARD, TSM_SMALL)] = "forward_small",
    [PRODUCT(TSM_FORWARD, TSM_MEDIUM)] = "forward_medium",
    [PRODUCT(TSM_FORWARD, TSM_LARGE)] = "forward_large",
    [PRODUCT(TSM_FORWARD, TSM_BY_CUBLAS)] = "forward_after_cublas",
    [PRODUCT(TSM_BACKWARD, TSM_SMALL)] = "backward_small",
    [PRODUCT(TSM_BACKWARD, TSM_MEDIUM)] = "backward_medium",
    [PRODUCT(TSM_BACKWARD, TSM_LARGE)] = "backward_large",
    [PRODUCT(TSM_BACKWARD, TSM_BY_CUBLAS)] = "backward_after_cublas",
    [PRODUCT(TSM_UPDATE, TSM_SMALL)] = "update_small",
    [PRODUCT(TSM_UPDATE, TSM_MEDIUM)] = "update_medium",
    [PRODUCT(TSM_UPDATE, TSM_LARGE)] = "update_large",
};

static int prepare_kernel(const struct tsm_kernels *kernels, size_t index,
                          struct tsm_train_kernel *out)
{
    TSM_TRY(tsm_kernels_get_function(kernels, index, &out->function));
    /* Two kernels can run on one multiprocessor at once only if they divide its memory between
     * cache and shared memory in the same way. */
    TSM_TRY(TSM_CUDA(cuFuncSetAttribute, out->function,
                     CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, SHARED_MEMORY_SHARE));
    return TSM_CUDA(cuFuncGetAttribute, &out->threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                    out->function);
}

int tsm_train_resources_load(struct tsm_train_resources *resources)
{
    struct tsm_kernels *kernels = &resources->kernels;
    TSM_TRY(tsm_kernels_load(kernels, train_fatbin, kernel_names, TSM_COUNT(kernel_names)));
    for (size_t i = 0; FIRST_PRODUCT + i < TSM_COUNT(kernel_names); i++)
        TSM_TRY(prepare_kernel(kernels, FIRST_PRODUCT + i,
                               &resources->products[i / TSM_TILINGS][i % TSM_TILINGS]));
    TSM_TRY(prepare_kernel(kernels, STAGE, &resources->stage));
    TSM_TRY(prepare_kernel(kernels, SCORE, &resources->score));
    resources->stage.threads = TSM_STAGE_THREADS;
    resources->score.threads = TSM_SCORE_THREADS;

    CUdevice device;
    TSM_TRY(TSM_CUDA(cuCtxGetDevice, &device));
    TSM_TRY(TSM_CUDA(cuDeviceGetAttribute, &resources->multiprocessors,
                     CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    return TSM_CUDA(cuCtxGetStreamPriorityRange, NULL, &resources->urgent_priority);
}

static struct tsm_product_shape shape_of(const struct tsm_train_layer *layer, enum tsm_pass pass,
                                         uint32_t rows)
{
    /* Kernels handle four columns at once. The inputs are padded with zeros, so the extra columns
     * are zero too. */
    uint32_t inputs = (uint32_t)tsm_round_up(layer->inputs, 4);
    if (pass == TSM_FORWARD)
        return (struct tsm_product_shape){rows, layer->outputs, inputs};
    if (pass == TSM_BACKWARD)
        return (struct tsm_product_shape){rows, inputs, layer->outputs};
    return (struct tsm_product_shape){layer->outputs, inputs, rows};
}

static uint32_t divide_up(uint32_t size, uint32_t chunk)
{
    return (size + chunk - 1) / chunk;
}

/* Count the tiles of all trials, as if every group had the same network as this one. */
static uint64_t count_tiles(const struct tsm_trial_group *group, struct tsm_product_shape shape,
                            uint32_t side)
{
    return (uint64_t)divide_up(shape.rows, side) * divide_up(shape.columns, side) *
           group->plan->trials;
}

enum tsm_tiling tsm_trial_group_tiling(const struct tsm_trial_group *group, size_t layer,
                                       enum tsm_pass pass)
{
    struct tsm_product_shape shape =
        shape_of(&group->network->layers[layer], pass, group->plan->batch);
    uint32_t narrowest = (uint32_t)tsm_min(shape.rows, shape.columns);
    if (pass != TSM_UPDATE && tsm_min(narrowest, shape.depth) >= CUBLAS_SIDE &&
        (uint64_t)shape.rows * shape.columns * shape.depth >= CUBLAS_WORK)
        return TSM_BY_CUBLAS;
    /* Choose the largest tile that still gives the multiprocessors enough blocks, unless its
     * padding would waste much work. */
    uint64_t processors = group->resources->multiprocessors;
    bool shallow = shape.depth <= TSM_LARGE_TILE;
    if ((narrowest > TSM_MEDIUM_TILE || shallow) &&
        2 * count_tiles(group, shape, TSM_LARGE_TILE) >= 3 * processors)
        return TSM_LARGE;
    if ((narrowest > TSM_SMALL_TILE || shallow) &&
        4 * count_tiles(group, shape, TSM_MEDIUM_TILE) >= 3 * processors)
        return TSM_MEDIUM;
    return TSM_SMALL;
}

uint64_t tsm_trial_group_product_floats(const struct tsm_trial_group *group)
{
    uint64_t most = 0;
    for (size_t layer = 0; layer < group->network->depth; layer++) {
        for (enum tsm_pass pass = 0; pass < TSM_PASSES; pass++) {
            struct tsm_product_shape shape =
                shape_of(&group->network->layers[layer], pass, group->plan->batch);
            if ((layer > 0 || pass != TSM_BACKWARD) &&
                tsm_trial_group_tiling(group, layer, pass) == TSM_BY_CUBLAS)
                most = tsm_max(most, (uint64_t)shape.rows * tsm_pitch(shape.columns));
        }
    }
    return most;
}

struct grid {
    uint32_t x, y, z;
};

/*
 * An urgent kernel gets the highest priority, so that its blocks do not wait behind the many blocks
 * of another group's update.
 */
static int launch(const struct tsm_trial_group *group, const struct tsm_train_kernel *kernel,
                  struct grid grid, bool urgent, void *job)
{
    CUlaunchAttribute priority = {.id = CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                  .value.priority = urgent ? group->resources->urgent_priority : 0};
    CUlaunchConfig config = {grid.x,
                             grid.y,
                             grid.z,
                             kernel->threads,
                             1,
                             1,
                             .hStream = group->stream,
                             .attrs = &priority,
                             .numAttrs = 1};
    return TSM_CUDA(cuLaunchKernelEx, &config, kernel->function, &job, NULL);
}

static int multiply_on_cublas(const struct tsm_trial_group *group, struct tsm_layer_job *job,
                              enum tsm_pass pass, struct tsm_product_shape shape)
{
    const struct tsm_matrix *left = pass == TSM_FORWARD ? &job->in.values : &job->out.deltas;
    const struct tsm_matrix *right = &job->weight;
    struct tsm_matrix *product = &job->product;
    product->pitch = tsm_pitch(shape.columns);
    const float one = 1, zero = 0;
    /* cuBLAS is column-major, so it sees each matrix transposed. */
    return TSM_CUBLAS(cublasSgemmStridedBatched, group->resources->cublas,
                      pass == TSM_FORWARD ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N, shape.columns,
                      shape.rows, shape.depth, &one, right->data, right->pitch, right->trial_stride,
                      left->data, left->pitch, left->trial_stride, &zero, product->data,
                      product->pitch, product->trial_stride, group->trials);
}

/* One step of a round. */
struct step {
    uint32_t index, rows;
};

static struct tsm_layer_job job_for(const struct tsm_trial_group *group, size_t layer,
                                    struct step step)
{
    struct tsm_layer_job job = group->layers[layer];
    uint64_t first_row = (uint64_t)step.index * group->plan->batch;
    if (layer == 0)
        job.in.values.data += first_row * job.in.values.pitch;
    job.labels.data += first_row * job.labels.pitch;
    job.coefficients += step.index * group->trials;
    job.rows = step.rows;
    return job;
}

static int enqueue_pass(const struct tsm_trial_group *group, size_t layer, enum tsm_pass pass,
                        struct step step)
{
    struct tsm_layer_job job = job_for(group, layer, step);
    struct tsm_product_shape shape = shape_of(&group->network->layers[layer], pass, step.rows);
    job.shape = shape;
    enum tsm_tiling tiling = tsm_trial_group_tiling(group, layer, pass);
    if (tiling == TSM_BY_CUBLAS)
        TSM_TRY(multiply_on_cublas(group, &job, pass, shape));
    struct grid grid = {divide_up(shape.columns, tiles[tiling].columns) + (pass == TSM_UPDATE),
                        divide_up(shape.rows, tiles[tiling].rows), group->trials};
    bool urgent = pass != TSM_UPDATE || grid.y == 1;
    return launch(group, &group->resources->products[pass][tiling], grid, urgent, &job);
}

static int enqueue_step(const struct tsm_trial_group *group, struct step step, bool learning)
{
    size_t depth = group->network->depth;
    for (size_t layer = 0; layer < depth; layer++)
        TSM_TRY(enqueue_pass(group, layer, TSM_FORWARD, step));
    struct tsm_layer_job last = job_for(group, depth - 1, step);
    struct grid grid = {divide_up(step.rows, TSM_SCORE_THREADS / 32), 1, group->trials};
    TSM_TRY(launch(group, &group->resources->score, grid, true, &last));
    /* Update each layer right after its backward pass, while its weights are still in the cache. */
    for (size_t layer = depth; learning && layer-- > 0;) {
        if (layer > 0)
            TSM_TRY(enqueue_pass(group, layer, TSM_BACKWARD, step));
        TSM_TRY(enqueue_pass(group, layer, TSM_UPDATE, step));
    }
    return 0;
}

static int enqueue_steps(const struct tsm_trial_group *group, uint32_t rows, bool learning)
{
    if (group->workspace)
        TSM_TRY(tsm_cublas_use(group->resources->cublas, group->stream, group->workspace,
                               TSM_WORKSPACE_BYTES));
    uint32_t batch = group->plan->batch;
    for (uint32_t index = 0; index * batch < rows; index++) {
        struct step step = {index, (uint32_t)tsm_min(batch, rows - index * batch)};
        TSM_TRY(enqueue_step(group, step, learning));
    }
    return 0;
}

int tsm_trial_group_capture(struct tsm_trial_group *group)
{
    TSM_TRY(TSM_CUDA(cuStreamBeginCapture, group->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    int code = enqueue_steps(group, group->steps * group->plan->batch, true);
    CUgraph graph = NULL;
    CUresult ended = cuStreamEndCapture(group->stream, &graph);
    if (code == 0)
        code = tsm_cuda_check(ended, "cuStreamEndCapture");
    if (code == 0)
        code = TSM_CUDA(cuGraphInstantiateWithFlags, &group->round, graph,
                        CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    if (graph)
        cuGraphDestroy(graph);
    return code;
}

int tsm_trial_group_enqueue(const struct tsm_trial_group *group, const struct tsm_step_range *range)
{
    bool learning = range->first_step > 0;
    uint32_t rows = (uint32_t)range->rows, batch = group->plan->batch;
    struct tsm_stage_job job = group->stage;
    job.range = *range;
    job.steps = learning ? divide_up(rows, batch) : 0;
    job.shuffle = learning && group->plan->shuffle;
    struct grid grid = {rows, 1, job.inputs.trial_stride ? group->trials : 1};
    TSM_TRY(launch(group, &group->resources->stage, grid, true, &job));
    if (learning && rows == group->steps * batch)
        return TSM_CUDA(cuGraphLaunch, group->round, group->stream);
    return enqueue_steps(group, rows, learning);
}
