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

#include "tests/support/gated-server.h"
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

static const char *const client_points[] = {"client.claimed", "client.reserved", "client.admitting",
                                            "client.submitted", "client.cancelled"};

static void submit_and_cancel(void *unused)
{
    (void)unused;
    tenshm_call_close(submit_number(gated_connect(), 1));
}

/* With `max_waiting` at 1, the next call is refused unless the dead client's place is freed. */
START_TEST(a_client_killed_at_any_step_leaves_its_slot_its_memory_and_its_place_free)
{
    struct gated *server =
        gated_start(gated_new((struct tenshm_server_options){.max_waiting = 1}, 0));
    uint64_t before = namespace_bytes();
    child_stop(server->pid);
    child_run_to_fault(client_points[_i], submit_and_cancel, NULL);
    child_resume(server->pid);
    ASSERT_EVENTUALLY(gated_stats().clients == 0);
    ck_assert_uint_eq(namespace_bytes(), before);
    ck_assert_int_eq(finish_call(submit_number(gated_connect(), 2)), 2);
}
END_TEST

static const char *const server_points[] = {"server.begun", "server.computed"};

START_TEST(a_server_killed_before_it_answers_gives_no_answer)
{
    setenv("TENSHM_FAULT", server_points[_i], 1);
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

static void replace_gated(void *unused)
{
    (void)unused;
    struct tenshm_server_options options = {.flags = TENSHM_REPLACE};
    tenshm_server_create("gated", &echo_engine, &options, &(struct tenshm_server *){NULL});
}

START_TEST(a_successor_killed_before_it_is_announced_leaves_the_old_server_serving)
{
    gated_start(gated_new((struct tenshm_server_options){0}, 100));
    struct tenshm_client *client = gated_connect();
    child_run_to_fault("server.named", replace_gated, NULL);
    ck_assert_int_eq(finish_call(submit_number(client, 1)), 101);
}
END_TEST

START_TEST(a_server_killed_as_it_ends_has_given_its_answers)
{
    setenv("TENSHM_FAULT", "server.drained", 1);
    struct gated *server = gated_start(gated_new((struct tenshm_server_options){0}, 100));
    unsetenv("TENSHM_FAULT");
    struct tenshm_client *client = gated_connect();
    struct tenshm_call *call = hold_with(server, client, 1);
    gated_start(gated_new((struct tenshm_server_options){.flags = TENSHM_REPLACE}, 200));
    server->is_held = false;
    int status;
    ck_assert(waitpid(server->pid, &status, 0) == server->pid && status == SIGKILL);
    ck_assert(finish_call(call) == 101 && finish_call(submit_number(client, 2)) == 202);
}
END_TEST

static struct gate steps[2];

static void move_a_call(void *unused)
{
    (void)unused;
    struct tenshm_server *idle;
    REQUIRE(tenshm_server_create("gated", &echo_engine, NULL, &idle) == 0);
    struct tenshm_call *call = submit_number(gated_connect(), 1);
    gate_open(&steps[0]);
    gate_wait(&steps[1]);
    tenshm_server_close(idle);
    finish_call(call);
}

START_TEST(a_client_killed_as_it_moves_a_call_leaves_nothing_at_the_successor)
{
    steps[0] = gate_new();
    steps[1] = gate_new();
    setenv("TENSHM_FAULT", "client.moving", 1);
    pid_t client = child_start_ready(&steps[0], move_a_call, NULL);
    unsetenv("TENSHM_FAULT");
    struct gated *server =
        gated_start(gated_new((struct tenshm_server_options){.flags = TENSHM_REPLACE}, 0));
    gate_open(&steps[1]);
    int status;
    ck_assert(waitpid(client, &status, 0) == client && status == SIGKILL);
    ASSERT_EVENTUALLY(gated_stats().clients == 0 && namespace_files() == 1);
    ck_assert_int_eq(server->computed, 0);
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
        tcase_add_loop_test(
            tests, a_client_killed_at_any_step_leaves_its_slot_its_memory_and_its_place_free, 0,
            TSM_COUNT(client_points));
        tcase_add_loop_test(tests, a_server_killed_before_it_answers_gives_no_answer, 0,
                            TSM_COUNT(server_points));
        tcase_add_test(tests,
                       a_successor_killed_before_it_is_announced_leaves_the_old_server_serving);
        tcase_add_test(tests, a_server_killed_as_it_ends_has_given_its_answers);
        tcase_add_test(tests, a_client_killed_as_it_moves_a_call_leaves_nothing_at_the_successor);
    }
    return run_case(tests);
}
