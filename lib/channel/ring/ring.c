/* A ring as a whole: opening it, ending it, and looking after it. */
#include "channel/ring/ring.h"

#include "core/reserved.h"

#define SMALLEST_LANE ((size_t)4 << 10)
#define DEFAULT_LANE ((size_t)256 << 10)
#define LARGEST_LANE ((size_t)1 << 30)

TSM_DEFINE_CLEANUP(struct tenshm_ring, tenshm_ring_close)

static int attach(struct tenshm_ring *ring)
{
    struct shared_ring *shared = (struct shared_ring *)ring->channel.shared;
    uint32_t bytes = shared->lane_bytes;
    if (bytes < SMALLEST_LANE || bytes > LARGEST_LANE || (bytes & (bytes - 1)))
        return tsm_channel_damaged(&ring->channel);
    ring->shared = shared;
    ring->lane_bytes = bytes;
    tsm_ring_attach_lanes(ring);
    return 0;
}

int tenshm_ring_create(const char *name, const struct tenshm_ring_options *options,
                       struct tenshm_ring **out)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_ring_options, options));
    struct tenshm_ring_options chosen = options ? *options : (struct tenshm_ring_options){0};
    size_t bytes = chosen.lane_bytes ? chosen.lane_bytes : DEFAULT_LANE;
    if (bytes < SMALLEST_LANE || bytes > LARGEST_LANE)
        return tsm_fail(EINVAL, "a lane cannot have %zu bytes; choose 4 KiB to 1 GiB", bytes);

    TSM_CLEANUP(tenshm_ring_close_pointer) struct tenshm_ring *ring = tsm_handle_new(sizeof(*ring));
    if (!ring)
        return tsm_fail_memory();
    TSM_TRY(tsm_channel_create(&ring->channel, name, chosen.flags, TENSHM_RING,
                               sizeof(struct shared_ring)));
    struct shared_ring *shared = (struct shared_ring *)ring->channel.shared;
    shared->lane_bytes = 2U << tsm_log2(bytes - 1);
    shared->expected_producers = chosen.producers;
    shared->patient = chosen.patient;
    TSM_TRY(attach(ring));
    TSM_TRY(tsm_segment_publish(&ring->channel.file.segment, chosen.flags));
    *out = TSM_TAKE(ring);
    return 0;
}

int tenshm_ring_open(const char *name, double timeout, struct tenshm_ring **out)
{
    TSM_CLEANUP(tenshm_ring_close_pointer) struct tenshm_ring *ring = tsm_handle_new(sizeof(*ring));
    if (!ring)
        return tsm_fail_memory();
    TSM_TRY(
        tsm_channel_open(&ring->channel, name, timeout, TENSHM_RING, sizeof(struct shared_ring)));
    TSM_TRY(attach(ring));
    tsm_ring_begin_undecided(ring);
    *out = TSM_TAKE(ring);
    return 0;
}

void tenshm_ring_close(struct tenshm_ring *ring)
{
    if (!ring)
        return;
    if (ring->shared) {
        tsm_ring_unhook_thread_exit(ring);
        tsm_ring_close_producers(ring);
        tsm_ring_close_consumer(ring);
    }
    tsm_channel_close(&ring->channel);
    free(ring->watcher.positions);
    free(ring->watcher.copy);
    free(ring);
}

const char *tenshm_ring_name(const struct tenshm_ring *ring)
{
    return tsm_channel_name(&ring->channel);
}

uint64_t tenshm_ring_id(const struct tenshm_ring *ring)
{
    return ring->channel.file.segment.id;
}

/* Each producer sleeps on the wakeup in its own lane. */
static void wake_producers(struct tenshm_ring *ring)
{
    for (unsigned i = tsm_slab_array_count(&ring->lanes.entries); i-- > 0;) {
        struct tsm_ring_lane *lane = tsm_slab_array_at(&ring->lanes.entries, i);
        if (lane)
            tsm_wakeup_all(&lane->room);
    }
}

void tenshm_ring_shutdown(struct tenshm_ring *ring)
{
    STORE(ring->shared->is_shut_down, true, seq_cst);
    tsm_wakeup_all(&ring->shared->messages);
    wake_producers(ring);
}

bool tsm_ring_has_ended(struct tenshm_ring *ring)
{
    /* Both pair with the calls that end the stream: the messages before those are visible. */
    struct shared_ring *shared = ring->shared;
    return LOAD(shared->is_shut_down, acquire) ||
           (shared->expected_producers &&
            LOAD(shared->finished_producers, acquire) >= shared->expected_producers);
}

int tsm_ring_fail_ended(struct tenshm_ring *ring)
{
    return tsm_fail(EPIPE, "the ring '%s' has ended", tenshm_ring_name(ring));
}

static uint8_t probe_consumer(struct tenshm_ring *ring)
{
    struct shared_ring *shared = ring->shared;
    uint64_t consumer = LOAD(shared->consumer, seq_cst);
    if (consumer && tsm_channel_is_alive(&ring->channel, consumer))
        return CONSUMER_PRESENT;
    /*
     * A consumer that leaves normally says so before it drops its lock. If a successor has since
     * overwritten `left_consumer`, it changed `consumer` first, so read that again.
     */
    if (consumer && LOAD(shared->left_consumer, seq_cst) != consumer)
        return LOAD(shared->consumer, seq_cst) == consumer ? CONSUMER_KILLED : CONSUMER_PRESENT;
    if (LOAD(shared->had_consumer, relaxed))
        return LOAD(shared->consumer_state, relaxed) ? CONSUMER_CLOSED : CONSUMER_JUST_CLOSED;
    return LOAD(shared->channel.creator_killed, relaxed) ? CONSUMER_KILLED : CONSUMER_PRESENT;
}

int tsm_ring_check_peers(struct tenshm_ring *ring, unsigned caller)
{
    if (!tsm_channel_begin_peer_check(&ring->channel))
        return 0;
    uint8_t state = probe_consumer(ring);
    if (EXCHANGE(ring->shared->consumer_state, state, relaxed) != state)
        wake_producers(ring);
    tsm_heap_trim_idle(&ring->channel.heap, caller);
    return tsm_participants_reap(&ring->lanes);
}

int tenshm_ring_stats(struct tenshm_ring *ring, struct tenshm_ring_stats *out)
{
    tsm_ring_end_undecided(ring);
    uint64_t consumer = LOAD(ring->shared->consumer, relaxed);
    struct tenshm_ring_stats stats = {
        .producers = tsm_participants_count_alive(&ring->lanes, TSM_PRODUCER),
        .has_consumer = consumer && tsm_channel_is_alive(&ring->channel, consumer),
        .ended = tsm_ring_has_ended(ring),
    };
    for (unsigned i = tsm_slab_array_count(&ring->lanes.entries); i-- > 0;) {
        struct tsm_ring_lane *lane = tsm_slab_array_at(&ring->lanes.entries, i);
        if (!lane)
            return tsm_map_error();
        /* In this order, neither of the first two is ahead of the tail. */
        uint64_t before = LOAD(lane->sent_before, acquire);
        uint32_t head = position_messages(LOAD(lane->head, acquire));
        uint32_t tail = position_messages(LOAD(lane->tail, relaxed));
        uint64_t sent = before + (uint32_t)(tail - before);
        stats.sent += sent;
        stats.received += sent - (uint32_t)(tail - head);
    }
    *out = stats;
    return 0;
}
