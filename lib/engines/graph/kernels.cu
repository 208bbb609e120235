// Moving data into a graph's memory and out of it. blockIdx.y is the piece or the span.
#include "cuda/completion.cuh"
#include "engines/graph/kernels.h"

// Copy as many whole units as fit in `size`. Returns the number of bytes copied.
template <typename Unit> __device__ uint64_t copy_units(char *to, const char *from, uint64_t size)
{
    uint64_t count = size / sizeof(Unit), stride = uint64_t(gridDim.x) * blockDim.x;
#pragma unroll 4
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
        reinterpret_cast<Unit *>(to)[i] = reinterpret_cast<const Unit *>(from)[i];
    return count * sizeof(Unit);
}

// Use the widest unit that the alignment allows, because narrow accesses over PCIe are slow.
__device__ void copy_bytes(char *__restrict__ to, const char *__restrict__ from, uint64_t size)
{
    uintptr_t alignment = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
    uint64_t done = alignment % 16 == 0  ? copy_units<uint4>(to, from, size)
                    : alignment % 4 == 0 ? copy_units<uint32_t>(to, from, size)
                                         : 0;
    copy_units<char>(to + done, from + done, size - done);
}

extern "C" __global__ void copy_spans(const __grid_constant__ tsm_span_arguments job)
{
    const tenshm_span &span = job.spans[blockIdx.y];
    copy_bytes(static_cast<char *>(span.to), static_cast<const char *>(span.from), span.size);
}

struct Piece {
    char *joined, *scattered;
    uint64_t size;

    __device__ Piece(const tsm_move_arguments &job, uint32_t array)
    {
        uint32_t first = blockIdx.y ? job.ends[blockIdx.y - 1] : 0;
        uint64_t row_bytes = job.arrays[array].row_bytes;
        joined = job.arrays[array].joined + first * row_bytes;
        scattered = job.starts[array * gridDim.y + blockIdx.y];
        size = (job.ends[blockIdx.y] - first) * row_bytes;
    }
};

__device__ bool is_first_thread()
{
    return (blockIdx.x | blockIdx.y | threadIdx.x) == 0;
}

extern "C" __global__ void join_pieces(const __grid_constant__ tsm_move_arguments job)
{
    for (uint32_t array = 0; array < job.array_count; array++) {
        Piece piece(job, array);
        copy_bytes(piece.joined, piece.scattered, piece.size);
    }
    if (job.seed_word && is_first_thread())
        *job.seed_word = job.seed;
}

extern "C" __global__ void deliver_pieces(const __grid_constant__ tsm_move_arguments job)
{
    for (uint32_t array = 0; array < job.array_count; array++) {
        Piece piece(job, array);
        copy_bytes(piece.scattered, piece.joined, piece.size);
    }
    if (job.error_flag && is_first_thread())
        *job.error_flag_on_host = *job.error_flag;
    signal_completion(job.completion);
}
