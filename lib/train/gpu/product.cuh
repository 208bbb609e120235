// One block's tile of a matrix product in fp32. The result goes to an epilogue while it is still in
// shared memory.
//
// An epilogue is constructed for four columns of one row, and handles the same columns in the rows
// below it too. For the row that is `down` rows below, fetch(down) loads what the epilogue needs,
// and finish(down, fetched, sums) stores the result.
#pragma once

#include "cuda/elements.cuh"
#include "train/gpu/kernels.h"

using Quad = Pack<float, 4>;

__device__ inline Quad &quad_at(float *address)
{
    return *reinterpret_cast<Quad *>(address);
}

__device__ inline void operator+=(Quad &total, Quad more)
{
    for (int i = 0; i < 4; i++)
        total.items[i] += more.items[i];
}

__device__ inline float *locate(const tsm_matrix &matrix, uint32_t row, uint32_t column)
{
    return matrix.data + blockIdx.z * matrix.trial_stride + uint64_t(row) * matrix.pitch + column;
}

// Points at a quad in the matrix of this block's trial. Indexing gives the quads in the rows below.
struct Cursor {
    float *top;
    uint32_t pitch;

    __device__ Cursor(const tsm_matrix &matrix, uint32_t row, uint32_t column)
        : top(locate(matrix, row, column)), pitch(matrix.pitch)
    {
    }

    __device__ Cursor operator+(uint64_t floats) const
    {
        Cursor moved = *this;
        moved.top += floats;
        return moved;
    }

    __device__ Quad &operator[](uint32_t down) const
    {
        return quad_at(top + down * pitch);
    }
};

// Start copying a quad into shared memory. If it is not `inside` the matrix, write zeros instead.
__device__ inline void copy_quad(float *to, const Quad &from, bool inside)
{
#if __CUDA_ARCH__ >= 800
    asm volatile("{ .reg .pred outside; setp.eq.u32 outside, %2, 0;"
                 "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, outside; }" ::"r"(
                     uint32_t(__cvta_generic_to_shared(to))),
                 "l"(&from), "r"(uint32_t(inside)));
#else
    quad_at(to) = inside ? from : Quad{};
#endif
}

__device__ inline void end_copy_group()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait for the copies of the whole block, except those in its last PENDING copy groups.
template <int PENDING> __device__ void await_copies()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
    __syncthreads();
}

// Which way the summed index runs through an operand.
enum Sum { ALONG_ROWS, DOWN_COLUMNS };

// One operand's SIZE by DEPTH panel in shared memory, of which a thread uses SHARE by DEPTH.
template <Sum SUM, int SIZE, int DEPTH, int SHARE, int THREADS> struct Panel {
    static constexpr int ROWS = SUM == ALONG_ROWS ? SIZE : DEPTH;
    static constexpr int COLUMNS = SUM == ALONG_ROWS ? DEPTH : SIZE;
    // The padding puts consecutive rows in different banks of shared memory.
    static constexpr int PITCH = COLUMNS + (SUM == ALONG_ROWS ? 4 : 0);
    static constexpr int FLOATS = ROWS * PITCH;
    static constexpr int ROWS_PER_PASS = THREADS / (COLUMNS / 4);

    static_assert(ROWS % ROWS_PER_PASS == 0);

    uint32_t offset = my_row() * PITCH + my_column();
    Cursor next;
    int rows_left, columns_left;

    __device__ static uint32_t my_row()
    {
        return threadIdx.x / (COLUMNS / 4);
    }
    __device__ static uint32_t my_column()
    {
        return threadIdx.x % (COLUMNS / 4) * 4;
    }

    __device__ Panel(const tsm_matrix &matrix, uint32_t first, uint32_t size, uint32_t depth)
        : next(matrix, my_row() + (SUM == ALONG_ROWS ? first : 0),
               my_column() + (SUM == ALONG_ROWS ? 0 : first)),
          rows_left((SUM == ALONG_ROWS ? size - first : depth) - my_row()),
          columns_left((SUM == ALONG_ROWS ? depth : size - first) - my_column())
    {
    }

    __device__ void copy_next(float *panel)
    {
        int rows = columns_left > 0 ? rows_left : 0;
#pragma unroll
        for (int row = 0; row < ROWS; row += ROWS_PER_PASS)
            copy_quad(panel + offset + row * PITCH, next[row], row < rows);
        next.top += SUM == ALONG_ROWS ? DEPTH : DEPTH * next.pitch;
        (SUM == ALONG_ROWS ? columns_left : rows_left) -= DEPTH;
    }

    // Where item `i` of a thread's share lies. Neighbouring threads read neighbouring banks.
    __device__ static int place(int thread, int i)
    {
        return SUM == ALONG_ROWS ? thread + i * (SIZE / SHARE)
                                 : thread * 4 + i / 4 * (SIZE / SHARE * 4) + i % 4;
    }

    __device__ static void read(float *panel, int thread, int k, float (&values)[SHARE][4])
    {
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            Quad quad = SUM == ALONG_ROWS
                            ? quad_at(panel + place(thread, i) * PITCH + k)
                            : quad_at(panel + (k + i % 4) * PITCH + place(thread, i / 4 * 4));
#pragma unroll
            for (int j = 0; j < 4; j++)
                (SUM == ALONG_ROWS ? values[i][j] : values[i / 4 * 4 + j][i % 4]) = quad.items[j];
        }
    }
};

// Applies an epilogue to one thread's quads of a tile. They lie in one column, so that a warp's
// accesses are contiguous.
template <typename Tile, typename Epilogue> struct Finisher {
    static constexpr int ROWS_PER_PASS = Tile::THREADS / (Tile::COLUMNS / 4);
    static constexpr int PASSES = (Tile::ROWS + ROWS_PER_PASS - 1) / ROWS_PER_PASS;
    static constexpr int AT_ONCE = PASSES < 4 ? PASSES : 4;
    static_assert(PASSES % AT_ONCE == 0);

    const tsm_layer_job &job;
    uint32_t y = threadIdx.x / (Tile::COLUMNS / 4), x = threadIdx.x % (Tile::COLUMNS / 4) * 4;
    uint32_t row = blockIdx.y * Tile::ROWS + y, column = blockIdx.x * Tile::COLUMNS + x;
    int rows_left = column < job.shape.columns && y < Tile::ROWS ? job.shape.rows - row : 0;
    Epilogue epilogue{job, row, column};
    decltype(epilogue.fetch(0)) fetched[AT_ONCE];

    __device__ explicit Finisher(const tsm_layer_job &job_) : job(job_)
    {
    }

    __device__ void fetch(int first)
    {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if ((first + i) * ROWS_PER_PASS < rows_left)
                fetched[i] = epilogue.fetch((first + i) * ROWS_PER_PASS);
    }

    // Call fetch(0) first. It is separate so that the caller can overlap its loads with arithmetic.
    template <typename Sums> __device__ void finish(Sums sums)
    {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass > 0 && pass % AT_ONCE == 0)
                fetch(pass);
            int down = pass * ROWS_PER_PASS;
            if (down >= rows_left)
                return;
            epilogue.finish(down, fetched[pass % AT_ONCE], sums(down));
        }
    }
};

// Whether the epilogue's first loads run during the arithmetic, which takes more registers.
enum Fetch { FETCH_FIRST, FETCH_LAST };

// A square tile. It is summed in panels of DEPTH terms, of which STAGES are in shared memory at a
// time. Each thread sums TALL by WIDE elements. The block has SLICES sets of threads that each
// cover the whole tile and divide a panel's depth among them, which keeps the GPU busy when the
// product has few tiles. Registers are limited so that BLOCKS_ blocks fit on a multiprocessor.
template <int SIDE, int DEPTH, int TALL, int SLICES, int STAGES, int BLOCKS_, Fetch FETCH>
struct Tile {
    static constexpr int ROWS = SIDE, COLUMNS = SIDE, WIDE = 4, BLOCKS = BLOCKS_;
    static constexpr int SLICE_THREADS = ROWS / TALL * (COLUMNS / WIDE),
                         THREADS = SLICE_THREADS * SLICES;
    static constexpr int SUMS_PITCH = COLUMNS + 4, SUMS_FLOATS = ROWS * SUMS_PITCH;

    template <Sum SUM_A, Sum SUM_B, typename Epilogue>
    __device__ static void multiply(const tsm_layer_job &job, const tsm_matrix &left,
                                    const tsm_matrix &right)
    {
        using A = Panel<SUM_A, ROWS, DEPTH, TALL, THREADS>;
        using B = Panel<SUM_B, COLUMNS, DEPTH, WIDE, THREADS>;
        constexpr int STAGE = A::FLOATS + B::FLOATS;
        constexpr int FLOATS =
            STAGES * STAGE > SLICES * SUMS_FLOATS ? STAGES * STAGE : SLICES * SUMS_FLOATS;
        __shared__ Quad memory[FLOATS / 4];
        float *shared = memory[0].items;

        A a(left, blockIdx.y * ROWS, job.shape.rows, job.shape.depth);
        B b(right, blockIdx.x * COLUMNS, job.shape.columns, job.shape.depth);
        int panels = (job.shape.depth + DEPTH - 1) / DEPTH;
        auto copy_panels = [&](int stage, bool wanted) {
            if (wanted) {
                a.copy_next(shared + stage);
                b.copy_next(shared + stage + A::FLOATS);
            }
            end_copy_group();
        };
#pragma unroll
        for (int panel = 0; panel < STAGES - 1; panel++)
            copy_panels(panel * STAGE, panel < panels);
        Finisher<Tile, Epilogue> finisher(job);
        if (FETCH == FETCH_FIRST)
            finisher.fetch(0);

        // Four neighbouring threads form a 2 by 2 square, because shared memory is twice as fast
        // when pairs of threads read the same address.
        int slice = SLICES > 1 ? threadIdx.x / SLICE_THREADS : 0,
            square = threadIdx.x % SLICE_THREADS / 4;
        int y = square / (COLUMNS / WIDE / 2) * 2 + threadIdx.x % 2;
        int x = square % (COLUMNS / WIDE / 2) * 2 + threadIdx.x / 2 % 2;
        float sums[TALL][WIDE] = {};
#pragma unroll 1
        for (int stage = 0, free_stage = (STAGES - 1) * STAGE; panels > 0; panels--) {
            await_copies<STAGES - 2>();
            copy_panels(free_stage, panels >= STAGES);
#pragma unroll
            for (int k = 0; k < DEPTH; k += 4 * SLICES) {
                float from_a[TALL][4], from_b[WIDE][4];
                A::read(shared + stage, y, k + 4 * slice, from_a);
                B::read(shared + stage + A::FLOATS, x, k + 4 * slice, from_b);
                accumulate(sums, from_a, from_b);
            }
            free_stage = stage;
            stage = stage == (STAGES - 1) * STAGE ? 0 : stage + STAGE;
        }

        if (FETCH == FETCH_LAST)
            finisher.fetch(0);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TALL * WIDE; i++)
            shared[slice * SUMS_FLOATS + A::place(y, i / WIDE) * SUMS_PITCH +
                   B::place(x, i % WIDE)] = sums[i / WIDE][i % WIDE];
        __syncthreads();
        finisher.finish([&](int down) {
            return add_up<SLICES>(shared + (finisher.y + down) * SUMS_PITCH + finisher.x,
                                  SUMS_FLOATS);
        });
    }

    __device__ static void accumulate(float (&sums)[TALL][WIDE], const float (&a)[TALL][4],
                                      const float (&b)[WIDE][4])
    {
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int i = 0; i < TALL * WIDE; i++)
                sums[i / WIDE][i % WIDE] += a[i / WIDE][k] * b[i % WIDE][k];
    }

    template <int COUNT> __device__ static Quad add_up(float *first, int stride)
    {
        Quad total = quad_at(first);
#pragma unroll
        for (int i = 1; i < COUNT; i++)
            total += quad_at(first + i * stride);
        return total;
    }
};

// This replaces a Tile when cuBLAS has computed the product, and only applies the epilogue.
struct CublasTile {
    static constexpr int ROWS = TSM_CUBLAS_TILE_ROWS, COLUMNS = TSM_CUBLAS_TILE_COLUMNS;
    static constexpr int THREADS = 256, BLOCKS = 2;

    template <Sum, Sum, typename Epilogue>
    __device__ static void multiply(const tsm_layer_job &job, const tsm_matrix &,
                                    const tsm_matrix &)
    {
        Finisher<CublasTile, Epilogue> finisher(job);
        Cursor product(job.product, finisher.row, finisher.column);
        finisher.fetch(0);
        finisher.finish([&](int down) { return product[down]; });
    }
};
