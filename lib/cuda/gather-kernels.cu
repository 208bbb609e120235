// Gathering rows by index, from device memory or straight from pinned host memory.
#include "cuda/elements.cuh"
#include "cuda/gather-kernels.h"

struct Gather : tsm_gather_arguments {
    const int64_t *indices;
};

// Call `move(source row, output row number, unit)` for this thread's units.
template <typename Move> __device__ void for_each_unit(const Gather &job, Move move)
{
    uint64_t total = job.row_units * job.count;
    uint64_t stride = uint64_t(gridDim.x) * blockDim.x;
    for (uint64_t i = uint64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < total; i += stride) {
        uint64_t row = i / job.row_units;
        move(job.from + job.indices[row] * job.row_bytes, row, i - row * job.row_units);
    }
}

template <typename Unit> __device__ void copy_units(const Gather &job)
{
    for_each_unit(job, [&](const char *from, uint64_t row, uint64_t unit) {
        reinterpret_cast<Unit *>(job.to)[row * job.row_units + unit] =
            reinterpret_cast<const Unit *>(from)[unit];
    });
}

template <int N, typename To, typename From> __device__ void convert_units(const Gather &job)
{
    for_each_unit(job, [&](const char *from, uint64_t row, uint64_t unit) {
        convert_pack<N>(reinterpret_cast<To *>(job.to) + row * job.row_units * N,
                        reinterpret_cast<const From *>(from), unit, job.scale);
    });
}

__device__ void convert_rows(const Gather &job)
{
    with_real_type(job.from_dtype, [&](auto from) {
        with_float_type(job.to_dtype, [&](auto to) {
            using From = typename decltype(from)::type;
            using To = typename decltype(to)::type;
            if (job.unit_bytes == 16)
                convert_units<16 / sizeof(From), To, From>(job);
            else
                convert_units<1, To, From>(job);
        });
    });
}

// This is not inlined, so that the two kernels share one copy of every conversion.
__device__ __noinline__ void gather(const tsm_gather_arguments &arguments, const int64_t *indices)
{
    const Gather job = {arguments, indices};
    if (job.converting)
        convert_rows(job);
    else if (job.unit_bytes == 16)
        copy_units<uint4>(job);
    else if (job.unit_bytes == 4)
        copy_units<uint32_t>(job);
    else
        copy_units<uint8_t>(job);
}

extern "C" __global__ void gather_few(const __grid_constant__ tsm_gather_arguments job,
                                      const __grid_constant__ tsm_few_indices indices)
{
    gather(job, indices.items);
}

extern "C" __global__ void gather_many(const __grid_constant__ tsm_gather_arguments job,
                                       const __grid_constant__ tsm_many_indices indices)
{
    gather(job, indices.items);
}
