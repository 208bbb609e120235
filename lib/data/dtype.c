/* The names and sizes of dtypes, and the size of an array. */
#include <strings.h>

#include "core/error.h"
#include "core/util.h"

static const struct {
    const char *name;
    unsigned bits;
} dtypes[] = {
    [TENSHM_BOOL] = {"BOOL", 8},
    [TENSHM_U8] = {"U8", 8},
    [TENSHM_I8] = {"I8", 8},
    [TENSHM_U16] = {"U16", 16},
    [TENSHM_I16] = {"I16", 16},
    [TENSHM_U32] = {"U32", 32},
    [TENSHM_I32] = {"I32", 32},
    [TENSHM_U64] = {"U64", 64},
    [TENSHM_I64] = {"I64", 64},
    [TENSHM_F16] = {"F16", 16},
    [TENSHM_BF16] = {"BF16", 16},
    [TENSHM_F32] = {"F32", 32},
    [TENSHM_F64] = {"F64", 64},
    [TENSHM_C64] = {"C64", 64},
    [TENSHM_F8_E4M3] = {"F8_E4M3", 8},
    [TENSHM_F8_E5M2] = {"F8_E5M2", 8},
    [TENSHM_F8_E8M0] = {"F8_E8M0", 8},
    [TENSHM_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", 8},
    [TENSHM_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", 8},
    [TENSHM_F6_E2M3] = {"F6_E2M3", 6},
    [TENSHM_F6_E3M2] = {"F6_E3M2", 6},
    [TENSHM_F4] = {"F4", 4},
};

const char *tenshm_dtype_name(enum tenshm_dtype dtype)
{
    return (size_t)dtype < TSM_COUNT(dtypes) ? dtypes[dtype].name : NULL;
}

unsigned tenshm_dtype_bits(enum tenshm_dtype dtype)
{
    return (size_t)dtype < TSM_COUNT(dtypes) ? dtypes[dtype].bits : 0;
}

int tenshm_dtype_parse(const char *name, enum tenshm_dtype *out)
{
    for (size_t i = TENSHM_BOOL; i < TSM_COUNT(dtypes); i++) {
        if (strcasecmp(name, dtypes[i].name) == 0) {
            *out = (enum tenshm_dtype)i;
            return 0;
        }
    }
    return tsm_fail(EINVAL,
                    "\"%.40s\" is no dtype; use a name from safetensors, such as BOOL, U8, I32, "
                    "I64, F16, BF16, F32 or F64",
                    name);
}

uint64_t tenshm_array_bytes(const struct tenshm_array *array)
{
    uint64_t bits = tenshm_dtype_bits(array->dtype);
    if (bits == 0 || array->ndim > TENSHM_MAX_DIMS)
        return UINT64_MAX;
    /*
     * Check the other axes for overflow even if one is empty, so that callers can safely multiply
     * any of them.
     */
    bool empty = false;
    for (unsigned axis = 0; axis < array->ndim; axis++) {
        if (array->shape[axis] == 0)
            empty = true;
        else if (__builtin_mul_overflow(bits, array->shape[axis], &bits))
            return UINT64_MAX;
    }
    if (empty)
        return 0;
    return bits % 8 == 0 ? bits / 8 : UINT64_MAX;
}
