/* Comparing and describing arrays, and the rules for converting their elements. */
#pragma once

#include "tenshm.h"

/* Whether two arrays agree in all but their names, contents and places. */
bool tsm_array_is_like(const struct tenshm_array *a, const struct tenshm_array *b);

/* The bytes in one row, or UINT64_MAX if that is not a whole number or overflows. */
uint64_t tsm_array_row_bytes(const struct tenshm_array *array);

/* An array's dtype and shape as text, such as "F32[512,784]". */
struct tsm_array_text {
    char text[160];
};
struct tsm_array_text tsm_array_describe(const struct tenshm_array *array);

/* tenshm_convert() reads any real dtype, and writes any float dtype. */
static inline bool tsm_dtype_is_real(enum tenshm_dtype dtype)
{
    return dtype >= TENSHM_BOOL && dtype <= TENSHM_F64;
}

static inline bool tsm_dtype_is_float(enum tenshm_dtype dtype)
{
    return dtype >= TENSHM_F16 && dtype <= TENSHM_F64;
}

/* Returns 0 if tenshm_convert() accepts these arguments, or else -EINVAL. */
int tsm_check_conversion(enum tenshm_dtype to, enum tenshm_dtype from, double scale);
