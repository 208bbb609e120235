/* Adding jobs. */
#include "channel/queue/queue.h"

/* How long a producer waits for many free places, so that one wake-up serves many jobs. */
#define BULK_WAIT_SECONDS 0.01

/* Whether the job after `last` would fit. It looks at the head only when it seems not to. */
TSM_HOT int has_room(struct tenshm_queue *queue, const struct queue_end *last)
{
    if (UNLIKELY(last->next == LINK_SHUT))
        return tsm_queue_fail_shut(queue);
    uint64_t taken = LOAD(queue->known_taken, relaxed);
    if (LIKELY(!queue->max_jobs || last->id < taken || last->id - taken < queue->max_jobs))
        return 1;
    /* A taker that is stopped between taking a job and moving the head has made room too. */
    struct queue_end head;
    struct tsm_block_snapshot first;
    TSM_TRY(queue_find_first(queue, &head, &first));
    STORE(queue->known_taken, head.id, release);
    return last->id < head.id || last->id - head.id < queue->max_jobs;
}

static int poll_room(void *context)
{
    struct tenshm_queue *queue = context;
    struct queue_end last;
    TSM_TRY(queue_find_last(queue, &last));
    int room = has_room(queue, &last);
    return room ? room : tsm_queue_require_peer(queue, TSM_TAKER);
}

static int poll_bulk_room(void *context)
{
    struct tenshm_queue *queue = context;
    struct queue_end last;
    uint64_t taken;
    TSM_TRY(queue_find_last(queue, &last));
    TSM_TRY(tsm_queue_count_taken(queue, &taken));
    return last.next == LINK_SHUT || last.id + queue->bulk_size / 2 <= taken + queue->max_jobs;
}

static int await_bulk_room(struct tenshm_queue *queue)
{
    struct tsm_wakeup *wakeup = &queue->shared->bulk_room;
    int result =
        tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = wakeup,
                                             .poll = poll_bulk_room,
                                             .context = queue,
                                             .timeout_message = "",
                                             .wakes_one = true,
                                             .pauses = TSM_PAUSES_PER_MICROSECOND,
                                             .sleeps_at_once = tsm_wakeup_has_sleepers(wakeup)},
                        &(struct tsm_time_limit){.timeout = BULK_WAIT_SECONDS});
    return result == -ETIMEDOUT ? 0 : result;
}

static __attribute__((noinline)) int await_room(struct tenshm_queue *queue,
                                                struct tsm_time_limit *limit)
{
    if (queue->bulk_size && tsm_time_limit_exceeds(limit, BULK_WAIT_SECONDS)) {
        TSM_TRY(await_bulk_room(queue));
        int room = poll_room(queue);
        if (room)
            return room;
    }
    return tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = &queue->shared->room,
                                                .poll = poll_room,
                                                .check_peers = tsm_queue_check_peers,
                                                .context = queue,
                                                .timeout_message = "the queue is full",
                                                .wakes_one = true,
                                                .pauses = TSM_PAUSES_PER_MICROSECOND},
                           limit);
}

TSM_HOT int find_room(struct tenshm_queue *queue, struct tsm_time_limit *limit,
                      struct queue_end *last)
{
    for (;;) {
        TSM_TRY(queue_find_last(queue, last));
        int room = has_room(queue, last);
        if (LIKELY(room))
            return room;
        TSM_TRY(await_room(queue, limit));
    }
}

TSM_HOT int append(struct tenshm_queue *queue, struct tsm_block_snapshot *job,
                   struct tsm_time_limit *limit, uint64_t *id)
{
    struct queue_end last;
    job->state = tsm_state(job->state, TSM_BLOCK_FILLED, queue->participant_index);
    for (;; queue_yield_after_race()) {
        TSM_TRY(find_room(queue, limit, &last));
        /* Released, so that a stale reader who sees these also sees that its end has moved. */
        STORE(job->block->number, last.id + 1, release);
        STORE(job->block->next, link_to(last.id + 1, 0), release);
        /* After the link is empty: from here on, was_linked() can tell how far we got. */
        STORE(job->block->state, job->state, release);
        tsm_fault_point("queue-filled");
        /* Releases the job. It is seq_cst because tsm_wakeup_one() needs that. */
        if (LIKELY(CAS(last.block->next, link_to(last.id, 0), link_to(last.id, job->ref), seq_cst)))
            break;
    }
    tsm_fault_point("queue-linked");
    last.next = job->ref;
    queue_advance(&queue->shared->tail, &last);
    *id = last.id + 1;
    return 0;
}

static TSM_COLD void discard_unlinked(struct tenshm_queue *queue, struct tsm_block_snapshot *job)
{
    job->state = LOAD(job->block->state, relaxed);
    if (tsm_phase(job->state) == TSM_BLOCK_FILLED)
        STORE(job->block->number, 0, relaxed); /* It was never linked, so it has no id. */
    tsm_heap_free(&queue->channel.heap, *job, queue->participant_index);
}

/* If we were the one producer that was woken, the room that we do not use is the next one's. */
TSM_HOT void wake_next_producer(struct tenshm_queue *queue)
{
    struct queue_end last;
    if (tsm_wakeup_has_sleepers(&queue->shared->room) && queue_find_last(queue, &last) == 0 &&
        last.next != LINK_SHUT && has_room(queue, &last))
        tsm_wakeup_one(&queue->shared->room);
}

TSM_HOT int put(struct tenshm_queue *queue, const struct tenshm_bytes *pieces, size_t count,
                uint64_t tag, double timeout, uint64_t *id)
{
    struct tsm_time_limit limit = {timeout};
    struct queue_end last;
    struct tsm_block_snapshot job;
    uint64_t size = tsm_pieces_size(pieces, count), unwanted_id;
    TSM_TRY(queue_ensure_role(queue, TSM_PRODUCER));
    /* A large job is not copied, and takes no memory, until there is room for it. */
    if (UNLIKELY(size > 16384))
        TSM_TRY(find_room(queue, &limit, &last));
    TSM_TRY(tsm_heap_allocate(&queue->channel.heap, size, queue->participant_index, &job));
    tsm_fault_point("queue-allocated");
    tsm_heap_prefetch(&queue->channel.heap, &job, 8);
    STORE(job.block->size, size, relaxed);
    STORE(job.block->tag, tag, relaxed);
    tsm_pieces_copy(job.block->data, pieces, count);

    int result = append(queue, &job, &limit, id ? id : &unwanted_id);
    if (UNLIKELY(result < 0)) {
        discard_unlinked(queue, &job);
        return result;
    }
    tsm_wakeup_one(&queue->shared->jobs);
    wake_next_producer(queue);
    return 0;
}

int tenshm_queue_put(struct tenshm_queue *queue, const void *data, size_t size, uint64_t tag,
                     double timeout, uint64_t *id)
{
    return put(queue, &(struct tenshm_bytes){data, size}, 1, tag, timeout, id);
}

int tenshm_queue_putv(struct tenshm_queue *queue, const struct tenshm_bytes *pieces, size_t count,
                      uint64_t tag, double timeout, uint64_t *id)
{
    return put(queue, pieces, count, tag, timeout, id);
}
