// Device code for the element types that can be converted.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "tenshm.h"

template <typename T> struct Type {
    using type = T;
};

// Call `body` with the Type<> of a floating-point dtype.
template <typename Body> __device__ void with_float_type(int dtype, Body body)
{
    switch (dtype) {
    case TENSHM_F16:
        return body(Type<__half>());
    case TENSHM_BF16:
        return body(Type<__nv_bfloat16>());
    case TENSHM_F32:
        return body(Type<float>());
    default:
        return body(Type<double>());
    }
}

// The same for any real dtype.
template <typename Body> __device__ void with_real_type(int dtype, Body body)
{
    switch (dtype) {
    case TENSHM_BOOL:
    case TENSHM_U8:
        return body(Type<uint8_t>());
    case TENSHM_I8:
        return body(Type<int8_t>());
    case TENSHM_U16:
        return body(Type<uint16_t>());
    case TENSHM_I16:
        return body(Type<int16_t>());
    case TENSHM_U32:
        return body(Type<uint32_t>());
    case TENSHM_I32:
        return body(Type<int32_t>());
    case TENSHM_U64:
        return body(Type<uint64_t>());
    case TENSHM_I64:
        return body(Type<int64_t>());
    default:
        return with_float_type(dtype, body);
    }
}

// Convert as tenshm_convert() does: in float, unless either type has 64 bits.
template <typename To, typename From> __device__ To convert(From value, double scale)
{
    if constexpr (sizeof(From) == 8)
        return To(double(value) * scale);
    else if constexpr (sizeof(To) == 8)
        return sizeof(From) == 4 ? double(value) * scale : double(float(value)) * scale;
    else
        return To(float(value) * float(scale));
}

// N elements that are loaded or stored together. Reads over PCIe are fast only when they are 16
// bytes wide.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T items[N];
};

// Convert pack `index` of a row.
template <int N, typename To, typename From>
__device__ void convert_pack(To *to, const From *from, uint64_t index, double scale)
{
    Pack<From, N> in = reinterpret_cast<const Pack<From, N> *>(from)[index];
    Pack<To, N> out;
    for (int i = 0; i < N; i++)
        out.items[i] = convert<To>(in.items[i], scale);
    reinterpret_cast<Pack<To, N> *>(to)[index] = out;
}
