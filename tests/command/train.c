/* `tenshm train` and the demo's training, on the CPU. */
#include <signal.h>

#include "tests/support/command.h"
#include "tests/support/sweep.h"

#define TRAIN "tenshm train examples --device cpu --input-scale 1/255 --hidden 20,10 "
#define ENDLESS TRAIN "--out out --json --epochs 1000000 "

static void set_up(void)
{
    share_examples("examples", EXAMPLE_ROWS, NULL);
    share_examples("test", 77, NULL);
    TSM_AUTO_FREE char *build = getcwd(NULL, 0);
    TSM_AUTO_FREE char *path = NULL;
    REQUIRE(build && asprintf(&path, "%s/tools:%s:%s", build, build, getenv("PATH")) > 0);
    REQUIRE(setenv("PATH", path, 1) == 0);
    enter_scratch_folder();
}

static struct outcome succeed(const char *command)
{
    struct outcome outcome = process_run(command);
    ck_assert_msg(outcome.status == 0, "%s gave %d: %s", command, outcome.status, outcome.err);
    return outcome;
}

/* The lines of JSON that tell of `event`, or all of them for NULL. */
static json_t *events_in(const char *out, const char *event)
{
    json_t *events = json_array();
    for (const char *end; (end = strchr(out, '\n')); out = end + 1) {
        json_t *line = json_loadb(out, end - out, 0, NULL);
        REQUIRE(line);
        if (!event || strcmp(json_string_value(json_object_get(line, "event")), event) == 0)
            json_array_append_new(events, line);
    }
    return events;
}

static double figure(const json_t *events, size_t index, const char *key)
{
    const json_t *value = json_object_get(json_array_get(events, index), key);
    ck_assert_msg(json_is_number(value), "no %s in event %zu", key, index);
    return json_number_value(value);
}

START_TEST(lists_make_a_trial_for_each_combination)
{
    const char *out =
        succeed(TRAIN "--hidden none --lr 1e-2,1/1000 --seed 4 --seed 5 --epochs 2 --json").out;
    json_t *results = events_in(out, "result");
    ck_assert_uint_eq(json_array_size(results), 8);
    ck_assert_uint_eq(json_array_size(events_in(out, "epoch")), 16);
    ck_assert_uint_eq(json_array_size(events_in(out, NULL)), 24);
    for (size_t i = 0; i < 8; i++) {
        ck_assert_double_eq(figure(results, i, "lr"), i % 4 < 2 ? 1e-2 : 1e-3);
        ck_assert_double_eq(figure(results, i, "seed"), 4 + i % 2);
        ck_assert_uint_eq(json_array_size(json_object_get(json_array_get(results, i), "hidden")),
                          i < 4 ? 2 : 0);
    }
}
END_TEST

START_TEST(eval_runs_a_result_with_no_further_flags)
{
    json_t *result =
        events_in(succeed(TRAIN "--activation gelu --output-activation tanh --epochs 3 "
                                "--test test --out out --publish live --json")
                      .out,
                  "result");
    succeed("tenshm publish saved out/trial-0.safetensors --device cpu");
    const char *const commands[] = {"tenshm eval saved test --device cpu --json",
                                    "tenshm eval live test --device cpu --json"};
    for (size_t i = 0; i < TSM_COUNT(commands); i++) {
        json_t *score = events_in(succeed(commands[i]).out, NULL);
        ck_assert_double_eq_tol(figure(score, 0, "loss"), figure(result, 0, "test_loss"), 1e-5);
        ck_assert_double_eq(figure(score, 0, "accuracy"), figure(result, 0, "test_accuracy"));
    }
}
END_TEST

START_TEST(eval_takes_the_arrays_that_were_trained_on)
{
    succeed(TRAIN "--input y --labels y --publish classes");
    succeed(TRAIN "--input y --labels x --loss mse --publish numbers");
    json_t *score = events_in(succeed("tenshm eval classes test --device cpu --json").out, NULL);
    ck_assert_double_gt(figure(score, 0, "loss"), 0);
    score = events_in(succeed("tenshm eval numbers test --device cpu --json").out, NULL);
    ck_assert(json_is_null(json_object_get(json_array_get(score, 0), "loss")));
    score =
        events_in(succeed("tenshm eval classes test --no-labels --device cpu --json").out, NULL);
    ck_assert(json_is_null(json_object_get(json_array_get(score, 0), "loss")));
    assert_refused("tenshm eval classes test --no-labels --labels y", 2, "not both");
}
END_TEST

#define TUNE "tenshm train examples --device cpu --init out/trial-0.safetensors "

START_TEST(replacing_keeps_the_old_sweep_until_there_is_a_new_one)
{
    succeed(TRAIN "--out out --seed 1,2");
    succeed("cp -r out before");
    ASSERT_CONTAINS(
        process_run(TUNE "--out out --replace --optimizer sgd --lr 1e38 --weight-decay 10").err,
        "every trial diverged");
    succeed("diff -r out before");
}
END_TEST

START_TEST(tuning_in_place_resumes)
{
    succeed(TRAIN "--out out --seed 1,2");
    succeed(TUNE "--out unbroken --epochs 3");
    succeed(TUNE "--out out --replace");
    succeed(TUNE "--out out --resume --epochs 2");
    succeed(TUNE "--out out --resume --epochs 3");
    succeed("diff -r out unbroken");
}
END_TEST

/* What is in `out` is some whole epoch, and goes on as if nothing had happened. */
static void assert_resumes(void)
{
    unsigned long epoch =
        strtoul(tenshm_dataset_note(load_file("out/trial-0.safetensors"), "epoch"), NULL, 10);
    ck_assert_uint_gt(epoch, 0);
    char command[256];
    snprintf(command, sizeof(command), TRAIN "--out unbroken --epochs %lu", epoch + 2);
    succeed(command);
    snprintf(command, sizeof(command), TRAIN "--out out --resume --json --epochs %lu", epoch + 2);
    ck_assert_uint_eq(json_array_size(events_in(succeed(command).out, "epoch")), 2);
    succeed("cmp out/trial-0.safetensors unbroken/trial-0.safetensors");
}

START_TEST(a_signal_keeps_the_last_whole_epoch)
{
    int number = _i ? SIGTERM : SIGINT;
    struct process process = process_start(ENDLESS);
    await_output(process.out, "\"step\"", 3);
    process_signal(process, number);
    struct outcome outcome = process_finish(process);
    ck_assert_int_eq(outcome.status, -number);
    ASSERT_CONTAINS(outcome.err, "--resume");
    ck_assert_double_eq(figure(events_in(outcome.out, "result"), 0, "epoch"),
                        json_array_size(events_in(outcome.out, "epoch")));
    assert_resumes();
}
END_TEST

START_TEST(a_reader_that_leaves_loses_nothing)
{
    succeed("sh -c '" ENDLESS "| head -n 2'");
    assert_resumes();
}
END_TEST

START_TEST(it_saves_as_it_goes)
{
    struct process process = process_start(ENDLESS);
    ASSERT_EVENTUALLY(access("out/trial-0.safetensors", F_OK) == 0);
    process_signal(process, SIGKILL);
    process_finish(process);
    json_t *result = events_in(succeed(TRAIN "--out out --resume --json").out, NULL);
    ck_assert_uint_eq(json_array_size(result), 1);
    ck_assert_double_ge(figure(result, 0, "epoch"), 1);
}
END_TEST

START_TEST(divergence_is_reported_and_fails_only_if_nothing_is_left)
{
    struct outcome outcome = succeed(TRAIN "--optimizer sgd --activation none --lr 0.1,1e12");
    ASSERT_CONTAINS(outcome.err, "trial 1 diverged in epoch 1");
    ASSERT_CONTAINS(outcome.out, "  diverged\n");
    ASSERT_CONTAINS(outcome.out, "trial 0 has the least training loss");
    outcome = process_run(TRAIN "--optimizer sgd --activation none --lr 1e12");
    ck_assert_int_eq(outcome.status, 1);
    ASSERT_CONTAINS(outcome.err, "every trial diverged");
}
END_TEST

START_TEST(log_every_counts_steps_across_epochs)
{
    json_t *steps = events_in(succeed(TRAIN "--log-every 4 --epochs 2 --json").out, "step");
    ck_assert_uint_eq(json_array_size(steps), 5);
    ck_assert_double_eq(figure(steps, 2, "step"), 12);
    ck_assert_double_eq(figure(steps, 2, "epoch"), 2);
}
END_TEST

START_TEST(others_can_watch_the_metrics)
{
    struct process process = process_start(ENDLESS "--metrics metrics");
    await_output(process.out, "epoch", 1);
    struct process watcher = process_start("tenshm tail metrics");
    await_output(watcher.out, "test_accuracy", 1);
    process_signal(process, SIGINT);
    process_finish(process);
    process_finish(watcher);
}
END_TEST

START_TEST(the_demos_error_falls)
{
    const char *out = succeed("demo --device cpu --workers 2 --epochs 3").out;
    double last = 1;
    for (int epoch = 0; epoch < 3; epoch++) {
        ASSERT_CONTAINS(out, "error ");
        out = strstr(out, "error ") + strlen("error ");
        double error = strtod(out, NULL);
        ck_assert_double_lt(error, 0.8 * last);
        last = error;
    }
}
END_TEST

START_TEST(mistakes_get_one_clear_line)
{
    assert_refused(TRAIN "--hidden 8,,8", 2, "--hidden");
    assert_refused(TRAIN "--hidden 0", 2, "--hidden");
    assert_refused(TRAIN "--lr 1e-3,", 2, "--lr");
    assert_refused(TRAIN "--lr -1", 2, "negative");
    assert_refused(TRAIN "--momentum 0.9", 2, "--optimizer sgd");
    assert_refused(TRAIN "--resume", 2, "--out");
    assert_refused(TRAIN "--tf32", 2, "--tf32");
    assert_refused(TRAIN "--test absent", 1, "absent");
    assert_refused(TRAIN "--labels z", 1, "'z'");
    assert_refused(TRAIN "--init absent.safetensors", 1, "absent.safetensors");
    assert_refused(TRAIN "--out /dev/null/out", 1, "cannot make the folder");
    assert_refused(TRAIN "--publish a/b", 1, "name");
}
END_TEST

int main(void)
{
    TCase *tests = test_case("train-command");
    tcase_add_checked_fixture(tests, set_up, leave_scratch_folder);
    tcase_add_test(tests, lists_make_a_trial_for_each_combination);
    tcase_add_test(tests, eval_runs_a_result_with_no_further_flags);
    tcase_add_test(tests, eval_takes_the_arrays_that_were_trained_on);
    tcase_add_test(tests, replacing_keeps_the_old_sweep_until_there_is_a_new_one);
    tcase_add_test(tests, tuning_in_place_resumes);
    tcase_add_loop_test(tests, a_signal_keeps_the_last_whole_epoch, 0, 2);
    tcase_add_test(tests, a_reader_that_leaves_loses_nothing);
    tcase_add_test(tests, it_saves_as_it_goes);
    tcase_add_test(tests, divergence_is_reported_and_fails_only_if_nothing_is_left);
    tcase_add_test(tests, log_every_counts_steps_across_epochs);
    tcase_add_test(tests, others_can_watch_the_metrics);
    tcase_add_test(tests, the_demos_error_falls);
    tcase_add_test(tests, mistakes_get_one_clear_line);
    return run_case(tests);
}
