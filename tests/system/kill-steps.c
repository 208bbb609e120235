/*
 * Kills a process at each step of every protocol. Most steps are system calls, so a traced child
 * runs each scenario, and is killed before its first call, then before its second, and so on. Steps
 * that are only stores to shared memory have fault points instead, which tests/system/fault-points
 * keeps track of.
 */
#include <sched.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "tests/support/scenarios.h"

static void run_traced(void *scenario)
{
    REQUIRE(ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0 && raise(SIGSTOP) == 0);
    REQUIRE(((const struct scenario *)scenario)->run() == 0);
}

/* Returns false if the scenario ended before that call. */
static bool kill_before_call(const struct scenario *scenario, unsigned call)
{
    pid_t child = child_start(run_traced, (void *)scenario);
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
    REQUIRE(ptrace(PTRACE_SETOPTIONS, child, NULL, (long)PTRACE_O_TRACESYSGOOD) == 0);
    long pending = 0;
    /* Each call stops the child twice: on its way in, and on its way out. */
    for (unsigned stops = 0; stops <= 2 * call; stops += !pending) {
        REQUIRE(ptrace(PTRACE_SYSCALL, child, NULL, pending) == 0);
        REQUIRE(waitpid(child, &status, 0) == child);
        if (!WIFSTOPPED(status)) {
            ck_assert_msg(status == 0, "%s ended with 0x%x", scenario->name, (unsigned)status);
            return false;
        }
        pending = WSTOPSIG(status) == (SIGTRAP | 0x80) ? 0 : WSTOPSIG(status);
    }
    REQUIRE(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child);
    return true;
}

START_TEST(a_kill_at_any_system_call_harms_nobody_and_leaves_nothing)
{
    /*
     * On one core, a ptrace stop need not wake another core, and the library starts no helper
     * thread, whose calls would not be traced.
     */
    cpu_set_t core = {0};
    CPU_SET(sched_getcpu(), &core);
    ck_assert_int_eq(sched_setaffinity(0, sizeof(core), &core), 0);
    background_start();
    unsigned call = 0;
    while (kill_before_call(&scenarios[_i], call++))
        background_check(&scenarios[_i]);
    ck_assert_uint_gt(call, 10);
    background_stop();
}
END_TEST

static void call_once(void *unused)
{
    (void)unused;
    struct tenshm_client *client;
    REQUIRE(tenshm_client_open("echo", 30, &client) == 0 && call_echo(client, 1) == 0);
}

START_TEST(a_client_killed_as_it_asks_leaves_its_slot_free)
{
    start_echo_server("echo");
    uint64_t before = namespace_bytes();
    child_run_to_fault("client.submitted", call_once, NULL);
    child_join(child_start(call_once, NULL));
    struct tenshm_server_stats stats;
    ASSERT_EVENTUALLY(tenshm_server_stats("echo", &stats) == 0 && stats.clients == 0);
    ck_assert_uint_eq(namespace_bytes(), before);
}
END_TEST

START_TEST(a_server_killed_before_it_answers_gives_no_answer)
{
    setenv("TENSHM_FAULT", "server.computed", 1);
    pid_t server = start_echo_server("echo");
    unsetenv("TENSHM_FAULT");
    struct tenshm_client *client;
    ASSERT_OK(tenshm_client_open("echo", 0, &client));
    ASSERT_FAILS(call_echo(client, 1), EOWNERDEAD, "has died");
    child_kill(server);
    start_echo_server("echo");
    ASSERT_OK(call_echo(client, 2));
}
END_TEST

static bool try_tracing(void)
{
    return ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0;
}

int main(void)
{
    if (!succeeds_in_child(try_tracing))
        skip_suite("this process may not trace its children");
    TCase *tests = test_case("kill-steps");
    tcase_add_loop_test(tests, a_kill_at_any_system_call_harms_nobody_and_leaves_nothing, 0,
                        scenario_count);
    if (HAVE_FAULT_POINTS) {
        tcase_add_test(tests, a_client_killed_as_it_asks_leaves_its_slot_free);
        tcase_add_test(tests, a_server_killed_before_it_answers_gives_no_answer);
    }
    return run_case(tests);
}
