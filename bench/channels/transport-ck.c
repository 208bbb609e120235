/*
 * Concurrency Kit's ring, with the messages in its slots. These are the calls that its typed
 * macros expand to, and 64 bytes is a constant to them, as it would be in a program of one type.
 */
#include <ck_ring.h>
#include <sched.h>
#include <sys/mman.h>

#include "transport.h"

struct slots {
    ck_ring_t ring;
    _Alignas(4096) char data[];
};

static size_t bytes_of(const struct route *route)
{
    return sizeof(struct slots) + route->size * route->depth;
}

static bool create(struct route *route)
{
    struct slots *slots = route->state = bench_shared_memory(bytes_of(route));
    ck_ring_init(&slots->ring, route->depth);
    return true;
}

/* The ring cannot block. Spinning is fastest while a peer runs, and yielding when none does. */
static void idle(unsigned tries)
{
    if (tries < 256)
        ck_pr_stall();
    else
        sched_yield();
}

#define UNTIL_DONE(call, data_, ...)                                                               \
    struct slots *slots = route->state;                                                            \
    for (unsigned tries = 0;                                                                       \
         !(route->size == 64                                                                       \
               ? call(&slots->ring, slots->data, data_, 64, ##__VA_ARGS__)                         \
               : call(&slots->ring, slots->data, data_, route->size, ##__VA_ARGS__));              \
         tries++)                                                                                  \
    idle(tries)

static void send_alone(struct route *route, const void *data)
{
    UNTIL_DONE(_ck_ring_enqueue_sp, data, NULL);
}

static void send_among_many(struct route *route, const void *data)
{
    UNTIL_DONE(_ck_ring_enqueue_mp, data, NULL);
}

static void receive(struct route *route, void *buffer)
{
    UNTIL_DONE(_ck_ring_dequeue_sc, buffer);
}

static void destroy(struct route *route)
{
    munmap(route->state, bytes_of(route));
}

const struct transport ck_single_transport = {
    "ck_ring, single", create, NULL, send_alone, receive, destroy, .has_one_sender = true};
const struct transport ck_multi_transport = {"ck_ring, multi", create,  NULL,
                                             send_among_many,  receive, destroy};
