/* What the queue's suites share. */
#pragma once

#include "fixtures.h"
#include "payload.h"

static struct tenshm_queue *queue;
static struct tenshm_job job;
static struct gate gate;

static inline void create(struct tenshm_queue_options options)
{
    ASSERT_OK(tenshm_queue_create("queue", &options, &queue));
    gate = gate_new();
}

#define CREATE(...) create((struct tenshm_queue_options){__VA_ARGS__})

static inline int try_put(size_t size, uint64_t tag, double timeout)
{
    return tenshm_queue_put(queue, payload(size, tag), size, tag, timeout, NULL);
}

static inline void put(size_t size, uint64_t tag)
{
    REQUIRE(try_put(size, tag, FOREVER) == 0);
}

/* Take the next job, which must be whole, and give its tag. */
static inline uint64_t take(void)
{
    REQUIRE(tenshm_queue_take(queue, 10, &job) == 0 && payload_is(job.data, job.size, job.tag));
    return job.tag;
}

static inline uint64_t finish(void)
{
    take();
    REQUIRE(tenshm_queue_done(queue, &job) == 0);
    return job.tag;
}

static inline struct tenshm_queue_stats stats(void)
{
    struct tenshm_queue_stats result;
    REQUIRE(tenshm_queue_stats(queue, &result) == 0);
    return result;
}

#define ASSERT_EMPTY() ASSERT_FAILS(tenshm_queue_take(queue, 0, &job), ETIMEDOUT, "no job")
#define ASSERT_UNFINISHED() ASSERT_FAILS(tenshm_queue_join(queue, 0), ETIMEDOUT, "unfinished")

static inline void put_and_close(void *tag)
{
    put(100, (uintptr_t)tag);
    tenshm_queue_close(queue);
}

static inline void take_and_hang(void *copy)
{
    take();
    if (copy)
        *(struct tenshm_job *)copy = job;
    report_and_hang(&gate);
}

static inline void finish_one(void *unused)
{
    (void)unused;
    finish();
}

static inline void work_until_the_end(void *unused)
{
    (void)unused;
    struct tenshm_job mine;
    int code;
    while ((code = tenshm_queue_take(queue, FOREVER, &mine)) == 0)
        REQUIRE(tenshm_queue_done(queue, &mine) == 0);
    REQUIRE(code == -EPIPE);
    tenshm_queue_close(queue);
}

static inline void kill_a_taker(void)
{
    child_kill(child_start_ready(&gate, take_and_hang, NULL));
    ASSERT_OK(tenshm_queue_recover(queue));
}
