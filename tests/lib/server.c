/* The server and its clients, on an engine of the test's own. */
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

#include "serve/wire.h"
#include "tests/support/fixtures.h"

enum { POISON = -1, MAX_ROWS = 64 };

static struct gate ready;

/* Answers each I32 array with its double, under the same name. Fails a batch that holds POISON. */
static int run_doubler(void *unused, struct tenshm_batch *batch)
{
    (void)unused;
    const struct tenshm_array *inputs;
    size_t count;
    REQUIRE(tenshm_batch_gather(batch, &inputs, &count) == 0 && inputs->shape[0] <= MAX_ROWS);
    if (inputs->shape[0] == MAX_ROWS) /* Large requests take time, whatever the machine. */
        usleep(500);
    struct tenshm_array outputs[TENSHM_MAX_CALL_ARRAYS];
    bool bad = false;
    for (size_t i = 0; i < count; i++) {
        outputs[i] = inputs[i];
        int *values = outputs[i].data = fetch(&inputs[i]);
        for (size_t k = 0; k < tenshm_array_bytes(&inputs[i]) / sizeof(int); k++) {
            bad |= values[k] == POISON;
            values[k] = (int)((unsigned)values[k] * 2);
        }
    }
    tenshm_error_set("poisoned");
    int code = bad ? -EDOM : tenshm_batch_answer(batch, outputs, count);
    while (count > 0)
        free(outputs[--count].data);
    return code;
}

static struct tenshm_server *create_doubler(void)
{
    struct tenshm_server *server;
    struct tenshm_engine engine = {.start = run_doubler, .max_rows = MAX_ROWS};
    REQUIRE(tenshm_server_create("doubler", &engine,
                                 &(struct tenshm_server_options){.description = "twice"},
                                 &server) == 0);
    return server;
}

static void serve_doubler(void *unused)
{
    (void)unused;
    struct tenshm_server *server = create_doubler();
    gate_open(&ready);
    REQUIRE(tenshm_server_run(server) == 0);
}

static pid_t start_doubler(void)
{
    ready = gate_new();
    pid_t server = child_start(serve_doubler, NULL);
    gate_wait(&ready);
    return server;
}

static struct tenshm_client *connect_client(void)
{
    struct tenshm_client *client;
    REQUIRE(tenshm_client_open("doubler", 30, &client) == 0);
    return client;
}

static int call_number(struct tenshm_client *client, int number, double timeout)
{
    struct tenshm_array input = vector_of("x", TENSHM_I32, 1, &number);
    struct tenshm_answer answer;
    int code = tenshm_client_call(client, &input, 1, timeout, &answer);
    return code < 0 ? code : *(int *)answer.arrays[0].data;
}

static struct tenshm_server_stats stats(void)
{
    struct tenshm_server_stats read;
    REQUIRE(tenshm_server_stats("doubler", &read) == 0);
    return read;
}

static void call_with_shape(struct tenshm_client *client, uint64_t rows, uint64_t width, int first)
{
    size_t size = rows * width;
    TSM_AUTO_FREE int *values = calloc(size + rows + 1, sizeof(int));
    for (size_t i = 0; i < size + rows; i++)
        values[i] = first + (int)i;
    struct tenshm_array inputs[] = {matrix_of("x", TENSHM_I32, rows, width, values),
                                    vector_of("tag", TENSHM_I32, rows, values + size)};
    struct tenshm_answer answer;
    int code = tenshm_client_call(client, inputs, 2, 60, &answer);
    if (first == POISON && rows > 0) {
        REQUIRE(code == -EDOM && strcmp(tenshm_error(), "poisoned") == 0);
        return;
    }
    REQUIRE(code == 0 && answer.count == 2 && strcmp(answer.arrays[1].name, "tag") == 0);
    REQUIRE(answer.arrays[0].shape[0] == rows && answer.arrays[0].shape[1] == width);
    for (size_t i = 0; i < size + rows; i++)
        REQUIRE(((int *)answer.arrays[i >= size].data)[i >= size ? i - size : i] == 2 * values[i]);
}

static void call_at_random(void *seeds)
{
    uint64_t seed = atomic_fetch_add((atomic_int *)seeds, 1);
    struct tenshm_client *client = connect_client();
    for (int call = 0; call < 300; call++) {
        uint64_t rows = random_next(&seed) % (call % 20 ? 10 : 300),
                 width = 1 + random_next(&seed) % 3 * 50;
        call_with_shape(client, rows, width,
                        call % 17 ? (int)(random_next(&seed) % 1000000) : POISON);
    }
}

START_TEST(each_of_many_mixed_requests_gets_its_own_answer_or_fails_alone)
{
    start_doubler();
    run_children(12, call_at_random,
                 mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    ck_assert_uint_eq(stats().requests, 12 * 300);
    ASSERT_EVENTUALLY(stats().clients == 0);
}
END_TEST

/* Gives each batch a wrong answer first. poll_twice() then has the batch started again. */
static int start_twice(void *starts, struct tenshm_batch *batch)
{
    if (++((int *)starts)[tenshm_batch_lane(batch)] == 2) {
        int code = run_doubler(NULL, batch);
        ((int *)starts)[tenshm_batch_lane(batch)] *= code == 0;
        return code;
    }
    const struct tenshm_array *inputs;
    size_t count;
    REQUIRE(tenshm_batch_gather(batch, &inputs, &count) == 0);
    return tenshm_batch_answer(batch, inputs, count);
}

static int poll_twice(void *starts, struct tenshm_batch *batch)
{
    int *count = (int *)starts + tenshm_batch_lane(batch);
    if (*count == 1)
        return TENSHM_BATCH_AGAIN;
    *count = 0;
    return 1;
}

START_TEST(batch_that_an_engine_takes_back_is_started_again)
{
    int starts[3] = {0};
    struct tenshm_engine engine = {.start = start_twice,
                                   .poll = poll_twice,
                                   .context = starts,
                                   .depth = TSM_COUNT(starts),
                                   .max_rows = MAX_ROWS};
    struct tenshm_server *server;
    ASSERT_OK(tenshm_server_create("doubler", &engine, NULL, &server));
    ASSERT_OK(tenshm_server_start(server));
    run_children(6, call_at_random,
                 mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    ck_assert_uint_eq(stats().requests, 6 * 300);
    ASSERT_OK(tenshm_server_close(server));
}
END_TEST

START_TEST(requests_that_wait_together_make_one_batch)
{
    pid_t server = start_doubler();
    struct tenshm_client *clients[10];
    for (int i = 0; i < 10; i++)
        ck_assert_int_eq(call_number(clients[i] = connect_client(), 1, 30), 2);
    child_stop(server);
    for (int i = 0; i < 10; i++) {
        struct tenshm_array input = vector_of("x", TENSHM_I32, 1, &i);
        ASSERT_OK(tenshm_client_send(clients[i], &input, 1, 0));
    }
    child_resume(server);
    struct tenshm_answer answer;
    for (int i = 0; i < 10; i++) {
        ASSERT_OK(tenshm_client_receive(clients[i], 30, &answer));
        ck_assert_int_eq(*(int *)answer.arrays[0].data, 2 * i);
    }
    ck_assert_uint_eq(stats().batches, 11);
    ck_assert_str_eq(tenshm_client_description(clients[0]), "twice");
    ASSERT_FAILS(tenshm_client_receive(clients[0], 0, &answer), EINVAL, "no request");
}
END_TEST

START_TEST(buffers_follow_the_size_of_requests_and_go_with_the_client)
{
    start_doubler();
    uint64_t empty = namespace_bytes();
    struct tenshm_client *client = connect_client();
    call_with_shape(client, 5000, 1000, 0);
    for (int call = 0; call < 100; call++)
        call_with_shape(client, 1, 1, call);
    ck_assert_uint_lt(namespace_bytes(), empty + TSM_MIB);
    tenshm_client_close(client);
    ASSERT_EVENTUALLY(namespace_bytes() == empty);
}
END_TEST

START_TEST(request_too_large_for_shm_fails_and_the_client_goes_on)
{
    ck_assert(use_private_shm(8));
    start_doubler();
    struct tenshm_client *client = connect_client();
    TSM_AUTO_FREE int *zeros = calloc(4 << 20, sizeof(int));
    struct tenshm_answer answer;
    /* The first request does not fit. The second does, but its answer does not. */
    for (uint64_t width = 4 << 10; width >= 1 << 10; width /= 4) {
        struct tenshm_array input = matrix_of("x", TENSHM_I32, 1 << 10, width, zeros);
        ASSERT_FAILS(tenshm_client_call(client, &input, 1, 30, &answer), ENOSPC, "--shm-size");
    }
    ck_assert_int_eq(call_number(client, 4, 30), 8);
}
END_TEST

START_TEST(malformed_requests_are_refused_before_they_are_sent)
{
    start_doubler();
    struct tenshm_client *client = connect_client();
    struct tenshm_array inputs[] = {vector_of("a", TENSHM_I32, 1, (int[]){1}),
                                    vector_of("b", TENSHM_I32, 2, (int[]){1, 2})};
    ASSERT_FAILS(tenshm_client_send(client, inputs, 2, 0), EINVAL, "'b' has 2 rows");
    ASSERT_FAILS(tenshm_client_send(client, inputs, 0, 0), EINVAL, "1 to 32 arrays");
    inputs[0].ndim = 0;
    ASSERT_FAILS(tenshm_client_send(client, inputs, 1, 0), EINVAL, "0 axes");
}
END_TEST

START_TEST(range_is_read_in_place_and_the_dataset_is_let_go)
{
    start_doubler();
    struct tenshm_client *client = connect_client();
    struct tenshm_array array = vector_of("x", TENSHM_I32, 4, (int[]){1, 2, 3, 4});
    struct tenshm_dataset *dataset;
    struct tenshm_answer answer;
    ASSERT_OK(tenshm_dataset_create("data", &array, 1, NULL, &dataset));
    ASSERT_OK(tenshm_client_send_range(client, dataset, (const char *[]){"x"}, 1, 2, 2, 30));
    ASSERT_OK(tenshm_client_receive(client, 30, &answer));
    ck_assert_int_eq(memcmp(answer.arrays[0].data, (int[]){6, 8}, 2 * sizeof(int)), 0);
    ASSERT_OK(tenshm_client_send_range(client, dataset, (const char *[]){"x"}, 1, 2, 3, 30));
    ASSERT_FAILS(tenshm_client_receive(client, 30, &answer), ERANGE, "past the 4 of 'x'");
    ASSERT_OK(tenshm_client_send_range(client, dataset, (const char *[]){"y"}, 1, 0, 1, 30));
    ASSERT_FAILS(tenshm_client_receive(client, 30, &answer), EINVAL, "no array 'y'");
    tenshm_dataset_close(dataset);
    ck_assert_uint_eq(namespace_files(), 1);

    struct tenshm_dataset *replaced = create_number("data", 1, 0);
    create_number("data", 2, TENSHM_REPLACE);
    ASSERT_OK(tenshm_client_send_range(client, replaced, (const char *[]){"number"}, 1, 0, 1, 30));
    ASSERT_FAILS(tenshm_client_receive(client, 30, &answer), ESTALE, "replaced");
}
END_TEST

START_TEST(huge_request_holds_nobody_up_and_ends_with_its_client)
{
    start_doubler();
    struct tenshm_client *large = connect_client(), *small = connect_client();
    struct tenshm_array array = vector_of("x", TENSHM_I32, 1 << 22, NULL);
    struct tenshm_dataset *dataset;
    ASSERT_OK(tenshm_dataset_create("data", &array, 1, NULL, &dataset));
    ck_assert_int_eq(call_number(small, 1, 30), 2);
    ASSERT_OK(tenshm_client_send_range(large, dataset, (const char *[]){"x"}, 1, 0, 1 << 22, 30));
    ck_assert_int_eq(call_number(small, 2, 30), 4);
    tenshm_client_close(large);
    ASSERT_EVENTUALLY(stats().clients == 1);
    ck_assert_uint_eq(stats().rows, 2);
}
END_TEST

START_TEST(stopped_server_times_out_and_its_late_answer_is_dropped)
{
    pid_t server = start_doubler();
    struct tenshm_client *client = connect_client();
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    child_stop(server);
    char pid[32];
    snprintf(pid, sizeof(pid), "(pid %d) is alive", server);
    ASSERT_FAILS(call_number(client, 2, 0.05), ETIMEDOUT, pid);
    child_resume(server);
    ck_assert_int_eq(call_number(client, 3, 30), 6);
}
END_TEST

START_TEST(signal_interrupts_a_call_and_the_answer_can_still_be_had)
{
    pid_t server = start_doubler();
    struct tenshm_client *client = connect_client();
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    child_stop(server);
    interrupt_repeatedly();
    ASSERT_FAILS(call_number(client, 2, TENSHM_FOREVER), EINTR, "interrupted");
    child_resume(server);
    struct tenshm_answer answer = {0};
    ASSERT_EVENTUALLY(tenshm_client_receive(client, 30, &answer) == 0);
    ck_assert_int_eq(*(int *)answer.arrays[0].data, 4);
}
END_TEST

static void do_nothing(int number)
{
    (void)number;
}

START_TEST(one_signal_ends_a_call_that_is_still_yielding)
{
    pid_t server = start_doubler();
    struct tenshm_client *client = connect_client();
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    child_stop(server);
    struct tenshm_object object;
    ASSERT_OK(tenshm_inspect("doubler@server", &object));
    TSM_AUTO_CLOSE int fd = open(object.path, O_RDWR | O_CLOEXEC);
    uint32_t spin_ns = TSM_SECOND;
    ck_assert(pwrite(fd, &spin_ns, sizeof(spin_ns), offsetof(struct tsm_server_shared, spin_ns)) >
              0);

    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL);
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    ASSERT_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    ASSERT_OK(
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = TSM_SECOND / 2}, NULL));
    ASSERT_FAILS(call_number(client, 2, 5), EINTR, "interrupted");
}
END_TEST

START_TEST(killed_server_is_an_error_and_clients_find_the_next)
{
    pid_t server = start_doubler();
    struct tenshm_client *client = connect_client(), *late;
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    child_kill(server);
    ASSERT_FAILS(call_number(client, 2, TENSHM_FOREVER), EOWNERDEAD, "has died");
    ASSERT_FAILS(tenshm_client_open("doubler", 0, &late), ENOENT, "has died");
    ASSERT_FAILS(call_number(client, 2, TENSHM_FOREVER), EOWNERDEAD, "no new server");
    start_doubler();
    ck_assert_int_eq(call_number(client, 3, 30), 6);
}
END_TEST

static void serve_beside_a_forked_child(void *unused)
{
    struct tenshm_server *server = create_doubler();
    if (fork() == 0) {
        char byte;
        close(ready.fds[1]);
        _exit((int)read(ready.fds[0], &byte, 1)); /* This blocks until the test ends. */
    }
    tenshm_server_run(server);
    (void)unused;
}

START_TEST(servers_forked_child_does_not_hide_its_death)
{
    ready = gate_new();
    pid_t server = child_start(serve_beside_a_forked_child, NULL);
    struct tenshm_client *client = connect_client();
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    child_kill(server);
    ASSERT_FAILS(call_number(client, 2, TENSHM_FOREVER), EOWNERDEAD, "has died");
    start_doubler();
}
END_TEST

static void call_on_inherited_client(void *client)
{
    for (int i = 0; i < 200; i++)
        REQUIRE(call_number(client, getpid() + i, 30) == 2 * (getpid() + i));
    tenshm_client_close(client);
}

START_TEST(forked_children_call_through_one_inherited_client)
{
    struct tenshm_server *server = create_doubler();
    ASSERT_OK(tenshm_server_start(server));
    struct tenshm_client *client = connect_client();
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    run_children(4, call_on_inherited_client, client);
    ck_assert_int_eq(call_number(client, 2, 30), 4);

    struct tenshm_server *second;
    ASSERT_FAILS(tenshm_server_create("doubler", &(struct tenshm_engine){.start = run_doubler},
                                      NULL, &second),
                 EEXIST, "already exists");
    ASSERT_OK(tenshm_server_close(server));
    ck_assert_uint_eq(namespace_files(), 0);
    ASSERT_FAILS(call_number(client, 3, TENSHM_FOREVER), EOWNERDEAD, "stopped serving");
}
END_TEST

static void call_until_killed(void *unused)
{
    (void)unused;
    struct tenshm_client *client = connect_client();
    gate_open(&ready);
    for (int call = 0;; call++)
        call_with_shape(client, call % 200, 100, call);
}

START_TEST(killed_clients_harm_nobody_and_leave_nothing)
{
    start_doubler();
    struct tenshm_client *client = connect_client();
    ck_assert_int_eq(call_number(client, 1, 30), 2);
    uint64_t before = namespace_bytes(), seed = 1;
    for (int round = 0; round < 50; round++) {
        pid_t victim = child_start(call_until_killed, NULL);
        gate_wait(&ready);
        /* Kill the client at a random point in its calls. */
        usleep(random_next(&seed) % 2000);
        child_kill(victim);
        ck_assert_int_eq(call_number(client, round, 30), 2 * round);
    }
    /* The slots themselves stay, at 128 bytes each. */
    ASSERT_EVENTUALLY(namespace_bytes() <= before + 2 * tsm_page_size() && stats().clients == 1);
}
END_TEST

static void scribble(void *bytes, size_t size, uint64_t *seed)
{
    /* Most of the numbers are small, so that they get past the first checks. */
    for (uint32_t *word = bytes; word < (uint32_t *)bytes + size / 4; word++)
        if (random_next(seed) % 8 == 0)
            *word = (uint32_t)(random_next(seed) % 16 ? random_next(seed) % 8 : random_next(seed));
}

START_TEST(client_that_scribbles_on_its_slot_and_buffer_cannot_harm_the_server)
{
    ck_assert(use_private_shm(64));
    start_doubler();
    struct tenshm_client *faulty = connect_client(), *healthy = connect_client();
    ck_assert_int_eq(call_number(faulty, 1, 30), 2);
    struct tenshm_object object;
    ASSERT_OK(tenshm_inspect("doubler@server", &object));
    TSM_AUTO_CLOSE int fd = open(object.path, O_RDWR | O_CLOEXEC);
    struct tsm_server_shared *shared =
        mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct tsm_client_slot *slot = &shared->slots[0];

    struct tsm_region_bounds own = tsm_request_bounds(slot);
    uint64_t seed = 1;
    for (int round = 0; round < 3000; round++) {
        struct tsm_array_spec spec = {"x", TENSHM_I32, 2, {3}};
        scribble(&spec, sizeof(spec), &seed);
        REQUIRE(pwrite(fd, &spec, sizeof(spec), (off_t)own.offset) == sizeof(spec));
        /* These are the kind, the number of inputs, and two parts of the number of rows. */
        uint32_t words[4] = {1 + random_next(&seed) % 3, 1, 2, 0};
        scribble(words, sizeof(words), &seed);
        slot->kind = words[0];
        slot->input_count = words[1];
        slot->rows = words[2] % 100000 | (uint64_t)words[3] << 41;
        bool lies_about_region = random_next(&seed) % 8 == 0;
        slot->request_offset = lies_about_region ? random_next(&seed) >> round % 32 : own.offset;
        slot->home = (uint32_t)random_next(&seed);
        slot->sent_at = (int64_t)random_next(&seed);
        slot->state = (uint32_t)(round + 2) * TSM_SERIAL_STEP + TSM_REQUEST_WAITING;
        shared->pending[0] |= 1;
        REQUIRE(call_number(healthy, round, 30) == 2 * round);
    }
    ck_assert_uint_gt(stats().failures, 100);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("server");
    tcase_add_test(tests, each_of_many_mixed_requests_gets_its_own_answer_or_fails_alone);
    tcase_add_test(tests, batch_that_an_engine_takes_back_is_started_again);
    tcase_add_test(tests, requests_that_wait_together_make_one_batch);
    tcase_add_test(tests, buffers_follow_the_size_of_requests_and_go_with_the_client);
    tcase_add_test(tests, malformed_requests_are_refused_before_they_are_sent);
    tcase_add_test(tests, range_is_read_in_place_and_the_dataset_is_let_go);
    tcase_add_test(tests, huge_request_holds_nobody_up_and_ends_with_its_client);
    tcase_add_test(tests, stopped_server_times_out_and_its_late_answer_is_dropped);
    tcase_add_test(tests, signal_interrupts_a_call_and_the_answer_can_still_be_had);
    tcase_add_test(tests, one_signal_ends_a_call_that_is_still_yielding);
    tcase_add_test(tests, killed_server_is_an_error_and_clients_find_the_next);
    tcase_add_test(tests, servers_forked_child_does_not_hide_its_death);
    tcase_add_test(tests, forked_children_call_through_one_inherited_client);
    tcase_add_test(tests, killed_clients_harm_nobody_and_leave_nothing);
    if (can_use_private_shm()) {
        tcase_add_test(tests, request_too_large_for_shm_fails_and_the_client_goes_on);
        tcase_add_test(tests, client_that_scribbles_on_its_slot_and_buffer_cannot_harm_the_server);
    }
    return run_case(tests);
}
