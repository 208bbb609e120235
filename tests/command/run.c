/* `tenshm run`. With the argument "stay", this program is a worker. */
#include <signal.h>

#include "tests/support/command.h"

START_TEST(run_gives_each_worker_its_rank)
{
    struct outcome outcome =
        process_run("tenshm run -n 3 sh -c 'echo $TENSHM_RANK/$TENSHM_WORKERS'");
    ck_assert_int_eq(outcome.status, 0);
    ck_assert_uint_eq(strlen(outcome.out), 12);
    ck_assert(strstr(outcome.out, "0/3") && strstr(outcome.out, "1/3") &&
              strstr(outcome.out, "2/3"));
}
END_TEST

START_TEST(run_reports_a_failure_and_lets_the_rest_finish)
{
    assert_refused("tenshm run -n 2 -- sh -c 'exit $((TENSHM_RANK * 7))'", 1, "with status 7");
    struct outcome outcome = process_run("tenshm run --json sh -c 'kill -9 $$'");
    ASSERT_CONTAINS(outcome.out, "\"status\": -9, \"replaced\": false");
}
END_TEST

START_TEST(run_names_a_missing_program_once)
{
    assert_refused("tenshm run -n 20 ./absent", 1, "cannot run './absent': No such file");
}
END_TEST

START_TEST(run_restarts_until_a_worker_keeps_failing)
{
    struct outcome outcome = process_run("tenshm run --restart sh -c 'printf x; exit 3'");
    ck_assert_int_eq(outcome.status, 1);
    ck_assert_str_eq(outcome.out, "xxxxx");
    ASSERT_CONTAINS(outcome.err, "exited with status 3; giving up");
}
END_TEST

static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGKILL};

START_TEST(nothing_outlives_run)
{
    struct process run = process_start("tenshm run -n 3 --restart tests/command/run stay");
    await_output(run.out, "up", 6);
    process_signal(run, endings[_i]);
    struct outcome outcome = process_finish(run);
    ck_assert_int_eq(outcome.status, -endings[_i]);
    ck_assert_str_eq(outcome.err, "");
}
END_TEST

START_TEST(run_passes_signals_on_and_waits_for_a_graceful_end)
{
    struct process run = process_start(
        "tenshm run -n 2 sh -c 'trap \"echo poked\" USR1; trap \"echo saved; exit 0\" TERM; "
        "echo up; while :; do sleep 0.02 & wait; done'");
    await_output(run.out, "up", 2);
    process_signal(run, SIGUSR1);
    await_output(run.out, "poked", 2);
    process_signal(run, SIGTERM);
    await_output(run.out, "saved", 2);
    ck_assert_int_eq(process_finish(run).status, 0);
}
END_TEST

/* A worker with a child. A shell will not do: it puts off a SIGINT that comes as it forks. */
static int stay_with_child(void)
{
    REQUIRE(fork() >= 0 && write(STDOUT_FILENO, "up\n", 3) == 3);
    return pause();
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "stay") == 0)
        return stay_with_child();
    TCase *tests = test_case("run");
    tcase_add_test(tests, run_gives_each_worker_its_rank);
    tcase_add_test(tests, run_reports_a_failure_and_lets_the_rest_finish);
    tcase_add_test(tests, run_names_a_missing_program_once);
    tcase_add_test(tests, run_restarts_until_a_worker_keeps_failing);
    tcase_add_loop_test(tests, nothing_outlives_run, 0, TSM_COUNT(endings));
    tcase_add_test(tests, run_passes_signals_on_and_waits_for_a_graceful_end);
    return run_case(tests);
}
