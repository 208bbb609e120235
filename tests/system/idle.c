/* Idle workers use no processor time, and the death of one delays no job. */
#include <time.h>

#include "tests/support/job-workers.h"
#include "tests/support/payload.h"

START_TEST(the_death_of_an_idle_worker_stalls_nothing)
{
    pid_t workers[4];
    create_jobs();
    start_ready_children(workers, 4, &ready, take_jobs, NULL);
    ASSERT_EVENTUALLY(is_asleep(workers[0]));
    child_kill(workers[0]);
    do_jobs(1000);
}
END_TEST

static double processor_seconds(const pid_t *processes, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        clockid_t clock;
        struct timespec used;
        REQUIRE(clock_getcpuclockid(processes[i], &clock) == 0 && clock_gettime(clock, &used) == 0);
        sum += (double)used.tv_sec + (double)used.tv_nsec / 1e9;
    }
    return sum;
}

START_TEST(idle_workers_and_their_server_sleep)
{
    /* A second spans two of the ticks at which waiting processes check on their peers. */
    enum { IDLERS = 64, SECONDS = 1 };
    pid_t processes[2 + IDLERS] = {start_echo_server("echo")};
    processes[1] = await_keeper();
    create_jobs();
    start_ready_children(processes + 2, IDLERS, &ready, take_jobs, "echo");
    for (size_t i = 0; i < TSM_COUNT(processes); i++)
        ASSERT_EVENTUALLY(is_asleep(processes[i]));
    double before = processor_seconds(processes, TSM_COUNT(processes));
    sleep(SECONDS);
    double share = (processor_seconds(processes, TSM_COUNT(processes)) - before) / SECONDS;
    printf("idle: %.2f%% of a core\n", 100 * share);
    fflush(stdout);
    ck_assert_double_lt(share, 0.05); /* Loose, for slow machines. One spinner would be 1. */
    do_jobs(1);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("idle");
    tcase_add_test(tests, the_death_of_an_idle_worker_stalls_nothing);
    tcase_add_test(tests, idle_workers_and_their_server_sleep);
    return run_case(tests);
}
