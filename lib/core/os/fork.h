/* What a forked child must not inherit, and how a handle learns that it is in one. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * This number changes in the child of every fork(), and is never 0. A handle records it beside
 * whatever belongs to one process, such as a ring's lane. If the two differ, the handle is in a
 * forked child, and must get a lane of its own.
 */
extern unsigned tsm_fork_epoch;

/*
 * A close-on-fork descriptor, like POSIX's FD_CLOFORK, which Linux lacks. The struct must not move
 * while it is open. A zeroed one is closed.
 */
struct tsm_clofork_fd {
    bool open;
    int fd;
    struct tsm_clofork_fd *previous, *next;
};

/*
 * Keep other threads from forking. The lock nests, and also guards the library's few global lists.
 */
void tsm_fork_lock(void);
void tsm_fork_unlock(void);

/* Take over `fd`. Hold the fork lock from before it is opened, or a child may get a copy. */
void tsm_clofork_adopt(struct tsm_clofork_fd *own, int fd);

void tsm_clofork_close(struct tsm_clofork_fd *own);

/*
 * fork(), but this one child keeps `own` open, as a plain descriptor. Never fork with the fork lock
 * held: another thread may be waiting for it inside fork(), while it has other libraries' locks.
 */
pid_t tsm_fork_keeping_fd(struct tsm_clofork_fd *own);
