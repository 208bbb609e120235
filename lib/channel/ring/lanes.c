/* Giving each producing thread a lane, and taking it back when the thread or its process ends. */
#include "channel/ring/ring.h"

struct leftovers {
    struct tsm_heap *heap;
    unsigned lane;
    uint32_t committed;
};

static int free_if_uncommitted(void *context, struct tsm_claim claim)
{
    const struct leftovers *leftovers = context;
    if (tsm_owner(claim.state) == leftovers->lane &&
        (tsm_phase(claim.state) == TSM_DRAFT ||
         LOAD(claim.block->number, relaxed) == leftovers->committed))
        tsm_heap_free(leftovers->heap, claim, leftovers->lane);
    return 0;
}

/* A half-written record is past the tail, where the next producer overwrites it. */
static int clean_lane(struct tsm_channel *channel, struct tsm_seat *seat, unsigned index)
{
    struct lane *lane = (struct lane *)seat;
    if (LOAD(seat->roles, relaxed) & TSM_GUEST)
        return 0;
    struct leftovers leftovers = {&channel->heap, index, mark_count(LOAD(lane->tail, relaxed))};
    return tsm_heap_each(&channel->heap, free_if_uncommitted, &leftovers);
}

static void wake_consumer(struct tsm_channel *channel)
{
    tsm_bell_ring(&((struct tenshm_ring *)channel)->shared->messages);
}

/* A newcomer should not wait for room behind its predecessor, nor take a lane for each message. */
static bool is_nearly_drained(struct tsm_channel *channel, struct tsm_seat *seat)
{
    struct lane *lane = (struct lane *)seat;
    uint32_t used = mark_bytes(LOAD(lane->tail, relaxed)) - mark_bytes(LOAD(lane->head, relaxed));
    return lane_is_empty(lane) || used < ((struct tenshm_ring *)channel)->lane_bytes / 16;
}

void tsm_ring_attach_lanes(struct tenshm_ring *ring)
{
    tsm_roster_attach(&ring->lanes, &ring->channel, &ring->shared->lanes, sizeof(struct lane));
    ring->lanes.clean = clean_lane;
    ring->lanes.vacated = wake_consumer;
    ring->lanes.is_fresh = is_nearly_drained;
    tsm_shelf_attach(&ring->buffers, &ring->channel.space, &ring->shared->buffers,
                     ring->lane_bytes);
}

static bool is_active(struct producer *producer)
{
    return LOAD(producer->thread, relaxed) && LOAD(producer->epoch, relaxed) == tsm_fork_epoch;
}

static void vacate(struct tenshm_ring *ring, struct tsm_seat *seat, unsigned index)
{
    /* If cleaning fails, the lane stays ours until we close, and is then cleaned by another. */
    FETCH(or, seat->roles, TSM_LEFT, release);
    tsm_roster_vacate(&ring->lanes, index);
}

static bool has_parked_lane(const struct tenshm_ring *ring)
{
    return ring->parked_epoch == tsm_fork_epoch;
}

static void retire(struct tenshm_ring *ring, struct producer *producer)
{
    struct tsm_seat *seat = &producer->lane->seat;
    if (has_parked_lane(ring) || clean_lane(&ring->channel, seat, producer->index) < 0) {
        vacate(ring, seat, producer->index);
    } else {
        ring->parked = seat;
        ring->parked_index = producer->index;
        ring->parked_epoch = tsm_fork_epoch;
    }
    STORE(producer->thread, 0, relaxed);
}

void tsm_ring_begin_visit(struct tenshm_ring *ring)
{
    if (tsm_roster_sit(&ring->lanes, &ring->parked_index, &ring->parked) < 0)
        return; /* A ring with no room for a lane can still be read. */
    STORE(ring->parked->roles, TSM_GUEST, release);
    ring->parked_epoch = tsm_fork_epoch;
}

void tsm_ring_end_visit(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    if (has_parked_lane(ring) && (LOAD(ring->parked->roles, relaxed) & TSM_GUEST)) {
        ring->parked_epoch = 0;
        vacate(ring, ring->parked, ring->parked_index);
    }
    tsm_fork_unlock();
}

static int take_lane(struct tenshm_ring *ring, unsigned *index, struct tsm_seat **seat)
{
    if (!has_parked_lane(ring) || !is_nearly_drained(&ring->channel, ring->parked))
        return tsm_roster_sit(&ring->lanes, index, seat);
    ring->parked_epoch = 0;
    *index = ring->parked_index;
    *seat = ring->parked;
    return 0;
}

void tsm_ring_retire_producer(struct tenshm_ring *ring)
{
    struct producer *producer = ring_producer(ring);
    if (producer)
        retire(ring, producer);
}

static struct producer *spare_producer(struct tenshm_ring *ring)
{
    struct producer *_Atomic *link = ring_bucket(ring, tsm_thread());
    struct producer *producer;
    while ((producer = LOAD(*link, relaxed)) && is_active(producer))
        link = &producer->next;
    if (!producer && (producer = tsm_handle_new(sizeof(*producer))))
        STORE(*link, producer, release);
    return producer;
}

static int add_producer(struct tenshm_ring *ring, struct producer **out)
{
    TSM_TRY(tsm_ring_follow_thread(ring));
    struct producer *producer = spare_producer(ring);
    if (!producer)
        return tsm_fail_memory();
    struct tsm_seat *seat;
    TSM_TRY(take_lane(ring, &producer->index, &seat));
    STORE(seat->roles, TSM_PRODUCER | (ring->finished_epoch == tsm_fork_epoch ? TSM_LEFT : 0),
          release);
    STORE(ring->shared->had_producer, true, relaxed);
    ring->produced_epoch = tsm_fork_epoch;
    tsm_ring_end_visit(ring); /* In case the guest's lane has not just become this one. */

    producer->lane = (struct lane *)seat;
    producer->buffer = NULL;
    producer->tail = LOAD(producer->lane->tail, relaxed); /* Taking the seat acquired it. */
    producer->limit = mark_bytes(producer->tail);
    producer->promised = 0;
    producer->large.block = NULL;
    /* The name first: a thread that had it before a fork must not see it with the new epoch. */
    STORE(producer->thread, tsm_thread(), relaxed);
    STORE(producer->epoch, tsm_fork_epoch, release);
    *out = producer;
    return 0;
}

int tsm_ring_add_producer(struct tenshm_ring *ring, struct producer **out)
{
    tsm_fork_lock();
    int result = add_producer(ring, out);
    tsm_fork_unlock();
    return result;
}

static void each_producer(struct tenshm_ring *ring,
                          void (*visit)(struct tenshm_ring *ring, struct producer *producer))
{
    for (size_t i = 0; i < TSM_COUNT(ring->producers); i++)
        for (struct producer *next, *at = LOAD(ring->producers[i], relaxed); at; at = next) {
            next = LOAD(at->next, relaxed);
            visit(ring, at);
        }
}

/* The lane stays taken, since its thread may be in the middle of a put. */
static void mark_as_left(struct tenshm_ring *ring, struct producer *producer)
{
    (void)ring;
    if (is_active(producer))
        FETCH(or, producer->lane->seat.roles, TSM_LEFT, release);
}

void tenshm_ring_finish(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    if (ring->finished_epoch != tsm_fork_epoch) {
        ring->finished_epoch = tsm_fork_epoch;
        /* Counted first: a kill between these two steps must not leave the consumer waiting. */
        FETCH(add, ring->shared->finished_producers, 1, seq_cst);
        each_producer(ring, mark_as_left);
        if (has_parked_lane(ring))
            FETCH(or, ring->parked->roles, TSM_LEFT, release);
        tsm_channel_leave(&ring->channel);
        tsm_bell_ring(&ring->shared->messages);
    }
    tsm_fork_unlock();
}

void tenshm_ring_leave(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    if (ring->produced_epoch == tsm_fork_epoch)
        tenshm_ring_finish(ring);
    tsm_ring_end_visit(ring);
    tsm_channel_leave(&ring->channel);
    /* It stays the consumer, since another thread may be reading. */
    if (LOAD(ring->consumer.epoch, relaxed) == tsm_fork_epoch)
        STORE(ring->shared->leaver, ring->channel.ticket, seq_cst);
    tsm_fork_unlock();
}

static void destroy(struct tenshm_ring *ring, struct producer *producer)
{
    if (is_active(producer))
        retire(ring, producer);
    free(producer);
}

void tsm_ring_close_producers(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    tenshm_ring_leave(ring);
    each_producer(ring, destroy);
    if (has_parked_lane(ring))
        vacate(ring, ring->parked, ring->parked_index);
    tsm_fork_unlock();
}
