/* What the ring's suites share. */
#pragma once

#include "fixtures.h"
#include "payload.h"

static struct tenshm_ring *ring;
static struct tenshm_message message;
static struct gate gate;

static inline void create(struct tenshm_ring_options options)
{
    ASSERT_OK(tenshm_ring_create("ring", &options, &ring));
    gate = gate_new();
}

#define CREATE(...) create((struct tenshm_ring_options){__VA_ARGS__})

static inline int try_put(size_t size, uint64_t tag, double timeout)
{
    return tenshm_ring_put(ring, payload(size, tag), size, tag, timeout);
}

static inline void put(size_t size, uint64_t tag)
{
    REQUIRE(try_put(size, tag, FOREVER) == 0);
}

/* Take the next message, which must be whole, and give its tag. */
static inline uint64_t take(void)
{
    REQUIRE(tenshm_ring_peek(ring, 10, &message) == 0);
    REQUIRE(payload_is(message.data, message.size, message.tag));
    REQUIRE((uintptr_t)message.data % 16 == 0);
    REQUIRE(tenshm_ring_release(ring, 1) == 0);
    return message.tag;
}

static inline uint64_t fill(size_t size)
{
    uint64_t count = 0;
    while (try_put(size, count, 0) == 0)
        count++;
    return count;
}

#define ASSERT_EMPTY() ASSERT_FAILS(tenshm_ring_peek(ring, 0, &message), ETIMEDOUT, "no message")

static inline void put_one_and_close(void *tag)
{
    put(100, (uintptr_t)tag);
    tenshm_ring_close(ring);
}

static inline void put_one_and_hang(void *tag)
{
    put(100, (uintptr_t)tag);
    report_and_hang(&gate);
}
