/* The ring, with its default options, and the queue, bounded as its peer is. */
#include <string.h>

#include "tenshm.h"
#include "transport.h"

static bool create_ring(struct route *route)
{
    BENCH_OK(tenshm_ring_create(NULL, NULL, (struct tenshm_ring **)&route->state));
    return true;
}

static void put(struct route *route, const void *data)
{
    BENCH_OK(tenshm_ring_put(route->state, data, route->size, 0, TENSHM_FOREVER));
}

static void get(struct route *route, void *buffer)
{
    struct tenshm_message message;
    BENCH_OK(tenshm_ring_get(route->state, buffer, route->size, TENSHM_FOREVER, &message));
}

static void put_in_place(struct route *route, const void *data)
{
    void *space;
    BENCH_OK(tenshm_ring_reserve(route->state, route->size, TENSHM_FOREVER, &space));
    memcpy(space, data, 8);
    BENCH_OK(tenshm_ring_commit(route->state, route->size, 0));
}

static void get_in_place(struct route *route, void *buffer)
{
    struct tenshm_message message;
    BENCH_OK(tenshm_ring_peek(route->state, TENSHM_FOREVER, &message));
    memcpy(buffer, message.data, 8);
    BENCH_OK(tenshm_ring_release(route->state, 1));
}

static void close_ring(struct route *route)
{
    tenshm_ring_close(route->state);
}

const struct transport ring_transport = {"tenshm",   create_ring,          NULL, put, get,
                                         close_ring, .ignores_depth = true};
const struct transport ring_in_place_transport = {
    "tenshm", create_ring, NULL, put_in_place, get_in_place, close_ring, .ignores_depth = true};

static bool create_any_queue(struct route *route, bool redeliver)
{
    struct tenshm_queue_options options = {.max_jobs = route->depth, .redeliver = redeliver};
    BENCH_OK(tenshm_queue_create(NULL, &options, (struct tenshm_queue **)&route->state));
    return true;
}

static bool create_queue(struct route *route)
{
    return create_any_queue(route, false);
}

static bool create_redelivering(struct route *route)
{
    return create_any_queue(route, true);
}

static void put_job(struct route *route, const void *data)
{
    BENCH_OK(tenshm_queue_put(route->state, data, route->size, 0, TENSHM_FOREVER, NULL));
}

static void get_job(struct route *route, void *buffer)
{
    struct tenshm_job job;
    BENCH_OK(tenshm_queue_get(route->state, buffer, route->size, TENSHM_FOREVER, &job));
}

static void get_and_finish_job(struct route *route, void *buffer)
{
    struct tenshm_job job;
    BENCH_OK(tenshm_queue_get(route->state, buffer, route->size, TENSHM_FOREVER, &job));
    BENCH_OK(tenshm_queue_done(route->state, &job));
}

static void close_queue(struct route *route)
{
    tenshm_queue_close(route->state);
}

const struct transport queue_transport = {"tenshm", create_queue, NULL,
                                          put_job,  get_job,      close_queue};
const struct transport redelivering_transport = {
    "tenshm, redelivering", create_redelivering, NULL, put_job, get_and_finish_job, close_queue};
