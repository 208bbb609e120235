/*
 * The open file description (OFD) locks on a segment's file, which the kernel drops when their
 * owner dies.
 *
 *   byte 0      The hold: each holder has a read lock, through the descriptor that it maps and that
 *               its forked children share. So a holder drops it by closing, not by unlocking.
 *   byte 1      The name: whoever unlinks or replaces a name of this file has a write lock, so that
 *               the name cannot pass to another file before it acts. See also remove.c.
 *   byte 1 + N  The member whose id is N has a write lock; see member.h.
 *
 * A write lock on bytes 0 and 1 proves that nobody holds the object, and keeps new holders out.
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

/*
 * Release a short-lived lock. Closing is not enough, because another thread may have forked
 * meanwhile, and the child's copy of the descriptor would keep the lock.
 */
static inline void tsm_unlock_all(int fd)
{
    tsm_lock(fd, F_UNLCK, 0, 0);
}

/* The type of another description's lock on a byte, or F_UNLCK. A failed probe reports a lock. */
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
