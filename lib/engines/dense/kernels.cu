// The dense engine's kernels. They can read requests and write answers straight over PCIe, so a
// batch of small requests needs no copy calls.
#include "cuda/completion.cuh"
#include "cuda/elements.cuh"
#include "engines/dense/activation.h"
#include "engines/dense/kernels.h"

__device__ char *locate_row(const tsm_scattered_rows &rows, uint32_t row, uint64_t row_bytes)
{
    uint32_t low = 0, high = rows.count - 1;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (rows.ends[middle] <= row)
            low = middle + 1;
        else
            high = middle;
    }
    return rows.starts[low] + (row - (low ? rows.ends[low - 1] : 0)) * row_bytes;
}

// One block's part of a row. The `count` blocks of a row divide its columns among them.
struct Stripe {
    uint32_t row, index, count;

    template <typename Body> __device__ void for_each(uint32_t columns, Body body) const
    {
        for (uint32_t i = index * blockDim.x + threadIdx.x; i < columns; i += count * blockDim.x)
            body(i);
    }
};

__device__ Stripe stripe_in_grid()
{
    return {blockIdx.y, blockIdx.x, gridDim.x};
}

__device__ void load_stripe(const tsm_load_arguments &job, Stripe stripe)
{
    float *to = job.to + uint64_t(stripe.row) * job.width;
    with_real_type(job.dtype, [&](auto type) {
        using From = typename decltype(type)::type;
        constexpr int N = 16 / sizeof(From);
        auto from = reinterpret_cast<const From *>(
            locate_row(job.from, stripe.row, job.width * sizeof(From)));
        if (job.width % N == 0 && reinterpret_cast<uintptr_t>(from) % 16 == 0)
            stripe.for_each(job.width / N,
                            [&](uint32_t i) { convert_pack<N>(to, from, i, job.scale); });
        else
            stripe.for_each(job.width,
                            [&](uint32_t i) { convert_pack<1>(to, from, i, job.scale); });
    });
}

extern "C" __global__ void load_rows(const __grid_constant__ tsm_load_arguments job)
{
    load_stripe(job, stripe_in_grid());
}

__device__ float finish_value(const tsm_epilogue &job, uint32_t column, float product)
{
    return tsm_activate(job.activation, product + (job.bias ? job.bias[column] : 0));
}

template <int N> __device__ void finish_packs(const tsm_epilogue &job, float *to)
{
    auto from =
        reinterpret_cast<const Pack<float, N> *>(job.values + uint64_t(blockIdx.y) * job.width);
    stripe_in_grid().for_each(job.width / N, [&](uint32_t i) {
        Pack<float, N> pack = from[i];
        for (int k = 0; k < N; k++)
            pack.items[k] = finish_value(job, i * N + k, pack.items[k]);
        reinterpret_cast<Pack<float, N> *>(to)[i] = pack;
    });
}

// A layer that delivers writes its rows to the clients, and any other to its own buffer.
__device__ float *destination_of(const tsm_epilogue &epilogue, const tsm_delivery &delivery,
                                 bool delivers, uint32_t row)
{
    uint64_t width = epilogue.width;
    return delivers ? reinterpret_cast<float *>(locate_row(delivery.to, row, width * sizeof(float)))
                    : epilogue.values + row * width;
}

// Apply the bias and the activation to a product that cuBLAS has made. blockIdx.y is the row.
extern "C" __global__ void finish_rows(const __grid_constant__ tsm_finish_arguments job)
{
    bool delivers = job.delivery.completion.flag;
    float *to = destination_of(job.epilogue, job.delivery, delivers, blockIdx.y);
    // Buffers and answers start at aligned addresses, so the width decides whether every row does.
    if (job.epilogue.width % 4 == 0)
        finish_packs<4>(job.epilogue, to);
    else
        finish_packs<1>(job.epilogue, to);
    signal_completion(job.delivery.completion);
}

// A warp computes 8 rows by 4 outputs of its block's tile, and its threads divide the inputs among
// them.
constexpr int WARP = 32, WARP_ROWS = 8, WARP_OUTPUTS = 4;
static_assert(TSM_DENSE_TILE * TSM_DENSE_TILE == TSM_DENSE_THREADS, "a thread for each result");

// Rows past the edge repeat the last one, and their results are dropped.
template <int N, int COUNT>
__device__ void load_packs(Pack<float, N> (&packs)[COUNT], const float *matrix, uint32_t first_row,
                           uint32_t rows, uint32_t width, uint32_t index)
{
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        uint64_t row = min(first_row + i, rows - 1);
        packs[i] = reinterpret_cast<const Pack<float, N> *>(matrix + row * width)[index];
    }
}

template <int N>
__device__ void sum_products(const tsm_small_layer &layer, uint32_t rows, uint32_t row,
                             uint32_t output, float (&sums)[WARP])
{
    for (uint32_t index = threadIdx.x % WARP; index < layer.inputs / N; index += WARP) {
        Pack<float, N> x[WARP_ROWS], w[WARP_OUTPUTS];
        load_packs(w, layer.weight, output, layer.epilogue.width, layer.inputs, index);
        load_packs(x, layer.from, row, rows, layer.inputs, index);
#pragma unroll
        for (int i = 0; i < WARP; i++)
#pragma unroll
            for (int k = 0; k < N; k++)
                sums[i] += x[i / WARP_OUTPUTS].items[k] * w[i % WARP_OUTPUTS].items[k];
    }
}

// Returns to thread i of the warp the total of sums[i] over all of the warp's threads. At each
// step, a thread hands half of its remaining sums to another thread.
template <int HALF = WARP / 2> __device__ float total_for_thread(float (&sums)[WARP])
{
    bool upper = threadIdx.x & HALF;
#pragma unroll
    for (int i = 0; i < HALF; i++) {
        float kept = upper ? sums[i + HALF] : sums[i], passed = upper ? sums[i] : sums[i + HALF];
        sums[i] = kept + __shfl_xor_sync(~0U, passed, HALF);
    }
    if constexpr (HALF > 1)
        return total_for_thread<HALF / 2>(sums);
    else
        return sums[0];
}

__device__ void compute_tile(const tsm_small_layer &layer, uint32_t rows, uint32_t number,
                             const tsm_delivery &delivery, bool delivers)
{
    __shared__ float tile[TSM_DENSE_TILE][TSM_DENSE_TILE];
    const tsm_epilogue &epilogue = layer.epilogue;
    uint32_t tiles_across = (epilogue.width + TSM_DENSE_TILE - 1) / TSM_DENSE_TILE;
    uint32_t first_row = number / tiles_across * TSM_DENSE_TILE;
    uint32_t first_output = number % tiles_across * TSM_DENSE_TILE;
    uint32_t warp = threadIdx.x / WARP, in_warp = threadIdx.x % WARP;
    uint32_t down = warp / (TSM_DENSE_TILE / WARP_OUTPUTS) * WARP_ROWS;
    uint32_t across = warp % (TSM_DENSE_TILE / WARP_OUTPUTS) * WARP_OUTPUTS;
    if (first_row + down < rows) {
        float sums[WARP] = {};
        if (layer.inputs % 4 == 0 && reinterpret_cast<uintptr_t>(layer.weight) % 16 == 0)
            sum_products<4>(layer, rows, first_row + down, first_output + across, sums);
        else
            sum_products<1>(layer, rows, first_row + down, first_output + across, sums);
        tile[down + in_warp / WARP_OUTPUTS][across + in_warp % WARP_OUTPUTS] =
            total_for_thread(sums);
    }
    __syncthreads();

    // The threads are regrouped, so that each row of the tile is written as 64 contiguous bytes.
    down = threadIdx.x / TSM_DENSE_TILE;
    across = threadIdx.x % TSM_DENSE_TILE;
    uint32_t row = first_row + down, output = first_output + across;
    if (row < rows && output < epilogue.width)
        destination_of(epilogue, delivery, delivers, row)[output] =
            finish_value(epilogue, output, tile[down][across]);
}

// CUDA may start blocks in any order. Numbering them in the order in which they start means that a
// block waits only for blocks that are already running, so it cannot deadlock.
__device__ uint32_t take_block_number(tsm_block_counts *blocks)
{
    __shared__ uint32_t number;
    if (threadIdx.x == 0)
        number = atomicInc(&blocks->started, gridDim.x - 1);
    __syncthreads();
    return number;
}

// Wait until `count` blocks have finished. No block of a layer finishes before all the blocks of
// earlier layers, so one counter is enough for every layer.
__device__ void await_blocks(tsm_block_counts *blocks, uint32_t count)
{
    if (threadIdx.x == 0) {
        while (*static_cast<volatile uint32_t *>(&blocks->finished) < count)
            continue;
        __threadfence(); // Pairs with the fence in count_block(); their rows are then readable.
    }
    __syncthreads();
}

__device__ void count_block(tsm_block_counts *blocks)
{
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence(); // Pairs with the fence in await_blocks(), and publishes our rows.
        atomicInc(&blocks->finished, gridDim.x - 1);
    }
}

// Load a batch and run its small layers, all in one launch. With few rows, launches and latency
// take most of the time, and arithmetic little.
extern "C" __global__ void __launch_bounds__(TSM_DENSE_THREADS, 2)
    run_chain(const __grid_constant__ tsm_chain_arguments job)
{
    tsm_block_counts *blocks = job.delivery.completion.blocks;
    uint32_t number = take_block_number(blocks), loaders = job.layers[0].first_block;
    if (number < loaders) {
        uint32_t across = loaders / job.rows;
        load_stripe(job.load, {number / across, number % across, across});
        return count_block(blocks);
    }
    uint32_t index = job.count - 1;
    while (number < job.layers[index].first_block)
        index--;
    const tsm_small_layer &layer = job.layers[index];
    await_blocks(blocks, layer.first_block);
    bool delivers = index == job.count - 1 && job.delivery.completion.flag;
    compute_tile(layer, job.rows, number - layer.first_block, job.delivery, delivers);
    if (delivers)
        signal_completion(job.delivery.completion);
    else
        count_block(blocks);
}
