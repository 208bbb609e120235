#include "data/gpu/fd-escrow.h"

#include "core/error.h"
#include "core/os/file-lock.h"
#include "core/os/threads.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/client.h"

/* The fork lock guards these three. */
static struct tsm_fd_escrow *escrows;
static const struct tsm_fd_escrow *renewing; /* It must not be closed meanwhile. */
static unsigned watcher_epoch;               /* The fork epoch in which the watcher runs, or 0. */

TSM_DEFINE_CLEANUP(struct tsm_fd_escrow, tsm_fd_escrow_close)

static bool is_with_another_keeper(const struct tsm_fd_escrow *escrow)
{
    return escrow->memory.open && escrow->keeper != tsm_keeper_identity(escrow->segment.name.ns);
}

/*
 * Store each descriptor again if its keeper has gone. Returns whether this process has any escrows
 * left. The lock is released while the keeper is asked, as that may take long.
 */
static bool renew_escrows(void)
{
    tsm_fork_lock();
    for (struct tsm_fd_escrow *escrow = escrows; escrow; escrow = escrow->next) {
        if (!is_with_another_keeper(escrow))
            continue;
        renewing = escrow;
        tsm_fork_unlock();
        tsm_keeper_store_fd(&escrow->segment, escrow->memory.fd, &escrow->keeper);
        tsm_fork_lock();
        renewing = NULL;
    }
    bool needed = escrows != NULL;
    if (!needed)
        watcher_epoch = 0;
    tsm_fork_unlock();
    return needed;
}

/*
 * This needs a thread, because a holder may make no call for hours. Only processes that use CUDA
 * get it, and they have CUDA's threads anyway.
 */
static void *watch_keeper(void *unused)
{
    pthread_setname_np(pthread_self(), "tenshm-deposits");
    _Atomic uint32_t never = 0;
    do
        tsm_futex_wait(&never, 0, TSM_EVERYONE, tsm_next_tick(tsm_now()));
    while (renew_escrows());
    return unused;
}

static int start_watcher(void)
{
    if (watcher_epoch == tsm_fork_epoch)
        return 0;
    pthread_t watcher;
    TSM_TRY(tsm_thread_start(&watcher, watch_keeper, NULL));
    pthread_detach(watcher);
    watcher_epoch = tsm_fork_epoch;
    return 0;
}

static int start_watching(struct tsm_fd_escrow *escrow, const struct tsm_segment *segment)
{
    escrow->segment = *segment;
    tsm_fork_lock();
    escrow->next = escrows;
    escrows = escrow;
    int code = start_watcher();
    tsm_fork_unlock();
    return code;
}

int tsm_fd_escrow_create(const struct tsm_segment *segment,
                         int (*export_fd)(uint64_t handle, int *fd), uint64_t handle,
                         struct tsm_fd_escrow **out)
{
    TSM_CLEANUP(tsm_fd_escrow_close_pointer)
    struct tsm_fd_escrow *escrow = calloc(1, sizeof(*escrow));
    if (!escrow)
        return tsm_fail_memory();
    int fd;
    tsm_fork_lock();
    int code = export_fd(handle, &fd);
    if (code == 0)
        tsm_clofork_adopt(&escrow->memory, fd);
    tsm_fork_unlock();
    TSM_TRY(code);
    TSM_TRY(tsm_keeper_store_fd(segment, fd, &escrow->keeper));
    TSM_TRY(start_watching(escrow, segment));
    *out = TSM_TAKE(escrow);
    return 0;
}

/* A new keeper has nothing until the other holders notice it, which takes them up to a tick. */
static int fetch_with_retries(const struct tsm_segment *segment, struct tsm_fd_escrow *escrow)
{
    int code;
    int64_t started = tsm_now();
    while ((code = tsm_keeper_fetch_fd(segment, &escrow->memory, &escrow->keeper)) == -ENODATA)
        if (!tsm_is_held(segment->fd) ||
            tsm_back_off(started, started + 4 * TSM_TICK_PERIOD) == -ETIMEDOUT)
            return tsm_fail(ENODATA, "its device memory was lost when the keeper was killed; load "
                                     "or publish it again");
    return code;
}

int tsm_fd_escrow_fetch(const struct tsm_segment *segment, struct tsm_fd_escrow **out)
{
    TSM_CLEANUP(tsm_fd_escrow_close_pointer)
    struct tsm_fd_escrow *escrow = calloc(1, sizeof(*escrow));
    if (!escrow)
        return tsm_fail_memory();
    TSM_TRY(fetch_with_retries(segment, escrow));
    TSM_TRY(start_watching(escrow, segment));
    *out = TSM_TAKE(escrow);
    return 0;
}

void tsm_fd_escrow_close(struct tsm_fd_escrow *escrow)
{
    if (!escrow)
        return;
    tsm_fork_lock();
    for (int64_t started = tsm_now(); renewing == escrow && escrow->memory.open;) {
        tsm_fork_unlock();
        tsm_back_off(started, TSM_NEVER);
        tsm_fork_lock();
    }
    struct tsm_fd_escrow **link = &escrows;
    while (*link && *link != escrow)
        link = &(*link)->next;
    if (*link)
        *link = escrow->next;
    tsm_clofork_close(&escrow->memory);
    tsm_fork_unlock();
    free(escrow);
}
