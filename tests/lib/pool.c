/* The C pool: starting, replacing and ending workers, with each of the three start methods. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "pool/backlog.h"
#include "tests/support/support.h"

enum { TIMEOUT = 20, START_METHODS = 3 };

static char *program;

/*
 * Every process of a test's pool has this pipe open, and writes a byte to it once it is set up. The
 * pipe hangs up when all of them have ended.
 */
static struct gate ready_pipe;

static void signal_ready(void)
{
    REQUIRE(write((int)strtol(getenv("READY_FD") ?: "", NULL, 10), "", 1) == 1);
}

static _Noreturn void signal_ready_and_pause(void)
{
    signal_ready();
    for (;;)
        pause();
}

static int run_worker(void *role, unsigned rank)
{
    REQUIRE(tenshm_pool_rank() == (int)rank);
    if (strcmp(role, "exit with rank") == 0)
        return (int)(rank + 10 * strtoul(getenv("TENSHM_WORKERS") ?: "", NULL, 10));
    if (strcmp(role, "succeed") == 0)
        return 0;
    if (strcmp(role, "stay with child") == 0 && fork() == 0)
        signal_ready_and_pause();
    if (strcmp(role, "ignore SIGTERM") == 0)
        signal(SIGTERM, SIG_IGN);
    signal_ready_and_pause();
}

static void open_ready_pipe(void)
{
    REQUIRE(pipe(ready_pipe.fds) == 0);
    char number[16];
    snprintf(number, sizeof(number), "%d", ready_pipe.fds[1]);
    setenv("READY_FD", number, 1);
}

static void await_ready(unsigned count)
{
    while (count--)
        gate_wait(&ready_pipe);
}

static bool all_gone_within(int milliseconds)
{
    tsm_close_fd(&ready_pipe.fds[1]);
    return poll(&(struct pollfd){ready_pipe.fds[0], 0}, 1, milliseconds) == 1;
}

static struct tenshm_pool *start_pool(struct tenshm_pool_options options, char *role)
{
    options.argv =
        (char *[]){program, options.start == TENSHM_START_SPAWN ? "work" : "supervise", role, NULL};
    options.function = run_worker;
    options.context = role;
    struct tenshm_pool *pool;
    REQUIRE(tenshm_pool_start(&options, &pool) == 0);
    return pool;
}

static struct tenshm_pool_event next_event(struct tenshm_pool *pool, bool ended)
{
    struct tenshm_pool_event event;
    do
        ASSERT_OK(tenshm_pool_next(pool, TIMEOUT, &event));
    while (event.ended != ended);
    return event;
}

static void kill_worker(int pid)
{
    REQUIRE(pid > 0 && kill(pid, SIGKILL) == 0);
}

START_TEST(each_rank_runs_once_and_reports_its_status)
{
    struct tenshm_pool *pool = start_pool((struct tenshm_pool_options){7, _i}, "exit with rank");
    unsigned seen = 0;
    for (int i = 0; i < 7; i++) {
        struct tenshm_pool_event event = next_event(pool, true);
        ck_assert_int_eq(event.status, 70 + event.rank);
        ck_assert(!event.replaced);
        seen |= 1U << event.rank;
    }
    ck_assert_uint_eq(seen, 0x7f);
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), ECANCELED, "exited with status 7");
    ASSERT_FAILS(tenshm_pool_next(pool, 0, &(struct tenshm_pool_event){0}), ECHILD, "have ended");
    ck_assert_int_eq(tenshm_pool_rank(), -1);
    tenshm_pool_close(pool);
    ck_assert(wait(NULL) < 0 && errno == ECHILD);
}
END_TEST

START_TEST(a_killed_worker_is_replaced_without_the_owner)
{
    struct tenshm_pool *pool =
        start_pool((struct tenshm_pool_options){1, _i, .restart = TENSHM_RESTART_FAILED}, "stay");
    int first = next_event(pool, false).pid;
    await_ready(1);
    kill_worker(first);
    await_ready(1);

    struct tenshm_pool_event death = next_event(pool, true);
    ck_assert(death.pid == first && death.status == -SIGKILL && death.replaced);
    ck_assert_int_ne(next_event(pool, false).pid, first);
    ASSERT_FAILS(tenshm_pool_join(pool, 0.01), ETIMEDOUT, "timed out");
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(a_retired_worker_is_replaced_while_it_runs)
{
    struct tenshm_pool *pool =
        start_pool((struct tenshm_pool_options){1, _i, .restart = TENSHM_RESTART_ALWAYS}, "stay");
    int first = next_event(pool, false).pid;
    tenshm_pool_retire(pool, first);
    int second = next_event(pool, false).pid;
    await_ready(2);

    kill_worker(first);
    struct tenshm_pool_event death = next_event(pool, true);
    ck_assert(death.pid == first && death.rank == 0 && !death.replaced);
    tenshm_pool_retire(pool, second);
    await_ready(1);
    tenshm_pool_close(pool);
    ck_assert(all_gone_within(0));
}
END_TEST

static int serve_workers(void *role, unsigned rank)
{
    REQUIRE(tenshm_pool_supervise(NULL, &rank) == 0);
    return run_worker(role, rank);
}

START_TEST(a_fork_server_may_be_a_copy_of_the_owner)
{
    struct tenshm_pool_options options = {1, TENSHM_START_FORK_SERVER, .function = serve_workers,
                                          .context = "exit with rank"};
    struct tenshm_pool *pool;
    ASSERT_OK(tenshm_pool_start(&options, &pool));
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), ECANCELED, "exited with status 10");
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(a_crash_loop_is_given_up)
{
    struct tenshm_pool *pool = start_pool(
        (struct tenshm_pool_options){1, .restart = TENSHM_RESTART_FAILED}, "exit with rank");
    for (int death = 1; death <= 5; death++)
        ck_assert_int_eq(next_event(pool, true).replaced, death < 5);
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), ECANCELED, "worker 0 exited with status 10");
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(the_owners_own_kills_are_no_crash_loop)
{
    struct tenshm_pool *pool =
        start_pool((struct tenshm_pool_options){1, .restart = TENSHM_RESTART_FAILED}, "stay");
    for (int death = 0; death < 10; death++) {
        tenshm_pool_signal(pool, next_event(pool, false).pid, SIGKILL);
        ck_assert(next_event(pool, true).replaced);
    }
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(winding_down_ends_replacement)
{
    struct tenshm_pool *pool =
        start_pool((struct tenshm_pool_options){2, .restart = TENSHM_RESTART_ALWAYS}, "succeed");
    ck_assert(next_event(pool, true).replaced);
    tenshm_pool_wind_down(pool);
    ASSERT_OK(tenshm_pool_join(pool, TIMEOUT));
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(a_failure_counts_even_if_winding_down_cancels_its_replacement)
{
    struct tenshm_pool_options options = {1, .restart = TENSHM_RESTART_FAILED, .max_failures = 99};
    struct tenshm_pool *pool = start_pool(options, "exit with rank");
    for (int death = 0; death < 5; death++)
        ck_assert(next_event(pool, true).replaced);
    tenshm_pool_wind_down(pool);
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), ECANCELED, "worker 0 exited with status 10");
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(workers_that_succeed_at_once_are_not_replaced_at_once)
{
    double started = seconds_now();
    struct tenshm_pool *pool = start_pool(
        (struct tenshm_pool_options){1, TENSHM_START_FORK, .restart = TENSHM_RESTART_ALWAYS},
        "succeed");
    for (int start = 0; start <= 20; start++)
        next_event(pool, false);
    ck_assert_double_ge(seconds_now() - started, 0.2);
    tenshm_pool_close(pool);
}
END_TEST

static pthread_mutex_t library_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct gate in_handler;
static atomic_int forks_begun;

/*
 * Another library's fork handler. The first fork stays in it, with the mutex held, until a second
 * fork has come for the mutex too. The wait has a limit, because glibc before 2.36 lets only one
 * thread at a time into the handlers.
 */
static void lock_library(void)
{
    forks_begun++;
    pthread_mutex_lock(&library_mutex);
    gate_open(&in_handler);
    for (double limit = seconds_now() + 10; forks_begun < 2 && seconds_now() < limit;)
        usleep(1000);
}

static void unlock_library(void)
{
    pthread_mutex_unlock(&library_mutex);
}

static void *fork_once(void *unused)
{
    if (fork() == 0)
        _exit(0);
    return unused;
}

START_TEST(a_pool_starts_while_another_thread_is_in_a_fork_handler)
{
    in_handler = gate_new();
    pthread_t thread;
    REQUIRE(pthread_atfork(lock_library, unlock_library, unlock_library) == 0);
    REQUIRE(pthread_create(&thread, NULL, fork_once, NULL) == 0);
    gate_wait(&in_handler);
    struct tenshm_pool *pool =
        start_pool((struct tenshm_pool_options){1, TENSHM_START_FORK}, "succeed");
    ASSERT_OK(tenshm_pool_join(pool, TIMEOUT));
    tenshm_pool_close(pool);
    pthread_join(thread, NULL);
}
END_TEST

START_TEST(a_pool_never_takes_the_place_of_a_closed_stdout)
{
    close(STDOUT_FILENO);
    struct tenshm_pool *pool = start_pool((struct tenshm_pool_options){1, _i}, "stay");
    ck_assert_int_lt(write(STDOUT_FILENO, "a line", 6), 0);
    await_ready(1);
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(events_wait_for_an_owner_that_is_busy)
{
    enum { WORKERS = 400 }; /* They cause more events than a socket can hold. */
    struct tenshm_pool *pool =
        start_pool((struct tenshm_pool_options){WORKERS, TENSHM_START_FORK}, "stay");
    await_ready(WORKERS);
    tenshm_pool_signal(pool, 0, SIGTERM);
    for (int i = 0; i < WORKERS; i++)
        ck_assert_int_eq(next_event(pool, true).status, -SIGTERM);
    tenshm_pool_close(pool);
}
END_TEST

/* This tests the backlog directly, because 300,000 real events would take a minute of forking. */
START_TEST(an_owner_that_takes_no_events_loses_only_the_oldest)
{
    enum { EVENTS = 300000 };
    int ends[2];
    struct tsm_backlog backlog = {0};
    ck_assert(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    for (int pid = 1; pid <= EVENTS; pid++) {
        REQUIRE(tsm_backlog_add(&backlog, (struct tsm_pool_report){.event.pid = pid}));
        REQUIRE(backlog.count <= 2 * (size_t)TENSHM_MAX_POOL_EVENTS);
        if (pid % 100 == 0)
            tsm_backlog_send(&backlog, ends[0]);
    }
    int last = 0, in_a_row = 0;
    for (struct tsm_pool_report report; recv(ends[1], &report, sizeof(report), MSG_DONTWAIT) > 0;) {
        REQUIRE(report.event.pid > last);
        in_a_row = report.event.pid == last + 1 ? in_a_row + 1 : 1;
        last = report.event.pid;
        tsm_backlog_send(&backlog, ends[0]);
    }
    ck_assert_int_eq(last, EVENTS);
    ck_assert_int_ge(in_a_row, TENSHM_MAX_POOL_EVENTS);
    free(backlog.reports);
}
END_TEST

static void own_pool_and_pause(void *start)
{
    start_pool((struct tenshm_pool_options){3, *(int *)start}, "stay with child");
    signal_ready_and_pause();
}

START_TEST(workers_and_their_children_die_with_the_owner)
{
    pid_t owner = child_start(own_pool_and_pause, &_i);
    await_ready(7);
    child_kill(owner);
    ck_assert(all_gone_within(TIMEOUT * 1000));
}
END_TEST

static void own_pool_and_fork(void *gate)
{
    struct tenshm_pool *pool = start_pool((struct tenshm_pool_options){1}, "stay");
    if (fork() == 0) {
        REQUIRE(tenshm_pool_join(pool, 0) == -EINVAL);
        signal_ready();
        close(ready_pipe.fds[1]);
        gate_wait(gate);
        _exit(0);
    }
    signal_ready_and_pause();
}

START_TEST(a_forked_child_does_not_hide_the_owners_death)
{
    struct gate release = gate_new();
    pid_t owner = child_start(own_pool_and_fork, &release);
    await_ready(3);
    child_kill(owner);
    ck_assert(all_gone_within(TIMEOUT * 1000));
    gate_open(&release);
}
END_TEST

static void close_pool(void *pool)
{
    tenshm_pool_close(pool);
}

static void *start_on_thread(void *start)
{
    struct tenshm_pool *pool = start_pool((struct tenshm_pool_options){1, *(int *)start}, "stay");
    await_ready(1);
    return pool;
}

START_TEST(workers_outlive_the_starting_thread_and_a_childs_close)
{
    pthread_t thread;
    void *pool;
    REQUIRE(pthread_create(&thread, NULL, start_on_thread, &_i) == 0);
    REQUIRE(pthread_join(thread, &pool) == 0);
    child_join(child_start(close_pool, pool));
    ASSERT_FAILS(tenshm_pool_join(pool, 0.1), ETIMEDOUT, "timed out");
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(close_kills_a_worker_that_ignores_sigterm)
{
    struct tenshm_pool *pool = start_pool((struct tenshm_pool_options){2}, "ignore SIGTERM");
    await_ready(2);
    tenshm_pool_close(pool);
    ck_assert(all_gone_within(0));
}
END_TEST

static int record_supervisor(void *out, unsigned rank)
{
    (void)rank;
    *(pid_t *)out = getppid();
    REQUIRE(fork() >= 0);
    signal_ready_and_pause();
}

START_TEST(the_supervisors_death_is_reported_and_ends_the_workers_and_their_children)
{
    pid_t *supervisor =
        mmap(NULL, sizeof(pid_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct tenshm_pool_options options = {1, TENSHM_START_FORK, .function = record_supervisor,
                                          .context = supervisor};
    struct tenshm_pool *pool;
    ASSERT_OK(tenshm_pool_start(&options, &pool));
    await_ready(2);
    next_event(pool, false);
    child_kill(*supervisor);
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), EOWNERDEAD, "died, and its workers with it");
    ck_assert(all_gone_within(TIMEOUT * 1000));
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(a_missing_program_is_named)
{
    struct tenshm_pool_options options = {50, .argv = (char *[]){"./no-such-program", NULL},
                                          .restart = TENSHM_RESTART_ALWAYS};
    struct tenshm_pool *pool;
    ASSERT_OK(tenshm_pool_start(&options, &pool));
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), ENOENT, "cannot run './no-such-program'");
    tenshm_pool_close(pool);
    options.start = TENSHM_START_FORK_SERVER;
    ASSERT_FAILS(tenshm_pool_start(&options, &pool), ENOENT, "cannot run './no-such-program'");
}
END_TEST

START_TEST(a_fork_server_that_fails_to_load_is_reported)
{
    struct tenshm_pool_options options = {1, TENSHM_START_FORK_SERVER, (char *[]){"false", NULL}};
    struct tenshm_pool *pool;
    ASSERT_OK(tenshm_pool_start(&options, &pool));
    ASSERT_FAILS(tenshm_pool_join(pool, TIMEOUT), EOWNERDEAD, "before it started a worker");
    tenshm_pool_close(pool);
}
END_TEST

START_TEST(close_does_not_wait_for_a_fork_server_to_load)
{
    struct tenshm_pool_options options = {1, TENSHM_START_FORK_SERVER,
                                          (char *[]){"sleep", "1000", NULL}};
    struct tenshm_pool *pool;
    ASSERT_OK(tenshm_pool_start(&options, &pool));
    tenshm_pool_close(pool);
    ck_assert(all_gone_within(0));
}
END_TEST

START_TEST(bad_options_are_refused)
{
    struct tenshm_pool *pool;
    ASSERT_FAILS(tenshm_pool_start(&(struct tenshm_pool_options){0}, &pool), EINVAL, "1 to 4096");
    ASSERT_FAILS(tenshm_pool_start(&(struct tenshm_pool_options){1}, &pool), EINVAL, "`argv`");
    ASSERT_FAILS(tenshm_pool_start(&(struct tenshm_pool_options){1, TENSHM_START_FORK}, &pool),
                 EINVAL, "`function`");
    ASSERT_FAILS(tenshm_pool_supervise(NULL, &(unsigned){0}), EINVAL, "no pool started");
}
END_TEST

int main(int argc, char **argv)
{
    if (argc == 3) {
        unsigned rank = (unsigned)tenshm_pool_rank();
        REQUIRE(strcmp(argv[1], "work") == 0 || tenshm_pool_supervise(NULL, &rank) == 0);
        return run_worker(argv[2], rank);
    }
    program = argv[0];
    TCase *tests = test_case("pool");
    tcase_add_checked_fixture(tests, open_ready_pipe, NULL);
    tcase_add_loop_test(tests, each_rank_runs_once_and_reports_its_status, 0, START_METHODS);
    tcase_add_loop_test(tests, a_killed_worker_is_replaced_without_the_owner, 0, START_METHODS);
    tcase_add_test(tests, a_crash_loop_is_given_up);
    tcase_add_test(tests, the_owners_own_kills_are_no_crash_loop);
    tcase_add_test(tests, winding_down_ends_replacement);
    tcase_add_test(tests, a_failure_counts_even_if_winding_down_cancels_its_replacement);
    tcase_add_test(tests, workers_that_succeed_at_once_are_not_replaced_at_once);
    tcase_add_test(tests, a_pool_starts_while_another_thread_is_in_a_fork_handler);
    tcase_add_loop_test(tests, a_pool_never_takes_the_place_of_a_closed_stdout, 0, START_METHODS);
    tcase_add_test(tests, events_wait_for_an_owner_that_is_busy);
    tcase_add_test(tests, an_owner_that_takes_no_events_loses_only_the_oldest);
    tcase_add_loop_test(tests, workers_and_their_children_die_with_the_owner, 0, START_METHODS);
    tcase_add_test(tests, a_forked_child_does_not_hide_the_owners_death);
    tcase_add_loop_test(tests, workers_outlive_the_starting_thread_and_a_childs_close, 0,
                        START_METHODS);
    tcase_add_test(tests, close_kills_a_worker_that_ignores_sigterm);
    tcase_add_test(tests,
                   the_supervisors_death_is_reported_and_ends_the_workers_and_their_children);
    tcase_add_test(tests, a_missing_program_is_named);
    tcase_add_loop_test(tests, a_retired_worker_is_replaced_while_it_runs, 0, START_METHODS);
    tcase_add_test(tests, a_fork_server_may_be_a_copy_of_the_owner);
    tcase_add_test(tests, a_fork_server_that_fails_to_load_is_reported);
    tcase_add_test(tests, close_does_not_wait_for_a_fork_server_to_load);
    tcase_add_test(tests, bad_options_are_refused);
    return run_case(tests);
}
