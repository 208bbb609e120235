/* What a queue does when its users are killed or stopped. */
#include <sys/wait.h>

#include "tests/support/queue.h"

START_TEST(after_a_shutdown_a_taker_stays_for_the_job_of_one_that_dies)
{
    CREATE(.redeliver = true);
    put(1, 1);
    pid_t doomed = child_start_ready(&gate, take_and_hang, NULL);
    ASSERT_OK(tenshm_queue_shutdown(queue));
    pid_t survivor = child_start(work_until_the_end, NULL);
    ASSERT_EVENTUALLY(is_asleep(survivor));
    child_kill(doomed);
    child_join(survivor);
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

START_TEST(a_dead_takers_job_comes_back_first_and_a_stopped_ones_does_not)
{
    CREATE(.redeliver = true);
    put(1 << 20, 1);
    put(1, 2);
    put(1, 3);
    pid_t taker = child_start_ready(&gate, take_and_hang, NULL);
    child_stop(taker);
    ASSERT_OK(tenshm_queue_recover(queue));
    ck_assert_uint_eq(finish(), 2);
    child_kill(taker);
    ASSERT_OK(tenshm_queue_recover(queue));
    ck_assert(stats().waiting == 2 && stats().unfinished == 2);
    ck_assert(finish() == 1 && job.id == 1 && job.attempt == 2);
    ck_assert_uint_eq(finish(), 3);
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

START_TEST(a_job_fails_after_three_deaths)
{
    CREATE(.redeliver = true, .patient = true);
    put(10, 7);
    for (int i = 0; i < TENSHM_MAX_ATTEMPTS; i++) {
        ASSERT_FAILS(tenshm_queue_take_failed(queue, &job), ENOENT, "no failed job");
        ASSERT_UNFINISHED();
        kill_a_taker();
    }
    ASSERT_EMPTY();
    ASSERT_FAILS(tenshm_queue_join(queue, FOREVER), ENOTRECOVERABLE, "job 1 of 'queue' failed");
    ck_assert_uint_eq(stats().failed, 1);
    ASSERT_OK(tenshm_queue_take_failed(queue, &job));
    ck_assert(job.id == 1 && job.attempt == 3 && payload_is(job.data, 10, 7));
    ASSERT_OK(tenshm_queue_done(queue, &job));
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

START_TEST(without_redelivery_join_fails_for_a_killed_takers_job)
{
    CREATE(.patient = true);
    put(1, 1);
    child_kill(child_start_ready(&gate, take_and_hang, NULL));
    ASSERT_FAILS(tenshm_queue_join(queue, FOREVER), ENOTRECOVERABLE, "leaving 1 unfinished");
    ASSERT_EMPTY();
}
END_TEST

static void take_and_leave(void *unused)
{
    (void)unused;
    take();
    tenshm_queue_leave(queue);
}

START_TEST(a_taker_that_leaves_with_a_job_has_not_died)
{
    CREATE(.redeliver = _i);
    put(1, 1);
    child_join(child_start(take_and_leave, NULL));
    ASSERT_OK(tenshm_queue_recover(queue));
    ASSERT_UNFINISHED();
    if (_i)
        take();
    ASSERT_EMPTY();
    ASSERT_OK(tenshm_queue_done(queue, NULL));
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

START_TEST(waits_for_takers_end_when_the_last_is_killed)
{
    CREATE(.redeliver = true, .max_jobs = 1);
    put(1, 1);
    child_kill(child_start_ready(&gate, take_and_hang, NULL));
    put(1, 2);
    ASSERT_FAILS(try_put(1, 3, FOREVER), EOWNERDEAD, "no taker left");
    ASSERT_FAILS(tenshm_queue_join(queue, FOREVER), EOWNERDEAD, "no taker left");
}
END_TEST

static void create_and_hang(void *unused)
{
    (void)unused;
    REQUIRE(tenshm_queue_create("queue", &(struct tenshm_queue_options){.patient = true}, &queue) ==
            0);
    report_and_hang(&gate);
}

START_TEST(waits_end_when_the_creator_is_killed)
{
    gate = gate_new();
    pid_t creator = child_start_ready(&gate, create_and_hang, NULL);
    ASSERT_OK(tenshm_queue_open("queue", 0, &queue));
    child_kill(creator);
    ASSERT_FAILS(tenshm_queue_take(queue, FOREVER, &job), EOWNERDEAD, "created 'queue' was killed");
    put(1, 1);
    ck_assert_uint_eq(finish(), 1);
}
END_TEST

static void beget_for_ever(void *unused)
{
    for ((void)unused;; REQUIRE(tenshm_queue_done(queue, &job) == 0))
        put(1, take());
}

START_TEST(join_waits_for_the_jobs_that_jobs_put)
{
    CREATE(.redeliver = true, .patient = true);
    put(1, 1);
    kill_a_taker();
    pid_t worker = child_start(beget_for_ever, NULL);
    for (int i = 0; i < 500000; i++)
        REQUIRE(tenshm_queue_join(queue, 0) == -ETIMEDOUT);
    child_kill(worker);
}
END_TEST

START_TEST(join_knows_whose_job_another_process_finished)
{
    CREATE(0);
    put(1, 1);
    put(1, 2);
    struct tenshm_job *copy = shared_memory(sizeof(*copy));
    pid_t relieved = child_start_ready(&gate, take_and_hang, copy),
          owing = child_start_ready(&gate, take_and_hang, NULL);
    ASSERT_OK(tenshm_queue_done(queue, copy));
    child_kill(_i ? owing : relieved);
    ASSERT_OK(tenshm_queue_recover(queue));
    ck_assert_int_eq(tenshm_queue_join(queue, 0), _i ? -ENOTRECOVERABLE : -ETIMEDOUT);
}
END_TEST

static const char *const put_faults[] = {"queue-allocated", "queue-filled", "queue-linked"};

static void put_large(void *unused)
{
    (void)unused;
    put(4 << 20, 1);
}

START_TEST(a_killed_put_is_all_or_nothing_and_leaks_nothing)
{
    CREATE(0);
    for (int round = 0; round < 8; round++) {
        child_run_to_fault(put_faults[_i], put_large, NULL);
        ASSERT_OK(tenshm_queue_recover(queue));
        put(1, 2);
        if (_i == 2)
            ck_assert_uint_eq(finish(), 1);
        ck_assert_uint_eq(finish(), 2);
        ASSERT_OK(tenshm_queue_join(queue, 0));
    }
    ck_assert_uint_lt(namespace_bytes(), 9 << 20);
}
END_TEST

static const char *const done_faults[] = {"queue-counted", "queue-finished"};

START_TEST(a_job_is_done_even_if_its_taker_dies_in_the_call)
{
    CREATE(.redeliver = _i, .patient = true);
    put(1, 1);
    child_run_to_fault(done_faults[_i], finish_one, NULL);
    ASSERT_OK(tenshm_queue_join(queue, FOREVER));
    ASSERT_EMPTY();
    ck_assert_uint_eq(stats().unfinished, 0);
}
END_TEST

static const char *const recovery_faults[] = {"participant-reaping", "queue-blocks-recovered",
                                              "participant-cleaned"};

static void recover(void *unused)
{
    (void)unused;
    tenshm_queue_recover(queue);
}

START_TEST(a_job_survives_the_deaths_of_its_taker_and_its_cleaner)
{
    CREATE(.redeliver = true);
    put(10, 1);
    child_run_to_fault("queue-taken", finish_one, NULL);
    child_run_to_fault(recovery_faults[_i], recover, NULL);
    ck_assert(finish() == 1 && job.attempt == 2);
    ASSERT_EMPTY();
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

static pid_t stop_a_cleaner(const char *point)
{
    int status;
    setenv("TENSHM_STOP", point, 1);
    pid_t cleaner = child_start(recover, NULL);
    unsetenv("TENSHM_STOP");
    ck_assert(waitpid(cleaner, &status, WUNTRACED) == cleaner && WIFSTOPPED(status));
    return cleaner;
}

START_TEST(a_stopped_cleaner_delays_no_job)
{
    CREATE(.redeliver = true);
    put(10, 1);
    child_run_to_fault("queue-taken", finish_one, NULL);
    pid_t cleaner = stop_a_cleaner(recovery_faults[_i]);
    ck_assert(take() == 1 && job.attempt == 2);
    child_resume(cleaner);
    child_join(cleaner);
    ASSERT_EMPTY();
    ASSERT_OK(tenshm_queue_done(queue, &job));
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

START_TEST(a_stopped_cleaner_hides_no_death)
{
    CREATE(.max_jobs = 1);
    put(10, 1);
    child_run_to_fault("queue-taken", finish_one, NULL);
    stop_a_cleaner(recovery_faults[_i]);
    ASSERT_FAILS(tenshm_queue_join(queue, 10), ENOTRECOVERABLE, "leaving 1 unfinished");
    put(10, 2);
    ASSERT_FAILS(try_put(10, 3, 10), EOWNERDEAD, "no taker left");
}
END_TEST

int main(void)
{
    TCase *tests = test_case("queue-deaths");
    tcase_add_test(tests, after_a_shutdown_a_taker_stays_for_the_job_of_one_that_dies);
    tcase_add_test(tests, a_dead_takers_job_comes_back_first_and_a_stopped_ones_does_not);
    tcase_add_test(tests, a_job_fails_after_three_deaths);
    tcase_add_test(tests, without_redelivery_join_fails_for_a_killed_takers_job);
    tcase_add_loop_test(tests, a_taker_that_leaves_with_a_job_has_not_died, 0, 2);
    tcase_add_test(tests, waits_for_takers_end_when_the_last_is_killed);
    tcase_add_test(tests, waits_end_when_the_creator_is_killed);
    tcase_add_test(tests, join_waits_for_the_jobs_that_jobs_put);
    tcase_add_loop_test(tests, join_knows_whose_job_another_process_finished, 0, 2);
    ADD_FAULT_TEST(tests, a_killed_put_is_all_or_nothing_and_leaks_nothing, put_faults);
    ADD_FAULT_TEST(tests, a_job_is_done_even_if_its_taker_dies_in_the_call, done_faults);
    ADD_FAULT_TEST(tests, a_job_survives_the_deaths_of_its_taker_and_its_cleaner, recovery_faults);
    ADD_FAULT_TEST(tests, a_stopped_cleaner_delays_no_job, recovery_faults);
    ADD_FAULT_TEST(tests, a_stopped_cleaner_hides_no_death, recovery_faults);
    return run_case(tests);
}
