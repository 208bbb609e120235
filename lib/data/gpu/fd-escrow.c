#include "data/gpu/fd-escrow.h"

#include "core/error.h"
#include "core/os/file-lock.h"
#include "core/os/threads.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/client.h"

/* Guarded by the fork lock. */
static struct tsm_deposit *deposits;
static const struct tsm_deposit *renewing; /* It must not be closed meanwhile. */
static unsigned watcher_epoch;             /* The fork epoch in which the watcher runs, or 0. */

TSM_DEFINE_CLEANUP(struct tsm_deposit, tsm_deposit_close)

static bool is_with_another_keeper(const struct tsm_deposit *deposit)
{
    return deposit->memory.open && deposit->keeper != tsm_keeper_identity(deposit->segment.name.ns);
}

/* Whether there are any. The lock is not held while the keeper is asked, as that may take long. */
static bool renew_deposits(void)
{
    tsm_fork_lock();
    for (struct tsm_deposit *deposit = deposits; deposit; deposit = deposit->next) {
        if (!is_with_another_keeper(deposit))
            continue;
        renewing = deposit;
        tsm_fork_unlock();
        tsm_keeper_deposit(&deposit->segment, deposit->memory.fd, &deposit->keeper);
        tsm_fork_lock();
        renewing = NULL;
    }
    bool needed = deposits != NULL;
    if (!needed)
        watcher_epoch = 0;
    tsm_fork_unlock();
    return needed;
}

/* A thread, because a holder may make no call for hours. It runs only beside CUDA's own. */
static void *watch_keeper(void *unused)
{
    pthread_setname_np(pthread_self(), "tenshm-deposits");
    _Atomic uint32_t never = 0;
    do
        tsm_futex_wait(&never, 0, TSM_EVERYONE, tsm_next_tick(tsm_now()));
    while (renew_deposits());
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

static int enlist(struct tsm_deposit *deposit, const struct tsm_segment *segment)
{
    deposit->segment = *segment;
    tsm_fork_lock();
    deposit->next = deposits;
    deposits = deposit;
    int code = start_watcher();
    tsm_fork_unlock();
    return code;
}

int tsm_deposit_make(const struct tsm_segment *segment, int (*export_fd)(uint64_t handle, int *fd),
                     uint64_t handle, struct tsm_deposit **out)
{
    TSM_CLEANUP(tsm_deposit_close_pointer)
    struct tsm_deposit *deposit = calloc(1, sizeof(*deposit));
    if (!deposit)
        return tsm_fail_memory();
    int fd;
    tsm_fork_lock();
    int code = export_fd(handle, &fd);
    if (code == 0)
        tsm_clofork_adopt(&deposit->memory, fd);
    tsm_fork_unlock();
    TSM_TRY(code);
    TSM_TRY(tsm_keeper_deposit(segment, fd, &deposit->keeper));
    TSM_TRY(enlist(deposit, segment));
    *out = TSM_TAKE(deposit);
    return 0;
}

/* A new keeper has nothing until the other holders notice it, which takes them up to a tick. */
static int withdraw(const struct tsm_segment *segment, struct tsm_deposit *deposit)
{
    int code;
    int64_t started = tsm_now();
    while ((code = tsm_keeper_withdraw(segment, &deposit->memory, &deposit->keeper)) == -ENODATA)
        if (!tsm_is_held(segment->fd) ||
            tsm_back_off(started, started + 4 * TSM_TICK_PERIOD) == -ETIMEDOUT)
            return tsm_fail(ENODATA, "its device memory was lost when the keeper was killed; load "
                                     "or publish it again");
    return code;
}

int tsm_deposit_fetch(const struct tsm_segment *segment, struct tsm_deposit **out)
{
    TSM_CLEANUP(tsm_deposit_close_pointer)
    struct tsm_deposit *deposit = calloc(1, sizeof(*deposit));
    if (!deposit)
        return tsm_fail_memory();
    TSM_TRY(withdraw(segment, deposit));
    TSM_TRY(enlist(deposit, segment));
    *out = TSM_TAKE(deposit);
    return 0;
}

void tsm_deposit_close(struct tsm_deposit *deposit)
{
    if (!deposit)
        return;
    tsm_fork_lock();
    for (int64_t started = tsm_now(); renewing == deposit && deposit->memory.open;) {
        tsm_fork_unlock();
        tsm_back_off(started, TSM_NEVER);
        tsm_fork_lock();
    }
    struct tsm_deposit **link = &deposits;
    while (*link && *link != deposit)
        link = &(*link)->next;
    if (*link)
        *link = deposit->next;
    tsm_clofork_close(&deposit->memory);
    tsm_fork_unlock();
    free(deposit);
}
