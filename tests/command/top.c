/* tenshm_observe() and `tenshm top`. */
#include <fcntl.h>
#include <signal.h>

#include "tests/support/fixtures.h"
#include "tests/support/gated-server.h"
#include "tests/support/json-reports.h"

static json_t *watched(const char *name)
{
    json_t *object =
        entry_with(at(json_of(0, "tenshm top --json -n 1 -d 0.01"), "objects"), "name", name);
    ck_assert_msg(object, "top does not show %s", name);
    return object;
}

static void idle(void *gate)
{
    gate_open(gate);
    pause();
}

static size_t holders_of_only_object(int *first)
{
    TSM_AUTO_FREE struct tenshm_observation *seen = NULL;
    size_t count;
    ASSERT_OK(tenshm_observe(&seen, &count));
    ck_assert_uint_eq(count, 1);
    *first = seen->holder_count ? seen->holders[0] : 0;
    return seen->holder_count;
}

START_TEST(holders_are_each_listed_once_until_they_die)
{
    struct tenshm_dataset *first = create_number("data", 1, 0), *second;
    ASSERT_OK(tenshm_dataset_open("data", 0, &second));
    struct gate gate = gate_new();
    pid_t child = child_start(idle, &gate), holder;
    gate_wait(&gate);
    ck_assert_uint_eq(holders_of_only_object(&holder), 2);
    child_kill(child);
    ck_assert_uint_eq(holders_of_only_object(&holder), 1);
    ck_assert_int_eq(holder, getpid());
    tenshm_dataset_close(first);
}
END_TEST

START_TEST(an_open_file_is_no_hold)
{
    struct tenshm_object object;
    struct tenshm_dataset *dataset = create_number("data", 1, 0);
    struct gate gate = gate_new();
    pid_t child = child_start(idle, &gate), holder;
    gate_wait(&gate);
    tenshm_dataset_close(dataset);
    ASSERT_OK(tenshm_inspect("data", &object));
    ck_assert_int_ge(open(object.path, O_RDONLY), 0);
    ck_assert_uint_eq(holders_of_only_object(&holder), 1);
    ck_assert_int_eq(holder, child);
}
END_TEST

START_TEST(each_object_gets_its_own_holders)
{
    create_number("b", 1, 0);
    struct gate gate = gate_new();
    child_start(idle, &gate);
    gate_wait(&gate);
    create_number("a", 1, 0);
    tenshm_dataset_close(create_number("c", 1, TENSHM_KEEP));
    ck_assert_uint_eq(json_array_size(at(watched("a"), "holders")), 1);
    ck_assert_uint_eq(json_array_size(at(watched("b"), "holders")), 2);
    ck_assert_uint_eq(json_array_size(at(watched("c"), "holders")), 0);
}
END_TEST

START_TEST(channels_show_their_depths)
{
    struct tenshm_ring *ring;
    struct tenshm_queue *queue;
    struct tenshm_dict *dict;
    struct tenshm_job job;
    ASSERT_OK(tenshm_ring_create("results", NULL, &ring));
    ASSERT_OK(tenshm_queue_create("jobs", NULL, &queue));
    ASSERT_OK(tenshm_dict_create("scores", 0, &dict));
    for (int i = 0; i < 5; i++) {
        ASSERT_OK(tenshm_ring_put(ring, "m", 1, 0, 0));
        ASSERT_OK(tenshm_queue_put(queue, "j", 1, 0, 0, NULL));
        ASSERT_OK(tenshm_dict_set(dict, &i, sizeof(i), "v", 1, 0));
    }
    ASSERT_OK(tenshm_queue_take(queue, 0, &job));
    ck_assert_double_eq(number_at(watched("results"), "depth"), 5);
    ck_assert_double_eq(number_at(watched("jobs"), "depth"), 4);
    ck_assert_double_eq(number_at(watched("jobs"), "unfinished"), 5);
    ck_assert_double_eq(number_at(watched("scores"), "length"), 5);
    char *table = process_run("tenshm top -n 1 -d 0.01").out;
    ASSERT_CONTAINS(table, "depth 4, 5 unfinished, 0 jobs/s");
}
END_TEST

START_TEST(weights_show_their_version)
{
    float value = 0;
    struct tenshm_array array = vector_of("w", TENSHM_F32, 1, &value);
    struct tenshm_weights *weights;
    ASSERT_OK(tenshm_weights_create("policy", &array, 1, NULL, &weights));
    ASSERT_OK(tenshm_weights_publish(weights, &array, 1, NULL));
    ck_assert_double_eq(number_at(watched("policy"), "version"), 2);
}
END_TEST

static int echo(void *context, struct tenshm_batch *batch)
{
    (void)context;
    const struct tenshm_array *inputs;
    size_t count;
    int result = tenshm_batch_gather(batch, &inputs, &count);
    return result < 0 ? result : tenshm_batch_answer(batch, inputs, count);
}

START_TEST(rates_add_up_to_what_was_sent)
{
    struct tenshm_server *server;
    struct tenshm_client *client;
    struct tenshm_answer answer;
    ASSERT_OK(tenshm_server_create("echo", &(struct tenshm_engine){.start = echo}, NULL, &server));
    ASSERT_OK(tenshm_server_start(server));
    ASSERT_OK(tenshm_client_open("echo", 0, &client));
    struct process top = process_start("tenshm top --json -d 0.05");
    await_output(top.out, "\n", 1);
    struct tenshm_array rows = vector_of("x", TENSHM_U8, 7, "1234567");
    for (int i = 0; i < 10; i++)
        ASSERT_OK(tenshm_client_call(client, &rows, 1, 10, &answer));
    await_output(top.out, "\"rows\": 70", 1);
    process_signal(top, SIGINT);

    double total = 0;
    char *lines = process_finish(top).out;
    ASSERT_CONTAINS(lines, "\"mean_batch_rows\": 7.0");
    for (char *line; *(line = strsep(&lines, "\n"));) {
        json_t *report = json_loads(line, 0, NULL);
        total +=
            number_at(report, "objects.0.rows_per_second") * number_at(report, "interval_seconds");
    }
    ck_assert_double_eq_tol(total, 70, 1e-6);
}
END_TEST

START_TEST(server_in_trouble_shows_it)
{
    struct gated *server =
        gated_start(gated_new((struct tenshm_server_options){.max_waiting = 2}, 0));
    struct tenshm_client *client = gated_connect();
    hold_with(server, client, 1);
    struct tenshm_array row = vector_of("x", TENSHM_I32, 1, (int[]){1});
    struct tenshm_answer answer;
    ASSERT_FAILS(tenshm_client_call(client, &row, 1, 0.01, &answer), ETIMEDOUT, "in time");
    submit_number(client, 2);
    submit_number(client, 3);
    ASSERT_FAILS(tenshm_client_call(client, &row, 1, 0, &answer), EAGAIN, "max_waiting");
    const char *table = process_finish(process_start("tenshm top -d 0.05 --count 1")).out;
    ASSERT_CONTAINS(table, ", busy ");
    ASSERT_CONTAINS(table, "%, 2 waiting, oldest ");
    ASSERT_CONTAINS(table, " s, 1 timed out, 1 refused");
}
END_TEST

START_TEST(watching_keeps_nothing_alive)
{
    struct tenshm_ring *ring;
    struct tenshm_object object;
    ASSERT_OK(tenshm_ring_create("results", NULL, &ring));
    struct process top = process_start("tenshm top --json -d 0.01");
    await_output(top.out, "results", 2);
    tenshm_ring_close(ring);
    await_output(top.out, "\"objects\": []", 1);
    ASSERT_FAILS(tenshm_inspect("results", &object), ENOENT, "no object");
}
END_TEST

START_TEST(a_damaged_object_hides_no_other)
{
    struct tenshm_ring *ring;
    struct tenshm_object object;
    ASSERT_OK(tenshm_ring_create("broken", &(struct tenshm_ring_options){TENSHM_KEEP}, &ring));
    tenshm_ring_close(ring);
    ASSERT_OK(tenshm_inspect("broken", &object));
    ck_assert_int_eq(truncate(object.path, 64), 0);
    create_number("whole", 1, 0);
    ASSERT_CONTAINS(text_at(watched("broken"), "error"), "damaged");
    ck_assert_str_eq(text_at(watched("whole"), "kind"), "dataset");
}
END_TEST

START_TEST(into_a_pipe_it_reports_once)
{
    ck_assert_uint_eq(json_array_size(at(json_of(0, "tenshm top --json"), "objects")), 0);
    assert_refused("tenshm top -d 0", 2, "--interval takes 0.01 to 86400 seconds");
    assert_refused("tenshm top -d 0.01 >/dev/full", 1, "cannot write the output");
}
END_TEST

int main(void)
{
    TCase *tests = test_case("top");
    tcase_add_test(tests, holders_are_each_listed_once_until_they_die);
    tcase_add_test(tests, an_open_file_is_no_hold);
    tcase_add_test(tests, each_object_gets_its_own_holders);
    tcase_add_test(tests, channels_show_their_depths);
    tcase_add_test(tests, weights_show_their_version);
    tcase_add_test(tests, rates_add_up_to_what_was_sent);
    tcase_add_test(tests, server_in_trouble_shows_it);
    tcase_add_test(tests, watching_keeps_nothing_alive);
    tcase_add_test(tests, a_damaged_object_hides_no_other);
    tcase_add_test(tests, into_a_pipe_it_reports_once);
    return run_case(tests);
}
