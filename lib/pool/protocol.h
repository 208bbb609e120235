/*
 * The packets that a pool's owner and its supervisor exchange.
 *
 * The owner (pool.c) starts one supervisor (launch.c), and sends it a config and then commands. The
 * supervisor (supervisor.c) forks the workers, and sends back a report whenever one starts or ends.
 * Each end of their socket is open in only one process, so when an end closes, that process is
 * gone.
 */
#pragma once

#include <stdint.h>

#include "core/os/wait.h"
#include "tenshm.h"

/* This environment variable gives a spawned supervisor the number of its socket. */
#define TSM_POOL_SOCKET "TENSHM_POOL_SOCKET"
#define TSM_POOL_GRACE TSM_SECOND /* The time between SIGTERM and SIGKILL. */
#define TSM_POOL_PROTOCOL 3

/* The owner's first packet. */
struct tsm_pool_config {
    uint32_t protocol;
    uint32_t workers;
    uint32_t restart;
    uint32_t max_failures;
};

/* Each later packet from the owner. */
struct tsm_pool_command {
    enum { TSM_POOL_SIGNAL, TSM_POOL_WIND_DOWN, TSM_POOL_CLOSE, TSM_POOL_RETIRE } kind;
    int pid;
    int signal;
};

/*
 * Each packet to the owner. All come from the supervisor, except that a new worker says so itself
 * if it cannot set itself up (TSM_POOL_FORK_FAILED) or run its program (TSM_POOL_EXEC_FAILED).
 */
struct tsm_pool_report {
    enum { TSM_POOL_EVENT, TSM_POOL_ALL_ENDED, TSM_POOL_FORK_FAILED, TSM_POOL_EXEC_FAILED } kind;
    int error;
    /* With TSM_POOL_ALL_ENDED, this is the first rank that failed. */
    struct tenshm_pool_event event;
};

/* Get the socket that TSM_POOL_SOCKET names, in a spawned supervisor. */
int tsm_pool_inherit_socket(int *out);

/*
 * Turn this process into the supervisor, which exits when the pool has ended. The call returns 0 in
 * each new worker, with `socket` still open. In the supervisor it returns only if the setup fails.
 */
int tsm_pool_supervise(int socket, int (*fork_worker)(void), unsigned *rank);
