/* A growing array. */
#pragma once

#include <string.h>

#include "core/error.h"
#include "core/util.h"

/* A zeroed list is empty. Release `items` with free(). */
#define TSM_LIST(type)                                                                             \
    struct {                                                                                       \
        __typeof__(type) *items;                                                                   \
        size_t count, capacity;                                                                    \
    }

/* Append a value, which may be a compound literal with commas in it. Returns 0 or -ENOMEM. */
#define TSM_APPEND(list, ...)                                                                      \
    (tsm_list_reserve(&(list)->items, &(list)->capacity, (list)->count + 1,                        \
                      sizeof(__typeof__(*(list)->items)))                                          \
         ? ((list)->items[(list)->count++] = __VA_ARGS__, 0)                                       \
         : tsm_fail_memory())

static inline bool tsm_list_reserve(void *items_pointer, size_t *capacity, size_t count,
                                    size_t item_size)
{
    if (count <= *capacity)
        return true;
    void *items;
    memcpy(&items, items_pointer, sizeof(items));
    items = reallocarray(items, 2 * count, item_size);
    if (!items)
        return false;
    memcpy(items_pointer, &items, sizeof(items));
    *capacity = 2 * count;
    return true;
}
