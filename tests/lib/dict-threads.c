/* Threads that share one dict handle, which is what ThreadSanitizer can judge. */
#include <pthread.h>

#include "tests/support/support.h"

enum { THREADS = 4, KEYS = 1500 };

static struct tenshm_dict *dict;

/* A value is its key, repeated. A thread writes its own keys, and reads its neighbour's. */
static void *write_and_read(void *argument)
{
    uint64_t thread = (uintptr_t)argument;
    for (uint64_t i = 0; i < KEYS; i++) {
        uint64_t key = i * THREADS + thread, value[] = {key, key, key};
        REQUIRE(tenshm_dict_set(dict, &key, sizeof(key), value, sizeof(value), 60) == 0);

        struct tenshm_entry entry;
        key = i * THREADS + (thread + 1) % THREADS;
        REQUIRE(tenshm_dict_get(dict, &key, sizeof(key), value, sizeof(value), 60, &entry) == 0);
        REQUIRE(value[0] == key && value[2] == key);
    }
    return NULL;
}

START_TEST(threads_share_a_dict_while_it_grows)
{
    pthread_t threads[THREADS];
    ASSERT_OK(tenshm_dict_create(NULL, 0, &dict));
    for (uintptr_t i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, write_and_read, (void *)i) == 0);
    for (size_t i = 0; i < THREADS; i++)
        REQUIRE(pthread_join(threads[i], NULL) == 0);
    uint64_t length;
    ASSERT_OK(tenshm_dict_length(dict, &length));
    ck_assert_uint_eq(length, (uint64_t)THREADS * KEYS);
    tenshm_dict_close(dict);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("threads");
    tcase_add_test(tests, threads_share_a_dict_while_it_grows);
    return run_case(tests);
}
