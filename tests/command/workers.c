/* What eval and the demo do when their server or their jobs go wrong. */
#include "tools/common/workers.h"

#include <signal.h>

#include "tests/support/support.h"
#include "tools/common/errors.h"

enum { JOBS = 20000, CHOSEN_JOB = 77 };

static unsigned accepted[JOBS];

static int start_batch(void *context, struct tenshm_batch *batch)
{
    (void)context;
    size_t count;
    const struct tenshm_array *inputs = tenshm_batch_inputs(batch, &count);
    return tenshm_batch_declare(batch, inputs, count);
}

static int fail_batch(void *context, struct tenshm_batch *batch)
{
    (void)context, (void)batch;
    return cli_fail(EIO, "the engine broke");
}

static int count_result(void *context, uint64_t index, const void *result, size_t size)
{
    (void)context, (void)result, (void)size;
    accepted[index]++;
    return 0;
}

static int run_workers(struct worker_callbacks callbacks)
{
    callbacks.state_size = 1;
    TSM_CLEANUP(workers_close) struct workers workers = {4, TENSHM_START_FORK, &callbacks};
    ASSERT_OK(workers_start(&workers));
    ASSERT_OK(workers_share_plan(&workers, NULL, 0, NULL, 0));
    CLI_TRY(workers_serve(&workers, &(struct tenshm_engine){NULL, start_batch, fail_batch}, true));
    return workers_run(&workers, JOBS, (struct tenshm_bytes){0}, count_result, NULL);
}

static int crash_rank_2(struct worker_context *worker)
{
    (void)worker;
    return tenshm_pool_rank() == 2 ? raise(SIGKILL) : 0;
}

START_TEST(a_worker_that_cannot_start_fails_the_run)
{
    struct worker_callbacks callbacks = {.prepare = crash_rank_2};
    ASSERT_FAILS(run_workers(callbacks), ECANCELED, "worker 2 keeps dying as it starts");
}
END_TEST

static int call_server(struct worker_context *worker, struct worker_job job,
                       struct worker_result *out)
{
    (void)out;
    struct tenshm_array row = {"x", TENSHM_U64, 1, {1}, &job.index};
    return tenshm_client_call(worker->client, &row, 1, TENSHM_FOREVER, &(struct tenshm_answer){0});
}

START_TEST(a_failing_server_gives_its_own_reason)
{
    ASSERT_FAILS(run_workers((struct worker_callbacks){.work = call_server}), EIO,
                 "the server failed: the engine broke");
    ASSERT_EVENTUALLY(namespace_files() == 0);
}
END_TEST

/* The last job never ends, so the run must fail without waiting for the other jobs. */
static int die_of_one_job(struct worker_context *worker, struct worker_job job,
                          struct worker_result *out)
{
    (void)worker, (void)out;
    if (job.index == JOBS - 1)
        pause();
    return job.index == CHOSEN_JOB ? raise(SIGKILL) : 0;
}

START_TEST(a_job_that_kills_every_worker_fails_the_run)
{
    ASSERT_FAILS(run_workers((struct worker_callbacks){.work = die_of_one_job}), ENOTRECOVERABLE,
                 "3 workers in a row died during job 77");
}
END_TEST

/*
 * The leader gets each result twice, as it does when a worker is killed between sending a result
 * and marking its job done.
 */
static int report_twice(struct worker_context *worker, struct worker_job job,
                        struct worker_result *out)
{
    (void)out;
    static struct tenshm_ring *results;
    if (!results)
        CLI_TRY(tenshm_ring_open(worker->name, 0, &results));
    return tenshm_ring_put(results, "", 0, job.index + 1, TENSHM_FOREVER);
}

START_TEST(a_repeated_result_is_dropped)
{
    ASSERT_OK(run_workers((struct worker_callbacks){.work = report_twice}));
    for (unsigned i = 0; i < JOBS; i++)
        ck_assert_uint_eq(accepted[i], 1);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("workers");
    tcase_add_test(tests, a_worker_that_cannot_start_fails_the_run);
    tcase_add_test(tests, a_failing_server_gives_its_own_reason);
    tcase_add_test(tests, a_job_that_kills_every_worker_fails_the_run);
    tcase_add_test(tests, a_repeated_result_is_dropped);
    return run_case(tests);
}
