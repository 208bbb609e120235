/*
 * Memory for messages that are too large for a lane, and so travel in heap blocks.
 *
 * All producers share one small set of blocks, which bounds the ring's memory and keeps it in the
 * caches. The set is only a preference: a producer that cannot wait, or that would be waiting for
 * another producer, takes a block from outside it.
 */
#include "channel/ring/ring.h"

#include <sys/stat.h>
#include <sys/statvfs.h>

#define SET_BYTES (12 * TSM_MIB)
#define SET_BLOCKS 16
/* The blocks that a producer cycles through when each message is read before it sends the next. */
#define SHORT_ROTATION 3
/* How long a producer waits for a block of the set. It waits longer if /dev/shm is nearly full. */
#define SET_WAIT_SECONDS_PER_LANE 0.005
#define SET_WAIT_MIN_LANES 10
#define SET_WAIT_MAX_LANES 100
#define SHM_MARGIN (16 * TSM_MIB)
/* How long it goes on trying for memory after it last saw a large message under way. */
#define MEMORY_WAIT_GRACE (250 * TSM_MILLISECOND)

struct ring_block_request {
    struct tenshm_ring *ring;
    struct ring_producer *producer;
    uint64_t size;
};

static int is_large(void *unused, struct tsm_block_snapshot snapshot)
{
    (void)unused;
    return tsm_is_large(snapshot.ref);
}

static uint64_t free_shm(struct tenshm_ring *ring)
{
    struct statvfs shm;
    if (fstatvfs(ring->channel.file.segment.fd, &shm) < 0 || !shm.f_blocks)
        return INT64_MAX;
    return (uint64_t)shm.f_bavail * shm.f_frsize;
}

/* Whether `size` bytes would fit if the ring gave back all that it has. */
static bool could_fit(struct tenshm_ring *ring, uint64_t size)
{
    struct stat status;
    return fstat(ring->channel.file.segment.fd, &status) == 0 &&
           size < (uint64_t)status.st_blocks * 512 + free_shm(ring);
}

int tsm_ring_await_memory(struct tenshm_ring *ring, struct ring_producer *producer,
                          struct ring_memory_wait *wait, struct tsm_time_limit *limit)
{
    int64_t now = tsm_now();
    bool first_try = !wait->since;
    wait->since = first_try ? now : wait->since;
    if (first_try || tsm_heap_for_each(&ring->channel.heap, is_large, NULL) == 1)
        wait->last_saw_large = now;
    if (now - wait->last_saw_large > MEMORY_WAIT_GRACE || !could_fit(ring, wait->size))
        return -ENOSPC;
    TSM_TRY(ring_check_open(ring));
    TSM_TRY(tsm_ring_check_consumer(ring, producer));
    int result = first_try ? 0 : tsm_back_off(wait->since, tsm_time_limit_deadline(limit));
    if (result < 0)
        return result == -EINTR ? tsm_fail_interrupted() : -ENOSPC;
    tsm_heap_trim(&ring->channel.heap, producer->index);
    return 0;
}

/* Returns 1 once we have a block, or once the consumer has none of the set left to release. */
static int poll_set(void *context)
{
    const struct ring_block_request *request = context;
    struct ring_producer *producer = request->producer;
    uint32_t width = (uint32_t)tsm_min(SET_BYTES / request->size, SET_BLOCKS);
    /* A block that another core has just read is the slowest to write, so a stream rotates them. */
    uint32_t rotation = lane_is_empty(producer->lane) ? tsm_min(width, SHORT_ROTATION) : width;
    rotation = tsm_min(rotation, producer->large_puts / 4 + 1);
    uint32_t first = rotation > 1 ? producer->large_puts % rotation : 0;
    struct tsm_block_snapshot snapshot;
    enum tsm_allocation_result outcome = tsm_heap_allocate_among(
        &request->ring->channel.heap, request->size, first, width, producer->index, &snapshot);
    if (outcome == TSM_ALLOCATED)
        producer->large = snapshot;
    return outcome != TSM_SOME_FILLED;
}

/* A large message among many small ones starts afresh, with the block that is likely to be warm. */
static void count_in_stream(struct ring_producer *producer)
{
    uint32_t number = position_messages(producer->tail);
    producer->large_puts =
        number - producer->last_large > SHORT_ROTATION ? 0 : producer->large_puts + 1;
    producer->last_large = number;
}

static int allocate_from_set(struct ring_block_request *request, struct tsm_time_limit *limit)
{
    struct tenshm_ring *ring = request->ring;
    count_in_stream(request->producer);
    uint64_t lanes = tsm_max(tsm_slab_array_count(&ring->lanes.entries), SET_WAIT_MIN_LANES);
    double set_wait = SET_WAIT_SECONDS_PER_LANE * (double)tsm_min(lanes, SET_WAIT_MAX_LANES);
    while (!poll_set(request) && tsm_time_limit_exceeds(limit, 0)) {
        double seconds =
            tsm_time_limit_exceeds(limit, set_wait) ? set_wait : tsm_timeout(limit->deadline);
        /* Only producers with unread messages spin. If all did, they would take every core. */
        int result = tsm_wakeup_wait(
            &(struct tsm_waiter){.wakeup = &ring->shared->blocks,
                                 .poll = poll_set,
                                 .context = request,
                                 .timeout_message = "",
                                 .wakes_one = true,
                                 .may_miss_wakeup = true,
                                 .sleeps_at_once = lane_is_empty(request->producer->lane),
                                 .bytes_in_flight = request->size},
            &(struct tsm_time_limit){.timeout = seconds});
        if (result != -ETIMEDOUT)
            return result;
        if (free_shm(ring) > request->size + SHM_MARGIN)
            break;
        TSM_TRY(ring_check_open(ring));
        TSM_TRY(tsm_ring_check_consumer(ring, request->producer));
    }
    return 0;
}

/* Outside the set, each lane keeps to its share, but may always have two messages waiting. */
static uint32_t stride_outside_set(struct tenshm_ring *ring, uint64_t size)
{
    uint64_t share = SET_BYTES / tsm_slab_array_count(&ring->lanes.entries) / size;
    return ring->lane_bytes >> tsm_log2(tsm_min(tsm_max(share, 2), SET_BLOCKS));
}

int tsm_ring_reserve_large(struct tenshm_ring *ring, struct ring_producer *producer, uint64_t size,
                           struct tsm_time_limit *limit)
{
    if (size > TSM_LARGEST_SMALL && size <= SET_BYTES / 2) {
        producer->large_stride = ring->lane_bytes / SET_BLOCKS;
        TSM_TRY(tsm_ring_make_room(ring, producer, producer->large_stride, limit));
        TSM_TRY(allocate_from_set(&(struct ring_block_request){ring, producer, size}, limit));
        if (producer->large.block)
            return 0;
    }
    producer->large_stride = stride_outside_set(ring, size);
    TSM_TRY(tsm_ring_make_room(ring, producer, producer->large_stride, limit));
    struct tsm_block_snapshot snapshot;
    int result;
    struct ring_memory_wait wait = {size};
    while ((result = tsm_heap_allocate(&ring->channel.heap, size, producer->index, &snapshot)) ==
           -ENOSPC)
        TSM_TRY(tsm_ring_await_memory(ring, producer, &wait, limit));
    TSM_TRY(result);
    producer->large = snapshot;
    return 0;
}
