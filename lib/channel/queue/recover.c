/* Cleaning up after a queue's participants: freeing their blocks, and returning their jobs. */
#include "channel/queue/queue.h"

struct job_cleanup {
    struct tenshm_queue *queue;
    unsigned index;
    _Atomic uint64_t *member_id; /* In the entry that is being cleaned. */
};

/* The tail comes first: if it has passed the job, then the job has a next by the time we look. */
static int was_linked(struct tenshm_queue *queue, const struct tsm_block_snapshot *job)
{
    struct queue_end last;
    TSM_TRY(queue_find_last(queue, &last));
    return link_ref(last.link) == job->ref || link_ref(LOAD(job->block->next, acquire));
}

static int drop_unless_linked(const struct job_cleanup *cleanup, struct tsm_block_snapshot job)
{
    int linked = was_linked(cleanup->queue, &job);
    FENCE(acquire);
    /* If its state has changed, it was linked and taken, and what we read is of a later use. */
    if (linked || LOAD(job.block->state, relaxed) != job.state)
        return linked < 0 ? linked : 0;
    STORE(job.block->number, 0, relaxed);
    tsm_heap_free(&cleanup->queue->channel.heap, job, cleanup->index);
    return 0;
}

static bool return_for_retry(struct shared_queue *shared, struct tsm_block_snapshot job)
{
    uint64_t attempts = job_attempt(job.state);
    bool failed = attempts == TENSHM_MAX_ATTEMPTS;
    if (failed)
        STORE(shared->had_failure, true, release);
    uint64_t state = (job.state & -TSM_GENERATION) + attempts * TSM_ATTEMPT;
    return CAS(job.block->state, job.state,
               tsm_state(state, failed ? JOB_FAILED : JOB_RETRY, TSM_NO_PARTICIPANT), acq_rel);
}

static int clean_block(void *context, struct tsm_block_snapshot job)
{
    const struct job_cleanup *cleanup = context;
    struct tenshm_queue *queue = cleanup->queue;
    /* Another process may be calling the job done, so look again after each lost race. */
    for (; tsm_phase(job.state) != TSM_BLOCK_FREE && tsm_owner(job.state) == cleanup->index;
         job.state = LOAD(job.block->state, acquire)) {
        if (tsm_phase(job.state) == TSM_BLOCK_FILLED)
            return drop_unless_linked(cleanup, job);
        if (JOB_WITH_TAKER >> tsm_phase(job.state) & 1
                ? return_for_retry(queue->shared, job)
                : tsm_heap_free(&queue->channel.heap, job, cleanup->index))
            break;
    }
    return 0;
}

static int recover_blocks(struct tenshm_queue *queue, struct tsm_participant *participant,
                          unsigned index,
                          int (*visit)(void *context, struct tsm_block_snapshot job))
{
    struct queue_end head;
    struct tsm_block_snapshot first;
    TSM_TRY(queue_find_first(queue, &head, &first)); /* Past a job that it had just taken. */
    TSM_TRY(tsm_heap_for_each(&queue->channel.heap, visit,
                              &(struct job_cleanup){queue, index, &participant->member_id}));
    tsm_fault_point("queue-blocks-recovered");
    /* Even if we found none: whoever was here before us may have died or stopped just here. */
    if (queue->redeliver)
        FETCH(add, queue->shared->retries_made, 1, release);
    return 0;
}

static int clean_participant(struct tsm_channel *channel, struct tsm_participant *participant,
                             unsigned index)
{
    struct tenshm_queue *queue = (struct tenshm_queue *)channel;
    struct shared_queue *shared = queue->shared;
    bool own = queue_has_role(queue, QUEUE_REGISTERED) && index == queue->participant_index;
    if (!own || LOAD(queue->taken_blocks, relaxed))
        TSM_TRY(recover_blocks(queue, participant, index, clean_block));
    if (!own)
        STORE(shared->had_failure, true, release);
    FETCH(add, ((struct queue_participant *)participant)->generation, 1, relaxed);
    _Atomic uint64_t *pending = &((struct queue_participant *)participant)->pending;
    if (LOAD(participant->roles, relaxed) & TSM_LEFT)
        FETCH(add, shared->pending_of_departed, LOAD(*pending, relaxed), release);
    STORE(*pending, 0, release); /* Pairs with count_lost(). */
    return 0;
}

/* If a job names this entry, and the entry is then seen to be under cleaning, its taker is dead. */
static int help_return_job(void *context, struct tsm_block_snapshot job)
{
    const struct job_cleanup *cleanup = context;
    if ((JOB_WITH_TAKER >> tsm_phase(job.state) & 1) && tsm_owner(job.state) == cleanup->index &&
        (LOAD(*cleanup->member_id, relaxed) & TSM_CLEANING)) /* The state was acquired first. */
        return_for_retry(cleanup->queue->shared, job);
    return 0;
}

static int help_clean_participant(struct tsm_channel *channel, struct tsm_participant *participant,
                                  unsigned index)
{
    struct tenshm_queue *queue = (struct tenshm_queue *)channel;
    TSM_TRY(recover_blocks(queue, participant, index, help_return_job));
    STORE(queue->shared->had_failure, true, release);
    return 0;
}

static void wake_everyone(struct tsm_channel *channel)
{
    struct shared_queue *shared = ((struct tenshm_queue *)channel)->shared;
    if (!LOAD(shared->had_failure, relaxed) && !queue_may_have_retries(shared))
        return;
    /* Each that is woken passes it on, if there is anything to pass on. */
    tsm_wakeup_one(&shared->jobs);
    tsm_wakeup_one(&shared->room);
    tsm_wakeup_all(&shared->settled);
}

void tsm_queue_attach_participants(struct tenshm_queue *queue)
{
    tsm_participants_attach(&queue->participants, &queue->channel, &queue->shared->participants,
                            sizeof(struct queue_participant));
    queue->participants.clean = clean_participant;
    queue->participants.help = help_clean_participant;
    queue->participants.on_removed = wake_everyone;
}

int tenshm_queue_recover(struct tenshm_queue *queue)
{
    return tsm_participants_reap(&queue->participants);
}

int tsm_queue_check_peers(void *context)
{
    struct tenshm_queue *queue = context;
    if (LIKELY(!tsm_channel_begin_peer_check(&queue->channel)))
        return 0;
    if (LOAD(queue->shared->channel.creator_killed, relaxed)) {
        STORE(queue->shared->had_failure, true, release);
        wake_everyone(&queue->channel);
    }
    tsm_heap_trim_idle(&queue->channel.heap, queue->participant_index);
    return tenshm_queue_recover(queue);
}

int tsm_queue_require_peer(struct tenshm_queue *queue, unsigned role)
{
    TSM_TRY(tsm_channel_check_creator(&queue->channel));
    if (queue->shared->patient || !tsm_participants_lost_last(&queue->participants, role))
        return 0;
    return tsm_fail(EOWNERDEAD, "the queue '%s' has no %s left, and one was killed",
                    tenshm_queue_name(queue), role == TSM_TAKER ? "taker" : "producer");
}
