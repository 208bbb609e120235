/* What both LZ4 inputs need: the frame format's magic numbers, and liblz4's errors. */
#pragma once

#include <lz4frame.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "formats/input/input.h"

#define TSM_LZ4_FRAME 0x184D2204U
#define TSM_LZ4_LEGACY_FRAME 0x184C2102U
#define TSM_LZ4_WORD 4

static inline bool tsm_lz4_is_skippable(uint64_t magic)
{
    return (magic & ~0xFULL) == 0x184D2A50U;
}

/* Errors are told apart by name, because their codes are not in liblz4's stable interface. */
static inline int tsm_lz4_fail(size_t error)
{
    const char *name = LZ4F_getErrorName(error);
    return strcmp(name, "ERROR_allocation_failed") == 0 ? tsm_fail_memory()
                                                        : tsm_fail_corrupt("LZ4 reports %s", name);
}
