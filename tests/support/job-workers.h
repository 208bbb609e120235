/* A queue of empty jobs, and workers that take them, for the system suites. */
#pragma once

#include "fixtures.h"

static struct gate ready;
static struct tenshm_queue *jobs;
static struct tenshm_client *client;

static inline void create_jobs(void)
{
    struct tenshm_queue_options options = {.redeliver = true};
    ASSERT_OK(tenshm_queue_create("jobs", &options, &jobs));
}

/* With the name of an echo server, the worker calls it once at the start and once for each job. */
static inline void take_jobs(void *server)
{
    REQUIRE(!server || (tenshm_client_open(server, 0, &client) == 0 && call_echo(client, 1) == 0));
    gate_open(&ready);
    for (struct tenshm_job job;;) {
        REQUIRE(tenshm_queue_take(jobs, TENSHM_FOREVER, &job) == 0 && job.attempt == 1);
        REQUIRE((!server || call_echo(client, 2) == 0) && tenshm_queue_done(jobs, &job) == 0);
    }
}

static inline void do_jobs(unsigned count)
{
    while (count--)
        REQUIRE(tenshm_queue_put(jobs, "", 0, 0, TENSHM_FOREVER, NULL) == 0);
    ASSERT_OK(tenshm_queue_join(jobs, 30));
}
