/* The supervisor's queue of reports that have not fit into the owner's socket yet. */
#pragma once

#include <sys/socket.h>

#include "core/list.h"
#include "pool/protocol.h"

/* An empty backlog is all zeros. Release `reports` with free(). */
struct tsm_backlog {
    struct tsm_pool_report *reports;
    size_t sent, count, capacity;
};

/*
 * Returns false if memory ran out. If the owner takes no events, the oldest reports are dropped, so
 * that the backlog stays bounded.
 */
static inline bool tsm_backlog_add(struct tsm_backlog *backlog, struct tsm_pool_report report)
{
    if (backlog->count == 2 * (size_t)TENSHM_MAX_POOL_EVENTS) {
        size_t dropped = tsm_max(backlog->sent, TENSHM_MAX_POOL_EVENTS);
        backlog->count -= dropped;
        backlog->sent = 0;
        memmove(backlog->reports, backlog->reports + dropped, backlog->count * sizeof(report));
    }
    if (!tsm_list_reserve(&backlog->reports, &backlog->capacity, backlog->count + 1,
                          sizeof(report)))
        return false;
    backlog->reports[backlog->count++] = report;
    return true;
}

static inline void tsm_backlog_clear(struct tsm_backlog *backlog)
{
    backlog->sent = backlog->count = 0;
}

/* Send as many reports as fit into the socket, without waiting. */
static inline void tsm_backlog_send(struct tsm_backlog *backlog, int socket)
{
    while (backlog->sent < backlog->count &&
           send(socket, &backlog->reports[backlog->sent], sizeof(*backlog->reports),
                MSG_DONTWAIT | MSG_NOSIGNAL) > 0)
        backlog->sent++;
    if (backlog->sent == backlog->count)
        tsm_backlog_clear(backlog);
}
