/*
 * A queue is a linked list of heap blocks, after Michael and Scott. One compare-and-swap on the
 * last block's link publishes a job, and one on a job's state takes it and names its taker. The
 * head and the tail only follow those two steps, and whoever finds them behind moves them on, so
 * nobody waits for anybody. tests/models/queue.pml checks this protocol.
 *
 * The head is the last job that was taken. Its block serves as the list's first link, and so is not
 * used again until the head and the tail have both passed it.
 */
#pragma once

#include <sched.h>

#include "channel/common/participants.h"

enum {
    JOB_READING =
        TSM_FIRST_CUSTOM_PHASE, /* Its taker uses the data, and nothing else needs the block. */
    JOB_SENTINEL,               /* Job 0, which starts the list. */
    /* Only in a queue that redelivers, and all unfinished: */
    JOB_TAKEN, /* Its taker uses the data. */
    JOB_HELD,  /* Its taker has released the data. */
    JOB_RETRY,
    JOB_FAILED,
};
#define JOB_WITH_TAKER (1U << JOB_TAKEN | 1U << JOB_HELD)

TSM_HOT unsigned job_attempt(uint64_t state)
{
    return (unsigned)tsm_min(state % TSM_GENERATION / TSM_ATTEMPT + 1, TENSHM_MAX_ATTEMPTS);
}

/*
 * The low half of a job's id, above a reference. The head and the tail hold a job's own id and
 * block. A block's `next` holds its own id and the next block, so a stale link never matches.
 */
typedef uint64_t tsm_link;
#define LINK_SHUT UINT32_MAX /* In place of the next block: there will be none. */

TSM_HOT tsm_link link_to(uint64_t id, tsm_ref ref)
{
    return id << 32 | ref;
}

TSM_HOT uint32_t link_id(tsm_link link)
{
    return (uint32_t)(link >> 32);
}

TSM_HOT tsm_ref link_ref(tsm_link link)
{
    return (tsm_ref)link;
}

struct queue_participant {
    TSM_CACHE_ALIGNED struct tsm_participant base;
    /* Without redelivery: at least the number of jobs that it took and that are not yet done. */
    _Atomic uint64_t pending;
    _Atomic uint32_t generation; /* Changes whenever the entry is vacated. */
};

struct shared_queue {
    struct tsm_shared_channel channel;
    struct tsm_shared_participants participants;
    _Atomic uint64_t pending_of_departed; /* Summed over takers that left normally. */

    TSM_CACHE_ALIGNED _Atomic tsm_link tail;
    TSM_CACHE_ALIGNED _Atomic tsm_link head;
    /* Calls of done. With redelivery it is behind for good if a caller dies before counting. */
    _Atomic uint64_t finished;

    /* Read by every call, and seldom written. */
    TSM_CACHE_ALIGNED struct tsm_wakeup jobs;
    struct tsm_wakeup room, bulk_room, settled;
    /* There may be a JOB_RETRY while these differ. */
    _Atomic uint32_t retries_made, retries_cleared;
    _Atomic uint8_t
        had_failure; /* Someone died or a job failed, so the counters may not tell all. */
    /* Written once, by the creator. */
    uint8_t redeliver, patient;
    uint64_t max_jobs;
};

struct tenshm_queue {
    struct tsm_channel channel;
    struct shared_queue *shared;
    uint64_t max_jobs;
    uint64_t bulk_size; /* A power of two, about a quarter of that. 0 if the queue is short. */
    bool redeliver;
    struct tsm_participants participants;

    /* A fork epoch above this process's roles. It and the next two change under the fork lock. */
    _Atomic uint64_t epoch_and_roles;
    struct queue_participant *participant;
    unsigned participant_index;

    TSM_CACHE_ALIGNED _Atomic uint64_t known_taken; /* Some earlier count of taken jobs. */
    _Atomic uint64_t taken_blocks; /* At least the blocks that name this process as their taker. */
    _Atomic tsm_ref retry_cursor, failed_cursor, unfinished_cursor;
};

/* An end of the list, as it was at one moment. */
struct queue_end {
    tsm_link link;
    struct tsm_block *block;
    uint64_t id;
    tsm_ref next;
};

TSM_HOT int queue_read_end(struct tenshm_queue *queue, _Atomic tsm_link *end, struct queue_end *out)
{
    for (;;) {
        /* Each acquire pairs with a release that linked a block, or moved an end to it. */
        out->link = LOAD(*end, acquire);
        if (UNLIKELY(!(out->block = tsm_heap_at(&queue->channel.heap, link_ref(out->link)))))
            return tsm_map_error();
        out->id = LOAD(out->block->number, acquire);
        tsm_link next = LOAD(out->block->next, acquire);
        out->next = link_ref(next);
        if (LIKELY(link_id(next) == link_id(out->link) && (uint32_t)out->id == link_id(next)))
            return 0;
        if (LOAD(*end, acquire) == out->link) /* Otherwise the block has been used again. */
            return tsm_channel_damaged(&queue->channel);
    }
}

TSM_HOT bool queue_end_has_next(const struct queue_end *end)
{
    return end->next && end->next != LINK_SHUT;
}

TSM_HOT void queue_advance(_Atomic tsm_link *end, const struct queue_end *from)
{
    CAS(*end, from->link, link_to(from->id + 1, from->next), release);
}

/* The last job, with the tail moved up to it. */
TSM_HOT int queue_find_last(struct tenshm_queue *queue, struct queue_end *out)
{
    for (;;) {
        TSM_TRY(queue_read_end(queue, &queue->shared->tail, out));
        if (LIKELY(!queue_end_has_next(out)))
            return 0;
        queue_advance(&queue->shared->tail, out);
    }
}

/* The head, moved past every taken job, and the oldest job that waits, if there is a next. */
TSM_HOT int queue_find_first(struct tenshm_queue *queue, struct queue_end *head,
                             struct tsm_block_snapshot *job)
{
    for (;;) {
        TSM_TRY(queue_read_end(queue, &queue->shared->head, head));
        if (!queue_end_has_next(head))
            return 0;
        job->ref = head->next;
        if (UNLIKELY(!(job->block = tsm_heap_at(&queue->channel.heap, job->ref))))
            return tsm_map_error();
        job->state = LOAD(job->block->state, acquire);
        if (UNLIKELY(tsm_phase(job->state) != TSM_BLOCK_FILLED))
            queue_advance(&queue->shared->head, head);
        /* While the head stays, that state is this job's and not that of a later use. */
        else if (LIKELY(LOAD(queue->shared->head, relaxed) == head->link))
            return 0;
    }
}

/*
 * After a lost race. Two cores that work at one end of the list slow each other several times over,
 * so let the winner run on, and give this core to someone who may work at the other end.
 */
static inline void queue_yield_after_race(void)
{
    tsm_yield(&(int64_t){tsm_now()}, TSM_QUICK_YIELD);
}

#define QUEUE_REGISTERED 0x80 /* Counts as a role in `epoch_and_roles`. */

int tsm_queue_register(struct tenshm_queue *queue, unsigned role);

TSM_HOT bool queue_has_role(struct tenshm_queue *queue, unsigned role)
{
    /* Pairs with the release in register_locked(). */
    uint64_t epoch_and_roles = LOAD(queue->epoch_and_roles, acquire);
    return epoch_and_roles >> 32 == tsm_fork_epoch && (epoch_and_roles & role);
}

/* Make sure that this process is a participant, and has `role`. */
TSM_HOT int queue_ensure_role(struct tenshm_queue *queue, unsigned role)
{
    return LIKELY(queue_has_role(queue, role)) ? 0 : tsm_queue_register(queue, role);
}

TSM_HOT bool queue_may_have_retries(struct shared_queue *shared)
{
    /* Pairs with recover_blocks(): the jobs that it returned are seen as JOB_RETRY. */
    return LOAD(shared->retries_made, acquire) != LOAD(shared->retries_cleared, relaxed);
}

/* Subtract 1, unless the count is 0. */
TSM_HOT bool queue_count_down(_Atomic uint64_t *count)
{
    for (uint64_t seen; (seen = LOAD(*count, relaxed));)
        if (CAS(*count, seen, seen - 1, release)) /* Pairs with count_lost(). */
            return true;
    return false;
}

/* queue.c */
/* Count the taken jobs, and remember that in `known_taken`. */
int tsm_queue_count_taken(struct tenshm_queue *queue, uint64_t *out);
int tsm_queue_fail_shut(struct tenshm_queue *queue);

/* recover.c */
void tsm_queue_attach_participants(struct tenshm_queue *queue);
/* Check for dead peers, at most once a tick. The caller must be a participant. */
int tsm_queue_check_peers(void *queue);
/* Gives -EOWNERDEAD if the creator, or the last participant with `role`, was killed. */
int tsm_queue_require_peer(struct tenshm_queue *queue, unsigned role);

/* done.c */
/* With redelivery: 1 if every job is finished or failed. */
int tsm_queue_is_settled(struct tenshm_queue *queue);
