/* Releasing a job's data, and marking the job as done. */
#include "channel/queue/queue.h"

/*
 * Find the job's block, unless it has been reused. The receipt comes from the caller, so check it.
 */
TSM_HOT bool find_job_block(struct tenshm_queue *queue, const struct tenshm_job *job,
                            struct tsm_block_snapshot *out)
{
    struct tsm_heap *heap = &queue->channel.heap;
    out->ref = (tsm_ref)job->receipt;
    if (tsm_index_of(out->ref) >= tsm_slab_array_count(tsm_heap_blocks_of(heap, out->ref)) ||
        !(out->block = tsm_heap_at(heap, out->ref)))
        return false;
    out->state = LOAD(out->block->state, acquire);
    return (uint32_t)(out->state / TSM_GENERATION) == job->receipt >> 32 &&
           LOAD(out->block->number, relaxed) == job->id;
}

TSM_HOT bool is_mine(const struct tenshm_queue *queue, uint64_t state)
{
    return tsm_owner(state) == queue->participant_index &&
           ((JOB_WITH_TAKER | 1U << JOB_READING) >> tsm_phase(state) & 1);
}

TSM_HOT bool free_job(struct tenshm_queue *queue, struct tsm_block_snapshot snapshot)
{
    if (!tsm_heap_free(&queue->channel.heap, snapshot, queue->participant_index))
        return false;
    if (is_mine(queue, snapshot.state))
        queue_count_down(&queue->taken_blocks);
    return true;
}

/* Change a job's phase, and leave its owner. */
TSM_HOT bool set_job_phase(struct tsm_block_snapshot snapshot, unsigned phase)
{
    return CAS(snapshot.block->state, snapshot.state,
               tsm_state(snapshot.state, phase, tsm_owner(snapshot.state)), acq_rel);
}

void tenshm_queue_release(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    struct tsm_block_snapshot snapshot;
    bool released = !queue_has_role(queue, QUEUE_REGISTERED);
    while (!released && find_job_block(queue, job, &snapshot) && is_mine(queue, snapshot.state))
        released = tsm_phase(snapshot.state) == JOB_READING ? free_job(queue, snapshot)
                                                            : set_job_phase(snapshot, JOB_HELD);
}

static int fail_finished(struct tenshm_queue *queue)
{
    return tsm_fail(EALREADY, "done was called for a job of '%s' that is not unfinished",
                    tenshm_queue_name(queue));
}

/*
 * If the caller did not take the job, its taker may still be reading the data. The block is then
 * freed when the taker releases it.
 */
TSM_HOT bool try_finish(struct tenshm_queue *queue, struct tsm_block_snapshot snapshot,
                        bool is_reader)
{
    if (tsm_phase(snapshot.state) == JOB_TAKEN && !is_reader)
        return set_job_phase(snapshot, JOB_READING);
    return free_job(queue, snapshot);
}

static int finish_job(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    struct tsm_block_snapshot snapshot;
    while (find_job_block(queue, job, &snapshot) && tsm_phase(snapshot.state) >= JOB_TAKEN)
        if (try_finish(queue, snapshot,
                       is_mine(queue, snapshot.state) &&
                           job->attempt == job_attempt(snapshot.state)))
            return 0;
    tenshm_queue_release(queue, job);
    return fail_finished(queue);
}

struct job_choice {
    struct tenshm_queue *queue;
    struct tsm_block_snapshot snapshot;
    uint64_t rank;
};

static int prefer_own_and_oldest(void *context, struct tsm_block_snapshot snapshot)
{
    struct job_choice *choice = context;
    uint64_t rank = LOAD(snapshot.block->number, relaxed) |
                    (uint64_t)!is_mine(choice->queue, snapshot.state) << 63 |
                    (uint64_t)(tsm_phase(snapshot.state) == JOB_TAKEN) << 62;
    if ((JOB_WITH_TAKER >> tsm_phase(snapshot.state) & 1) && rank < choice->rank)
        *choice = (struct job_choice){choice->queue, snapshot, rank};
    return 0;
}

static TSM_COLD int finish_any_job(struct tenshm_queue *queue)
{
    struct job_choice choice;
    do {
        choice = (struct job_choice){.queue = queue, .rank = UINT64_MAX};
        TSM_TRY(tsm_heap_for_each(&queue->channel.heap, prefer_own_and_oldest, &choice));
        if (!choice.snapshot.block)
            return fail_finished(queue);
    } while (!try_finish(queue, choice.snapshot, false));
    return 0;
}

/* For a done call whose job's taker is unknown: count down any taker that has a job pending. */
static TSM_COLD void count_down_any_taker(struct tenshm_queue *queue)
{
    if (queue_count_down(&queue->shared->pending_of_departed))
        return;
    for (unsigned i = tsm_slab_array_count(&queue->participants.entries); i-- > 0;) {
        struct queue_participant *participant = tsm_slab_array_at(&queue->participants.entries, i);
        if (participant && queue_count_down(&participant->pending))
            return;
    }
}

TSM_HOT void count_down_its_taker(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    unsigned index = job->taker & TSM_NO_PARTICIPANT;
    struct queue_participant *participant =
        index < tsm_slab_array_count(&queue->participants.entries)
            ? tsm_slab_array_at(&queue->participants.entries, index)
            : NULL;
    if (!participant || (uint16_t)LOAD(participant->generation, relaxed) != job->taker >> 16)
        queue_count_down(&queue->shared->pending_of_departed);
    /* An earlier done call that named no job was counted against this taker. */
    else if (!queue_count_down(&participant->pending))
        count_down_any_taker(queue);
}

static int count_one_finished(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    uint64_t finished;
    do {
        finished = LOAD(queue->shared->finished, acquire);
        struct queue_end last;
        if (UNLIKELY(finished >= LOAD(queue->known_taken, relaxed))) {
            TSM_TRY(queue_find_last(queue, &last));
            if (finished >= last.id)
                return fail_finished(queue);
        }
        /* Pairs with join, whose caller sees what was done for the job. */
    } while (UNLIKELY(!CAS(queue->shared->finished, finished, finished + 1, release)));
    tsm_fault_point("queue-counted");
    if (job)
        count_down_its_taker(queue, job);
    else if (UNLIKELY(!queue_count_down(&queue->participant->pending)))
        count_down_any_taker(queue);
    return 0;
}

/* Wake those who wait for all jobs to finish, if that may have happened. */
static void wake_if_settled(struct tenshm_queue *queue)
{
    struct shared_queue *shared = queue->shared;
    struct queue_end last;
    if (queue_find_last(queue, &last) < 0 ||
        (LOAD(shared->finished, relaxed) < last.id &&
         (!LOAD(shared->had_failure, relaxed) || tenshm_queue_size(queue))))
        return;
    tsm_wakeup_all(&shared->settled);
    if (last.next == LINK_SHUT)
        tsm_wakeup_all(&shared->jobs);
}

int tenshm_queue_done(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    struct shared_queue *shared = queue->shared;
    TSM_TRY(queue_ensure_role(queue, QUEUE_REGISTERED));
    if (queue->redeliver) {
        TSM_TRY(job ? finish_job(queue, job) : finish_any_job(queue));
        tsm_fault_point("queue-finished");
        FETCH(add, shared->finished, 1, release); /* Pairs with join. */
    } else {
        if (job && job->receipt)
            tenshm_queue_release(queue, job);
        TSM_TRY(count_one_finished(queue, job));
    }
    if (tsm_wakeup_has_sleepers(&shared->settled) ||
        (queue->redeliver && tsm_wakeup_has_sleepers(&shared->jobs)))
        wake_if_settled(queue);
    return 0;
}
