/* Taking jobs: those that are handed out again first, and then the oldest. */
#include "channel/queue/queue.h"

enum { NONE, TAKEN, LOST_RACE };

/*
 * Make a job ours, if it is still as `job` saw it. A job's size can be trusted only once that is
 * proven, by the exchange or by a second look.
 */
TSM_HOT int try_own_job(struct tenshm_queue *queue, struct tsm_block_snapshot *job, size_t capacity,
                        struct tenshm_job *out)
{
    uint64_t size = LOAD(job->block->size, relaxed);
    bool is_valid = tsm_heap_fits(&queue->channel.heap, job->ref, size);
    if (UNLIKELY(size > capacity || !is_valid)) {
        FENCE(acquire); /* Pairs with the fence in tsm_heap_try_own(). */
        if (LOAD(job->block->state, relaxed) != job->state)
            return LOST_RACE;
        if (!is_valid)
            return tsm_channel_damaged(&queue->channel);
        out->size = size;
        return tsm_fail_too_small(size, capacity);
    }
    /* Read now: once it is taken and released, it may be finished and used again at any time. */
    struct tenshm_job found = {
        .data = job->block->data,
        .size = size,
        .tag = LOAD(job->block->tag, relaxed),
        .id = LOAD(job->block->number, relaxed),
        .attempt = job_attempt(job->state),
        .taker = LOAD(queue->participant->generation, relaxed) << 16 | queue->participant_index,
        .receipt = job->state / TSM_GENERATION << 32 | job->ref,
    };
    uint64_t mine =
        tsm_state(job->state, queue->redeliver ? JOB_TAKEN : JOB_READING, queue->participant_index);
    /* Counted before the job is ours, so that join never takes it for lost. */
    if (!queue->redeliver)
        FETCH(add, queue->participant->pending, 1, relaxed);
    /* This is seq_cst because tsm_wakeup_one() needs that. */
    if (UNLIKELY(!CAS(job->block->state, job->state, mine, seq_cst))) {
        if (!queue->redeliver)
            queue_count_down(&queue->participant->pending);
        queue_yield_after_race();
        return LOST_RACE;
    }
    tsm_fault_point("queue-taken");
    job->state = mine;
    *out = found;
    return TAKEN;
}

static int take_in_phase(struct tenshm_queue *queue, unsigned phase, _Atomic tsm_ref *cursor,
                         size_t capacity, struct tsm_block_snapshot *job, struct tenshm_job *out)
{
    int result;
    do
        result = tsm_heap_find(&queue->channel.heap, 1U << phase, cursor, job);
    while (result > 0 && (result = try_own_job(queue, job, capacity, out)) == LOST_RACE);
    return result;
}

static TSM_COLD int take_retry(struct tenshm_queue *queue, size_t capacity,
                               struct tsm_block_snapshot *job, struct tenshm_job *out)
{
    uint32_t made = LOAD(queue->shared->retries_made, acquire);
    int result = take_in_phase(queue, JOB_RETRY, &queue->retry_cursor, capacity, job, out);
    if (result == NONE)
        /* If this overwrites a newer count, that costs only one needless search. */
        STORE(queue->shared->retries_cleared, made, relaxed);
    return result;
}

TSM_HOT int try_take(struct tenshm_queue *queue, size_t capacity, struct tsm_block_snapshot *job,
                     struct tenshm_job *out)
{
    int result;
    if (UNLIKELY(queue_may_have_retries(queue->shared)) &&
        (result = take_retry(queue, capacity, job, out)) != NONE)
        return result;
    struct queue_end head;
    do {
        TSM_TRY(queue_find_first(queue, &head, job));
        if (!queue_end_has_next(&head))
            return NONE;
    } while (UNLIKELY((result = try_own_job(queue, job, capacity, out)) == LOST_RACE));
    if (UNLIKELY(result != TAKEN))
        return result;
    queue_advance(&queue->shared->head, &head);
    tsm_heap_prefetch(&queue->channel.heap, job, 4);
    STORE(queue->known_taken, head.id + 1, release);
    tsm_wakeup_one(&queue->shared->room);
    if (UNLIKELY(!(head.id & (queue->bulk_size - 1))))
        tsm_wakeup_one(&queue->shared->bulk_room);
    return TAKEN;
}

static int is_taken_by_us(void *context, struct tsm_block_snapshot snapshot)
{
    const struct tenshm_queue *queue = context;
    return (JOB_WITH_TAKER >> tsm_phase(snapshot.state) & 1) &&
           tsm_owner(snapshot.state) == queue->participant_index;
}

/*
 * After a shutdown, a taker keeps waiting while other takers have jobs, since those may yet die and
 * have their jobs redelivered.
 */
static int poll_after_shutdown(struct tenshm_queue *queue)
{
    int may_end = queue->redeliver ? tsm_queue_is_settled(queue) : 1;
    if (!may_end && LOAD(queue->taken_blocks, relaxed))
        may_end = tsm_heap_for_each(&queue->channel.heap, is_taken_by_us, queue);
    if (may_end <= 0)
        return may_end ? may_end : tsm_channel_check_creator(&queue->channel);
    return tsm_queue_fail_shut(queue);
}

static int poll_jobs(void *context)
{
    struct tenshm_queue *queue = context;
    struct queue_end head;
    /* The peers come first, so that no job that they put before they died is missed. */
    int peers = tsm_queue_require_peer(queue, TSM_PRODUCER);
    TSM_TRY(queue_read_end(queue, &queue->shared->head, &head));
    if (queue_end_has_next(&head) || queue_may_have_retries(queue->shared))
        return 1;
    return head.next == LINK_SHUT ? poll_after_shutdown(queue) : peers;
}

static __attribute__((noinline)) int await_jobs(struct tenshm_queue *queue,
                                                struct tsm_time_limit *limit)
{
    /* The queue is empty, so wake the producers that sleep until many places are free. */
    tsm_wakeup_all(&queue->shared->bulk_room);
    return tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = &queue->shared->jobs,
                                                .poll = poll_jobs,
                                                .check_peers = tsm_queue_check_peers,
                                                .context = queue,
                                                .timeout_message = "the queue has no job",
                                                .wakes_one = true,
                                                .pauses = TSM_PAUSES_PER_MICROSECOND},
                           limit);
}

/* If we were the one taker that was woken, the jobs that we leave are the next one's. */
TSM_HOT void wake_next_taker(struct tenshm_queue *queue)
{
    struct queue_end head;
    if (tsm_wakeup_has_sleepers(&queue->shared->jobs) &&
        queue_read_end(queue, &queue->shared->head, &head) == 0 &&
        (head.next || queue_may_have_retries(queue->shared)))
        tsm_wakeup_one(&queue->shared->jobs);
}

TSM_HOT int take(struct tenshm_queue *queue, size_t capacity, double timeout,
                 struct tsm_block_snapshot *job, struct tenshm_job *out)
{
    struct tsm_time_limit limit = {timeout};
    TSM_TRY(queue_ensure_role(queue, TSM_TAKER));
    /* Even takers that never wait must find the jobs of the dead. */
    if (queue->redeliver)
        TSM_TRY(tsm_queue_check_peers(queue));
    int result;
    while ((result = try_take(queue, capacity, job, out)) == NONE)
        TSM_TRY(await_jobs(queue, &limit));
    wake_next_taker(queue);
    return result < 0 ? result : 0;
}

int tenshm_queue_take(struct tenshm_queue *queue, double timeout, struct tenshm_job *out)
{
    struct tsm_block_snapshot job;
    TSM_TRY(take(queue, SIZE_MAX, timeout, &job, out));
    FETCH(add, queue->taken_blocks, 1, relaxed);
    return 0;
}

int tenshm_queue_get(struct tenshm_queue *queue, void *buffer, size_t capacity, double timeout,
                     struct tenshm_job *out)
{
    struct tsm_block_snapshot job;
    TSM_TRY(take(queue, capacity, timeout, &job, out));
    tsm_copy(buffer, out->data, out->size);
    out->data = buffer;
    if (queue->redeliver) {
        FETCH(add, queue->taken_blocks, 1, relaxed);
        tenshm_queue_release(queue, out);
    } else {
        tsm_heap_free(&queue->channel.heap, job, queue->participant_index);
        out->receipt = 0;
    }
    return 0;
}

int tenshm_queue_take_failed(struct tenshm_queue *queue, struct tenshm_job *out)
{
    struct tsm_block_snapshot job;
    int result = NONE;
    TSM_TRY(queue_ensure_role(queue, QUEUE_REGISTERED));
    if (queue->redeliver && LOAD(queue->shared->had_failure, acquire))
        result = take_in_phase(queue, JOB_FAILED, &queue->failed_cursor, SIZE_MAX, &job, out);
    if (result != TAKEN)
        return result < 0 ? result : tsm_fail(ENOENT, "the queue has no failed job");
    FETCH(add, queue->taken_blocks, 1, relaxed);
    return 0;
}
