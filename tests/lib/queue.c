#include <pthread.h>
#include <stdatomic.h>

#include "tests/support/queue.h"

START_TEST(jobs_are_first_in_first_out_across_producers)
{
    CREATE(0);
    for (uintptr_t i = 1; i <= 20; i++)
        if (i % 2)
            child_join(child_start(put_and_close, (void *)i));
        else
            put(i << 16, i);
    ck_assert_uint_eq(tenshm_queue_size(queue), 20);
    for (uint64_t i = 1; i <= 20; i++)
        ck_assert(finish() == i && job.id == i && job.attempt == 1);
    ASSERT_EMPTY();
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

START_TEST(a_job_too_large_for_the_buffer_stays)
{
    CREATE(0);
    uint64_t id;
    char buffer[6];
    ASSERT_OK(
        tenshm_queue_putv(queue, (struct tenshm_bytes[]){{"ab", 2}, {"cde", 4}}, 2, 9, 0, &id));
    ASSERT_FAILS(tenshm_queue_get(queue, buffer, 5, 0, &job), EMSGSIZE, "needs 6");
    ASSERT_OK(tenshm_queue_get(queue, buffer, job.size, 0, &job));
    ck_assert(job.id == id && job.tag == 9 && job.data == buffer && !strcmp(buffer, "abcde"));
}
END_TEST

START_TEST(a_bounded_queue_holds_producers_back)
{
    CREATE(.max_jobs = 2);
    put(1, 1);
    put(1, 2);
    ASSERT_FAILS(try_put(1, 3, 0), ETIMEDOUT, "full");
    ASSERT_FAILS(try_put(1 << 20, 3, 0.01), ETIMEDOUT, "full");
    pid_t producers[5];
    for (size_t i = 0; i < TSM_COUNT(producers); i++) {
        producers[i] = child_start(put_and_close, (void *)3);
        ASSERT_EVENTUALLY(is_asleep(producers[i]));
    }
    for (int i = 0; i < 5; i++)
        ck_assert(tenshm_queue_size(queue) <= 2 && finish());
    for (size_t i = 0; i < TSM_COUNT(producers); i++)
        child_join(producers[i]);
    ck_assert_uint_eq(tenshm_queue_size(queue), 2);
}
END_TEST

static void put_in_vain(void *unused)
{
    (void)unused;
    REQUIRE(try_put(1, 1, FOREVER) == -EPIPE);
}

START_TEST(a_long_queue_lets_a_producer_go_on_after_one_take_or_a_shutdown)
{
    CREATE(.max_jobs = 64);
    for (int i = 0; i < 64; i++)
        put(1, 1);
    pid_t producer = child_start(put_and_close, (void *)2);
    ASSERT_EVENTUALLY(is_asleep(producer));
    finish();
    child_join(producer);
    ASSERT_FAILS(try_put(1, 3, 0.03), ETIMEDOUT, "full");
    producer = child_start(put_in_vain, NULL);
    ASSERT_EVENTUALLY(is_asleep(producer));
    ASSERT_OK(tenshm_queue_shutdown(queue));
    child_join(producer);
}
END_TEST

START_TEST(a_signal_ends_a_wait)
{
    CREATE(.max_jobs = 1);
    interrupt_often();
    ASSERT_FAILS(tenshm_queue_take(queue, FOREVER, &job), EINTR, "signal");
    put(1, 1);
    ASSERT_FAILS(try_put(1, 2, FOREVER), EINTR, "signal");
    ASSERT_FAILS(tenshm_queue_join(queue, FOREVER), EINTR, "signal");
    ck_assert_uint_eq(stats().put, 1);
}
END_TEST

START_TEST(a_kept_job_and_uncalled_dones_cost_no_memory)
{
    CREATE(0);
    put(64, 1);
    take();
    uint64_t before = namespace_bytes();
    char buffer[64];
    struct tenshm_job other;
    for (uint64_t i = 0; i < 100000; i++) {
        put(64, 2);
        REQUIRE(tenshm_queue_get(queue, buffer, 64, 0, &other) == 0);
    }
    ck_assert(payload_is(job.data, 64, 1) && namespace_bytes() == before);
}
END_TEST

START_TEST(a_full_shm_is_an_error_that_loses_nothing)
{
    ck_assert(use_private_shm(8));
    CREATE(0);
    size_t size = _i ? 300 * KIB : 1000;
    uint64_t count = 0;
    while (try_put(size, count, 0) == 0)
        count++;
    ASSERT_FAILS(try_put(size, count, 0), ENOSPC, "--shm-size");
    ck_assert_uint_gt(count * size, 5 << 20);
    for (uint64_t i = 0; i < 3 * count; i++) {
        REQUIRE(finish() == i);
        if (i >= 2)
            put(size, count + i - 2);
    }
}
END_TEST

START_TEST(done_is_counted_from_any_process_and_only_once_a_job)
{
    CREATE(.redeliver = _i);
    put(1, 1);
    put(1, 2);
    struct tenshm_job *copy = shared_memory(sizeof(*copy));
    child_start_ready(&gate, take_and_hang, copy);
    child_start_ready(&gate, take_and_hang, NULL);
    ASSERT_OK(tenshm_queue_done(queue, copy));
    ASSERT_UNFINISHED();
    ASSERT_OK(tenshm_queue_done(queue, NULL));
    ASSERT_OK(tenshm_queue_join(queue, 0));
    ASSERT_FAILS(tenshm_queue_done(queue, copy), EALREADY, "not unfinished");
    ASSERT_FAILS(tenshm_queue_done(queue, NULL), EALREADY, "not unfinished");
    copy->receipt = UINT64_MAX;
    ASSERT_FAILS(tenshm_queue_done(queue, copy), EALREADY, "not unfinished");
}
END_TEST

START_TEST(a_takers_data_outlasts_a_done_by_another)
{
    CREATE(.redeliver = true);
    struct tenshm_queue *other;
    ASSERT_OK(tenshm_queue_open("queue", 0, &other));
    put(64, 1);
    take();
    struct tenshm_job first = job;
    ASSERT_OK(tenshm_queue_done(other, &first));
    for (int i = 0; i < 1000; i++) {
        put(64, 2);
        finish();
    }
    ck_assert(payload_is(first.data, 64, 1));
    ASSERT_FAILS(tenshm_queue_done(queue, &first), EALREADY, "not unfinished");
}
END_TEST

START_TEST(a_shutdown_ends_the_waits_of_takers_after_the_last_job)
{
    CREATE(.redeliver = _i);
    pid_t takers[8];
    for (size_t i = 0; i < TSM_COUNT(takers); i++)
        takers[i] = child_start(work_until_the_end, NULL);
    ASSERT_EVENTUALLY(stats().takers == TSM_COUNT(takers) && is_asleep(takers[0]));
    child_kill(takers[0]);
    for (uint64_t i = 0; i < 1000; i++)
        put(10, i);
    ASSERT_OK(tenshm_queue_shutdown(queue));
    ASSERT_FAILS(try_put(1, 1, 0), EPIPE, "shut down");
    for (size_t i = 1; i < TSM_COUNT(takers); i++)
        child_join(takers[i]);
    ASSERT_OK(tenshm_queue_join(queue, 0));
    ck_assert(stats().ended && stats().put == 1000 && stats().unfinished == 0);
}
END_TEST

START_TEST(a_done_that_names_no_job_leaves_its_data_alone)
{
    CREATE(.redeliver = true);
    put(64, 1);
    take();
    struct tenshm_job first = job;
    ASSERT_OK(tenshm_queue_done(queue, NULL));
    for (int i = 0; i < 1000; i++) {
        put(64, 2);
        finish();
    }
    ck_assert(payload_is(first.data, 64, 1));
}
END_TEST

START_TEST(after_a_shutdown_only_a_taker_with_a_job_is_sent_away_early)
{
    CREATE(.redeliver = true);
    struct tenshm_queue *other;
    ASSERT_OK(tenshm_queue_open("queue", 0, &other));
    put(1, 1);
    put(1, 2);
    child_start_ready(&gate, take_and_hang, NULL);
    take();
    ASSERT_OK(tenshm_queue_shutdown(queue));
    ASSERT_FAILS(tenshm_queue_take(queue, 0, &job), EPIPE, "shut down");
    ASSERT_OK(tenshm_queue_done(other, &job));
    ASSERT_EMPTY();
}
END_TEST

enum { WORKERS = 4, EACH = 50000 };
static atomic_uchar seen[WORKERS * EACH];

static void *put_in_order(void *worker)
{
    for (uint64_t i = 0; i < EACH; i++)
        put(payload_size(i, 100 * KIB), (uintptr_t)worker * EACH + i);
    return NULL;
}

static void *take_in_order(void *unused)
{
    uint64_t next[WORKERS] = {0};
    struct tenshm_job mine;
    while (tenshm_queue_take(queue, FOREVER, &mine) == 0) {
        REQUIRE(payload_is(mine.data, mine.size, mine.tag) && !seen[mine.tag]++);
        REQUIRE(mine.tag >= next[mine.tag / EACH] && tenshm_queue_done(queue, &mine) == 0);
        next[mine.tag / EACH] = mine.tag + 1;
    }
    return unused;
}

START_TEST(threads_share_one_handle)
{
    CREATE(.redeliver = _i, .max_jobs = 100);
    pthread_t threads[2 * WORKERS];
    for (uintptr_t i = 0; i < TSM_COUNT(threads); i++)
        REQUIRE(pthread_create(&threads[i], NULL, i < WORKERS ? put_in_order : take_in_order,
                               (void *)i) == 0);
    for (size_t i = 0; i < TSM_COUNT(threads); i++) {
        if (i == WORKERS)
            REQUIRE(tenshm_queue_join(queue, FOREVER) == 0 && tenshm_queue_shutdown(queue) == 0);
        pthread_join(threads[i], NULL);
    }
    for (size_t i = 0; i < TSM_COUNT(seen); i++)
        REQUIRE(seen[i] == 1);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("queue");

    tcase_add_test(tests, jobs_are_first_in_first_out_across_producers);
    tcase_add_test(tests, a_job_too_large_for_the_buffer_stays);
    tcase_add_test(tests, a_bounded_queue_holds_producers_back);
    tcase_add_test(tests, a_long_queue_lets_a_producer_go_on_after_one_take_or_a_shutdown);
    tcase_add_test(tests, a_signal_ends_a_wait);
    tcase_add_test(tests, a_kept_job_and_uncalled_dones_cost_no_memory);
    if (can_use_private_shm())
        tcase_add_loop_test(tests, a_full_shm_is_an_error_that_loses_nothing, 0, 2);
    tcase_add_loop_test(tests, done_is_counted_from_any_process_and_only_once_a_job, 0, 2);
    tcase_add_test(tests, a_takers_data_outlasts_a_done_by_another);
    tcase_add_loop_test(tests, a_shutdown_ends_the_waits_of_takers_after_the_last_job, 0, 2);
    tcase_add_test(tests, a_done_that_names_no_job_leaves_its_data_alone);
    tcase_add_test(tests, after_a_shutdown_only_a_taker_with_a_job_is_sent_away_early);
    tcase_add_loop_test(tests, threads_share_one_handle, 0, 2);
    return run_case(tests);
}
