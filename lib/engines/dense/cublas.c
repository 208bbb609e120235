/* The dense engine's module for a GPU. Each lane has a stream, so that batches overlap. */
#include "engines/dense/cublas.h"

#include "core/os/module.h"
#include "cuda/batch-stream.h"
#include "engines/dense/backend.h"
#include "engines/dense/kernels.h"

TSM_EMBED_KERNELS(dense_kernels, "lib/engines/dense/kernels.fatbin");

#define WORKSPACE_BYTES (32 * TSM_MIB) /* As cuBLAS's manual recommends for Hopper. */
#define FIRST_BUFFER_BYTES TSM_MIB
#define ALIGNMENT 256
#define MAX_SMALL_INPUTS 16384
#define MAX_LONE_ROW_INPUTS 4096
#define MAX_SMALL_PRODUCTS (1 << 28)
/* From this size on, a piece repays a call to a copy engine. Those run in both directions at once
 * and beside the products, which kernels that wait for PCIe do not. */
#define LARGE_PIECE_BYTES (128 * 1024)

struct lane {
    struct tsm_lane queue;
    float *activations[2]; /* Layers read one and write the other. */
    CUdeviceptr workspace; /* Made when cuBLAS is first needed. */
    CUdeviceptr grown; /* The buffers start small, and get their full size when a batch needs it. */
};

struct gpu {
    cublasHandle_t cublas;
    const struct lane *cublas_lane; /* Whose stream and workspace cuBLAS has. */
    CUmodule module;
    CUfunction load_rows, finish_rows, run_chain;
    CUdeviceptr memory;
    uint64_t full_buffer_bytes;
    struct lane lanes[TENSHM_MAX_DEPTH];
};

static int load_kernels(struct gpu *gpu)
{
    TSM_TRY(TSM_CUDA(cuModuleLoadData, &gpu->module, dense_kernels));
    TSM_TRY(TSM_CUDA(cuModuleGetFunction, &gpu->load_rows, gpu->module, "load_rows"));
    TSM_TRY(TSM_CUDA(cuModuleGetFunction, &gpu->finish_rows, gpu->module, "finish_rows"));
    return TSM_CUDA(cuModuleGetFunction, &gpu->run_chain, gpu->module, "run_chain");
}

static void *carve(CUdeviceptr *next, uint64_t size)
{
    *next += size;
    return (void *)(*next - size);
}

static int create_lanes(struct gpu *gpu, const struct tsm_backend_setup *setup, float **parameters)
{
    gpu->full_buffer_bytes =
        tsm_round_up(setup->max_rows * setup->widest * sizeof(float), ALIGNMENT);
    uint64_t lane_bytes = 2 * FIRST_BUFFER_BYTES;
    TSM_TRY(TSM_CUDA(cuMemAlloc, &gpu->memory,
                     setup->depth * lane_bytes + setup->parameter_count * sizeof(float)));
    CUdeviceptr next = gpu->memory;
    for (unsigned i = 0; i < setup->depth; i++) {
        struct lane *lane = &gpu->lanes[i];
        lane->activations[0] = carve(&next, FIRST_BUFFER_BYTES);
        lane->activations[1] = carve(&next, FIRST_BUFFER_BYTES);
        TSM_TRY(tsm_lane_open(&lane->queue));
    }
    *parameters = (float *)next;
    return 0;
}

static int create(const struct tsm_backend_setup *setup, void **state, float **parameters)
{
    struct gpu *gpu = *state = calloc(1, sizeof(*gpu));
    if (!gpu)
        return tsm_fail_memory();
    TSM_TRY(load_kernels(gpu));
    TSM_TRY(create_lanes(gpu, setup, parameters));
    TSM_TRY(TSM_CUBLAS(cublasCreate, &gpu->cublas));
    return TSM_CUBLAS(cublasSetMathMode, gpu->cublas,
                      setup->tf32 ? CUBLAS_TF32_TENSOR_OP_MATH : CUBLAS_DEFAULT_MATH);
}

static void destroy(void *state)
{
    struct gpu *gpu = state;
    for (unsigned i = 0; i < TENSHM_MAX_DEPTH; i++)
        tsm_lane_drain(&gpu->lanes[i].queue);
    if (gpu->cublas)
        cublasDestroy(gpu->cublas);
    for (unsigned i = 0; i < TENSHM_MAX_DEPTH; i++) {
        tsm_lane_close(&gpu->lanes[i].queue);
        if (gpu->lanes[i].grown)
            cuMemFree(gpu->lanes[i].grown);
        if (gpu->lanes[i].workspace)
            cuMemFree(gpu->lanes[i].workspace);
    }
    if (gpu->memory)
        cuMemFree(gpu->memory);
    if (gpu->module)
        cuModuleUnload(gpu->module);
    free(gpu);
}

static unsigned blocks_for(uint32_t count, uint32_t each)
{
    return (count + each - 1) / each;
}

static int launch(CUfunction kernel, const struct lane *lane, unsigned across, unsigned down,
                  void *arguments)
{
    return TSM_CUDA(cuLaunchKernel, kernel, across, down, 1, TSM_DENSE_THREADS, 1, 1, 0,
                    lane->queue.stream, &arguments, NULL);
}

static int multiply(struct gpu *gpu, struct lane *lane, const struct tsm_layer *layer,
                    uint32_t rows, const float *in, float *out)
{
    if (!lane->workspace)
        TSM_TRY(TSM_CUDA(cuMemAlloc, &lane->workspace, WORKSPACE_BYTES));
    if (gpu->cublas_lane != lane) {
        TSM_TRY(tsm_cublas_use(gpu->cublas, lane->queue.stream, (void *)lane->workspace,
                               WORKSPACE_BYTES));
        gpu->cublas_lane = lane;
    }
    const float one = 1, zero = 0;
    int inputs = (int)layer->inputs, outputs = (int)layer->outputs;
    /* cuBLAS is column-major, so it sees each matrix transposed. */
    if (rows == 1)
        return TSM_CUBLAS(cublasSgemv, gpu->cublas, CUBLAS_OP_T, inputs, outputs, &one,
                          layer->weight, inputs, in, 1, &zero, out, 1);
    return TSM_CUBLAS(cublasSgemm, gpu->cublas, CUBLAS_OP_T, CUBLAS_OP_N, outputs, (int)rows,
                      inputs, &one, layer->weight, inputs, in, inputs, &zero, out, outputs);
}

/* Where run_chain beats cuBLAS and a second launch. Long rows are better split up. */
static bool is_small(const struct tsm_layer *layer, uint32_t rows)
{
    uint64_t products = tsm_round_up(rows, TSM_DENSE_TILE) * layer->inputs * layer->outputs;
    return layer->inputs <= (rows > 1 ? MAX_SMALL_INPUTS : MAX_LONE_ROW_INPUTS) &&
           products <= MAX_SMALL_PRODUCTS;
}

/* The steps of a batch that have been put off, to go in one launch. */
struct chain {
    struct tsm_chain_arguments job;
    unsigned blocks;
};

static int launch_chain(const struct gpu *gpu, const struct lane *lane, struct chain *chain)
{
    struct tsm_chain_arguments *job = &chain->job;
    if (job->count > 0)
        TSM_TRY(launch(gpu->run_chain, lane, chain->blocks, 1, job));
    else if (chain->blocks > 0)
        TSM_TRY(launch(gpu->load_rows, lane, chain->blocks / job->rows, job->rows, &job->load));
    job->count = chain->blocks = 0;
    return 0;
}

/* Layer `index` reads one buffer and writes the other. A `flag` sends its rows to the clients. */
static int run_layer(struct gpu *gpu, struct lane *lane, const struct tsm_layer *layer,
                     size_t index, uint32_t *flag, struct chain *chain)
{
    struct tsm_chain_arguments *job = &chain->job;
    const float *from = lane->activations[index % 2];
    struct tsm_epilogue epilogue = {lane->activations[(index + 1) % 2], layer->bias, layer->outputs,
                                    layer->activation};
    bool small = is_small(layer, job->rows);
    if (!small || job->count == TSM_CHAIN_LAYERS)
        TSM_TRY(launch_chain(gpu, lane, chain));
    job->delivery.news.flag = flag;
    if (small) {
        job->layers[job->count++] =
            (struct tsm_small_layer){from, layer->weight, layer->inputs, chain->blocks, epilogue};
        chain->blocks +=
            blocks_for(layer->outputs, TSM_DENSE_TILE) * blocks_for(job->rows, TSM_DENSE_TILE);
        return 0;
    }
    TSM_TRY(multiply(gpu, lane, layer, job->rows, from, epilogue.values));
    return launch(gpu->finish_rows, lane, blocks_for(layer->outputs, TSM_DENSE_BLOCK_WIDTH),
                  job->rows, &(struct tsm_finish_arguments){epilogue, job->delivery});
}

static bool has_large_pieces(const struct tsm_scattered_rows *rows, uint64_t row_bytes)
{
    return rows->ends[rows->count - 1] * row_bytes >= (uint64_t)rows->count * LARGE_PIECE_BYTES;
}

/* Between the clients' pieces and the same rows, joined, in device memory. */
static int copy_pieces(const struct lane *lane, const struct tsm_scattered_rows *rows,
                       uint64_t row_bytes, const float *joined, enum tsm_side side)
{
    for (uint32_t i = 0, first = 0; i < rows->count; first = rows->ends[i++]) {
        CUdeviceptr theirs = (CUdeviceptr)rows->starts[i],
                    ours = (CUdeviceptr)joined + first * row_bytes;
        if (rows->ends[i] == first)
            continue;
        TSM_TRY(TSM_CUDA(cuMemcpyAsync, side == TSM_INPUT ? ours : theirs,
                         side == TSM_INPUT ? theirs : ours, (rows->ends[i] - first) * row_bytes,
                         lane->queue.stream));
    }
    return 0;
}

/* Brings the batch's rows, as scaled floats, to the first buffer, or has the chain do so. */
static int load(const struct lane *lane, const struct tsm_model *model,
                const struct tenshm_batch *batch, const struct tenshm_array *input,
                struct chain *chain)
{
    uint32_t rows = chain->job.rows, bits = tenshm_dtype_bits(input->dtype);
    struct tsm_load_arguments *job = &chain->job.load;
    job->to = lane->activations[0];
    job->scale = model->input_scale;
    job->width = model->layers[0].inputs;
    job->dtype = input->dtype;
    tsm_list_rows(batch, TSM_INPUT, 0, &job->from);
    uint64_t row_bytes = (uint64_t)job->width * bits / 8;
    /* The second buffer is free to stage them, if they are no wider than floats. */
    if (bits <= 32 && has_large_pieces(&job->from, row_bytes)) {
        bool ready = input->dtype == TENSHM_F32 && job->scale == 1;
        TSM_TRY(copy_pieces(lane, &job->from, row_bytes, lane->activations[!ready], TSM_INPUT));
        if (ready)
            return 0;
        job->from = (struct tsm_scattered_rows){1, {rows}, {(char *)lane->activations[1]}};
    }
    chain->blocks = blocks_for(job->width, TSM_DENSE_BLOCK_WIDTH) * rows;
    return 0;
}

static int make_room(const struct gpu *gpu, struct lane *lane, uint64_t floats)
{
    if (lane->grown || floats * sizeof(float) <= FIRST_BUFFER_BYTES)
        return 0;
    CUdeviceptr next;
    TSM_TRY(TSM_CUDA(cuMemAlloc, &next, 2 * gpu->full_buffer_bytes));
    lane->grown = next;
    lane->activations[0] = carve(&next, gpu->full_buffer_bytes);
    lane->activations[1] = carve(&next, gpu->full_buffer_bytes);
    return 0;
}

static int enqueue(struct gpu *gpu, struct lane *lane, const struct tsm_model *model,
                   const struct tenshm_batch *batch)
{
    size_t count;
    const struct tenshm_array *input = tenshm_batch_inputs(batch, &count);
    TSM_TRY(make_room(gpu, lane, input->shape[0] * model->widest));
    struct chain chain = {.job.rows = (uint32_t)input->shape[0]};
    TSM_TRY(load(lane, model, batch, input, &chain));

    struct tsm_delivery *delivery = &chain.job.delivery;
    tsm_list_rows(batch, TSM_OUTPUT, 0, &delivery->to);
    uint64_t row_bytes = model->layers[model->count - 1].outputs * sizeof(float);
    bool by_copy = has_large_pieces(&delivery->to, row_bytes);
    delivery->news = tsm_lane_announcement(&lane->queue);
    uint32_t *flag = TSM_TAKE(delivery->news.flag);
    for (size_t i = 0; i < model->count; i++) {
        bool delivers = i + 1 == model->count && !by_copy;
        TSM_TRY(run_layer(gpu, lane, &model->layers[i], i, delivers ? flag : NULL, &chain));
    }
    TSM_TRY(launch_chain(gpu, lane, &chain));
    if (!by_copy)
        return 0;
    TSM_TRY(copy_pieces(lane, &delivery->to, row_bytes, lane->activations[model->count % 2],
                        TSM_OUTPUT));
    return TSM_CUDA(cuStreamWriteValue32, lane->queue.stream, (CUdeviceptr)flag,
                    delivery->news.serial, 0);
}

static int start(void *state, const struct tsm_model *model, const struct tenshm_batch *batch)
{
    struct gpu *gpu = state;
    struct lane *lane = &gpu->lanes[tenshm_batch_lane(batch)];
    return tsm_lane_started(&lane->queue, enqueue(gpu, lane, model, batch));
}

static int poll_lane(void *state, unsigned index)
{
    return tsm_lane_poll(&((struct gpu *)state)->lanes[index].queue);
}

TSM_MODULE(struct tsm_backend) = {
    .version = PACKAGE_VERSION,
    .create = create,
    .start = start,
    .poll = poll_lane,
    .destroy = destroy,
};
