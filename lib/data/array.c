#include "data/array.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

bool tsm_array_is_like(const struct tenshm_array *a, const struct tenshm_array *b)
{
    return a->dtype == b->dtype && a->ndim == b->ndim &&
           memcmp(a->shape, b->shape, a->ndim * sizeof(a->shape[0])) == 0 &&
           a->ragged == b->ragged && a->records == b->records &&
           same_text(a->numpy_dtype, b->numpy_dtype);
}

struct tsm_array_text tsm_array_describe(const struct tenshm_array *array)
{
    struct tsm_array_text out;
    const char *dtype = tenshm_dtype_name(array->dtype);
    const size_t limit = sizeof(out.text) - 24; /* One more axis and the bracket always fit. */
    size_t used = (size_t)sprintf(out.text, "%s[", dtype ? dtype : "?");
    for (unsigned axis = 0; axis < array->ndim && axis < TENSHM_MAX_DIMS && used < limit; axis++)
        used += (size_t)sprintf(out.text + used, "%s%" PRIu64, axis ? "," : "", array->shape[axis]);
    memcpy(out.text + used, "]", 2);
    return out;
}

uint64_t tsm_array_row_bytes(const struct tenshm_array *array)
{
    uint64_t bits = tenshm_dtype_bits(array->dtype);
    for (unsigned axis = 1; axis < array->ndim; axis++)
        if (__builtin_mul_overflow(bits, array->shape[axis], &bits))
            return UINT64_MAX;
    return bits % 8 == 0 ? bits / 8 : UINT64_MAX;
}
