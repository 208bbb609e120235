/* `tenshm tail`. */
#include <signal.h>

#include "tests/support/command.h"

static struct tenshm_ring *ring;

static void put(const char *text, uint64_t tag)
{
    if (!ring)
        REQUIRE(tenshm_ring_create("log", &(struct tenshm_ring_options){.lane_bytes = 4096},
                                   &ring) == 0);
    REQUIRE(tenshm_ring_put(ring, text, strlen(text), tag, 0) == 0);
}

static uint64_t take(void)
{
    char text[32];
    struct tenshm_message message;
    REQUIRE(tenshm_ring_get(ring, text, sizeof(text), 0, &message) == 0);
    return message.tag;
}

START_TEST(prints_messages_as_they_come_and_takes_none)
{
    put("first\n", 1);
    struct process tail = process_start("tenshm tail log");
    await_output(tail.out, "first\n", 1);
    put("two\nlines\x1b[0m", 2);
    await_output(tail.out, "lines", 1);
    tenshm_ring_shutdown(ring);
    struct outcome outcome = process_finish(tail);
    ck_assert_int_eq(outcome.status, 0);
    ck_assert_str_eq(outcome.out, "first\ntwo\\nlines\\x1b[0m\n");
    ck_assert_uint_eq(take(), 1);
    ck_assert_uint_eq(take(), 2);
}
END_TEST

START_TEST(prints_json_lines)
{
    put("a \"b\"", 7);
    put("", UINT64_MAX);
    put("not reached", 0);
    struct outcome outcome = process_run("tenshm tail log --json -n 2");
    json_error_t error;
    json_t *first = json_loads(outcome.out, JSON_DISABLE_EOF_CHECK, &error);
    json_t *second = json_loads(outcome.out + error.position, 0, NULL);
    const char *shape = "{si so si ss}";
    ck_assert(json_equal(
        first, json_pack(shape, "lane", 0, "tag", json_integer(7), "size", 5, "data", "a \"b\"")));
    ck_assert(
        json_equal(second, json_pack(shape, "lane", 0, "tag", json_string("18446744073709551615"),
                                     "size", 0, "data", "")));
}
END_TEST

START_TEST(prints_a_damaged_message_of_pythons_as_bytes)
{
    const uint64_t plain = 0x70790002, record = 0x70790005;
    put("t\2Ns\1x", plain);
    put("t\2Ns\5x", plain);
    put("a\2\2\xff", plain);
    put("t\4s\1ms", record);
    ck_assert_str_eq(process_run("tenshm tail log -n 4").out,
                     "(None, 'x')\nt\\x02Ns\\x05x\na\\x02\\x02\\xff\nt\\x04s\\x01ms\n");
}
END_TEST

START_TEST(says_how_many_it_skipped_and_ends_with_the_ring)
{
    put("first", 0);
    struct process tail = process_start("tenshm tail log");
    await_output(tail.out, "first\n", 1);
    child_stop(tail.pid);
    for (int i = 0; i < 1500; i++) {
        put("missed", 0);
        take();
    }
    take();
    put("last", 0);
    tenshm_ring_close(ring);
    child_resume(tail.pid);
    struct outcome outcome = process_finish(tail);
    ck_assert_int_eq(outcome.status, 0);
    ck_assert_str_eq(outcome.out, "first\nlast\n");
    ASSERT_CONTAINS(outcome.err, "skipped 1,500 messages");
}
END_TEST

START_TEST(refuses_what_is_not_a_ring)
{
    struct tenshm_dict *dict;
    ASSERT_OK(tenshm_dict_create("scores", 0, &dict));
    assert_refused("tenshm tail scores", 1, "of the kind dict, not ring");
    assert_refused("tenshm tail nothing", 1, "no ring 'nothing'");
    assert_refused("tenshm tail scores --wait=-1", 2, "--wait takes");
}
END_TEST

int main(void)
{
    TCase *tests = test_case("tail");
    tcase_add_test(tests, prints_messages_as_they_come_and_takes_none);
    tcase_add_test(tests, prints_json_lines);
    tcase_add_test(tests, prints_a_damaged_message_of_pythons_as_bytes);
    tcase_add_test(tests, says_how_many_it_skipped_and_ends_with_the_ring);
    tcase_add_test(tests, refuses_what_is_not_a_ring);
    return run_case(tests);
}
