/*
 * Memory for the messages that travel beside a lane.
 *
 * All producers take turns with one small set of blocks, which bounds the ring's memory and keeps
 * it in the caches. That is a preference and no limit: a producer that cannot wait, or that would
 * be waiting for another producer, takes a block from outside the set.
 */
#include "channel/ring/ring.h"

#include <sys/stat.h>
#include <sys/statvfs.h>

#define SET_BYTES (12 * TSM_MIB)
#define SET_BLOCKS 16
#define SHORT_ROUND 3 /* For a producer whose messages are each read before it sends the next. */
/* How long a producer holds out for a block of the set, or longer if /dev/shm is nearly full. */
#define HOLD_OUT_FOR_EACH_LANE 0.005
#define HOLD_OUT_LEAST_LANES 10
#define HOLD_OUT_MOST_LANES 100
#define HEADROOM (16 * TSM_MIB)
/* How long it goes on trying for memory after it last saw a large message under way. */
#define HOPE (250 * TSM_MILLISECOND)

struct request {
    struct tenshm_ring *ring;
    struct producer *producer;
    uint64_t size;
};

static int is_large(void *unused, struct tsm_claim claim)
{
    (void)unused;
    return tsm_is_large(claim.ref);
}

static uint64_t free_shm(struct tenshm_ring *ring)
{
    struct statvfs shm;
    if (fstatvfs(ring->channel.space.segment.fd, &shm) < 0 || !shm.f_blocks)
        return INT64_MAX;
    return (uint64_t)shm.f_bavail * shm.f_frsize;
}

/* Whether `size` bytes would fit if the ring gave back all that it has. */
static bool could_fit(struct tenshm_ring *ring, uint64_t size)
{
    struct stat file;
    return fstat(ring->channel.space.segment.fd, &file) == 0 &&
           size < (uint64_t)file.st_blocks * 512 + free_shm(ring);
}

int tsm_ring_await_memory(struct tenshm_ring *ring, struct producer *producer,
                          struct famine *famine, struct tsm_limit *limit)
{
    int64_t now = tsm_now();
    bool first_try = !famine->since;
    famine->since = first_try ? now : famine->since;
    if (first_try || tsm_heap_each(&ring->channel.heap, is_large, NULL) == 1)
        famine->last_hope = now;
    if (now - famine->last_hope > HOPE || !could_fit(ring, famine->size))
        return -ENOSPC;
    TSM_TRY(ring_check_open(ring));
    TSM_TRY(tsm_ring_check_consumer(ring, producer));
    int result = first_try ? 0 : tsm_back_off(famine->since, tsm_limit_deadline(limit));
    if (result < 0)
        return result == -EINTR ? tsm_fail_interrupted() : -ENOSPC;
    tsm_heap_trim(&ring->channel.heap, producer->index);
    return 0;
}

/* 1 once we have a block, or none is on its way back from the consumer. */
static int poll_set(void *context)
{
    const struct request *request = context;
    struct producer *producer = request->producer;
    uint32_t width = (uint32_t)tsm_min(SET_BYTES / request->size, SET_BLOCKS);
    /* What another core has just read is the slowest to write, so a steady stream goes round. */
    uint32_t round = lane_is_empty(producer->lane) ? tsm_min(width, SHORT_ROUND) : width;
    round = tsm_min(round, producer->large_puts / 4 + 1);
    uint32_t first = round > 1 ? producer->large_puts % round : 0;
    struct tsm_claim claim;
    enum tsm_supply supply = tsm_heap_allocate_among(&request->ring->channel.heap, request->size,
                                                     first, width, producer->index, &claim);
    if (supply == TSM_ALLOCATED)
        producer->large = claim;
    return supply != TSM_SOME_OFFERED;
}

/* A large message among many small ones starts afresh, with the block that is likely to be warm. */
static void count_in_stream(struct producer *producer)
{
    uint32_t number = mark_count(producer->tail);
    producer->large_puts =
        number - producer->last_large > SHORT_ROUND ? 0 : producer->large_puts + 1;
    producer->last_large = number;
}

static int try_set(struct request *request, struct tsm_limit *limit)
{
    struct tenshm_ring *ring = request->ring;
    count_in_stream(request->producer);
    uint64_t lanes = tsm_max(tsm_shelf_count(&ring->lanes.shelf), HOLD_OUT_LEAST_LANES);
    double hold_out = HOLD_OUT_FOR_EACH_LANE * (double)tsm_min(lanes, HOLD_OUT_MOST_LANES);
    while (!poll_set(request) && tsm_limit_exceeds(limit, 0)) {
        double seconds =
            tsm_limit_exceeds(limit, hold_out) ? hold_out : tsm_timeout(limit->deadline);
        /* Only those whose messages are being read stay awake, or a crowd would take the cores. */
        int result = tsm_bell_wait(
            &(struct tsm_waiter){.bell = &ring->shared->blocks,
                                 .poll = poll_set,
                                 .context = request,
                                 .timed_out = "",
                                 .passes_on = true,
                                 .is_a_preference = true,
                                 .sleeps_at_once = lane_is_empty(request->producer->lane),
                                 .bytes_under_way = request->size},
            &(struct tsm_limit){.timeout = seconds});
        if (result != -ETIMEDOUT)
            return result;
        if (free_shm(ring) > request->size + HEADROOM)
            break;
        TSM_TRY(ring_check_open(ring));
        TSM_TRY(tsm_ring_check_consumer(ring, request->producer));
    }
    return 0;
}

/* Outside the set, each lane keeps to its share, but may always have two messages waiting. */
static uint32_t span_outside_set(struct tenshm_ring *ring, uint64_t size)
{
    uint64_t share = SET_BYTES / tsm_shelf_count(&ring->lanes.shelf) / size;
    return ring->lane_bytes >> tsm_log2(tsm_min(tsm_max(share, 2), SET_BLOCKS));
}

int tsm_ring_reserve_large(struct tenshm_ring *ring, struct producer *producer, uint64_t size,
                           struct tsm_limit *limit)
{
    if (size > TSM_LARGEST_SMALL && size <= SET_BYTES / 2) {
        producer->large_span = ring->lane_bytes / SET_BLOCKS;
        TSM_TRY(tsm_ring_make_room(ring, producer, producer->large_span, limit));
        TSM_TRY(try_set(&(struct request){ring, producer, size}, limit));
        if (producer->large.block)
            return 0;
    }
    producer->large_span = span_outside_set(ring, size);
    TSM_TRY(tsm_ring_make_room(ring, producer, producer->large_span, limit));
    struct tsm_claim claim;
    int result;
    struct famine famine = {size};
    while ((result = tsm_heap_allocate(&ring->channel.heap, size, producer->index, &claim)) ==
           -ENOSPC)
        TSM_TRY(tsm_ring_await_memory(ring, producer, &famine, limit));
    TSM_TRY(result);
    producer->large = claim;
    return 0;
}
