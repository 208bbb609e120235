#include "core/segment/member.h"

#include "core/error.h"
#include "core/os/file-lock.h"
#include "core/os/shm-file.h"

/*
 * Member locks need a description of their own that is never mapped. A forked child inherits
 * mappings, which would keep the locks after its parent's death.
 */
static int open_member_locks(struct tsm_segment *segment)
{
    tsm_fork_lock();
    int fd = segment->member_locks.open ? 0 : tsm_file_reopen(segment->fd, O_RDWR);
    if (fd > 0)
        tsm_clofork_adopt(&segment->member_locks, fd);
    tsm_fork_unlock();
    return fd < 0 ? fd : 0;
}

int tsm_member_join(struct tsm_segment *segment, struct tsm_header *header, uint64_t *member_id)
{
    TSM_TRY(open_member_locks(segment));
    /* Relaxed: all that matters is that no two get the same number. */
    uint64_t mine = atomic_fetch_add_explicit(&header->last_member_id, 1, memory_order_relaxed) + 1;
    if (!tsm_lock(segment->member_locks.fd, F_WRLCK, TSM_NAME_BYTE + mine, 1))
        return tsm_fail_errno("cannot join '%s'", segment->name.text);
    *member_id = mine;
    return 0;
}

static int lock_member_id(struct tsm_segment *segment, short type, uint64_t member_id)
{
    TSM_TRY(open_member_locks(segment));
    return tsm_lock(segment->member_locks.fd, type, TSM_NAME_BYTE + member_id, 1) ? 0 : -EBUSY;
}

int tsm_member_take(struct tsm_segment *segment, uint64_t member_id)
{
    return lock_member_id(segment, F_WRLCK, member_id);
}

int tsm_member_share(struct tsm_segment *segment, uint64_t member_id)
{
    return lock_member_id(segment, F_RDLCK, member_id);
}

void tsm_member_leave(struct tsm_segment *segment, uint64_t member_id)
{
    tsm_fork_lock();
    if (segment->member_locks.open)
        tsm_lock(segment->member_locks.fd, F_UNLCK, TSM_NAME_BYTE + member_id, 1);
    tsm_fork_unlock();
}

bool tsm_member_is_alive(const struct tsm_segment *segment, uint64_t member_id)
{
    /*
     * A probe does not see its own description's locks, but `fd` has no member locks. No lock can
     * lie past the largest offset, so a corrupt id that large counts as dead.
     */
    return member_id != 0 && member_id < INT64_MAX - TSM_NAME_BYTE &&
           tsm_lock_probe(segment->fd, TSM_NAME_BYTE + member_id) == F_WRLCK;
}
