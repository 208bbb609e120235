/* Converting and scaling elements on the host. lib/cuda/elements.cuh does the same on a GPU. */
#include <string.h>

#include "core/error.h"
#include "core/util.h"
#include "data/array.h"

enum { BLOCK = 1024 };

static float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

static uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

static float from_bf16(uint16_t bits)
{
    return float_from_bits((uint32_t)bits << 16);
}

static uint16_t to_bf16(float value)
{
    uint32_t bits = bits_of_float(value);
    if (value != value)
        return 0x7fff;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16); /* To nearest, ties to even. */
}

static float from_f16(uint16_t bits)
{
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, exponent = bits >> 10 & 31;
    uint32_t fraction = bits & 0x3ff;
    if (exponent == 0)
        return float_from_bits(sign | bits_of_float((float)fraction * 0x1p-24F));
    return float_from_bits(sign | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
}

static uint16_t to_f16(float value)
{
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000, bits = bits_of_float(value) & 0x7fffffff;
    float size = float_from_bits(bits);
    if (size != size)
        return 0x7fff;
    if (size >= 65520)
        return (uint16_t)(sign | 0x7c00);
    /* Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
     */
    if (size < 0x1p-14F)
        return (uint16_t)(sign | (bits_of_float(size + 0.5F) - bits_of_float(0.5F)));
    return (uint16_t)(sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

#define PLAIN(value) (value)

/* The source may be unaligned. */
#define WIDEN(dtype, Stored, decode)                                                               \
    case dtype:                                                                                    \
        for (size_t i = 0; i < count; i++) {                                                       \
            Stored stored;                                                                         \
            memcpy(&stored, (const char *)from + i * sizeof(stored), sizeof(stored));              \
            to[i] = (__typeof__(scale))decode(stored) * scale;                                     \
        }                                                                                          \
        break

#define DEFINE_WIDEN(name, Real)                                                                   \
    static void name(__typeof__(Real) *restrict to, const void *restrict from,                     \
                     enum tenshm_dtype dtype, size_t count, Real scale)                            \
    {                                                                                              \
        switch (dtype) {                                                                           \
        default:                                                                                   \
            WIDEN(TENSHM_U8, uint8_t, PLAIN);                                                      \
            WIDEN(TENSHM_I8, int8_t, PLAIN);                                                       \
            WIDEN(TENSHM_U16, uint16_t, PLAIN);                                                    \
            WIDEN(TENSHM_I16, int16_t, PLAIN);                                                     \
            WIDEN(TENSHM_U32, uint32_t, PLAIN);                                                    \
            WIDEN(TENSHM_I32, int32_t, PLAIN);                                                     \
            WIDEN(TENSHM_U64, uint64_t, PLAIN);                                                    \
            WIDEN(TENSHM_I64, int64_t, PLAIN);                                                     \
            WIDEN(TENSHM_F16, uint16_t, from_f16);                                                 \
            WIDEN(TENSHM_BF16, uint16_t, from_bf16);                                               \
            WIDEN(TENSHM_F32, float, PLAIN);                                                       \
            WIDEN(TENSHM_F64, double, PLAIN);                                                      \
        }                                                                                          \
    }

DEFINE_WIDEN(widen_to_floats, float)
DEFINE_WIDEN(widen_to_doubles, double)

/*
 * Convert at most BLOCK elements. 64-bit values are scaled as doubles, before they lose precision.
 */
static void to_floats(float *to, const void *from, enum tenshm_dtype dtype, size_t count,
                      double scale)
{
    if (tenshm_dtype_bits(dtype) < 64) {
        widen_to_floats(to, from, dtype, count, (float)scale);
        return;
    }
    double wide[BLOCK];
    widen_to_doubles(wide, from, dtype, count, scale);
    for (size_t i = 0; i < count; i++)
        to[i] = (float)wide[i];
}

static void convert_block(void *to, enum tenshm_dtype to_dtype, const void *from,
                          enum tenshm_dtype from_dtype, size_t count, double scale)
{
    if (to_dtype == TENSHM_F64) {
        widen_to_doubles(to, from, from_dtype, count, scale);
    } else if (to_dtype == TENSHM_F32) {
        to_floats(to, from, from_dtype, count, scale);
    } else {
        float floats[BLOCK];
        to_floats(floats, from, from_dtype, count, scale);
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)to)[i] = to_dtype == TENSHM_F16 ? to_f16(floats[i]) : to_bf16(floats[i]);
    }
}

int tsm_check_conversion(enum tenshm_dtype to, enum tenshm_dtype from, double scale)
{
    if (!tenshm_dtype_name(to) || !tenshm_dtype_name(from))
        return tsm_fail(EINVAL, "an array has no dtype; set it to one of enum tenshm_dtype");
    if ((to == from && scale == 1) || (tsm_dtype_is_real(from) && tsm_dtype_is_float(to)))
        return 0;
    return tsm_fail(EINVAL,
                    "cannot convert or scale %s to %s; integers, F16, BF16, F32 and F64 convert to "
                    "the last four",
                    tenshm_dtype_name(from), tenshm_dtype_name(to));
}

int tenshm_convert(void *to, enum tenshm_dtype to_dtype, const void *from,
                   enum tenshm_dtype from_dtype, size_t count, double scale)
{
    TSM_TRY(tsm_check_conversion(to_dtype, from_dtype, scale));
    size_t from_bits = tenshm_dtype_bits(from_dtype), to_bits = tenshm_dtype_bits(to_dtype);
    if (to_dtype == from_dtype && scale == 1)
        return tenshm_copy(to, TENSHM_HOST, from, TENSHM_HOST, count * to_bits / 8, NULL);
    for (size_t done = 0; done < count; done += BLOCK)
        convert_block((char *)to + done * to_bits / 8, to_dtype,
                      (const char *)from + done * from_bits / 8, from_dtype,
                      tsm_min(BLOCK, count - done), scale);
    return 0;
}
