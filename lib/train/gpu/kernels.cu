// The trainer's kernels. The kernel that computes a weight's gradient also applies it, so an update
// reads and writes each parameter and moment only once. No sum depends on the order in which blocks
// run, so results are repeatable.
#include "train/gpu/product.cuh"

// ---- Batches ------------------------------------------------------------------------------------

__device__ void stage_row(const tsm_example_array &array, uint64_t row, const tsm_matrix &batches)
{
    float *to = locate(batches, blockIdx.x, 0);
    const char *bytes = array.data + row * array.row_bytes;
    with_real_type(array.dtype, [&](auto type) {
        using From = typename decltype(type)::type;
        constexpr int N = 16 / sizeof(From);
        auto from = reinterpret_cast<const From *>(bytes);
        uint32_t packs = reinterpret_cast<uintptr_t>(bytes) % 16 == 0 ? array.width / N : 0;
        for (uint32_t i = threadIdx.x; i < packs; i += blockDim.x)
            convert_pack<N>(to, from, i, array.scale);
        for (uint32_t i = packs * N + threadIdx.x; i < array.width; i += blockDim.x)
            convert_pack<1>(to, from, i, array.scale);
    });
}

extern "C" __global__ void stage(const __grid_constant__ tsm_stage_job job)
{
    const tsm_step_range &range = job.range;
    uint64_t row = range.first_row + blockIdx.x;
    if (job.shuffle)
        row = tsm_shuffled_row(job.hyperparameters[blockIdx.z].seed, range.epoch, row,
                               range.examples.rows);
    stage_row(range.examples.inputs, row, job.inputs);
    stage_row(range.examples.labels, row, job.labels);
    if (blockIdx.z == 0 && blockIdx.x < job.steps)
        for (uint32_t trial = threadIdx.x; trial < job.trials; trial += blockDim.x)
            job.coefficients[blockIdx.x * job.trials + trial] = tsm_coefficients_at(
                job.optimizer, &job.hyperparameters[trial], range.first_step + blockIdx.x);
}

__device__ tsm_score_sum &score_sum_of(const tsm_layer_job &job, uint32_t row)
{
    return job.score_sums[uint64_t(blockIdx.z) * job.batch + row];
}

extern "C" __global__ void score(const __grid_constant__ tsm_layer_job job)
{
    uint32_t row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (row >= job.rows)
        return;
    tsm_output_row output_row = {locate(job.out.values, row, 0),
                                 locate(job.labels, row, 0),
                                 locate(job.out.deltas, row, 0),
                                 job.out.width,
                                 job.rows,
                                 job.out.activation};
    tsm_score_sum before = score_sum_of(job, row), score_sum = tsm_score_row(job.loss, &output_row);
    if (threadIdx.x % 32 == 0)
        score_sum_of(job, row) = {before.loss + score_sum.loss, before.correct + score_sum.correct};
}

// ---- The epilogues of a layer's three products --------------------------------------------------

struct Activate {
    const tsm_layer_job &job;
    uint32_t row, column;
    Cursor values{job.out.values, row, column}, deltas{job.out.deltas, row, column};

    __device__ Quad fetch(uint32_t) const
    {
        return quad_at(locate(job.bias, 0, column));
    }

    __device__ void finish(uint32_t down, Quad bias, Quad sums) const
    {
        for (int i = 0; i < 4; i++)
            sums.items[i] = column + i < job.out.width ? sums.items[i] + bias.items[i] : 0;
        if (tsm_derivative_needs_input(job.out.activation))
            deltas[down] = sums;
        TSM_WITH_ACTIVATION(
            job.out.activation, i, 4,
            sums.items[i] = column + i < job.out.width ? tsm_activate(known, sums.items[i]) : 0);
        values[down] = sums;
    }
};

struct Backpropagate {
    const tsm_layer_job &job;
    uint32_t row, column;
    Cursor deltas{job.in.deltas, row, column};
    Cursor kept{tsm_derivative_needs_input(job.in.activation) ? job.in.deltas : job.in.values, row,
                column};

    __device__ Quad fetch(uint32_t down) const
    {
        return kept[down];
    }

    __device__ void finish(uint32_t down, Quad fetched, Quad sums) const
    {
        TSM_WITH_ACTIVATION(job.in.activation, i, 4,
                            sums.items[i] =
                                tsm_activation_backward(known, fetched.items[i], sums.items[i]));
        deltas[down] = sums;
    }
};

// Moments are not needed again until the next step, so this store marks them to be evicted from the
// cache first.
__device__ void store_moment(Quad &moment, Quad value)
{
    const float *items = value.items;
    __stcs(reinterpret_cast<float4 *>(&moment), {items[0], items[1], items[2], items[3]});
}

template <tsm_matrix tsm_layer_job::*PARAMETERS> struct Optimize {
    const tsm_layer_job &job;
    uint32_t row, column;
    Cursor weights{job.*PARAMETERS, row, column};
    Cursor means = weights + job.plane, squares = means + job.plane;
    tsm_coefficients coefficients = job.coefficients[blockIdx.z];

    struct State {
        Quad weight, mean, square;
    };

    __device__ State fetch(uint32_t down) const
    {
        State state;
        state.weight = weights[down];
        state.mean = means[down];
        if (job.optimizer != TENSHM_SGD)
            state.square = squares[down];
        return state;
    }

    __device__ void finish(uint32_t down, State &state, Quad gradient) const
    {
        float *weight = state.weight.items, *mean = state.mean.items;
        if (job.optimizer == TENSHM_SGD) {
            for (int i = 0; i < 4; i++)
                tsm_sgd(coefficients, gradient.items[i], &weight[i], &mean[i]);
        } else {
            for (int i = 0; i < 4; i++)
                tsm_adam(coefficients, gradient.items[i], &weight[i], &mean[i],
                         &state.square.items[i]);
            store_moment(squares[down], state.square);
        }
        store_moment(means[down], state.mean);
        weights[down] = state.weight;
        if (!isfinite(weight[0] + weight[1] + weight[2] + weight[3]))
            score_sum_of(job, 0).loss = NAN;
    }
};

// Prefetch the weights and moments of a row of tiles into the L2 cache, so that they arrive while
// the gradient is computed. Each block asks for one contiguous chunk of those rows instead of its
// own tile, because memory is fastest for contiguous reads.
template <typename Tile> __device__ void prefetch_state(const tsm_layer_job &job)
{
#if __CUDA_ARCH__ >= 900
    constexpr int CHUNK = Tile::ROWS * Tile::COLUMNS;
    uint32_t row = blockIdx.y * Tile::ROWS, start = blockIdx.x * CHUNK;
    int floats = min(CHUNK, int(min(Tile::ROWS, job.out.width - row) * job.weight.pitch - start));
    const float *chunk = locate(job.weight, row, start);
    int planes = threadIdx.x > 0 || floats <= 0 ? 0 : job.optimizer == TENSHM_SGD ? 2 : 3;
    for (int plane = 0; plane < planes; plane++, chunk += job.plane)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(chunk), "r"(floats * 4));
#endif
}

// Update the biases that belong to a tile's rows of weights.
template <typename Tile> __device__ void update_biases(const tsm_layer_job &job)
{
    constexpr int QUADS = Tile::ROWS / 4, GROUPS = Tile::THREADS / QUADS;
    __shared__ Quad partial[Tile::THREADS];
    uint32_t column = blockIdx.y * Tile::ROWS + threadIdx.x % QUADS * 4;
    bool inside = column < job.out.width;
    Quad sum = {};
#pragma unroll 4
    for (uint32_t row = threadIdx.x / QUADS; inside && row < job.rows; row += GROUPS)
        sum += quad_at(locate(job.out.deltas, row, column));
    partial[threadIdx.x] = sum;
    __syncthreads();
    if (!inside || threadIdx.x >= QUADS)
        return;
    Optimize<&tsm_layer_job::bias> optimize{job, 0, column};
    auto state = optimize.fetch(0);
    for (int group = 1; group < GROUPS; group++)
        sum += partial[group * QUADS + threadIdx.x];
    optimize.finish(0, state, sum);
}

// ---- The products, in each size of tile ---------------------------------------------------------

template <typename Tile> __device__ void forward(const tsm_layer_job &job)
{
    Tile::template multiply<ALONG_ROWS, ALONG_ROWS, Activate>(job, job.in.values, job.weight);
}

template <typename Tile> __device__ void backward(const tsm_layer_job &job)
{
    Tile::template multiply<ALONG_ROWS, DOWN_COLUMNS, Backpropagate>(job, job.out.deltas,
                                                                     job.weight);
}

// The grid has one more column of blocks, for the biases.
template <typename Tile> __device__ void update(const tsm_layer_job &job)
{
    if (blockIdx.x == gridDim.x - 1)
        return update_biases<Tile>(job);
    if (Tile::ROWS == TSM_LARGE_TILE)
        prefetch_state<Tile>(job);
    using Epilogue = Optimize<&tsm_layer_job::weight>;
    Tile::template multiply<DOWN_COLUMNS, DOWN_COLUMNS, Epilogue>(job, job.out.deltas,
                                                                  job.in.values);
}

// The host reads a kernel's number of threads from its launch bounds.
#define KERNEL(pass, size, Shape)                                                                  \
    extern "C" __global__ void __launch_bounds__(Shape::THREADS, Shape::BLOCKS)                    \
        pass##_##size(const __grid_constant__ tsm_layer_job job)                                   \
    {                                                                                              \
        pass<Shape>(job);                                                                          \
    }

// These sizes were tuned on an H100.
using Small = Tile<TSM_SMALL_TILE, 64, 4, 16, 4, 2, FETCH_FIRST>;
using Medium = Tile<TSM_MEDIUM_TILE, 32, 4, 4, 4, 2, FETCH_FIRST>;
using Large = Tile<TSM_LARGE_TILE, 16, 8, 1, 4, 3, FETCH_LAST>;
using MediumUpdate = Tile<TSM_MEDIUM_TILE, 32, 4, 2, 3, 4, FETCH_FIRST>;
using LargeUpdate = Tile<TSM_LARGE_TILE, 16, 8, 1, 4, 3, FETCH_FIRST>;

KERNEL(forward, small, Small)
KERNEL(forward, medium, Medium)
KERNEL(forward, large, Large)
KERNEL(forward, after_cublas, CublasTile)
KERNEL(backward, small, Small)
KERNEL(backward, medium, Medium)
KERNEL(backward, large, Large)
KERNEL(backward, after_cublas, CublasTile)
KERNEL(update, small, Small)
KERNEL(update, medium, MediumUpdate)
KERNEL(update, large, LargeUpdate)
