/* Copying payloads into and out of a channel. */
#pragma once

#include <string.h>

#include "channel/common/atomics.h"
#include "tenshm.h"

/* memcpy(), without the call for the sizes at which that is most of the cost. Accepts no bytes. */
TSM_HOT void tsm_copy(void *to, const void *from, size_t size)
{
    char *target = to;
    const char *source = from;
    if (size < 8 || size > 64) {
        if (size)
            memcpy(target, source, size);
    } else if (size >= 32) {
        memcpy(target, source, 32);
        memcpy(target + size - 32, source + size - 32, 32);
    } else if (size >= 16) {
        memcpy(target, source, 16);
        memcpy(target + size - 16, source + size - 16, 16);
    } else {
        memcpy(target, source, 8);
        memcpy(target + size - 8, source + size - 8, 8);
    }
}

/* The sum of the pieces' sizes, or UINT64_MAX. */
TSM_HOT uint64_t tsm_pieces_size(const struct tenshm_bytes *pieces, size_t count)
{
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(size, pieces[i].size, &size))
            return UINT64_MAX;
    return size;
}

TSM_HOT void tsm_pieces_copy(char *to, const struct tenshm_bytes *pieces, size_t count)
{
    for (size_t i = 0; i < count; to += pieces[i++].size)
        tsm_copy(to, pieces[i].data, pieces[i].size);
}
