#include "tests/support/fixtures.h"
#include "tests/support/payload.h"

static struct tenshm_dict *dict;
static struct tenshm_entry entry;
static struct gate gate;
static char buffer[4 << 20];

static void create(void)
{
    ASSERT_OK(tenshm_dict_create("dict", 0, &dict));
    gate = gate_new();
}

/* A value's tag is its payload's seed. */
static int try_swap(uint64_t key, size_t size, uint64_t tag, uint64_t expected, double timeout)
{
    struct tenshm_bytes value = {payload(size, tag), size};
    struct tenshm_item item = {
        .key = {&key, sizeof(key)}, .pieces = &value, .count = 1, .tag = tag};
    return tenshm_dict_swap(dict, &item, expected, timeout);
}

static void set(uint64_t key, size_t size, uint64_t tag)
{
    REQUIRE(try_swap(key, size, tag, TENSHM_ANY_VERSION, FOREVER) == 0);
}

static int try_get(uint64_t key, double timeout)
{
    return tenshm_dict_get(dict, &key, sizeof(key), buffer, sizeof(buffer), timeout, &entry);
}

/* The tag of a value, which must be whole; 0 for none. */
static uint64_t get(uint64_t key)
{
    int code = try_get(key, 0);
    REQUIRE(code == -ENOENT || (code == 0 && payload_is(buffer, entry.size, entry.tag)));
    return code ? 0 : entry.tag;
}

static void erase(uint64_t key)
{
    REQUIRE(tenshm_dict_delete(dict, &key, sizeof(key), TENSHM_ANY_VERSION, FOREVER) == 0);
}

static uint64_t length(void)
{
    struct tenshm_dict_stats stats;
    REQUIRE(tenshm_dict_stats(dict, &stats) == 0);
    return stats.length;
}

static bool next_key(struct tenshm_cursor *cursor, uint64_t *key)
{
    int code = tenshm_dict_next(dict, cursor, buffer, sizeof(buffer), &entry);
    REQUIRE(code == 0 || code == -ENOENT);
    if (code == 0)
        memcpy(key, entry.key.data, sizeof(*key));
    return code == 0;
}

START_TEST(a_new_key_waits_until_its_writer_has_seen_every_label)
{
    create();
    uint64_t first = 1, second = 2, key;
    struct tenshm_cursor cursor = {0};
    struct tenshm_item rival = {.key = {&first, sizeof(first)}, .label = {"a", 1}};
    struct tenshm_item careful = {.key = {&second, sizeof(second)}, .labels_seen = &cursor};
    ck_assert(!next_key(&cursor, &key));
    ASSERT_OK(tenshm_dict_add(dict, &rival, 1, FOREVER, NULL));
    ASSERT_FAILS(tenshm_dict_add(dict, &careful, 1, FOREVER, NULL), ESTALE, "read on");
    ASSERT_OK(tenshm_dict_next(dict, &cursor, buffer, sizeof(buffer), &entry));
    set(3, 8, 1); /* It has no label. */
    ASSERT_OK(tenshm_dict_add(dict, &careful, 1, FOREVER, NULL));
    ck_assert_uint_eq(length(), 3);
}
END_TEST

START_TEST(keys_of_any_size_are_told_apart)
{
    static const size_t sizes[] = {0, 1, 3, 4, 7, 8, 9, 16, 17, 40, 2048, 2049, 70000, 1 << 20};
    create();
    for (int pass = 0; pass < 2; pass++)
        for (size_t i = 0; i < 2 * TSM_COUNT(sizes) - 1; i++) {
            size_t size = sizes[(i + 1) / 2], found;
            char *key = payload(size, 1);
            key[size / 2] = (char)i;
            if (pass == 0)
                ASSERT_OK(tenshm_dict_set(dict, key, size, &i, sizeof(i), 0));
            ASSERT_OK(tenshm_dict_get(dict, key, size, &found, sizeof(found), 0, &entry));
            ck_assert_uint_eq(found, i);
        }
    ASSERT_FAILS(tenshm_dict_get(dict, "none", 4, NULL, 0, 0, &entry), ENOENT, "no such key");
}
END_TEST

START_TEST(a_buffer_that_is_too_small_changes_nothing)
{
    create();
    uint64_t key = 1;
    struct tenshm_cursor cursor = {0};
    set(key, 100, 5);
    ASSERT_FAILS(tenshm_dict_get(dict, &key, 8, buffer, 99, 0, &entry), EMSGSIZE, "needs 100");
    ASSERT_FAILS(tenshm_dict_pop(dict, &key, 8, NULL, 0, 0, &entry), EMSGSIZE, "needs 100");
    ASSERT_FAILS(tenshm_dict_pop_last(dict, buffer, 100, 0, &entry), EMSGSIZE, "needs 108");
    ASSERT_FAILS(tenshm_dict_next(dict, &cursor, buffer, 100, &entry), EMSGSIZE, "needs 108");
    ck_assert(entry.needed == 108 && entry.size == 100 && entry.tag == 5);
    ck_assert(next_key(&cursor, &key) && get(key) == 5);
}
END_TEST

START_TEST(a_label_is_the_one_that_came_with_the_key)
{
    create();
    struct tenshm_item item = {.key = {"1", 1}, .label = {"1.0", 4}};
    ASSERT_OK(tenshm_dict_add(dict, &item, 1, 0, NULL));
    item.label = (struct tenshm_bytes){"True", 5};
    ASSERT_OK(tenshm_dict_swap(dict, &item, TENSHM_ANY_VERSION, 0));
    ASSERT_OK(tenshm_dict_pop_last(dict, buffer, sizeof(buffer), 0, &entry));
    ck_assert_str_eq(entry.label.data, "1.0");
    ASSERT_FAILS(tenshm_dict_pop_last(dict, buffer, sizeof(buffer), 0, &entry), ENOENT, "empty");
}
END_TEST

START_TEST(add_refuses_other_values_and_overflow)
{
    create();
    struct tenshm_item item = {.key = {"n", 1}};
    int64_t sum;
    ASSERT_OK(tenshm_dict_add(dict, &item, INT64_MAX, 0, &sum));
    ASSERT_FAILS(tenshm_dict_add(dict, &item, 1, 0, &sum), ERANGE, "64 bits");
    ASSERT_OK(tenshm_dict_add(dict, &item, -INT64_MAX, 0, &sum));
    ck_assert_int_eq(sum, 0);
    ASSERT_OK(tenshm_dict_set(dict, "n", 1, "12345678", 8, 0));
    ASSERT_FAILS(tenshm_dict_add(dict, &item, 1, 0, &sum), EDOM, "not a 64-bit integer");
}
END_TEST

static void count_both_ways(void *unused)
{
    (void)unused;
    for (int i = 0; i < 10000; i++) {
        REQUIRE(tenshm_dict_add(dict, &(struct tenshm_item){.key = {"n", 1}}, 1, FOREVER, NULL) ==
                0);
        int code;
        do {
            uint64_t count = get(1);
            code = try_swap(1, 8, count + 1, count ? entry.version : TENSHM_ABSENT, FOREVER);
        } while (code == -EAGAIN);
        REQUIRE(code == 0);
    }
}

START_TEST(no_add_and_no_swap_is_lost)
{
    create();
    pid_t workers[8];
    for (size_t i = 0; i < TSM_COUNT(workers); i++)
        workers[i] = child_start(count_both_ways, NULL);
    for (size_t i = 0; i < TSM_COUNT(workers); i++)
        child_join(workers[i]);
    int64_t sum;
    ASSERT_OK(tenshm_dict_get(dict, "n", 1, &sum, sizeof(sum), 0, &entry));
    ck_assert(sum == 80000 && get(1) == 80000);
}
END_TEST

static void await_key(void *unused)
{
    (void)unused;
    REQUIRE(try_get(1, FOREVER) == 0 && entry.tag == 9);
}

START_TEST(get_waits_for_a_key)
{
    create();
    ASSERT_FAILS(try_get(1, 0.01), ENOENT, "no such key");
    pid_t reader = child_start(await_key, NULL);
    ASSERT_EVENTUALLY(is_asleep(reader));
    set(2, 1, 8);
    set(1, 1, 9);
    child_join(reader);
    interrupt_often();
    ASSERT_FAILS(try_get(3, FOREVER), EINTR, "signal");
}
END_TEST

static void create_and_hang(void *unused)
{
    (void)unused;
    REQUIRE(tenshm_dict_create("dict", 0, &dict) == 0);
    report_and_hang(&gate);
}

START_TEST(a_wait_for_a_key_ends_when_the_creator_is_killed)
{
    gate = gate_new();
    pid_t creator = child_start(create_and_hang, NULL);
    gate_wait(&gate);
    ASSERT_OK(tenshm_dict_open("dict", 0, &dict));
    child_kill(creator);
    ASSERT_FAILS(try_get(1, FOREVER), EOWNERDEAD, "created 'dict' was killed");
    ASSERT_FAILS(try_get(1, 0), ENOENT, "no such key");
}
END_TEST

START_TEST(overwrites_and_churn_leave_the_size_alone)
{
    create();
    for (uint64_t key = 0; key < 20000; key++)
        set(key, 30, 1);
    set(0, 30, 2);
    uint64_t size = namespace_bytes();
    for (uint64_t i = 0; i < 300000; i++)
        set(i % 20000, 30, i);
    ck_assert_uint_eq(namespace_bytes(), size);
    for (uint64_t key = 0; key < 400000; key++) {
        erase(key);
        set(key + 20000, 30, 1);
        size = key == 100000 ? namespace_bytes() : size;
    }
    ck_assert_uint_eq(namespace_bytes(), size);
}
END_TEST

START_TEST(clear_gives_back_the_memory_of_large_values)
{
    create();
    for (uint64_t key = 0; key < 20; key++)
        set(key, 1 << 20, 1);
    ASSERT_OK(tenshm_dict_clear(dict, 0));
    ck_assert(length() == 0 && get(0) == 0 && namespace_bytes() < 1 << 20);
}
END_TEST

START_TEST(a_full_shm_is_an_error_that_loses_nothing)
{
    ck_assert(use_private_shm(8));
    create();
    uint64_t count = 0;
    int code;
    while (!(code = try_swap(count, payload_size(count, 100 * KIB), count + 1, TENSHM_ABSENT, 0)))
        count++;
    ASSERT_FAILS(code, ENOSPC, "--shm-size");
    ASSERT_FAILS(try_swap(0, 4 << 20, 7, TENSHM_ANY_VERSION, 0), ENOSPC, "--shm-size");
    for (uint64_t key = 0; key < count; key++)
        REQUIRE(get(key) == key + 1);
    ck_assert_uint_eq(length(), count);
    ASSERT_OK(tenshm_dict_clear(dict, 0));
    set(0, 100, 1);
}
END_TEST

/* Even keys below 200 stay, and are overwritten. All others come and go. */
static void churn(void *largest)
{
    for (uint64_t i = 1;; i++) {
        set(i % 100 * 2, payload_size(i, (uintptr_t)largest), i);
        set(2 * i + 1, 10, i);
        if (i > 300)
            erase(2 * (i - 300) + 1);
    }
}

START_TEST(iteration_sees_each_lasting_key_once_and_whole)
{
    create();
    for (uint64_t key = 0; key < 200; key += 2)
        set(key, 10, 1);
    pid_t writer = child_start(churn, (void *)(200 * KIB));
    for (int pass = 0; pass < 2000; pass++) {
        struct tenshm_cursor cursor = {0};
        uint64_t key, even = 0, odd = 0;
        while (next_key(&cursor, &key)) {
            REQUIRE(payload_is(buffer, entry.size, entry.tag));
            REQUIRE(key % 2 ? key > odd : key == even);
            *(key % 2 ? &odd : &even) = key % 2 ? key : key + 2;
        }
        REQUIRE(even == 200 && get((uint64_t)pass % 100 * 2));
    }
    child_kill(writer);
}
END_TEST

static void overwrite_for_ever(void *size)
{
    const void *value = payload((uintptr_t)size, 0);
    for (uint64_t key = 1;;)
        REQUIRE(tenshm_dict_set(dict, &key, sizeof(key), value, (uintptr_t)size, FOREVER) == 0);
}

START_TEST(a_fast_writer_does_not_starve_a_reader)
{
    create();
    pid_t writer = child_start(overwrite_for_ever, (void *)(1 << 20));
    for (int i = 0; i < 300; i++)
        REQUIRE(try_get(1, FOREVER) == 0 && payload_is(buffer, 1 << 20, 0));
    child_kill(writer);
}
END_TEST

START_TEST(a_stopped_writer_delays_only_writers_and_a_dead_one_nobody)
{
    create();
    pid_t writer = child_start(overwrite_for_ever, (void *)(1 << 20));
    ASSERT_OK(try_get(1, FOREVER));
    for (child_stop(writer); try_swap(2, 1, 1, TENSHM_ANY_VERSION, 0) == 0; child_stop(writer)) {
        child_resume(writer);
        usleep(1000);
    }
    ASSERT_FAILS(try_swap(2, 1, 1, TENSHM_ANY_VERSION, 0.05), ETIMEDOUT, "may be stopped");
    ASSERT_OK(try_get(1, 0));
    child_kill(writer);
    ASSERT_OK(try_swap(2, 1, 1, TENSHM_ANY_VERSION, 0));
}
END_TEST

/* Remove the keys below `first`, and give the keys from there up to `end` the tag `tag`. */
static int try_update(uint64_t first, uint64_t end, size_t size, uint64_t tag)
{
    static uint64_t keys[1000];
    static struct tenshm_item items[1000];
    static struct tenshm_bytes removals[1000];
    struct tenshm_bytes value = {payload(size, tag), size};
    for (uint64_t key = 0; key < end; key++) {
        keys[key] = key;
        removals[key] = (struct tenshm_bytes){&keys[key], sizeof(key)};
        items[key] =
            (struct tenshm_item){.key = removals[key], .pieces = &value, .count = 1, .tag = tag};
    }
    return tenshm_dict_update(dict, items + first, end - first, removals, first, FOREVER);
}

/* The dict has just the keys from `first` up to `end`, in order, and each has the tag `tag`. */
static void assert_keys(uint64_t first, uint64_t end, uint64_t tag)
{
    uint64_t key, expected = first;
    for (struct tenshm_cursor cursor = {0}; next_key(&cursor, &key);)
        REQUIRE(key == expected++ && entry.tag == tag);
    for (key = 0; key < end + 2; key++)
        REQUIRE(get(key) == (key >= first && key < end ? tag : 0));
    ck_assert(expected == end && length() == end - first);
}

START_TEST(an_update_removes_and_then_stores_in_order)
{
    create();
    ASSERT_OK(try_update(0, 3, 10, 1));
    ASSERT_OK(try_update(2, 1000, 10, 2));
    assert_keys(2, 1000, 2);
    uint64_t two = 2, key;
    struct tenshm_item items[] = {{.key = {&two, 8}, .tag = 3}, {.key = {&two, 8}, .tag = 4}};
    ASSERT_OK(tenshm_dict_update(dict, items, 2, &items[0].key, 1, 0));
    ASSERT_OK(tenshm_dict_pop_last(dict, buffer, sizeof(buffer), 0, &entry));
    memcpy(&key, entry.key.data, sizeof(key));
    ck_assert(key == 2 && entry.tag == 4);
    assert_keys(3, 1000, 2);
}
END_TEST

START_TEST(an_update_that_finds_no_room_changes_nothing)
{
    ck_assert(use_private_shm(8));
    create();
    ASSERT_OK(try_update(0, 3, 100, 1));
    ASSERT_FAILS(try_update(1, 20, 1 << 20, 2), ENOSPC, "--shm-size");
    assert_keys(0, 3, 1);
    ASSERT_OK(try_update(1, 5, 1 << 20, 3));
    assert_keys(1, 5, 3);
}
END_TEST

static void update_for_ever(void *unused)
{
    (void)unused;
    for (uint64_t tag = 2;; tag++)
        REQUIRE(try_update(0, 8, 10, tag) == 0);
}

START_TEST(no_reader_sees_part_of_an_update_whenever_its_writer_stops_or_dies)
{
    create();
    for (int round = 0; round < 100; round++) {
        ASSERT_OK(try_update(0, 8, 10, 1));
        pid_t writer = child_start(update_for_ever, NULL);
        for (uint64_t i = 0, seen = 1, tag; i < 2000 || seen == 1; i++, seen = tag)
            REQUIRE((tag = get(i % 8)) >= seen && length() == 8);
        child_stop(writer);
        assert_keys(0, 8, get(0));
        child_kill(writer);
    }
}
END_TEST

static void change_and_exit(void *unused)
{
    (void)unused;
    set(1, 1, 7);
    tenshm_dict_wake(dict, false);
}

static void fail_to_write(void *unused)
{
    (void)unused;
    tenshm_dict_unlock(dict); /* The lock is the parent's. */
    REQUIRE(try_swap(1, 1, 9, TENSHM_ANY_VERSION, 0) == -ETIMEDOUT && get(1) == 2);
}

START_TEST(the_lock_nests_and_keeps_out_only_other_writers)
{
    create();
    ASSERT_OK(tenshm_dict_lock(dict, 0));
    ASSERT_OK(tenshm_dict_lock(dict, 0));
    set(1, 1, 2);
    tenshm_dict_unlock(dict);
    child_join(child_start(fail_to_write, NULL));
    tenshm_dict_unlock(dict);
    child_join(child_start(change_and_exit, NULL));
    ck_assert_uint_eq(get(1), 7);
}
END_TEST

START_TEST(a_wait_ends_when_the_version_is_another)
{
    create();
    uint64_t key = 1;
    ASSERT_FAILS(tenshm_dict_wait(dict, &key, 8, TENSHM_ABSENT, 0.01), ETIMEDOUT, "not changed");
    set(1, 1, 1);
    ASSERT_OK(tenshm_dict_wait(dict, &key, 8, TENSHM_ABSENT, 0));
    ASSERT_OK(try_get(1, 0));
    pid_t writer = child_start(change_and_exit, NULL);
    ASSERT_OK(tenshm_dict_wait(dict, &key, 8, entry.version, FOREVER));
    ck_assert_uint_eq(get(1), 7);
    child_join(writer);
}
END_TEST

static void announce_and_pause(void *unused)
{
    (void)unused;
    uint64_t member;
    REQUIRE(tenshm_dict_member(dict, &member) == 0);
    set(1, 1, member);
    pause();
}

START_TEST(a_member_is_alive_until_it_is_killed)
{
    create();
    pid_t child = child_start(announce_and_pause, NULL);
    ASSERT_OK(try_get(1, FOREVER));
    child_stop(child);
    ck_assert(tenshm_dict_member_is_alive(dict, entry.tag));
    child_kill(child);
    ck_assert(!tenshm_dict_member_is_alive(dict, entry.tag));
}
END_TEST

static const struct {
    const char *point;
    bool is_committed;
} update_faults[] = {
    {"dict-written", false},       {"dict-staged", false},         {"dict-update-committed", true},
    {"dict-update-applied", true}, {"dict-update-finished", true},
};

static void update_keys(void *unused)
{
    (void)unused;
    try_update(1, 4, 1 << 20, 2);
}

START_TEST(a_killed_update_is_all_or_nothing_and_leaks_nothing)
{
    create();
    ASSERT_OK(try_update(0, 2, 1 << 20, 1));
    child_run_to_fault(update_faults[_i].point, update_keys, NULL);
    bool is_committed = update_faults[_i].is_committed;
    if (strcmp(update_faults[_i].point, "dict-update-applied") == 0)
        child_run_to_fault("dict-update-resumed", update_keys, NULL);
    for (int recovered = 0; recovered < 2; recovered++) {
        assert_keys(is_committed, is_committed ? 4 : 2, 1 + is_committed);
        ASSERT_OK(tenshm_dict_lock(dict, 0));
        tenshm_dict_unlock(dict);
    }
    ASSERT_OK(try_update(4, 8, 1, 3));
    assert_keys(4, 8, 3);
    ASSERT_OK(try_update(8, 12, 1 << 20, 4));
    ck_assert_uint_lt(namespace_bytes(), 6 << 20);
}
END_TEST

enum { INSERT, OVERWRITE, ERASE, CLEAR };
static const struct {
    int change;
    const char *point;
    uint64_t first, second; /* The tags of the keys 1 and 2 afterwards. */
} faults[] = {
    {INSERT, "dict-allocated", 1, 0},  {INSERT, "dict-written", 1, 0},
    {INSERT, "dict-counted", 1, 0},    {INSERT, "dict-committed", 1, 2},
    {OVERWRITE, "dict-written", 1, 0}, {OVERWRITE, "dict-committed", 2, 0},
    {ERASE, "dict-counted", 1, 0},     {ERASE, "dict-committed", 0, 0},
    {CLEAR, "dict-rebuilt", 1, 0},     {CLEAR, "dict-cleared", 0, 0},
};

static void make_change(void *change)
{
    if ((uintptr_t)change == CLEAR)
        tenshm_dict_clear(dict, 0);
    else if ((uintptr_t)change == ERASE)
        erase(1);
    else
        set((uintptr_t)change == INSERT ? 2 : 1, 1 << 20, 2);
}

START_TEST(a_killed_write_is_all_or_nothing_and_leaks_nothing)
{
    create();
    set(1, 1 << 20, 1);
    child_run_to_fault(faults[_i].point, make_change, (void *)(uintptr_t)faults[_i].change);
    uint64_t key, count = !!faults[_i].first + !!faults[_i].second, listed = 0;
    ck_assert(get(1) == faults[_i].first && get(2) == faults[_i].second && length() == count);
    for (struct tenshm_cursor cursor = {.keys_only = true}; next_key(&cursor, &key);)
        listed++;
    ck_assert_uint_eq(listed, count);
    while (tenshm_dict_pop_last(dict, buffer, sizeof(buffer), 0, &entry) == 0)
        listed--;
    set(1, 1 << 20, 3);
    set(2, 1 << 20, 4);
    ck_assert(listed == 0 && length() == 2 && namespace_bytes() < 3 << 20);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("dict");
    tcase_add_test(tests, a_new_key_waits_until_its_writer_has_seen_every_label);
    tcase_add_test(tests, keys_of_any_size_are_told_apart);
    tcase_add_test(tests, a_buffer_that_is_too_small_changes_nothing);
    tcase_add_test(tests, a_label_is_the_one_that_came_with_the_key);
    tcase_add_test(tests, add_refuses_other_values_and_overflow);
    tcase_add_test(tests, no_add_and_no_swap_is_lost);
    tcase_add_test(tests, get_waits_for_a_key);
    tcase_add_test(tests, a_wait_for_a_key_ends_when_the_creator_is_killed);
    tcase_add_test(tests, overwrites_and_churn_leave_the_size_alone);
    tcase_add_test(tests, clear_gives_back_the_memory_of_large_values);
    if (can_use_private_shm()) {
        tcase_add_test(tests, a_full_shm_is_an_error_that_loses_nothing);
        tcase_add_test(tests, an_update_that_finds_no_room_changes_nothing);
    }
    tcase_add_test(tests, iteration_sees_each_lasting_key_once_and_whole);
    tcase_add_test(tests, a_fast_writer_does_not_starve_a_reader);
    tcase_add_test(tests, a_stopped_writer_delays_only_writers_and_a_dead_one_nobody);
    tcase_add_test(tests, an_update_removes_and_then_stores_in_order);
    tcase_add_test(tests, no_reader_sees_part_of_an_update_whenever_its_writer_stops_or_dies);
    tcase_add_test(tests, the_lock_nests_and_keeps_out_only_other_writers);
    tcase_add_test(tests, a_wait_ends_when_the_version_is_another);
    tcase_add_test(tests, a_member_is_alive_until_it_is_killed);
    ADD_FAULT_TEST(tests, a_killed_update_is_all_or_nothing_and_leaks_nothing, update_faults);
    ADD_FAULT_TEST(tests, a_killed_write_is_all_or_nothing_and_leaks_nothing, faults);
    return run_case(tests);
}
