#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include "channel/ring/ring.h" /* Only for the consumer's spin_ns. */
#include "tests/support/ring.h"

START_TEST(messages_of_any_size_arrive_whole)
{
    static const size_t sizes[] = {0,     1,     7,     16,    33,    64,      65,      4096,
                                   65487, 65488, 65489, 65520, 65521, 1 << 20, 70 << 20};
    CREATE(0);
    char *buffer = malloc(70 << 20);
    for (size_t i = 0; i < TSM_COUNT(sizes); i++) {
        put(sizes[i], UINT64_MAX - i);
        ASSERT_OK(tenshm_ring_get(ring, buffer, sizes[i], 0, &message));
        ck_assert(message.data == buffer && message.size == sizes[i]);
        ck_assert(message.tag == UINT64_MAX - i && payload_is(buffer, sizes[i], message.tag));
    }
    ASSERT_FAILS(tenshm_ring_put(ring, "", SIZE_MAX, 0, 0), ENOSPC, "over 4 TiB");
    ASSERT_FAILS(tenshm_ring_put(ring, "", (size_t)1 << 41, 0, 0), ENOSPC, "needs");
    ASSERT_EMPTY();
}
END_TEST

START_TEST(create_and_open_check_their_input)
{
    struct tenshm_queue *queue;
    ASSERT_FAILS(tenshm_ring_create("ring", &(struct tenshm_ring_options){.lane_bytes = 9}, &ring),
                 EINVAL, "4 KiB to 1 GiB");
    ASSERT_FAILS(tenshm_ring_open("ring", 0, &ring), ENOENT, "no ring 'ring'");
    CREATE(0);
    ASSERT_FAILS(tenshm_queue_open("ring", 0, &queue), EPROTO, "not queue");
    struct tenshm_ring *other;
    ASSERT_OK(tenshm_ring_open("ring", 0, &other));
    ck_assert_str_eq(tenshm_ring_name(other), "ring");
    ck_assert_uint_eq(tenshm_ring_id(other), tenshm_ring_id(ring));
    put(1 << 20, 1);
    tenshm_ring_close(other);
    tenshm_ring_close(ring);
    ck_assert_uint_eq(namespace_files(), 0);
}
END_TEST

START_TEST(putv_joins_its_pieces)
{
    CREATE(0);
    struct tenshm_bytes pieces[] = {{"ab", 2}, {NULL, 0}, {"cde", 4}};
    ASSERT_OK(tenshm_ring_putv(ring, pieces, 3, 0, 0));
    ASSERT_OK(tenshm_ring_peek(ring, 0, &message));
    ck_assert_str_eq(message.data, "abcde");
}
END_TEST

START_TEST(a_message_too_large_for_the_buffer_stays)
{
    CREATE(0);
    put(100, 7);
    char buffer[99];
    ASSERT_FAILS(tenshm_ring_get(ring, buffer, sizeof(buffer), 0, &message), EMSGSIZE, "needs 100");
    ck_assert_uint_eq(message.size, 100);
    ck_assert_uint_eq(take(), 7);
}
END_TEST

START_TEST(only_what_is_committed_is_sent)
{
    size_t size = _i ? 1 << 20 : 1000;
    void *room;
    CREATE(0);
    ASSERT_FAILS(tenshm_ring_commit(ring, 0, 0), EINVAL, "has not reserved");
    ASSERT_OK(tenshm_ring_reserve(ring, size, 0, &room));
    ASSERT_EMPTY();
    ASSERT_OK(tenshm_ring_reserve(ring, size, 0, &room));
    payload_fill(room, 10, 5);
    ASSERT_FAILS(tenshm_ring_commit(ring, size + 1, 5), EINVAL, "has not reserved");
    ASSERT_OK(tenshm_ring_commit(ring, 10, 5));
    ASSERT_FAILS(tenshm_ring_commit(ring, 10, 5), EINVAL, "has not reserved");
    ck_assert(take() == 5 && message.size == 10);
    ASSERT_EMPTY();
}
END_TEST

START_TEST(a_batch_stops_at_a_full_lane_and_is_released_in_part)
{
    CREATE(.lane_bytes = 4096);
    struct tenshm_message batch[300] = {{0}};
    for (size_t i = 0; i < TSM_COUNT(batch); i++)
        batch[i].tag = i;
    size_t count;
    ASSERT_FAILS(tenshm_ring_put_batch(ring, batch, 300, 0.02, &count), ETIMEDOUT, "full");
    ck_assert_uint_eq(count, 256);
    ASSERT_OK(tenshm_ring_peek_batch(ring, batch, 10, 0, &count));
    ck_assert(count == 10 && batch[9].tag == 9);
    ASSERT_FAILS(tenshm_ring_release(ring, 11), EINVAL, "has not peeked");
    ASSERT_OK(tenshm_ring_release(ring, 4));
    ASSERT_FAILS(tenshm_ring_release(ring, 1), EINVAL, "has not peeked");
    ck_assert_uint_eq(take(), 4);
}
END_TEST

static void overfill(void *unused)
{
    (void)unused;
    uint64_t count = fill(100);
    gate_open(&gate);
    put(100, count);
}

START_TEST(one_release_lets_a_waiting_producer_go_on)
{
    CREATE(.lane_bytes = 4096);
    pid_t producer = child_start_ready(&gate, overfill, NULL);
    ASSERT_EVENTUALLY(is_asleep(producer));
    ck_assert_uint_eq(take(), 0);
    child_join(producer);
}
END_TEST

START_TEST(a_signal_ends_a_wait)
{
    CREATE(0);
    interrupt_often();
    ASSERT_FAILS(tenshm_ring_peek(ring, FOREVER, &message), EINTR, "signal");
    fill(100);
    ASSERT_FAILS(try_put(100, 0, FOREVER), EINTR, "signal");
}
END_TEST

/* After a large message, the consumer stays awake for 2 ms. */
START_TEST(a_signal_ends_a_wait_that_is_not_yet_asleep)
{
    CREATE(0);
    signal(SIGALRM, ignore_signal);
    int code = -ETIMEDOUT;
    /* On a busy machine, the signal may come before the call does. */
    for (int tries = 0; tries < 20 && code == -ETIMEDOUT; tries++) {
        put(4 << 20, 1);
        take();
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 500}}, NULL);
        code = tenshm_ring_peek(ring, 0.05, &message);
    }
    ck_assert_int_eq(code, -EINTR);
    sigset_t blocked;
    ck_assert(sigprocmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, SIGALRM));
}
END_TEST

static void fill_and_close(void *unused)
{
    (void)unused;
    REQUIRE(fill(0) > 10000);
    tenshm_ring_close(ring);
}

START_TEST(a_busy_producer_does_not_crowd_out_a_quiet_one)
{
    CREATE(0);
    child_join(child_start(fill_and_close, NULL));
    take();
    child_join(child_start(put_one_and_close, (void *)UINT32_MAX));
    unsigned before = 0;
    while (take() != UINT32_MAX)
        before++;
    ck_assert_uint_le(before, 256);
}
END_TEST

enum { THREADS = 1100, EACH = 20 };
static pthread_barrier_t barrier;

static void *put_several(void *number)
{
    for (uint64_t i = 0; i < EACH; i++) {
        put(40, (uintptr_t)number * EACH + i);
        if (i == 0)
            pthread_barrier_wait(&barrier);
    }
    return NULL;
}

START_TEST(over_a_thousand_threads_produce_at_once_each_in_order)
{
    CREATE(0);
    static pthread_t threads[THREADS];
    static uint64_t next[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (uintptr_t i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, put_several, (void *)i) == 0);
    for (int i = 0; i < THREADS * EACH; i++) {
        uint64_t tag = take();
        REQUIRE(tag % EACH == next[tag / EACH]++);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    ck_assert_uint_lt(namespace_bytes(), THREADS * 20 * KIB);
}
END_TEST

static void *take_until_the_end(void *sum)
{
    struct tenshm_message mine;
    while (tenshm_ring_get(ring, NULL, 0, FOREVER, &mine) == 0)
        *(uint64_t *)sum += mine.tag;
    return NULL;
}

START_TEST(a_handles_threads_share_the_messages)
{
    CREATE(0);
    pthread_t threads[3];
    uint64_t sums[3] = {0}, count = 300000;
    for (int i = 0; i < 3; i++)
        REQUIRE(pthread_create(&threads[i], NULL, take_until_the_end, &sums[i]) == 0);
    for (uint64_t i = 1; i <= count; i++)
        put(0, i);
    tenshm_ring_shutdown(ring);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    ck_assert_uint_eq(sums[0] + sums[1] + sums[2], count * (count + 1) / 2);
}
END_TEST

static void put_many(void *size)
{
    for (uint64_t i = 0; i < 3 + 400000 / (uintptr_t)size; i++)
        put((uintptr_t)size, i);
    report_and_hang(&gate);
}

START_TEST(a_hundred_producers_fit_in_64_mib)
{
    size_t size = _i ? 1 << 20 : 4096;
    bool is_limited = use_private_shm(64);
    CREATE(0);
    for (int i = 0; i < 100; i++)
        child_start(put_many, (void *)size);
    for (uint64_t i = 0; i < 100 * (3 + 400000 / size); i++)
        take();
    if (is_limited || size == 4096)
        ck_assert_uint_le(namespace_bytes(), 64 << 20);
}
END_TEST

START_TEST(an_idle_ring_gives_back_the_memory_of_large_messages)
{
    CREATE(0);
    put(20 << 20, 1);
    take();
    ASSERT_EVENTUALLY(tenshm_ring_peek(ring, 0, &message) < 0 && namespace_bytes() < 1 << 20);
}
END_TEST

START_TEST(a_shutdown_ends_the_stream_after_its_messages)
{
    CREATE(0);
    put(1, 1);
    void *room;
    ASSERT_OK(tenshm_ring_reserve(ring, 1, 0, &room));
    tenshm_ring_shutdown(ring);
    ASSERT_FAILS(tenshm_ring_commit(ring, 1, 2), EPIPE, "has ended");
    ASSERT_FAILS(try_put(1, 2, 0), EPIPE, "has ended");
    ck_assert_uint_eq(take(), 1);
    ASSERT_FAILS(tenshm_ring_peek(ring, FOREVER, &message), EPIPE, "has ended");
}
END_TEST

START_TEST(the_stream_ends_when_the_expected_producers_finish)
{
    CREATE(.producers = 2);
    child_join(child_start(put_one_and_close, (void *)1));
    take();
    ASSERT_EMPTY();
    child_join(child_start(put_one_and_close, (void *)2));
    take();
    ASSERT_FAILS(tenshm_ring_peek(ring, FOREVER, &message), EPIPE, "has ended");
}
END_TEST

START_TEST(short_lived_producers_share_lanes)
{
    CREATE(0);
    for (int i = 0; i < 2000; i++) {
        struct tenshm_ring *short_lived;
        REQUIRE(tenshm_ring_open("ring", 0, &short_lived) == 0 &&
                tenshm_ring_put(short_lived, "", 1, 0, 0) == 0);
        tenshm_ring_close(short_lived);
    }
    ck_assert_uint_lt(namespace_bytes(), 300 * KIB);
}
END_TEST

START_TEST(a_ring_goes_on_in_the_pages_it_has_when_shm_is_full)
{
    ck_assert(use_private_shm(2));
    CREATE(0);
    put(1000, 0);
    int filler = shm_open("/filler", O_CREAT | O_RDWR, 0600);
    while (write(filler, payload(4096, 0), 4096) > 0)
        continue;
    for (uint64_t i = 0; i < 300; i++) {
        REQUIRE(take() == i);
        put(i % 2 ? 1000 : 16 * (i % 50), i + 1);
    }
}
END_TEST

START_TEST(a_file_that_was_cut_short_is_refused)
{
    CREATE(0);
    put(100, 1);
    struct tenshm_object object;
    struct stat status;
    ck_assert(tenshm_inspect("ring", &object) == 0 && stat(object.path, &status) == 0);
    ck_assert_int_eq(truncate(object.path, status.st_size - 4096), 0);
    ASSERT_OK(tenshm_ring_open("ring", 0, &ring));
    ASSERT_FAILS(tenshm_ring_peek(ring, 0, &message), EPROTO, "damaged");
    ck_assert_int_eq(truncate(object.path, 4096), 0);
    ASSERT_FAILS(tenshm_ring_open("ring", 0, &ring), EPROTO, "damaged");
}
END_TEST

START_TEST(a_watcher_takes_nothing_and_counts_what_it_missed)
{
    CREATE(.lane_bytes = 4096);
    uint64_t skipped;
    put(10, 0);
    put(1 << 20, 1);
    for (uint64_t i = 0; i < 2; i++) {
        ASSERT_OK(tenshm_ring_watch(ring, 0, &message, &skipped));
        ck_assert(message.tag == i && !skipped && payload_is(message.data, message.size, i));
    }
    ck_assert_uint_eq(take(), 0);
    ck_assert_uint_eq(take(), 1);
    for (uint64_t i = 2; i < 1002; i++) {
        put(10, i);
        take();
    }
    put(10, 1002);
    ASSERT_OK(tenshm_ring_watch(ring, 0, &message, &skipped));
    ck_assert(message.tag == 1002 && skipped == 1000);
    ASSERT_FAILS(tenshm_ring_watch(ring, FOREVER, &message, &skipped), ENOENT, "nobody else");
}
END_TEST

enum { RACED = 100000 };

static void put_and_take_all_sizes(void *unused)
{
    (void)unused;
    for (uint64_t i = 0; i < RACED; i++) {
        put(payload_size(i, 100 * KIB), i);
        take();
    }
    tenshm_ring_shutdown(ring);
}

START_TEST(a_watcher_that_is_outrun_never_sees_a_torn_message)
{
    CREATE(.lane_bytes = 8192, .flags = TENSHM_KEEP);
    uint64_t skipped, next = 0;
    ASSERT_FAILS(tenshm_ring_watch(ring, 0, &message, &skipped), ETIMEDOUT, "no new message");
    pid_t child = child_start(put_and_take_all_sizes, NULL);
    int code;
    while ((code = tenshm_ring_watch(ring, 0, &message, &skipped)) != -EPIPE) {
        next += skipped;
        REQUIRE(code == -ETIMEDOUT || (code == 0 && message.tag == next++ &&
                                       payload_is(message.data, message.size, message.tag)));
    }
    ck_assert_uint_eq(next + skipped, RACED);
    child_join(child);
}
END_TEST

START_TEST(stats_count_messages_and_the_living)
{
    CREATE(0);
    struct tenshm_ring_stats stats;
    child_kill(child_start_ready(&gate, put_one_and_hang, (void *)1));
    put(1, 2);
    put(1, 3);
    take();
    ASSERT_OK(tenshm_ring_stats(ring, &stats));
    ck_assert(stats.sent == 3 && stats.received == 1 && stats.producers == 1);
    ck_assert(stats.has_consumer && !stats.ended);
}
END_TEST

START_TEST(waits_that_time_out_do_not_keep_the_consumer_awake)
{
    CREATE(0);
    for (int i = 0; i < 100; i++) {
        ASSERT_FAILS(tenshm_ring_peek(ring, 50e-6, &message), ETIMEDOUT, "no message");
        ck_assert_int_lt(ring->consumer.spin_ns, 100 * TSM_MICROSECOND);
    }
}
END_TEST

int main(void)
{
    TCase *tests = test_case("ring");

    tcase_add_test(tests, messages_of_any_size_arrive_whole);
    tcase_add_test(tests, create_and_open_check_their_input);
    tcase_add_test(tests, putv_joins_its_pieces);
    tcase_add_test(tests, a_message_too_large_for_the_buffer_stays);
    tcase_add_loop_test(tests, only_what_is_committed_is_sent, 0, 2);
    tcase_add_test(tests, a_batch_stops_at_a_full_lane_and_is_released_in_part);
    tcase_add_test(tests, one_release_lets_a_waiting_producer_go_on);
    tcase_add_test(tests, a_signal_ends_a_wait);
    tcase_add_test(tests, a_signal_ends_a_wait_that_is_not_yet_asleep);
    tcase_add_test(tests, a_busy_producer_does_not_crowd_out_a_quiet_one);
    tcase_add_test(tests, over_a_thousand_threads_produce_at_once_each_in_order);
    tcase_add_test(tests, a_handles_threads_share_the_messages);
    tcase_add_loop_test(tests, a_hundred_producers_fit_in_64_mib, 0, 2);
    tcase_add_test(tests, an_idle_ring_gives_back_the_memory_of_large_messages);
    tcase_add_test(tests, a_shutdown_ends_the_stream_after_its_messages);
    tcase_add_test(tests, the_stream_ends_when_the_expected_producers_finish);
    tcase_add_test(tests, a_file_that_was_cut_short_is_refused);
    tcase_add_test(tests, short_lived_producers_share_lanes);
    if (can_use_private_shm())
        tcase_add_test(tests, a_ring_goes_on_in_the_pages_it_has_when_shm_is_full);
    tcase_add_test(tests, a_watcher_takes_nothing_and_counts_what_it_missed);
    tcase_add_test(tests, a_watcher_that_is_outrun_never_sees_a_torn_message);
    tcase_add_test(tests, stats_count_messages_and_the_living);
    tcase_add_test(tests, waits_that_time_out_do_not_keep_the_consumer_awake);
    return run_case(tests);
}
