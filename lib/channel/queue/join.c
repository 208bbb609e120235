/* Waiting until all jobs are finished. */
#include <inttypes.h>

#include "channel/queue/queue.h"

static int all_are_counted(struct tenshm_queue *queue)
{
    struct queue_end last;
    uint64_t finished = LOAD(queue->shared->finished, acquire);
    TSM_TRY(queue_find_last(queue, &last));
    return finished >= last.id;
}

int tsm_queue_is_settled(struct tenshm_queue *queue)
{
    int counted = all_are_counted(queue);
    if (counted || !LOAD(queue->shared->had_failure, acquire))
        return counted;
    struct queue_end head;
    struct tsm_block_snapshot job;
    TSM_TRY(queue_find_first(queue, &head, &job));
    if (queue_end_has_next(&head))
        return 0;
    /* An unfinished job keeps its block, so one pass cannot miss it. */
    int found = tsm_heap_find(&queue->channel.heap, JOB_WITH_TAKER | 1U << JOB_RETRY,
                              &queue->unfinished_cursor, &job);
    if (found)
        return found < 0 ? found : 0;
    /* But a job may have put another before it was done. */
    struct queue_end last;
    TSM_TRY(queue_find_last(queue, &last));
    return last.id == head.id;
}

static int poll_redelivering(struct tenshm_queue *queue)
{
    int settled = tsm_queue_is_settled(queue);
    if (settled <= 0 || !LOAD(queue->shared->had_failure, acquire))
        return settled;
    struct tsm_block_snapshot job;
    int failed = tsm_heap_find(&queue->channel.heap, 1U << JOB_FAILED, &queue->failed_cursor, &job);
    if (failed <= 0)
        return failed ? failed : 1;
    return tsm_fail(
        ENOTRECOVERABLE, "job %" PRIu64 " of '%s' failed: %d takers in turn died or left with it",
        LOAD(job.block->number, relaxed), tenshm_queue_name(queue), TENSHM_MAX_ATTEMPTS);
}

/* A killed taker's jobs are not pending, even if the cleaner of its entry has been stopped. */
static uint64_t count_pending(struct queue_participant *participant)
{
    uint64_t pending = LOAD(participant->pending, acquire);
    bool has_left = LOAD(participant->base.roles, acquire) & TSM_LEFT;
    return !has_left && (LOAD(participant->base.member_id, acquire) & TSM_HELPED) ? 0 : pending;
}

/*
 * Counts the unfinished jobs that were taken and that no living taker has. A job is counted as
 * pending before it is taken, and as finished before it stops being pending. So, with the reads in
 * this order, a race can hide a lost job until the next check, but never invent one.
 */
static int count_lost(struct tenshm_queue *queue, int64_t *out)
{
    uint64_t lost;
    TSM_TRY(tsm_queue_count_taken(queue, &lost));
    for (unsigned i = tsm_slab_array_count(&queue->participants.entries); i-- > 0;) {
        struct queue_participant *participant = tsm_slab_array_at(&queue->participants.entries, i);
        if (!participant)
            return tsm_map_error();
        lost -= count_pending(participant);
    }
    lost -= LOAD(queue->shared->pending_of_departed, acquire);
    *out = (int64_t)(lost - LOAD(queue->shared->finished, acquire));
    return 0;
}

static int poll_counting(struct tenshm_queue *queue)
{
    int counted = all_are_counted(queue);
    if (counted || !LOAD(queue->shared->had_failure, acquire))
        return counted;
    int64_t lost;
    TSM_TRY(count_lost(queue, &lost));
    if (lost <= 0)
        return 0;
    return tsm_fail(ENOTRECOVERABLE,
                    "a taker of '%s' was killed, leaving %" PRId64 " unfinished; a queue that "
                    "redelivers would hand such jobs out again",
                    tenshm_queue_name(queue), lost);
}

static int poll_settled(void *context)
{
    struct tenshm_queue *queue = context;
    /* Check the takers first, since they may have finished every job before they died. */
    int peers = tsm_queue_require_peer(queue, TSM_TAKER);
    int settled = queue->redeliver ? poll_redelivering(queue) : poll_counting(queue);
    return settled ? settled : peers;
}

int tenshm_queue_join(struct tenshm_queue *queue, double timeout)
{
    TSM_TRY(queue_ensure_role(queue, QUEUE_REGISTERED));
    return tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = &queue->shared->settled,
                                                .poll = poll_settled,
                                                .check_peers = tsm_queue_check_peers,
                                                .context = queue,
                                                .timeout_message = "the queue has unfinished jobs",
                                                .pauses = TSM_PAUSES_PER_MICROSECOND},
                           &(struct tsm_time_limit){timeout});
}
