/* Killed runs and removed objects leave nothing behind, and take nothing that is still in use. */
#include "tests/support/job-workers.h"
#include "tests/support/payload.h"

static void start_a_run(void *unused)
{
    (void)unused;
    struct tenshm_array number = vector_of("number", TENSHM_I32, 1, &(int){1});
    create_number("data", 1, 0);
    REQUIRE(tenshm_weights_create("weights", &number, 1, NULL, &(struct tenshm_weights *){0}) == 0);
    REQUIRE(tenshm_ring_create(NULL, NULL, &(struct tenshm_ring *){0}) == 0);
    REQUIRE(tenshm_queue_create("jobs", NULL, &jobs) == 0);
    REQUIRE(tenshm_dict_create(NULL, 0, &(struct tenshm_dict *){0}) == 0);
    REQUIRE(tenshm_server_create("echo", &echo_engine, NULL, &(struct tenshm_server *){0}) == 0);
    report_and_hang(&ready);
}

START_TEST(killed_runs_leave_nothing_and_take_nothing_else)
{
    pid_t run;
    tenshm_dataset_close(create_number("kept", 7, TENSHM_KEEP));
    create_number("live", 8, 0);
    uint64_t before = namespace_bytes();
    for (int round = 0; round < 50; round++) {
        start_ready_children(&run, 1, &ready, start_a_run, NULL);
        if (round % 10 == 0)
            kill_keeper();
        child_kill(run);
    }
    ASSERT_EVENTUALLY(namespace_files() == 2 && namespace_bytes() == before);
    ck_assert(open_number("kept") == 7 && open_number("live") == 8);
}
END_TEST

static void send_number(const struct tenshm_dataset *dataset)
{
    ASSERT_OK(tenshm_client_send_range(client, dataset, (const char *[]){"number"}, 1, 0, 1, 30));
}

static int receive_number(void)
{
    struct tenshm_answer answer;
    int code = tenshm_client_receive(client, 30, &answer);
    return code < 0 ? code : *(int *)answer.arrays->data;
}

static bool maps_deleted_file(pid_t process, const char *name)
{
    char text[96];
    snprintf(text, sizeof(text), ".%s (deleted)", name);
    return process_has_mapped(process, text);
}

/* Wait until the server has looked for dead datasets, by giving it one to find. */
static void await_dataset_cleanup(pid_t server)
{
    struct tenshm_dataset *marker = create_number("marker", 1, 0);
    send_number(marker);
    ck_assert_int_eq(receive_number(), 1);
    ck_assert(process_has_mapped(server, ".marker"));
    tenshm_dataset_close(marker);
    ASSERT_EVENTUALLY(!process_has_mapped(server, ".marker"));
}

START_TEST(a_dataset_that_is_removed_is_served_until_its_last_holder_goes)
{
    pid_t server = start_echo_server("echo");
    ASSERT_OK(tenshm_client_open("echo", 0, &client));
    struct tenshm_dataset *dataset = create_number("data", 7, TENSHM_KEEP);
    send_number(dataset);
    ck_assert_int_eq(receive_number(), 7);
    child_stop(server);
    send_number(dataset);
    ASSERT_OK(tenshm_remove("data"));
    child_resume(server);
    ck_assert_int_eq(receive_number(), 7);
    await_dataset_cleanup(server);
    send_number(dataset);
    ck_assert_int_eq(receive_number(), 7);
    ck_assert(maps_deleted_file(server, "data"));
    tenshm_dataset_close(dataset);
    ASSERT_EVENTUALLY(!maps_deleted_file(server, "data"));
    ASSERT_OK(call_echo(client, 1));
}
END_TEST

/* As systemd's RemoveIPC does at logout, but to this test's files alone. */
static void delete_all_files(void)
{
    char pattern[128];
    glob_t found = {0};
    snprintf(pattern, sizeof(pattern), "/dev/shm/tenshm*.%s{,.*}", getenv("TENSHM_NAMESPACE"));
    ck_assert_int_eq(glob(pattern, GLOB_BRACE, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
}

START_TEST(a_run_goes_on_after_its_files_are_deleted)
{
    pid_t server = start_echo_server("echo"), workers[2];
    struct tenshm_weights *writer, *reader;
    int value = 1;
    struct tenshm_array number = vector_of("number", TENSHM_I32, 1, &value);
    create_jobs();
    start_ready_children(workers, 2, &ready, take_jobs, "echo");
    ASSERT_OK(tenshm_weights_create("weights", &number, 1, NULL, &writer));
    ASSERT_OK(tenshm_weights_open("weights", 0, &reader));
    delete_all_files();

    do_jobs(10000);
    for (value = 2; value < 5; value++) {
        ASSERT_OK(tenshm_weights_publish(writer, &number, 1, NULL));
        ASSERT_OK(tenshm_collect(NULL, NULL));
        ASSERT_OK(tenshm_weights_refresh(reader));
        ck_assert_int_eq(number_in(tenshm_weights_describe(reader)), value);
    }
    ASSERT_FAILS(tenshm_queue_open("jobs", 0, &jobs), ENOENT, "RemoveIPC");
    tenshm_weights_close(writer);
    tenshm_weights_close(reader);
    ck_assert(child_kill(server) == SIGKILL && child_kill(workers[0]) == SIGKILL);
    ASSERT_EVENTUALLY(namespace_files() == 0 && keeper_pid() == 0);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("leftovers");
    tcase_add_test(tests, killed_runs_leave_nothing_and_take_nothing_else);
    tcase_add_test(tests, a_dataset_that_is_removed_is_served_until_its_last_holder_goes);
    tcase_add_test(tests, a_run_goes_on_after_its_files_are_deleted);
    return run_case(tests);
}
