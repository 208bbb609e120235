/* Hard days for several objects and processes at once. */
#include <glob.h>
#include <poll.h>
#include <time.h>

#include "tests/support/container.h"
#include "tests/support/fixtures.h"
#include "tests/support/payload.h"
#include "tools/common/nvml.h"

static struct gate ready;

static void start_many(pid_t *children, size_t count, void (*body)(void *), void *argument)
{
    ready = gate_new();
    for (size_t i = 0; i < count; i++)
        children[i] = child_start(body, argument);
    for (size_t i = 0; i < count; i++) {
        struct pollfd gate = {ready.fds[0], POLLIN};
        ck_assert_msg(poll(&gate, 1, 20000) == 1, "a child never got ready");
        gate_wait(&ready);
    }
}

#ifdef ON_GPU

static void keep_on_gpu(void *unused)
{
    (void)unused;
    struct tenshm_array number = vector_of("number", TENSHM_I32, 1, &(int){7});
    struct tenshm_dataset_options options = {TENSHM_KEEP, DEVICE};
    REQUIRE(tenshm_dataset_create("data", &number, 1, &options, &(struct tenshm_dataset *){0}) ==
            0);
}

START_TEST(a_gpu_is_found_however_the_reader_numbers_it)
{
    child_join(child_start(keep_on_gpu, NULL));
    /* The cards that this process may use, by UUID and backwards. */
    char uuids[4096] = "";
    FILE *list = popen("nvidia-smi ${CUDA_VISIBLE_DEVICES:+-i $CUDA_VISIBLE_DEVICES} "
                       "--query-gpu=uuid --format=csv,noheader | tac | paste -sd,",
                       "re");
    ck_assert(list && fscanf(list, "%4095s", uuids) == 1 && pclose(list) == 0);
    setenv("CUDA_VISIBLE_DEVICES", uuids, 1);
    ck_assert_int_eq(open_number("data"), 7);
    ASSERT_OK(tenshm_remove("data"));
}
END_TEST

static void serve_a_doubling_layer(void *unused)
{
    (void)unused;
    struct tenshm_array layer = matrix_of("weight", TENSHM_F32, 1, 1, &(float){2});
    struct tenshm_weights *weights;
    struct tenshm_engine engine;
    struct tenshm_server *server;
    REQUIRE(tenshm_weights_create("model", &layer, 1, NULL, &weights) == 0);
    REQUIRE(tenshm_dense_engine(weights, &(struct tenshm_dense_options){DEVICE}, &engine) == 0);
    REQUIRE(tenshm_server_create("model", &engine, NULL, &server) == 0);
    tenshm_server_run(server);
}

static void call_and_stay(void *unused)
{
    (void)unused;
    struct tenshm_client *client;
    struct tenshm_answer answer;
    struct tenshm_array row = matrix_of("x", TENSHM_F32, 1, 1, &(float){21});
    REQUIRE(tenshm_client_open("model", 60, &client) == 0);
    REQUIRE(tenshm_client_call(client, &row, 1, 60, &answer) == 0);
    REQUIRE(*(float *)answer.arrays->data == 42);
    REQUIRE(!has_mapped("libcu") && !has_mapped("nvidia"));
    report_and_hang(&ready);
}

static void note_use(void *wanted, const struct nvml_use *use)
{
    if (use->pid == ((struct nvml_use *)wanted)->pid)
        *(struct nvml_use *)wanted = *use;
}

static void look_up_use(void *wanted)
{
    nvml_each_use(note_use, wanted);
}

/* Asked in a child, or the workers that are forked later would inherit NVML's mappings. */
static double gpu_mebibytes(pid_t process)
{
    struct nvml_use *use = shared_memory(sizeof(*use));
    use->pid = process;
    child_join(child_start(look_up_use, use));
    return (double)use->bytes / TSM_MIB; /* 0 in containers where the driver has other pids. */
}

START_TEST(a_hundred_workers_load_no_cuda_and_take_no_gpu_memory)
{
    pid_t server = child_start(serve_a_doubling_layer, NULL), workers[100];
    start_many(workers, 1, call_and_stay, NULL);
    double few = gpu_mebibytes(server);
    start_many(workers + 1, 99, call_and_stay, NULL);
    double many = gpu_mebibytes(server);
    printf("the server's GPU memory: %.0f MiB, then %.0f\n", few, many);
    fflush(stdout);
    ck_assert_double_le(many, few + 16);
}
END_TEST

static void add_tests_of_this_place(TCase *tests)
{
    require_gpu();
    tcase_add_test(tests, a_gpu_is_found_however_the_reader_numbers_it);
    tcase_add_test(tests, a_hundred_workers_load_no_cuda_and_take_no_gpu_memory);
}

#else

static struct tenshm_queue *jobs;
static struct tenshm_client *client;

static void create_jobs(void)
{
    struct tenshm_queue_options options = {.redeliver = true};
    ASSERT_OK(tenshm_queue_create("jobs", &options, &jobs));
}

static void take_jobs(void *server)
{
    REQUIRE(!server || (tenshm_client_open(server, 0, &client) == 0 && call_echo(client, 1) == 0));
    gate_open(&ready);
    for (struct tenshm_job job;;) {
        REQUIRE(tenshm_queue_take(jobs, FOREVER, &job) == 0 && job.attempt == 1);
        REQUIRE((!server || call_echo(client, 2) == 0) && tenshm_queue_done(jobs, &job) == 0);
    }
}

static void do_jobs(unsigned count)
{
    while (count--)
        REQUIRE(tenshm_queue_put(jobs, "", 0, 0, FOREVER, NULL) == 0);
    ASSERT_OK(tenshm_queue_join(jobs, 30));
}

START_TEST(the_death_of_an_idle_worker_stalls_nothing)
{
    pid_t workers[4];
    create_jobs();
    start_many(workers, 4, take_jobs, NULL);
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
    enum { IDLERS = 64, SECONDS = 2 };
    pid_t processes[2 + IDLERS] = {start_echo_server("echo"), keeper_pid()};
    create_jobs();
    start_many(processes + 2, IDLERS, take_jobs, "echo");
    usleep(200000);
    double before = processor_seconds(processes, TSM_COUNT(processes));
    sleep(SECONDS);
    double share = (processor_seconds(processes, TSM_COUNT(processes)) - before) / SECONDS;
    printf("idle: %.2f%% of a core\n", 100 * share);
    fflush(stdout);
    ck_assert_double_lt(share, 0.05); /* Loose, for slow machines. One spinner would be 1. */
    do_jobs(1);
}
END_TEST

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
        start_many(&run, 1, start_a_run, NULL);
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
    usleep(700000); /* The server tidies twice a second. */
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
    start_many(workers, 2, take_jobs, "echo");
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

static void create_train(void *user)
{
    unsetenv("TENSHM_NAMESPACE");
    REQUIRE(!user || leave_root());
    create_number("train", (int)geteuid(), 0);
    REQUIRE(open_number("train") == (int)geteuid());
    report_and_hang(&ready);
}

START_TEST(two_users_each_have_their_own_object_of_one_name)
{
    pid_t users[2];
    ck_assert(use_private_shm(8));
    start_many(users, 1, create_train, NULL);
    start_many(users + 1, 1, create_train, "another");
    ck_assert(child_kill(users[0]) == SIGKILL && child_kill(users[1]) == SIGKILL);
}
END_TEST

enum { RECORDS = 1000000 };

static void read_all_records(void *unused)
{
    (void)unused;
    uint64_t before = private_bytes(getpid());
    struct tenshm_dataset *dataset;
    REQUIRE(tenshm_dataset_open("texts", 0, &dataset) == 0);
    const struct tenshm_array *texts = tenshm_dataset_array(dataset, "text");
    for (uint64_t i = 0, size; i < RECORDS; i++) {
        const void *text;
        REQUIRE(tenshm_array_record(texts, i, &text, &size) == 0 && size == 1 + i % 40);
        REQUIRE(*(const char *)text == (char)('a' + i % 26));
    }
    REQUIRE(private_bytes(getpid()) < before + (SANITIZED ? 8 : 1) * TSM_MIB);
}

START_TEST(reading_a_million_records_takes_no_private_memory)
{
    TSM_AUTO_FREE char *letters = calloc(RECORDS, 40);
    TSM_AUTO_FREE int64_t *offsets = calloc(RECORDS + 1, sizeof(*offsets));
    for (int64_t i = 0; i < RECORDS; i++) {
        letters[offsets[i]] = (char)('a' + i % 26);
        offsets[i + 1] = offsets[i] + 1 + i % 40;
    }
    struct tenshm_array texts = vector_of("text", TENSHM_U8, offsets[RECORDS], letters);
    texts.ragged = TENSHM_RAGGED_TEXT;
    texts.records = RECORDS;
    texts.offsets = offsets;
    ASSERT_OK(tenshm_dataset_create("texts", &texts, 1, NULL, &(struct tenshm_dataset *){0}));
    run_children(8, read_all_records, NULL);
}
END_TEST

enum { LARGEST_VALUE = 200 << 10 };

static void write_until_full(void *unused)
{
    (void)unused;
    struct tenshm_dict *dict;
    REQUIRE(tenshm_dict_open("dict", 0, &dict) == 0);
    uint64_t first = (uint64_t)getpid() << 32, key = first;
    int code;
    for (size_t size;; key++) {
        size = payload_size(key, LARGEST_VALUE);
        if ((code = tenshm_dict_set(dict, &key, sizeof(key), payload(size, key), size, 60)) < 0)
            break;
    }
    REQUIRE(code == -ENOSPC);
    static char value[LARGEST_VALUE];
    struct tenshm_entry entry;
    REQUIRE(tenshm_dict_get(dict, &key, sizeof(key), value, sizeof(value), 0, &entry) == -ENOENT);
    while (key-- > first) {
        REQUIRE(tenshm_dict_get(dict, &key, sizeof(key), value, sizeof(value), 0, &entry) == 0);
        REQUIRE(entry.size == payload_size(key, LARGEST_VALUE) &&
                payload_is(value, entry.size, key));
    }
}

START_TEST(twenty_writers_fill_shm_and_lose_nothing)
{
    ck_assert(enter_pod(64));
    ASSERT_OK(tenshm_dict_create("dict", 0, &(struct tenshm_dict *){0}));
    run_children(20, write_until_full, NULL);
}
END_TEST

static void add_tests_of_this_place(TCase *tests)
{
    tcase_add_test(tests, the_death_of_an_idle_worker_stalls_nothing);
    tcase_add_test(tests, idle_workers_and_their_server_sleep);
    tcase_add_test(tests, killed_runs_leave_nothing_and_take_nothing_else);
    tcase_add_test(tests, a_dataset_that_is_removed_is_served_until_its_last_holder_goes);
    tcase_add_test(tests, a_run_goes_on_after_its_files_are_deleted);
    tcase_add_test(tests, reading_a_million_records_takes_no_private_memory);
    if (!can_enter_pod())
        return;
    tcase_add_test(tests, twenty_writers_fill_shm_and_lose_nothing);
    if (geteuid() == 0 && can_use_private_shm())
        tcase_add_test(tests, two_users_each_have_their_own_object_of_one_name);
}

#endif

int main(void)
{
    TCase *tests = test_case("system");
    add_tests_of_this_place(tests);
    return run_case(tests);
}
