#include "core/segment/member.h"

#include "core/error.h"
#include "core/os/file-lock.h"
#include "core/os/shm-file.h"

/* Member locks need a description that is never mapped, since children inherit mappings. */
static int open_presence(struct tsm_segment *segment)
{
    tsm_fork_lock();
    int fd = segment->presence.open ? 0 : tsm_file_reopen(segment->fd, O_RDWR);
    if (fd > 0)
        tsm_clofork_adopt(&segment->presence, fd);
    tsm_fork_unlock();
    return fd < 0 ? fd : 0;
}

int tsm_member_join(struct tsm_segment *segment, struct tsm_header *header, uint64_t *ticket)
{
    TSM_TRY(open_presence(segment));
    /* Relaxed: all that matters is that no two get the same number. */
    uint64_t mine = atomic_fetch_add_explicit(&header->last_member_id, 1, memory_order_relaxed) + 1;
    if (!tsm_lock(segment->presence.fd, F_WRLCK, TSM_NAME_BYTE + mine, 1))
        return tsm_fail_errno("cannot join '%s'", segment->name.text);
    *ticket = mine;
    return 0;
}

static int lock_ticket(struct tsm_segment *segment, short type, uint64_t ticket)
{
    TSM_TRY(open_presence(segment));
    return tsm_lock(segment->presence.fd, type, TSM_NAME_BYTE + ticket, 1) ? 0 : -EBUSY;
}

int tsm_member_take(struct tsm_segment *segment, uint64_t ticket)
{
    return lock_ticket(segment, F_WRLCK, ticket);
}

int tsm_member_share(struct tsm_segment *segment, uint64_t ticket)
{
    return lock_ticket(segment, F_RDLCK, ticket);
}

void tsm_member_leave(struct tsm_segment *segment, uint64_t ticket)
{
    tsm_fork_lock();
    if (segment->presence.open)
        tsm_lock(segment->presence.fd, F_UNLCK, TSM_NAME_BYTE + ticket, 1);
    tsm_fork_unlock();
}

bool tsm_member_is_alive(const struct tsm_segment *segment, uint64_t ticket)
{
    /* A probe misses its own description's locks, and `fd` has none here. No lock lies past the
     * largest offset, so a scribbled ticket counts as dead. */
    return ticket != 0 && ticket < INT64_MAX - TSM_NAME_BYTE &&
           tsm_lock_probe(segment->fd, TSM_NAME_BYTE + ticket) == F_WRLCK;
}
