/* What a ring does when its threads and processes end. */
#include <pthread.h>

#include "tests/support/ring.h"

static void *put_one(void *tag)
{
    put(100, (uintptr_t)tag);
    return NULL;
}

START_TEST(lanes_are_used_again_after_threads_and_processes_end)
{
    CREATE(.lane_bytes = 4096, .patient = true);
    for (uintptr_t i = 0; i < 600; i++) {
        pthread_t thread;
        if (i % 3 == 0)
            REQUIRE(pthread_create(&thread, NULL, put_one, (void *)i) == 0 &&
                    pthread_join(thread, NULL) == 0);
        else if (i % 3 == 1)
            child_join(child_start(put_one_and_close, (void *)i));
        else
            child_kill(child_start_ready(&gate, put_one_and_hang, (void *)(uintptr_t)i));
        REQUIRE(take() == i && message.lane <= 1);
    }
}
END_TEST

START_TEST(the_death_of_the_last_producer_is_no_end_of_stream)
{
    CREATE(.patient = _i);
    pid_t producer = child_start_ready(&gate, put_one_and_hang, (void *)1);
    child_stop(producer);
    take();
    ASSERT_FAILS(tenshm_ring_peek(ring, 0.6, &message), ETIMEDOUT, "no message");
    child_kill(producer);
    if (_i)
        ASSERT_FAILS(tenshm_ring_peek(ring, 0.6, &message), ETIMEDOUT, "no message");
    else
        ASSERT_FAILS(tenshm_ring_peek(ring, FOREVER, &message), EOWNERDEAD, "one was killed");
    child_join(child_start(put_one_and_close, (void *)2));
    ck_assert_uint_eq(take(), 2);
}
END_TEST

static void put_from_a_thread_and_hang(void *unused)
{
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, put_one, unused) == 0 && pthread_join(thread, NULL) == 0);
    report_and_hang(&gate);
}

START_TEST(a_death_is_noticed_after_the_producing_thread_has_ended)
{
    CREATE(0);
    child_kill(child_start_ready(&gate, put_from_a_thread_and_hang, NULL));
    take();
    ASSERT_FAILS(tenshm_ring_peek(ring, 10, &message), EOWNERDEAD, "one was killed");
}
END_TEST

static void take_one_peek_one(void *unused)
{
    (void)unused;
    take();
    REQUIRE(tenshm_ring_peek(ring, 0, &message) == 0);
    report_and_hang(&gate);
}

START_TEST(a_new_consumer_sees_what_a_dead_one_did_not_release)
{
    CREATE(0);
    put(10, 1);
    put(1 << 20, 2);
    pid_t consumer = child_start_ready(&gate, take_one_peek_one, NULL);
    ASSERT_FAILS(tenshm_ring_peek(ring, 0, &message), EBUSY, "has a consumer");
    child_kill(consumer);
    fill(100);
    ASSERT_FAILS(try_put(100, 0, FOREVER), EOWNERDEAD, "consumer was killed");
    ck_assert_uint_eq(take(), 2);
}
END_TEST

static void take_one_and_close(void *unused)
{
    (void)unused;
    take();
    tenshm_ring_close(ring);
}

START_TEST(a_producer_does_not_wait_for_a_consumer_that_has_closed)
{
    CREATE(0);
    put(10, 1);
    child_join(child_start(take_one_and_close, NULL));
    fill(100);
    ASSERT_FAILS(try_put(100, 0, FOREVER), EPIPE, "consumer has closed");
}
END_TEST

static void take_one_and_leave(void *unused)
{
    (void)unused;
    take();
    tenshm_ring_leave(ring);
}

START_TEST(a_consumer_that_leaves_and_exits_counts_as_closed)
{
    CREATE(0);
    put(10, 1);
    child_join(child_start(take_one_and_leave, NULL));
    fill(100);
    ASSERT_FAILS(try_put(100, 0, FOREVER), EPIPE, "consumer has closed");
}
END_TEST

static void create_and_hang(void *leaves)
{
    REQUIRE(tenshm_ring_create("ring", NULL, &ring) == 0);
    if (leaves)
        tenshm_ring_leave(ring);
    report_and_hang(&gate);
}

START_TEST(a_wait_ends_when_the_creator_is_killed_before_it_takes_a_side)
{
    gate = gate_new();
    pid_t creator = child_start_ready(&gate, create_and_hang, NULL);
    ASSERT_OK(tenshm_ring_open("ring", 0, &ring));
    child_kill(creator);
    if (_i && fill(100))
        ASSERT_FAILS(try_put(100, 0, FOREVER), EOWNERDEAD, "killed");
    else
        ASSERT_FAILS(tenshm_ring_peek(ring, FOREVER, &message), EOWNERDEAD, "killed");
}
END_TEST

START_TEST(the_end_of_a_creator_that_has_left_ends_no_wait)
{
    gate = gate_new();
    pid_t creator = child_start_ready(&gate, create_and_hang, (void *)true);
    ASSERT_OK(tenshm_ring_open("ring", 0, &ring));
    child_kill(creator);
    ASSERT_FAILS(tenshm_ring_peek(ring, 0.6, &message), ETIMEDOUT, "no message");
}
END_TEST

static const struct {
    const char *point;
    size_t size;
    bool is_sent;
} put_faults[] = {
    {"extent-unplaced", 100},      {"slab-reserved", 100},
    {"ring-reserved", 100},        {"ring-written", 100},
    {"ring-committed", 100, true}, {"ring-reserved", 8 << 20},
    {"ring-written", 8 << 20},     {"ring-committed", 8 << 20, true},
};

static void put_first(void *size)
{
    put((uintptr_t)size, 1);
}

START_TEST(a_killed_put_is_all_or_nothing_and_leaks_nothing)
{
    CREATE(.patient = true);
    for (int round = 0; round < (put_faults[_i].size > 100 ? 4 : 1); round++) {
        child_run_to_fault(put_faults[_i].point, put_first, (void *)put_faults[_i].size);
        if (put_faults[_i].is_sent)
            ck_assert_uint_eq(take(), 1);
        child_join(child_start(put_one_and_close, (void *)2));
        ck_assert_uint_eq(take(), 2);
        ASSERT_EMPTY();
    }
    ck_assert_uint_lt(namespace_bytes(), 9 << 20);
}
END_TEST

static const char *const release_faults[] = {"ring-block-freed", "heap-dropping-pages"};

START_TEST(a_consumer_killed_while_freeing_a_message_has_released_it)
{
    size_t size = _i ? 257 << 20 : 1 << 20;
    CREATE(0);
    put(size, 1);
    put(10, 2);
    child_run_to_fault(release_faults[_i], take_one_peek_one, NULL);
    ck_assert_uint_eq(take(), 2);
    ck_assert_uint_lt(namespace_bytes(), 2 << 20);
}
END_TEST

enum { IDLES, LEAVES, WATCHES, COUNTS, USES };

static void open_and_hang(void *use)
{
    uint64_t skipped;
    struct tenshm_ring_stats stats;
    REQUIRE(tenshm_ring_open("ring", 0, &ring) == 0);
    if ((uintptr_t)use == LEAVES)
        tenshm_ring_leave(ring);
    else if ((uintptr_t)use == WATCHES)
        REQUIRE(tenshm_ring_watch(ring, 0, &message, &skipped) == -ETIMEDOUT);
    else if ((uintptr_t)use == COUNTS)
        REQUIRE(tenshm_ring_stats(ring, &stats) == 0 && stats.producers == 0);
    report_and_hang(&gate);
}

START_TEST(a_producer_killed_before_its_first_put_is_noticed)
{
    CREATE(.producers = 3);
    pid_t first = child_start_ready(&gate, open_and_hang, (void *)IDLES),
          second = child_start_ready(&gate, open_and_hang, (void *)IDLES);
    child_join(child_start(put_one_and_close, NULL));
    take();
    child_kill(first);
    ASSERT_FAILS(tenshm_ring_peek(ring, 0.6, &message), ETIMEDOUT, "no message");
    child_kill(second);
    ASSERT_FAILS(tenshm_ring_peek(ring, 10, &message), EOWNERDEAD, "one was killed");
}
END_TEST

START_TEST(the_death_of_one_that_only_looked_or_has_left_ends_no_wait)
{
    CREATE(0);
    for (uintptr_t use = LEAVES; use < USES; use++)
        child_kill(child_start_ready(&gate, open_and_hang, (void *)(uintptr_t)use));
    ASSERT_FAILS(tenshm_ring_peek(ring, 0.6, &message), ETIMEDOUT, "no message");
}
END_TEST

START_TEST(an_unused_handle_does_not_hide_the_death_of_the_last_producer)
{
    CREATE(0);
    child_start_ready(&gate, open_and_hang, (void *)IDLES);
    child_kill(child_start_ready(&gate, put_one_and_hang, (void *)1));
    take();
    ASSERT_FAILS(tenshm_ring_peek(ring, 10, &message), EOWNERDEAD, "one was killed");
}
END_TEST

static void *peek_and_end(void *unused)
{
    REQUIRE(tenshm_ring_peek(ring, 0, &message) == 0);
    return unused;
}

START_TEST(a_thread_that_ends_after_a_peek_leaves_the_message_to_others)
{
    CREATE(0);
    for (uint64_t i = 0; i < 3; i++) {
        pthread_t thread;
        put(10, i);
        for (int ended = 0; ended < 2; ended++) /* The second is likely to have the first's id. */
            REQUIRE(pthread_create(&thread, NULL, peek_and_end, NULL) == 0 &&
                    pthread_join(thread, NULL) == 0);
        ck_assert_uint_eq(take(), i);
    }
}
END_TEST

static void *take_and_hang(void *unused)
{
    take();
    report_and_hang(&gate);
    return unused;
}

static void abandon_a_peek_then_take(void *turn)
{
    pthread_t thread; /* It is likely to get the id of the parent's other one. */
    gate_wait(turn);
    REQUIRE(pthread_create(&thread, NULL, peek_and_end, NULL) == 0 &&
            pthread_join(thread, NULL) == 0);
    REQUIRE(take() == 2);
}

START_TEST(an_abandoned_peek_is_given_up_in_a_forked_child_too)
{
    CREATE(0);
    for (uint64_t tag = 0; tag < 3; tag++)
        put(10, tag);
    take();
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, take_and_hang, NULL) == 0);
    gate_wait(&gate);
    struct gate turn = gate_new();
    pid_t child = child_start(abandon_a_peek_then_take, &turn);
    tenshm_ring_close(ring);
    gate_open(&turn);
    child_join(child);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("ring-deaths");
    tcase_add_test(tests, lanes_are_used_again_after_threads_and_processes_end);
    tcase_add_loop_test(tests, the_death_of_the_last_producer_is_no_end_of_stream, 0, 2);
    tcase_add_test(tests, a_new_consumer_sees_what_a_dead_one_did_not_release);
    tcase_add_test(tests, a_producer_does_not_wait_for_a_consumer_that_has_closed);
    tcase_add_test(tests, a_consumer_that_leaves_and_exits_counts_as_closed);
    tcase_add_loop_test(tests, a_wait_ends_when_the_creator_is_killed_before_it_takes_a_side, 0, 2);
    tcase_add_test(tests, the_end_of_a_creator_that_has_left_ends_no_wait);
    tcase_add_test(tests, a_death_is_noticed_after_the_producing_thread_has_ended);
    ADD_FAULT_TEST(tests, a_killed_put_is_all_or_nothing_and_leaks_nothing, put_faults);
    ADD_FAULT_TEST(tests, a_consumer_killed_while_freeing_a_message_has_released_it,
                   release_faults);
    tcase_add_test(tests, a_producer_killed_before_its_first_put_is_noticed);
    tcase_add_test(tests, the_death_of_one_that_only_looked_or_has_left_ends_no_wait);
    tcase_add_test(tests, an_unused_handle_does_not_hide_the_death_of_the_last_producer);
    tcase_add_test(tests, a_thread_that_ends_after_a_peek_leaves_the_message_to_others);
    tcase_add_test(tests, an_abandoned_peek_is_given_up_in_a_forked_child_too);
    return run_case(tests);
}
