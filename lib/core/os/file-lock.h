/*
 * The OFD locks on a segment's file, which the kernel drops when their owner dies.
 *
 *   byte 0      The hold: a read lock by each holder, through the descriptor that it maps and that
 *               its forked children share. It is never unlocked, only closed.
 *   byte 1      The name: a write lock by whoever unlinks or replaces a name of this file, so that
 *               "the name is still this file" stays true until it acts. But see try_lock_name().
 *   byte 1 + N  A write lock by the member whose ticket is N.
 *
 * A write lock on bytes 0 and 1 proves that nobody holds the object, and keeps it so.
 */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>

enum { TSM_HOLD_BYTE = 0, TSM_NAME_BYTE = 1 };

/* Never waits. `type` is F_RDLCK, F_WRLCK or F_UNLCK. */
static inline bool tsm_lock(int fd, short type, uint64_t first, uint64_t count)
{
    struct flock range = {.l_type = type, .l_start = (off_t)first, .l_len = (off_t)count};
    return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

static inline bool tsm_lock_exclusive(int fd)
{
    return tsm_lock(fd, F_WRLCK, TSM_HOLD_BYTE, 2);
}

/* For brief locks. Closing is not enough, as another thread may have forked meanwhile. */
static inline void tsm_unlock_all(int fd)
{
    tsm_lock(fd, F_UNLCK, 0, 0);
}

/* The type of some other description's lock on a byte, or F_UNLCK. Doubt counts as a lock. */
static inline short tsm_lock_probe(int fd, uint64_t byte)
{
    struct flock range = {.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
    fcntl(fd, F_OFD_GETLK, &range);
    return range.l_type;
}

static inline bool tsm_is_held(int fd)
{
    return tsm_lock_probe(fd, TSM_HOLD_BYTE) != F_UNLCK;
}
