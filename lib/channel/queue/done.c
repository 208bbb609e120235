/* Finishing jobs, and waiting until all are finished. */
#include <inttypes.h>

#include "channel/queue/queue.h"

/* The job's block, unless that has been used again. A receipt is a caller's, so it is checked. */
TSM_HOT bool locate(struct tenshm_queue *queue, const struct tenshm_job *job, struct tsm_claim *out)
{
    struct tsm_heap *heap = &queue->channel.heap;
    out->ref = (tsm_ref)job->receipt;
    if (tsm_index_of(out->ref) >= tsm_shelf_count(tsm_shelf_of(heap, out->ref)) ||
        !(out->block = tsm_heap_at(heap, out->ref)))
        return false;
    out->state = LOAD(out->block->state, acquire);
    return (uint32_t)(out->state / TSM_GENERATION) == job->receipt >> 32 &&
           LOAD(out->block->number, relaxed) == job->id;
}

TSM_HOT bool is_mine(const struct tenshm_queue *queue, uint64_t state)
{
    return tsm_owner(state) == queue->seat_index &&
           ((JOB_IN_HAND | 1U << JOB_READ) >> tsm_phase(state) & 1);
}

TSM_HOT bool free_job(struct tenshm_queue *queue, struct tsm_claim claim)
{
    if (!tsm_heap_free(&queue->channel.heap, claim, queue->seat_index))
        return false;
    if (is_mine(queue, claim.state))
        queue_count_down(&queue->borrowed);
    return true;
}

/* Change a job's phase, and leave its owner. */
TSM_HOT bool move_job(struct tsm_claim claim, unsigned phase)
{
    return CAS(claim.block->state, claim.state,
               tsm_state(claim.state, phase, tsm_owner(claim.state)), acq_rel);
}

void tenshm_queue_release(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    struct tsm_claim claim;
    bool released = !queue_has_role(queue, QUEUE_SEATED);
    while (!released && locate(queue, job, &claim) && is_mine(queue, claim.state))
        released =
            tsm_phase(claim.state) == JOB_READ ? free_job(queue, claim) : move_job(claim, JOB_HELD);
}

static int fail_finished(struct tenshm_queue *queue)
{
    return tsm_fail(EALREADY, "done was called for a job of '%s' that is not unfinished",
                    tenshm_queue_name(queue));
}

/* Unless the caller is its reader, the data may be in use, and its release frees the block. */
TSM_HOT bool try_finish(struct tenshm_queue *queue, struct tsm_claim claim, bool is_reader)
{
    if (tsm_phase(claim.state) == JOB_TAKEN && !is_reader)
        return move_job(claim, JOB_READ);
    return free_job(queue, claim);
}

static int finish_job(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    struct tsm_claim claim;
    while (locate(queue, job, &claim) && tsm_phase(claim.state) >= JOB_TAKEN)
        if (try_finish(queue, claim,
                       is_mine(queue, claim.state) && job->attempt == job_attempt(claim.state)))
            return 0;
    tenshm_queue_release(queue, job);
    return fail_finished(queue);
}

struct choice {
    struct tenshm_queue *queue;
    struct tsm_claim claim;
    uint64_t rank;
};

static int prefer_own_and_oldest(void *context, struct tsm_claim claim)
{
    struct choice *choice = context;
    uint64_t rank = LOAD(claim.block->number, relaxed) |
                    (uint64_t)!is_mine(choice->queue, claim.state) << 63 |
                    (uint64_t)(tsm_phase(claim.state) == JOB_TAKEN) << 62;
    if ((JOB_IN_HAND >> tsm_phase(claim.state) & 1) && rank < choice->rank)
        *choice = (struct choice){choice->queue, claim, rank};
    return 0;
}

static TSM_COLD int finish_any_job(struct tenshm_queue *queue)
{
    struct choice choice;
    do {
        choice = (struct choice){.queue = queue, .rank = UINT64_MAX};
        TSM_TRY(tsm_heap_each(&queue->channel.heap, prefer_own_and_oldest, &choice));
        if (!choice.claim.block)
            return fail_finished(queue);
    } while (!try_finish(queue, choice.claim, false));
    return 0;
}

/* A job that is not named, and that another process took: any taker's will have to do. */
static TSM_COLD void relieve_a_taker(struct tenshm_queue *queue)
{
    if (queue_count_down(&queue->shared->handed_on))
        return;
    for (unsigned i = tsm_shelf_count(&queue->seats.shelf); i-- > 0;) {
        struct queue_seat *seat = tsm_shelf_at(&queue->seats.shelf, i);
        if (seat && queue_count_down(&seat->held))
            return;
    }
}

TSM_HOT void relieve_its_taker(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    unsigned index = job->taker & TSM_NO_SEAT;
    struct queue_seat *seat = index < tsm_shelf_count(&queue->seats.shelf)
                                  ? tsm_shelf_at(&queue->seats.shelf, index)
                                  : NULL;
    if (!seat || (uint16_t)LOAD(seat->tenancy, relaxed) != job->taker >> 16)
        queue_count_down(&queue->shared->handed_on);
    else if (!queue_count_down(&seat->held))
        relieve_a_taker(queue); /* A call that named no job has relieved this one. */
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
        relieve_its_taker(queue, job);
    else if (UNLIKELY(!queue_count_down(&queue->seat->held)))
        relieve_a_taker(queue);
    return 0;
}

/* Wake those who wait for all jobs to finish, if that may have happened. */
static void announce(struct tenshm_queue *queue)
{
    struct shared_queue *shared = queue->shared;
    struct queue_end last;
    if (queue_find_last(queue, &last) < 0 ||
        (LOAD(shared->finished, relaxed) < last.id &&
         (!LOAD(shared->disturbed, relaxed) || tenshm_queue_size(queue))))
        return;
    tsm_bell_ring(&shared->settled);
    if (last.next == LINK_SHUT)
        tsm_bell_ring(&shared->jobs);
}

int tenshm_queue_done(struct tenshm_queue *queue, const struct tenshm_job *job)
{
    struct shared_queue *shared = queue->shared;
    TSM_TRY(queue_sit(queue, QUEUE_SEATED));
    if (queue->redeliver) {
        TSM_TRY(job ? finish_job(queue, job) : finish_any_job(queue));
        tsm_fault_point("queue-finished");
        FETCH(add, shared->finished, 1, release); /* Pairs with join. */
    } else {
        if (job && job->receipt)
            tenshm_queue_release(queue, job);
        TSM_TRY(count_one_finished(queue, job));
    }
    if (tsm_bell_has_sleepers(&shared->settled) ||
        (queue->redeliver && tsm_bell_has_sleepers(&shared->jobs)))
        announce(queue);
    return 0;
}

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
    if (counted || !LOAD(queue->shared->disturbed, acquire))
        return counted;
    struct queue_end head;
    struct tsm_claim job;
    TSM_TRY(queue_find_first(queue, &head, &job));
    if (queue_end_has_next(&head))
        return 0;
    /* An unfinished job keeps its block, so one pass cannot miss it. */
    int found = tsm_heap_find(&queue->channel.heap, JOB_IN_HAND | 1U << JOB_RETRY,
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
    if (settled <= 0 || !LOAD(queue->shared->disturbed, acquire))
        return settled;
    struct tsm_claim job;
    int failed = tsm_heap_find(&queue->channel.heap, 1U << JOB_FAILED, &queue->failed_cursor, &job);
    if (failed <= 0)
        return failed ? failed : 1;
    return tsm_fail(
        ENOTRECOVERABLE, "job %" PRIu64 " of '%s' failed: %d takers in turn died or left with it",
        LOAD(job.block->number, relaxed), tenshm_queue_name(queue), TENSHM_MAX_ATTEMPTS);
}

/* A killed taker answers for none, even if whoever cleans its seat has been stopped. */
static uint64_t count_held(struct queue_seat *seat)
{
    uint64_t held = LOAD(seat->held, acquire);
    bool has_left = LOAD(seat->seat.roles, acquire) & TSM_LEFT;
    return !has_left && (LOAD(seat->seat.ticket, acquire) & TSM_RESCUED) ? 0 : held;
}

/*
 * Jobs that were taken, are not finished, and that no taker answers for. A job is counted as held
 * before it is taken, and as finished before it is no longer held. So, read in this order, a race
 * can only hide a lost job until the next look, and never invent one.
 */
static int count_lost(struct tenshm_queue *queue, int64_t *out)
{
    uint64_t lost;
    TSM_TRY(tsm_queue_count_taken(queue, &lost));
    for (unsigned i = tsm_shelf_count(&queue->seats.shelf); i-- > 0;) {
        struct queue_seat *seat = tsm_shelf_at(&queue->seats.shelf, i);
        if (!seat)
            return tsm_unmapped();
        lost -= count_held(seat);
    }
    lost -= LOAD(queue->shared->handed_on, acquire);
    *out = (int64_t)(lost - LOAD(queue->shared->finished, acquire));
    return 0;
}

static int poll_counting(struct tenshm_queue *queue)
{
    int counted = all_are_counted(queue);
    if (counted || !LOAD(queue->shared->disturbed, acquire))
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
    int peers = tsm_queue_check_peers(queue, TSM_TAKER); /* First: they may have finished it all. */
    int settled = queue->redeliver ? poll_redelivering(queue) : poll_counting(queue);
    return settled ? settled : peers;
}

int tenshm_queue_join(struct tenshm_queue *queue, double timeout)
{
    TSM_TRY(queue_sit(queue, QUEUE_SEATED));
    return tsm_bell_wait(&(struct tsm_waiter){.bell = &queue->shared->settled,
                                              .poll = poll_settled,
                                              .patrol = tsm_queue_patrol,
                                              .context = queue,
                                              .timed_out = "the queue has unfinished jobs",
                                              .pauses = TSM_PAUSES_PER_MICROSECOND},
                         &(struct tsm_limit){timeout});
}
