/* Clients that follow a name while its server is replaced, closed or killed. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/support/fixtures.h"
#include "tests/support/gated-server.h"

#define START(offset, ...)                                                                         \
    gated_start(gated_new((struct tenshm_server_options){__VA_ARGS__}, offset))

static int call_number(struct tenshm_client *client, int number)
{
    struct tenshm_array input = vector_of("x", TENSHM_I32, 1, &number);
    struct tenshm_call *call;
    int code = tenshm_client_submit(client, &input, 1, &call);
    return code < 0 ? code : finish_call(call);
}

START_TEST(replaced_server_answers_what_it_has_and_then_stops_by_itself)
{
    struct gated *old = START(100, 0);
    struct tenshm_client *client = gated_connect();
    struct tenshm_call *begun = hold_with(old, client, 1), *waiting = submit_number(client, 2);
    START(200, .flags = TENSHM_REPLACE);
    ck_assert_int_eq(call_number(client, 3), 203);
    old->is_held = false;
    ck_assert(finish_call(begun) == 101 && finish_call(waiting) == 102);
    child_join(old->pid);
    ck_assert_int_eq(call_number(client, 4), 204);
}
END_TEST

START_TEST(stopped_server_answers_what_it_has_and_refuses_the_rest)
{
    struct gated *server = START(100, 0);
    struct tenshm_client *client = gated_connect(), *late;
    struct tenshm_call *begun = hold_with(server, client, 1), *waiting = submit_number(client, 2);
    ck_assert(server->pid > 0 && kill(server->pid, SIGTERM) == 0);
    ASSERT_EVENTUALLY(tenshm_client_open("gated", 0, &late) == -ENOENT);
    ASSERT_FAILS(call_number(client, 3), EOWNERDEAD, "stopped serving");
    server->is_held = false;
    ck_assert(finish_call(begun) == 101 && finish_call(waiting) == 102);
    child_join(server->pid);
}
END_TEST

START_TEST(call_that_had_begun_on_a_killed_server_moves_only_as_often_as_retries_allow)
{
    struct gated *server = START(100, .retries = _i);
    struct tenshm_client *client = gated_connect();
    struct tenshm_call *begun = hold_with(server, client, 1), *waiting = submit_number(client, 2);
    child_kill(server->pid);
    server = START(200, .retries = _i);
    ck_assert_int_eq(finish_call(waiting), 202);
    server->is_held = true;
    if (_i > 0) {
        ASSERT_EVENTUALLY(!tenshm_call_done(begun) && server->is_computing);
        child_kill(server->pid);
        START(300, .retries = _i);
    }
    ck_assert_int_eq(finish_call(begun), _i == 2 ? 301 : -EOWNERDEAD);
}
END_TEST

START_TEST(caller_of_a_stateful_server_is_told_once_that_the_state_is_gone)
{
    struct gated *old = START(100, .stateful = true, .retries = 5);
    struct tenshm_client *idle = gated_connect(), *busy = gated_connect();
    struct tenshm_call *begun = hold_with(old, busy, 1), *waiting = submit_number(busy, 2);
    child_kill(old->pid);
    struct gated *fresh = START(200, .stateful = true);
    ck_assert(finish_call(begun) == -EOWNERDEAD && finish_call(waiting) == -EOWNERDEAD);
    ASSERT_FAILS(call_number(idle, 3), EOWNERDEAD, "state");
    ck_assert(call_number(idle, 4) == 204 && call_number(busy, 5) == 205 && fresh->computed == 2);
}
END_TEST

START_TEST(client_stays_with_its_interface_for_as_long_as_that_is_served)
{
    struct gated *old = START(100, .description = "a", .interface = "one");
    struct tenshm_client *client = gated_connect();
    START(200, .flags = TENSHM_REPLACE, .description = "b", .interface = "two");
    ck_assert_int_eq(call_number(client, 1), 101);
    child_stop(old->pid);
    struct tenshm_call *waiting = submit_number(client, 2);
    child_kill(old->pid);
    ASSERT_FAILS(finish_call(waiting), EOWNERDEAD, "has died");
    ASSERT_FAILS(call_number(client, 3), ESTALE, "another interface");
    ck_assert_int_eq(call_number(client, 4), 204);
    START(300, .flags = TENSHM_REPLACE, .description = "c", .interface = "two");
    ck_assert_int_eq(call_number(client, 5), 305);
    char description[TENSHM_MAX_DESCRIPTION + 1];
    ck_assert_uint_eq(tenshm_client_describe(client, description), tenshm_client_server_id(client));
    ck_assert_str_eq(description, "c");
}
END_TEST

static int call_blocking(struct tenshm_client *client, int number, double timeout)
{
    struct tenshm_array input = vector_of("x", TENSHM_I32, 1, &number);
    struct tenshm_answer answer;
    int code = tenshm_client_send(client, &input, 1, WAIT_SECONDS);
    if (code >= 0)
        code = tenshm_client_receive(client, timeout, &answer);
    return code < 0 ? code : *(int *)answer.arrays->data;
}

START_TEST(loss_of_state_is_reported_even_if_nobody_read_the_lost_call)
{
    struct gated *old = START(100, .stateful = true);
    struct tenshm_client *blocking = gated_connect(), *submitting = gated_connect();
    struct tenshm_call *unread = hold_with(old, submitting, 1);
    ck_assert_int_eq(call_blocking(blocking, 2, 0), -ETIMEDOUT);
    child_kill(old->pid);
    START(200, .stateful = true);
    ck_assert(tenshm_call_done(unread));
    tenshm_call_close(unread);
    ck_assert(call_number(submitting, 3) == -EOWNERDEAD && call_number(submitting, 4) == 204);
    ck_assert_int_eq(call_blocking(blocking, 5, WAIT_SECONDS), -EOWNERDEAD);
    ck_assert_int_eq(call_blocking(blocking, 6, WAIT_SECONDS), 206);
}
END_TEST

START_TEST(blocking_caller_fails_exactly_once_when_the_interface_changes)
{
    struct gated *old = START(100, .description = "english");
    struct tenshm_client *early = gated_connect(), *late = gated_connect();
    child_kill(old->pid);
    ck_assert_int_eq(call_blocking(early, 1, WAIT_SECONDS), -EOWNERDEAD);
    START(200, .description = "german");
    ck_assert_int_eq(call_blocking(early, 2, WAIT_SECONDS), 202);
    ASSERT_FAILS(call_blocking(late, 3, WAIT_SECONDS), EOWNERDEAD, "another interface");
    ck_assert_int_eq(call_blocking(late, 4, WAIT_SECONDS), 204);
}
END_TEST

START_TEST(unused_handle_keeps_no_other_clients_buffers_of_an_old_server)
{
    struct gated *old = START(0, 0);
    struct tenshm_object object;
    ASSERT_OK(tenshm_inspect("gated@server", &object));
    TSM_AUTO_CLOSE int fd = open(object.path, O_RDONLY | O_CLOEXEC);
    struct tenshm_client *client = gated_connect();
    TSM_AUTO_FREE int *zeros = calloc(TSM_MIB, sizeof(int));
    struct tenshm_array large = matrix_of("x", TENSHM_I32, 1, TSM_MIB, zeros);
    ASSERT_OK(tenshm_client_call(client, &large, 1, WAIT_SECONDS, &(struct tenshm_answer){0}));
    START(0, .flags = TENSHM_REPLACE);
    child_join(old->pid);
    tenshm_client_close(client);
    struct stat status;
    ck_assert(fstat(fd, &status) == 0 && status.st_blocks * 512 < 100000);
}
END_TEST

static int answer_nothing(void *context, struct tenshm_batch *batch)
{
    (void)context, (void)batch;
    return 0;
}

START_TEST(owner_can_wait_until_its_server_is_replaced)
{
    struct tenshm_server *server;
    ASSERT_OK(tenshm_server_create("gated", &(struct tenshm_engine){.start = answer_nothing}, NULL,
                                   &server));
    ASSERT_FAILS(tenshm_server_wait(server, 0.01), ETIMEDOUT, "still serving");
    START(0, .flags = TENSHM_REPLACE);
    ASSERT_OK(tenshm_server_start(server));
    ASSERT_OK(tenshm_server_wait(server, WAIT_SECONDS));
    ASSERT_OK(tenshm_server_close(server));
    ck_assert_int_eq(call_number(gated_connect(), 7), 7);
}
END_TEST

struct rollout {
    atomic_bool is_over;
    atomic_int generation, started, calls;
};

/* An answer says which server gave it, and that must be no older than the one at the sending. */
static void call_until_over(void *argument)
{
    struct rollout *rollout = argument;
    struct tenshm_client *client = gated_connect();
    rollout->started++;
    for (int number = 0; !rollout->is_over; number = (number + 3) % 999) {
        int generation = rollout->generation;
        struct tenshm_call *calls[3];
        for (int i = 0; i < 3; i++)
            calls[i] = submit_number(client, number + i);
        for (int i = 0; i < 3; i++) {
            int answer = finish_call(calls[i]);
            REQUIRE(answer >= 0 && answer % 1000 == number + i && answer / 1000 >= generation - 1);
        }
        rollout->calls += 3;
    }
    tenshm_client_close(client);
}

START_TEST(hundred_replacements_under_load_fail_no_call_and_leave_nothing)
{
    struct rollout *rollout =
        mmap(NULL, sizeof(*rollout), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct gated *server = START(0, 0);
    pid_t callers[4];
    for (int i = 0; i < 4; i++)
        callers[i] = child_start(call_until_over, rollout);
    ASSERT_EVENTUALLY(rollout->started == 4);
    int computed = 0;
    for (int generation = 1; generation <= 100; generation++) {
        struct gated *old = server;
        server = START(1000 * generation, .flags = TENSHM_REPLACE);
        rollout->generation = generation;
        child_join(old->pid);
        computed += old->computed;
    }
    rollout->is_over = true;
    for (int i = 0; i < 4; i++)
        child_join(callers[i]);
    ck_assert(server->pid > 0 && kill(server->pid, SIGTERM) == 0);
    child_join(server->pid);
    ck_assert_int_eq(computed + server->computed, rollout->calls);
    ck_assert_uint_eq(namespace_files(), 0);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("succession");
    tcase_add_test(tests, replaced_server_answers_what_it_has_and_then_stops_by_itself);
    tcase_add_test(tests, stopped_server_answers_what_it_has_and_refuses_the_rest);
    tcase_add_loop_test(
        tests, call_that_had_begun_on_a_killed_server_moves_only_as_often_as_retries_allow, 0, 3);
    tcase_add_test(tests, caller_of_a_stateful_server_is_told_once_that_the_state_is_gone);
    tcase_add_test(tests, client_stays_with_its_interface_for_as_long_as_that_is_served);
    tcase_add_test(tests, loss_of_state_is_reported_even_if_nobody_read_the_lost_call);
    tcase_add_test(tests, blocking_caller_fails_exactly_once_when_the_interface_changes);
    tcase_add_test(tests, unused_handle_keeps_no_other_clients_buffers_of_an_old_server);
    tcase_add_test(tests, owner_can_wait_until_its_server_is_replaced);
    tcase_add_test(tests, hundred_replacements_under_load_fail_no_call_and_leave_nothing);
    return run_case(tests);
}
