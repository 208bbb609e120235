/*
 * Checking the reserved tails of public structs; "Structs" in tenshm.h has the rules. A tail that
 * is not zero holds either garbage or a field of a later release. Ignoring the first would break
 * the program once the field exists, and ignoring the second would change its result.
 */
#pragma once

#include "core/error.h"
#include "core/util.h"

static inline int tsm_check_reserved(const uint64_t *words, size_t count, const char *type)
{
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits |= words[i];
    if (bits == 0)
        return 0;
    return tsm_fail(EINVAL,
                    "the reserved fields of a struct %s are not zero; start it from {0}, or "
                    "upgrade tenshm " PACKAGE_VERSION " if the program was built for a later one",
                    type);
}

/* Gives 0 or -EINVAL for a pointer to a `struct type`. NULL passes, since options are optional. */
#define TSM_CHECK_RESERVED(type, pointer)                                                          \
    __extension__({                                                                                \
        const struct type *checked_ = (pointer);                                                   \
        checked_ ? tsm_check_reserved(checked_->reserved, TSM_COUNT(checked_->reserved), #type)    \
                 : 0;                                                                              \
    })
