/*
 * What a pool's owner and its supervisor say to each other, a packet at a time. Each end of the
 * socket is open in one process only, so its closing proves that process's death.
 */
#pragma once

#include <stdint.h>

#include "core/os/wait.h"
#include "tenshm.h"

#define TSM_POOL_SOCKET "TENSHM_POOL_SOCKET" /* In a spawned supervisor's environment. */
#define TSM_POOL_GRACE TSM_SECOND            /* From SIGTERM to SIGKILL. */
#define TSM_POOL_PROTOCOL 2

/* The owner's first packet. */
struct tsm_pool_plan {
    uint32_t protocol;
    uint32_t workers;
    uint32_t restart;
    uint32_t max_failures;
};

/* The owner's other packets. */
struct tsm_pool_order {
    enum { TSM_POOL_SIGNAL, TSM_POOL_WIND_DOWN, TSM_POOL_CLOSE } kind;
    int pid;
    int signal;
};

/* The supervisor's packets. A worker that cannot run its program sends TSM_POOL_NO_PROGRAM. */
struct tsm_pool_news {
    enum { TSM_POOL_EVENT, TSM_POOL_ALL_ENDED, TSM_POOL_NO_PROCESS, TSM_POOL_NO_PROGRAM } kind;
    int error;
    struct tenshm_pool_event event; /* With TSM_POOL_ALL_ENDED, the first rank that failed. */
};

/* The socket that a spawned supervisor was given. */
int tsm_pool_inherit_socket(int *out);

/* Supervise, and exit. Returns 0 in each worker, with `socket` still open, or else an error. */
int tsm_pool_supervise(int socket, int (*fork_worker)(void), unsigned *rank);
