/* Taking a seat at a queue, and putting right what its occupant leaves behind. */
#include "channel/queue/queue.h"

static int sit_locked(struct tenshm_queue *queue, unsigned role)
{
    uint64_t seated = LOAD(queue->seated, relaxed);
    if (!queue_has_role(queue, QUEUE_SEATED)) {
        struct tsm_seat *seat;
        TSM_TRY(tsm_roster_sit(&queue->seats, &queue->seat_index, &seat));
        queue->seat = (struct queue_seat *)seat;
        STORE(queue->borrowed, 0, relaxed); /* Any were a parent's. */
        seated = (uint64_t)tsm_fork_epoch << 32 | QUEUE_SEATED;
    }
    if (role != QUEUE_SEATED)
        FETCH(or, queue->seat->seat.roles, role, release);
    STORE(queue->seated, seated | role, release);
    return 0;
}

int tsm_queue_sit(struct tenshm_queue *queue, unsigned role)
{
    tsm_fork_lock();
    int result = sit_locked(queue, role);
    tsm_fork_unlock();
    return result;
}

struct leftovers {
    struct tenshm_queue *queue;
    unsigned seat;
    _Atomic uint64_t *ticket; /* The seat's. */
};

/* The tail comes first: if it has passed the job, then the job has a next by the time we look. */
static int was_linked(struct tenshm_queue *queue, const struct tsm_claim *job)
{
    struct queue_end last;
    TSM_TRY(queue_find_last(queue, &last));
    return link_ref(last.link) == job->ref || link_ref(LOAD(job->block->next, acquire));
}

static int drop_unless_linked(const struct leftovers *leftovers, struct tsm_claim job)
{
    int linked = was_linked(leftovers->queue, &job);
    FENCE(acquire);
    /* If its state has changed, it was linked and taken, and what we read is of a later use. */
    if (linked || LOAD(job.block->state, relaxed) != job.state)
        return linked < 0 ? linked : 0;
    STORE(job.block->number, 0, relaxed);
    tsm_heap_free(&leftovers->queue->channel.heap, job, leftovers->seat);
    return 0;
}

static bool hand_back(struct shared_queue *shared, struct tsm_claim job)
{
    uint64_t attempts = job_attempt(job.state);
    bool failed = attempts == TENSHM_MAX_ATTEMPTS;
    if (failed)
        STORE(shared->disturbed, true, release);
    uint64_t state = (job.state & -TSM_GENERATION) + attempts * TSM_ATTEMPT;
    return CAS(job.block->state, job.state,
               tsm_state(state, failed ? JOB_FAILED : JOB_RETRY, TSM_NO_SEAT), acq_rel);
}

static int clean_block(void *context, struct tsm_claim job)
{
    const struct leftovers *leftovers = context;
    struct tenshm_queue *queue = leftovers->queue;
    /* Another process may be calling the job done, so look again after each lost race. */
    for (; tsm_phase(job.state) != TSM_FREE && tsm_owner(job.state) == leftovers->seat;
         job.state = LOAD(job.block->state, acquire)) {
        if (tsm_phase(job.state) == TSM_OFFERED)
            return drop_unless_linked(leftovers, job);
        if (JOB_IN_HAND >> tsm_phase(job.state) & 1
                ? hand_back(queue->shared, job)
                : tsm_heap_free(&queue->channel.heap, job, leftovers->seat))
            break;
    }
    return 0;
}

static int go_through_blocks(struct tenshm_queue *queue, struct tsm_seat *seat, unsigned index,
                             int (*visit)(void *context, struct tsm_claim job))
{
    struct queue_end head;
    struct tsm_claim first;
    TSM_TRY(queue_find_first(queue, &head, &first)); /* Past a job that it had just taken. */
    TSM_TRY(tsm_heap_each(&queue->channel.heap, visit,
                          &(struct leftovers){queue, index, &seat->ticket}));
    tsm_fault_point("queue-handed-back");
    /* Even if we found none: whoever was here before us may have died or stopped just here. */
    if (queue->redeliver)
        FETCH(add, queue->shared->retries_made, 1, release);
    return 0;
}

static int clean_seat(struct tsm_channel *channel, struct tsm_seat *seat, unsigned index)
{
    struct tenshm_queue *queue = (struct tenshm_queue *)channel;
    struct shared_queue *shared = queue->shared;
    bool own = queue_has_role(queue, QUEUE_SEATED) && index == queue->seat_index;
    if (!own || LOAD(queue->borrowed, relaxed))
        TSM_TRY(go_through_blocks(queue, seat, index, clean_block));
    if (!own)
        STORE(shared->disturbed, true, release);
    FETCH(add, ((struct queue_seat *)seat)->tenancy, 1, relaxed);
    _Atomic uint64_t *held = &((struct queue_seat *)seat)->held;
    if (LOAD(seat->roles, relaxed) & TSM_LEFT)
        FETCH(add, shared->handed_on, LOAD(*held, relaxed), release);
    STORE(*held, 0, release); /* Pairs with count_lost(). */
    return 0;
}

/* A job that was the seat's before a moment at which it was being cleaned is a dead taker's. */
static int rescue_job(void *context, struct tsm_claim job)
{
    const struct leftovers *leftovers = context;
    if ((JOB_IN_HAND >> tsm_phase(job.state) & 1) && tsm_owner(job.state) == leftovers->seat &&
        (LOAD(*leftovers->ticket, relaxed) & TSM_CLEANING)) /* The state was acquired first. */
        hand_back(leftovers->queue->shared, job);
    return 0;
}

static int rescue_seat(struct tsm_channel *channel, struct tsm_seat *seat, unsigned index)
{
    struct tenshm_queue *queue = (struct tenshm_queue *)channel;
    TSM_TRY(go_through_blocks(queue, seat, index, rescue_job));
    STORE(queue->shared->disturbed, true, release);
    return 0;
}

static void wake_everyone(struct tsm_channel *channel)
{
    struct shared_queue *shared = ((struct tenshm_queue *)channel)->shared;
    if (!LOAD(shared->disturbed, relaxed) && !queue_may_have_retries(shared))
        return;
    /* Each that is woken passes it on, if there is anything to pass on. */
    tsm_bell_ring_one(&shared->jobs);
    tsm_bell_ring_one(&shared->room);
    tsm_bell_ring(&shared->settled);
}

void tsm_queue_attach_seats(struct tenshm_queue *queue)
{
    tsm_roster_attach(&queue->seats, &queue->channel, &queue->shared->seats,
                      sizeof(struct queue_seat));
    queue->seats.clean = clean_seat;
    queue->seats.rescue = rescue_seat;
    queue->seats.vacated = wake_everyone;
}

int tenshm_queue_recover(struct tenshm_queue *queue)
{
    return tsm_roster_reap(&queue->seats);
}

int tsm_queue_patrol(void *context)
{
    struct tenshm_queue *queue = context;
    if (LIKELY(!tsm_channel_patrol(&queue->channel)))
        return 0;
    if (LOAD(queue->shared->channel.creator_killed, relaxed)) {
        STORE(queue->shared->disturbed, true, release);
        wake_everyone(&queue->channel);
    }
    tsm_heap_trim_idle(&queue->channel.heap, queue->seat_index);
    return tenshm_queue_recover(queue);
}

int tsm_queue_check_peers(struct tenshm_queue *queue, unsigned role)
{
    TSM_TRY(tsm_channel_check_creator(&queue->channel));
    if (queue->shared->patient || !tsm_roster_is_bereft(&queue->seats, role))
        return 0;
    return tsm_fail(EOWNERDEAD, "the queue '%s' has no %s left, and one was killed",
                    tenshm_queue_name(queue), role == TSM_TAKER ? "taker" : "producer");
}
