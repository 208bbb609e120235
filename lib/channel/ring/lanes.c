/* Giving each producing thread a lane, and taking it back when the thread or its process ends. */
#include "channel/ring/ring.h"

struct lane_cleanup {
    struct tsm_heap *heap;
    unsigned lane;
    uint32_t committed;
};

static int free_if_uncommitted(void *context, struct tsm_block_snapshot snapshot)
{
    const struct lane_cleanup *cleanup = context;
    if (tsm_owner(snapshot.state) == cleanup->lane &&
        (tsm_phase(snapshot.state) == TSM_BLOCK_PRIVATE ||
         LOAD(snapshot.block->number, relaxed) == cleanup->committed))
        tsm_heap_free(cleanup->heap, snapshot, cleanup->lane);
    return 0;
}

/* A half-written record is past the tail, where the next producer overwrites it. */
static int clean_lane(struct tsm_channel *channel, struct tsm_participant *participant,
                      unsigned index)
{
    struct tsm_ring_lane *lane = (struct tsm_ring_lane *)participant;
    if (LOAD(participant->roles, relaxed) & TSM_UNDECIDED)
        return 0;
    struct lane_cleanup cleanup = {&channel->heap, index,
                                   position_messages(LOAD(lane->tail, relaxed))};
    return tsm_heap_for_each(&channel->heap, free_if_uncommitted, &cleanup);
}

static void wake_consumer(struct tsm_channel *channel)
{
    tsm_wakeup_all(&((struct tenshm_ring *)channel)->shared->messages);
}

/*
 * A vacant lane is reused only if it is nearly empty, so that a new producer does not wait behind
 * the last one's messages. It need not be quite empty, or short-lived producers would each add a
 * lane.
 */
static bool is_nearly_drained(struct tsm_channel *channel, struct tsm_participant *participant)
{
    struct tsm_ring_lane *lane = (struct tsm_ring_lane *)participant;
    uint32_t used =
        position_bytes(LOAD(lane->tail, relaxed)) - position_bytes(LOAD(lane->head, relaxed));
    return lane_is_empty(lane) || used < ((struct tenshm_ring *)channel)->lane_bytes / 16;
}

void tsm_ring_attach_lanes(struct tenshm_ring *ring)
{
    tsm_participants_attach(&ring->lanes, &ring->channel, &ring->shared->lanes,
                            sizeof(struct tsm_ring_lane));
    ring->lanes.clean = clean_lane;
    ring->lanes.on_removed = wake_consumer;
    ring->lanes.is_reusable = is_nearly_drained;
    tsm_slab_array_attach(&ring->buffers, &ring->channel.file, &ring->shared->buffers,
                          ring->lane_bytes);
}

static bool is_active(struct ring_producer *producer)
{
    return LOAD(producer->thread, relaxed) && LOAD(producer->epoch, relaxed) == tsm_fork_epoch;
}

static void release_lane(struct tenshm_ring *ring, struct tsm_participant *participant,
                         unsigned index)
{
    /* If cleaning fails, the lane stays ours until we close, and is then cleaned by another. */
    FETCH(or, participant->roles, TSM_LEFT, release);
    tsm_participants_remove(&ring->lanes, index);
}

static bool has_parked_lane(const struct tenshm_ring *ring)
{
    return ring->parked_epoch == tsm_fork_epoch;
}

static void retire_producer(struct tenshm_ring *ring, struct ring_producer *producer)
{
    struct tsm_participant *participant = &producer->lane->participant;
    if (has_parked_lane(ring) || clean_lane(&ring->channel, participant, producer->index) < 0) {
        release_lane(ring, participant, producer->index);
    } else {
        ring->parked = participant;
        ring->parked_index = producer->index;
        ring->parked_epoch = tsm_fork_epoch;
    }
    STORE(producer->thread, 0, relaxed);
}

void tsm_ring_begin_undecided(struct tenshm_ring *ring)
{
    if (tsm_participants_add(&ring->lanes, &ring->parked_index, &ring->parked) < 0)
        return; /* A ring with no room for a lane can still be read. */
    STORE(ring->parked->roles, TSM_UNDECIDED, release);
    ring->parked_epoch = tsm_fork_epoch;
}

void tsm_ring_end_undecided(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    if (has_parked_lane(ring) && (LOAD(ring->parked->roles, relaxed) & TSM_UNDECIDED)) {
        ring->parked_epoch = 0;
        release_lane(ring, ring->parked, ring->parked_index);
    }
    tsm_fork_unlock();
}

static int take_lane(struct tenshm_ring *ring, unsigned *index,
                     struct tsm_participant **participant)
{
    if (!has_parked_lane(ring) || !is_nearly_drained(&ring->channel, ring->parked))
        return tsm_participants_add(&ring->lanes, index, participant);
    ring->parked_epoch = 0;
    *index = ring->parked_index;
    *participant = ring->parked;
    return 0;
}

void tsm_ring_retire_producer(struct tenshm_ring *ring)
{
    struct ring_producer *producer = ring_find_producer(ring);
    if (producer)
        retire_producer(ring, producer);
}

static struct ring_producer *find_unused_producer(struct tenshm_ring *ring)
{
    struct ring_producer *_Atomic *link = ring_bucket(ring, tsm_thread());
    struct ring_producer *producer;
    while ((producer = LOAD(*link, relaxed)) && is_active(producer))
        link = &producer->next;
    if (!producer && (producer = tsm_handle_new(sizeof(*producer))))
        STORE(*link, producer, release);
    return producer;
}

static int add_producer(struct tenshm_ring *ring, struct ring_producer **out)
{
    TSM_TRY(tsm_ring_hook_thread_exit(ring));
    struct ring_producer *producer = find_unused_producer(ring);
    if (!producer)
        return tsm_fail_memory();
    struct tsm_participant *participant;
    TSM_TRY(take_lane(ring, &producer->index, &participant));
    STORE(participant->roles,
          TSM_PRODUCER | (ring->finished_epoch == tsm_fork_epoch ? TSM_LEFT : 0), release);
    STORE(ring->shared->had_producer, true, relaxed);
    ring->produced_epoch = tsm_fork_epoch;
    /* Give up the lane from open(), unless it has just become this producer's. */
    tsm_ring_end_undecided(ring);

    producer->lane = (struct tsm_ring_lane *)participant;
    producer->buffer = NULL;
    producer->tail = LOAD(producer->lane->tail, relaxed); /* take_lane() acquired it. */
    producer->writable_end = position_bytes(producer->tail);
    producer->reserved_plus_one = 0;
    producer->large.block = NULL;
    /*
     * Store the thread first. Otherwise a thread with the id that was here before a fork could see
     * its id beside the new epoch, and take this producer for its own.
     */
    STORE(producer->thread, tsm_thread(), relaxed);
    STORE(producer->epoch, tsm_fork_epoch, release);
    *out = producer;
    return 0;
}

int tsm_ring_add_producer(struct tenshm_ring *ring, struct ring_producer **out)
{
    tsm_fork_lock();
    int result = add_producer(ring, out);
    tsm_fork_unlock();
    return result;
}

static void for_each_producer(struct tenshm_ring *ring,
                              void (*visit)(struct tenshm_ring *ring,
                                            struct ring_producer *producer))
{
    for (size_t i = 0; i < TSM_COUNT(ring->producers); i++)
        for (struct ring_producer *next, *at = LOAD(ring->producers[i], relaxed); at; at = next) {
            next = LOAD(at->next, relaxed);
            visit(ring, at);
        }
}

/* The lane stays taken, since its thread may be in the middle of a put. */
static void mark_as_left(struct tenshm_ring *ring, struct ring_producer *producer)
{
    (void)ring;
    if (is_active(producer))
        FETCH(or, producer->lane->participant.roles, TSM_LEFT, release);
}

void tenshm_ring_finish(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    if (ring->finished_epoch != tsm_fork_epoch) {
        ring->finished_epoch = tsm_fork_epoch;
        /* Counted first: a kill between these two steps must not leave the consumer waiting. */
        FETCH(add, ring->shared->finished_producers, 1, seq_cst);
        for_each_producer(ring, mark_as_left);
        if (has_parked_lane(ring))
            FETCH(or, ring->parked->roles, TSM_LEFT, release);
        tsm_channel_leave(&ring->channel);
        tsm_wakeup_all(&ring->shared->messages);
    }
    tsm_fork_unlock();
}

void tenshm_ring_leave(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    if (ring->produced_epoch == tsm_fork_epoch)
        tenshm_ring_finish(ring);
    tsm_ring_end_undecided(ring);
    tsm_channel_leave(&ring->channel);
    /* It stays the consumer, since another thread may be reading. */
    if (LOAD(ring->consumer.epoch, relaxed) == tsm_fork_epoch)
        STORE(ring->shared->left_consumer, ring->channel.member_id, seq_cst);
    tsm_fork_unlock();
}

static void destroy_producer(struct tenshm_ring *ring, struct ring_producer *producer)
{
    if (is_active(producer))
        retire_producer(ring, producer);
    free(producer);
}

void tsm_ring_close_producers(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    tenshm_ring_leave(ring);
    for_each_producer(ring, destroy_producer);
    if (has_parked_lane(ring))
        release_lane(ring, ring->parked, ring->parked_index);
    tsm_fork_unlock();
}
