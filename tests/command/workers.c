/* What eval and the demo do when their server or their jobs go wrong. */
#include "tools/common/workers.h"

#include <signal.h>

#include "tests/support/support.h"

enum { JOBS = 20000, CHOSEN_JOB = 77 };

static unsigned accepted[JOBS];

static int start_batch(void *context, struct tenshm_batch *batch)
{
    (void)context;
    size_t count;
    const struct tenshm_array *inputs = tenshm_batch_inputs(batch, &count);
    return tenshm_batch_declare(batch, inputs, count);
}

static int break_down(void *context, struct tenshm_batch *batch)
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

static int run_crew(struct crew_duty duty)
{
    duty.state_size = 1;
    TSM_CLEANUP(crew_close) struct crew crew = {4, TENSHM_START_FORK, &duty};
    ASSERT_OK(crew_start(&crew));
    ASSERT_OK(crew_share_plan(&crew, NULL, 0, NULL, 0));
    CLI_TRY(crew_serve(&crew, &(struct tenshm_engine){NULL, start_batch, break_down}, true));
    return crew_run(&crew, JOBS, (struct tenshm_bytes){0}, count_result, NULL);
}

static int crash_rank_2(struct crew_worker *worker)
{
    (void)worker;
    return tenshm_pool_rank() == 2 ? raise(SIGKILL) : 0;
}

START_TEST(a_worker_that_cannot_start_fails_the_run)
{
    struct crew_duty duty = {.prepare = crash_rank_2};
    ASSERT_FAILS(run_crew(duty), ECANCELED, "worker 2 keeps dying as it starts");
}
END_TEST

static int call_server(struct crew_worker *worker, struct crew_job job, struct crew_result *out)
{
    (void)out;
    struct tenshm_array row = {"x", TENSHM_U64, 1, {1}, &job.index};
    return tenshm_client_call(worker->client, &row, 1, TENSHM_FOREVER, &(struct tenshm_answer){0});
}

START_TEST(a_failing_server_gives_its_own_reason)
{
    ASSERT_FAILS(run_crew((struct crew_duty){.work = call_server}), EIO,
                 "the server failed: the engine broke");
    ASSERT_EVENTUALLY(namespace_files() == 0);
}
END_TEST

static int die_of_one_job(struct crew_worker *worker, struct crew_job job, struct crew_result *out)
{
    (void)worker, (void)out;
    return job.index == CHOSEN_JOB ? raise(SIGKILL) : usleep(1000);
}

START_TEST(a_job_that_kills_every_worker_fails_the_run)
{
    ASSERT_FAILS(run_crew((struct crew_duty){.work = die_of_one_job}), ENOTRECOVERABLE,
                 "3 workers in a row died during job 77");
    ck_assert_uint_eq(accepted[JOBS - 1], 0); /* It did not wait for the others to fall silent. */
}
END_TEST

/* As a job's first taker does if it is killed between sending the result and calling done. */
static int report_twice(struct crew_worker *worker, struct crew_job job, struct crew_result *out)
{
    (void)out;
    static struct tenshm_ring *results;
    if (!results)
        CLI_TRY(tenshm_ring_open(worker->crew, 0, &results));
    return tenshm_ring_put(results, "", 0, job.index + 1, TENSHM_FOREVER);
}

START_TEST(a_repeated_result_is_dropped)
{
    ASSERT_OK(run_crew((struct crew_duty){.work = report_twice}));
    for (unsigned i = 0; i < JOBS; i++)
        ck_assert_uint_eq(accepted[i], 1);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("crew");
    tcase_add_test(tests, a_worker_that_cannot_start_fails_the_run);
    tcase_add_test(tests, a_failing_server_gives_its_own_reason);
    tcase_add_test(tests, a_job_that_kills_every_worker_fails_the_run);
    tcase_add_test(tests, a_repeated_result_is_dropped);
    return run_case(tests);
}
