#include "core/os/fork.h"

#include <pthread.h>
#include <unistd.h>

unsigned tsm_fork_epoch = 1;

/*
 * Nesting is counted by hand. A recursive mutex records its owner's thread id, which differs in the
 * child of a fork, so the child could not unlock it.
 */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local unsigned nesting;
static struct tsm_clofork_fd *clofork_fds;
static _Thread_local struct tsm_clofork_fd *kept_by_child;

void tsm_fork_lock(void)
{
    if (nesting++ == 0)
        pthread_mutex_lock(&mutex);
}

void tsm_fork_unlock(void)
{
    if (--nesting == 0)
        pthread_mutex_unlock(&mutex);
}

void tsm_clofork_adopt(struct tsm_clofork_fd *own, int fd)
{
    tsm_fork_lock();
    *own = (struct tsm_clofork_fd){.open = true, .fd = fd, .next = clofork_fds};
    if (clofork_fds)
        clofork_fds->previous = own;
    clofork_fds = own;
    tsm_fork_unlock();
}

void tsm_clofork_close(struct tsm_clofork_fd *own)
{
    tsm_fork_lock();
    if (own->open) {
        if (own != kept_by_child)
            close(own->fd);
        *(own->previous ? &own->previous->next : &clofork_fds) = own->next;
        if (own->next)
            own->next->previous = own->previous;
        *own = (struct tsm_clofork_fd){0};
    }
    tsm_fork_unlock();
}

pid_t tsm_fork_keeping_fd(struct tsm_clofork_fd *own)
{
    kept_by_child = own;
    pid_t child = fork();
    kept_by_child = NULL;
    return child;
}

static void enter_child(void)
{
    tsm_fork_epoch++;
    while (clofork_fds)
        tsm_clofork_close(clofork_fds);
    tsm_fork_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(tsm_fork_lock, tsm_fork_unlock, enter_child);
}
