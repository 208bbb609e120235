/* A queue as a whole: opening it, ending it, and counting its jobs. */
#include "channel/queue/queue.h"

#include "core/reserved.h"

TSM_DEFINE_CLEANUP(struct tenshm_queue, tenshm_queue_close)

int tsm_queue_count_taken(struct tenshm_queue *queue, uint64_t *out)
{
    struct queue_end head;
    TSM_TRY(queue_read_end(queue, &queue->shared->head, &head));
    STORE(queue->known_taken, head.id, release); /* Other threads rely on our look at the head. */
    *out = head.id;
    return 0;
}

/* Job N + 2 was linked only after the tail had passed job N. */
static bool is_off_the_list(struct tsm_heap *heap, tsm_ref ref, struct tsm_block *block)
{
    (void)ref;
    struct tenshm_queue *queue = (struct tenshm_queue *)tsm_channel_of(heap);
    uint64_t id = LOAD(block->number, relaxed), taken = LOAD(queue->known_taken, acquire);
    return id + 2 <= taken || !id || (tsm_queue_count_taken(queue, &taken) == 0 && id + 2 <= taken);
}

static void attach(struct tenshm_queue *queue)
{
    queue->shared = (struct shared_queue *)queue->channel.shared;
    queue->max_jobs = queue->shared->max_jobs;
    queue->bulk_size = queue->max_jobs < 32 ? 0 : (uint64_t)1 << tsm_log2(queue->max_jobs / 4);
    queue->redeliver = queue->shared->redeliver;
    queue->channel.heap.reusable = is_off_the_list;
    tsm_queue_attach_participants(queue);
}

static int start_list(struct tenshm_queue *queue)
{
    struct tsm_block_snapshot sentinel;
    TSM_TRY(tsm_heap_allocate(&queue->channel.heap, 0, TSM_NO_PARTICIPANT, &sentinel));
    STORE(sentinel.block->state, tsm_state(sentinel.state, JOB_SENTINEL, TSM_NO_PARTICIPANT),
          relaxed);
    STORE(queue->shared->head, link_to(0, sentinel.ref), relaxed);
    STORE(queue->shared->tail, link_to(0, sentinel.ref), relaxed);
    return 0;
}

int tenshm_queue_create(const char *name, const struct tenshm_queue_options *options,
                        struct tenshm_queue **out)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_queue_options, options));
    struct tenshm_queue_options chosen = options ? *options : (struct tenshm_queue_options){0};
    TSM_CLEANUP(tenshm_queue_close_pointer)
    struct tenshm_queue *queue = tsm_handle_new(sizeof(*queue));
    if (!queue)
        return tsm_fail_memory();
    TSM_TRY(tsm_channel_create(&queue->channel, name, chosen.flags, TENSHM_QUEUE,
                               sizeof(struct shared_queue)));
    struct shared_queue *shared = (struct shared_queue *)queue->channel.shared;
    shared->max_jobs = chosen.max_jobs;
    shared->redeliver = chosen.redeliver;
    shared->patient = chosen.patient;
    attach(queue);
    TSM_TRY(start_list(queue));
    TSM_TRY(tsm_segment_publish(&queue->channel.file.segment, chosen.flags));
    *out = TSM_TAKE(queue);
    return 0;
}

int tenshm_queue_open(const char *name, double timeout, struct tenshm_queue **out)
{
    TSM_CLEANUP(tenshm_queue_close_pointer)
    struct tenshm_queue *queue = tsm_handle_new(sizeof(*queue));
    if (!queue)
        return tsm_fail_memory();
    TSM_TRY(tsm_channel_open(&queue->channel, name, timeout, TENSHM_QUEUE,
                             sizeof(struct shared_queue)));
    attach(queue);
    *out = TSM_TAKE(queue);
    return 0;
}

static int register_locked(struct tenshm_queue *queue, unsigned role)
{
    uint64_t epoch_and_roles = LOAD(queue->epoch_and_roles, relaxed);
    if (!queue_has_role(queue, QUEUE_REGISTERED)) {
        struct tsm_participant *participant;
        TSM_TRY(
            tsm_participants_add(&queue->participants, &queue->participant_index, &participant));
        queue->participant = (struct queue_participant *)participant;
        STORE(queue->taken_blocks, 0, relaxed); /* Any earlier count was inherited. */
        epoch_and_roles = (uint64_t)tsm_fork_epoch << 32 | QUEUE_REGISTERED;
    }
    if (role != QUEUE_REGISTERED)
        FETCH(or, queue->participant->base.roles, role, release);
    STORE(queue->epoch_and_roles, epoch_and_roles | role, release);
    return 0;
}

int tsm_queue_register(struct tenshm_queue *queue, unsigned role)
{
    tsm_fork_lock();
    int result = register_locked(queue, role);
    tsm_fork_unlock();
    return result;
}

void tenshm_queue_leave(struct tenshm_queue *queue)
{
    if (queue_has_role(queue, QUEUE_REGISTERED))
        FETCH(or, queue->participant->base.roles, TSM_LEFT, release);
    tsm_channel_leave(&queue->channel);
}

void tenshm_queue_close(struct tenshm_queue *queue)
{
    if (!queue)
        return;
    if (queue_has_role(queue, QUEUE_REGISTERED)) {
        tenshm_queue_leave(queue);
        /* If this fails, another process cleans the entry once we have closed. */
        tsm_participants_remove(&queue->participants, queue->participant_index);
    }
    tsm_channel_close(&queue->channel);
    free(queue);
}

const char *tenshm_queue_name(const struct tenshm_queue *queue)
{
    return tsm_channel_name(&queue->channel);
}

uint64_t tenshm_queue_id(const struct tenshm_queue *queue)
{
    return queue->channel.file.segment.id;
}

int tsm_queue_fail_shut(struct tenshm_queue *queue)
{
    return tsm_fail(EPIPE, "the queue '%s' was shut down", tenshm_queue_name(queue));
}

int tenshm_queue_shutdown(struct tenshm_queue *queue)
{
    /* The end is linked as a job would be, so each put comes wholly before it or fails. */
    struct queue_end last;
    do
        TSM_TRY(queue_find_last(queue, &last));
    while (!last.next &&
           !CAS(last.block->next, link_to(last.id, 0), link_to(last.id, LINK_SHUT), seq_cst));
    tsm_wakeup_all(&queue->shared->jobs);
    tsm_wakeup_all(&queue->shared->room);
    tsm_wakeup_all(&queue->shared->bulk_room);
    return 0;
}

/* The tail is read first, so the two were never further apart than this says. */
static int count_waiting(struct tenshm_queue *queue, struct queue_end *last, uint64_t *waiting)
{
    struct queue_end head;
    struct tsm_block_snapshot first;
    TSM_TRY(queue_find_last(queue, last));
    TSM_TRY(queue_find_first(queue, &head, &first));
    *waiting = last->id > head.id ? last->id - head.id : 0;
    return 0;
}

uint64_t tenshm_queue_size(struct tenshm_queue *queue)
{
    struct queue_end last;
    uint64_t waiting;
    return count_waiting(queue, &last, &waiting) < 0 ? 0 : waiting;
}

static int count_job(void *context, struct tsm_block_snapshot snapshot)
{
    struct tenshm_queue_stats *stats = context;
    unsigned phase = tsm_phase(snapshot.state);
    stats->unfinished += phase >= JOB_TAKEN;
    stats->waiting += phase == JOB_RETRY;
    stats->failed += phase == JOB_FAILED;
    return 0;
}

int tenshm_queue_stats(struct tenshm_queue *queue, struct tenshm_queue_stats *out)
{
    struct shared_queue *shared = queue->shared;
    struct tenshm_queue_stats stats = {
        .producers = tsm_participants_count_alive(&queue->participants, TSM_PRODUCER),
        .takers = tsm_participants_count_alive(&queue->participants, TSM_TAKER),
        .max_jobs = queue->max_jobs,
        .redeliver = queue->redeliver,
    };
    uint64_t finished = LOAD(shared->finished, acquire); /* Before the tail, so never above it. */
    struct queue_end last;
    TSM_TRY(count_waiting(queue, &last, &stats.waiting));
    stats.put = last.id;
    stats.ended = last.next == LINK_SHUT;
    stats.unfinished = last.id - finished;
    if (queue->redeliver &&
        (LOAD(shared->had_failure, acquire) || queue_may_have_retries(shared))) {
        stats.unfinished = stats.waiting;
        TSM_TRY(tsm_heap_for_each(&queue->channel.heap, count_job, &stats));
    }
    *out = stats;
    return 0;
}
