/* What a forked child must not inherit, and how a handle learns that it is in one. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * Changes in the child of every fork(), and is never 0. A handle records it beside whatever belongs
 * to one process, such as a lane, and takes a new one when it differs.
 */
extern unsigned tsm_fork_epoch;

/* A descriptor that forked children close. It must not move while open. All zeros is closed. */
struct tsm_clofork_fd {
    bool open;
    int fd;
    struct tsm_clofork_fd *previous, *next;
};

/* Keep other threads from forking. It nests, and also guards the library's few global lists. */
void tsm_fork_lock(void);
void tsm_fork_unlock(void);

/* Take over `fd`. Hold the fork lock from before it is opened, or a child may get a copy. */
void tsm_clofork_adopt(struct tsm_clofork_fd *own, int fd);

void tsm_clofork_close(struct tsm_clofork_fd *own);

/*
 * fork(), but this one child keeps `own`, as a plain descriptor. Never fork with the fork lock
 * held: another thread may be waiting for it inside fork(), with other libraries' locks in hand.
 */
pid_t tsm_fork_keeping_fd(struct tsm_clofork_fd *own);
