/* `tenshm eval`, `tenshm serve`, the demo and the Evaluate benchmark, on the CPU. */
#include <math.h>
#include <signal.h>

#include "tests/support/command.h"

#define EVAL "tenshm eval model data --device cpu --activation relu "
#define SERVE "tenshm serve model --device cpu --activation relu"
#define LONG_EVAL EVAL "--labels y --batch 1 --json "

enum { CLASSES = 3, FEW_ROWS = 1003, MANY_ROWS = 100000, WORKERS = 4 };

/* The model is the identity, and row i is 2 in column i % 3. Every fifth label is wrong. */
static float identity[CLASSES][CLASSES] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};
static const struct tenshm_array layer = {"weight", TENSHM_F32, 2, {CLASSES, CLASSES}, identity};
static uint8_t x[MANY_ROWS][CLASSES];
static int64_t y[MANY_ROWS];

static struct tenshm_weights *weights;
static struct tenshm_dataset *dataset;

static void make_model_and_rows(void)
{
    ASSERT_OK(tenshm_weights_create("model", &layer, 1, NULL, &weights));
    for (unsigned row = 0; row < MANY_ROWS; row++) {
        x[row][row % CLASSES] = 2;
        y[row] = (row + (row % 5 == 0)) % CLASSES;
    }
}

static void share_arrays(const struct tenshm_array *arrays, size_t count)
{
    ASSERT_OK(tenshm_dataset_create("data", arrays, count, NULL, &dataset));
}

static void share_rows(uint64_t rows)
{
    share_arrays((struct tenshm_array[]){{"y", TENSHM_I64, 1, {rows}, y},
                                         {"x", TENSHM_U8, 2, {rows, CLASSES}, x}},
                 2);
}

static void publish_zeros(void)
{
    struct tenshm_array zeros = layer;
    zeros.data = (float[CLASSES * CLASSES]){0};
    ASSERT_OK(tenshm_weights_publish(weights, &zeros, 1, NULL));
}

static void assert_nothing_is_left(void)
{
    tenshm_dataset_close(TSM_TAKE(dataset));
    tenshm_weights_close(TSM_TAKE(weights));
    ASSERT_EVENTUALLY(namespace_files() == 0);
}

static double figure(struct outcome outcome, const char *key)
{
    json_t *value = json_object_get(json_loads(outcome.out, 0, NULL), key);
    ck_assert_msg(outcome.status == 0 && json_is_number(value), "no %s in: %s%s", key, outcome.out,
                  outcome.err);
    return json_number_value(value);
}

static void assert_scores(struct outcome outcome, unsigned rows)
{
    unsigned correct = rows - (rows + 4) / 5;
    ck_assert_double_eq(figure(outcome, "rows"), rows);
    ck_assert_double_eq(figure(outcome, "correct"), correct);
    ck_assert_double_eq_tol(figure(outcome, "loss"), log(exp(2) + 2) - 2.0 * correct / rows, 1e-9);
}

static const char *const commands[] = {
    EVAL "--json --labels y",
    EVAL "--json --labels y --input x --workers 1 --batch 5000",
    EVAL "--json --labels y --workers 100 --start spawn",
    EVAL "--json --labels y --workers 100 --start fork",
    EVAL "--json --labels y --workers 7 --batch 1002",
};

START_TEST(eval_scores_every_row_once)
{
    share_rows(FEW_ROWS);
    assert_scores(process_run(commands[_i]), FEW_ROWS);
    assert_nothing_is_left();
}
END_TEST

START_TEST(eval_writes_the_outputs_in_order)
{
    share_rows(FEW_ROWS);
    char path[] = "/tmp/tenshm-test-XXXXXX.npy";
    close(mkstemps(path, 4));
    setenv("OUT", path, 1);
    struct outcome outcome = process_run(EVAL "--input x --input-scale 1/4 --batch 7 --out $OUT");
    struct tenshm_dataset *saved;
    int loaded = tenshm_dataset_load(NULL, &(struct tenshm_source){path, "o"}, 1, NULL, 0, &saved);
    unlink(path);
    ASSERT_CONTAINS(outcome.out, "rows     1,003\nrows/s");
    ASSERT_OK(loaded);

    const struct tenshm_array *outputs = tenshm_dataset_array(saved, "o");
    ck_assert(outputs->shape[0] == FEW_ROWS && outputs->shape[1] == CLASSES);
    for (unsigned i = 0; i < FEW_ROWS * CLASSES; i++)
        REQUIRE(((float *)outputs->data)[i] * 4 == ((uint8_t *)x)[i]);
}
END_TEST

START_TEST(eval_counts_nan_as_wrong)
{
    identity[1][1] = NAN;
    ASSERT_OK(tenshm_weights_publish(weights, &layer, 1, NULL));
    share_rows(FEW_ROWS);
    struct outcome outcome = process_run(EVAL "--labels y --json");
    ck_assert_double_eq(figure(outcome, "correct"), 0);
    ASSERT_CONTAINS(outcome.out, "\"loss\": null");
}
END_TEST

static const char *const refusals[][2] = {
    {"tenshm eval absent data", "absent"},
    {"tenshm eval model absent", "absent"},
    {EVAL "--input absent", "absent"},
    {EVAL "--labels y", "say with --input"},
    {EVAL "--input x --labels short", "'short' has 2 rows, but 'x' has 4"},
    {EVAL "--input x --labels x", "one number a row"},
    {EVAL "--input x --labels high -n 50",
     "row 1 of 'high' is 3, but the model's classes are 0 to 2"},
    {EVAL "--input x --labels part", "row 2 of 'part' is 0.5"},
    {EVAL "--input x --labels minus", "row 0 of 'minus' is -1"},
    {EVAL "--input empty", "'empty' has no rows"},
    {EVAL "--input y -n 50", "3"},
    {EVAL "--input x --layers absent", "absent"},
    {EVAL "--input x --out /absent/logits.npy", "cannot write '/absent/logits.npy'"},
    {EVAL "--input x --device cuda:99", "tenshm eval: "},
};

START_TEST(eval_refuses_bad_input_in_one_line)
{
    struct tenshm_array arrays[] = {
        {"x", TENSHM_U8, 2, {4, CLASSES}, x},
        {"y", TENSHM_I64, 1, {4}, y},
        {"short", TENSHM_I64, 1, {2}, y},
        {"high", TENSHM_U8, 2, {4, 1}, (uint8_t[]){0, 3, 0, 0}},
        {"part", TENSHM_F32, 1, {4}, (float[]){0, 1, 0.5F, 2}},
        {"minus", TENSHM_I8, 1, {4}, (int8_t[]){-1, 0, 0, 0}},
        {"empty", TENSHM_U8, 2, {0, CLASSES}, x},
    };
    share_arrays(arrays, TSM_COUNT(arrays));
    assert_refused(refusals[_i][0], 1, refusals[_i][1]);
    assert_nothing_is_left();
}
END_TEST

static bool some_server_has_answered(void)
{
    TSM_AUTO_FREE struct tenshm_object *objects = NULL;
    size_t count = 0;
    struct tenshm_server_stats stats = {0};
    ASSERT_OK(tenshm_list(&objects, &count));
    for (size_t i = 0; i < count; i++)
        if (objects[i].kind == TENSHM_SERVER)
            tenshm_server_stats(strtok(objects[i].name, "@"), &stats);
    return stats.rows > 0;
}

static struct process start_long_eval(const char *command)
{
    share_rows(MANY_ROWS);
    struct process eval = process_start(command);
    ASSERT_EVENTUALLY(some_server_has_answered());
    return eval;
}

static pid_t supervisor_of(struct process process)
{
    pid_t supervisor = 0;
    REQUIRE(children_of(process.pid, &supervisor, 1) == 1);
    return supervisor;
}

START_TEST(killed_workers_and_new_weights_change_nothing_in_eval)
{
    struct process eval = start_long_eval(_i ? LONG_EVAL "--start fork" : LONG_EVAL);
    /* With the server stopped, the run cannot end early, and workers die with jobs in hand. */
    child_stop(eval.pid);
    publish_zeros();
    pid_t workers[WORKERS];
    REQUIRE(children_of(supervisor_of(eval), workers, WORKERS) == WORKERS);
    for (int i = 0; i < WORKERS; i++)
        REQUIRE(kill(workers[i], SIGKILL) == 0);
    child_resume(eval.pid);

    struct outcome outcome = process_finish(eval);
    assert_scores(outcome, MANY_ROWS);
    ck_assert_double_eq(figure(outcome, "workers_replaced"), WORKERS);
    ck_assert_double_eq(figure(outcome, "version"), 1);
    assert_nothing_is_left();
}
END_TEST

static const int endings[] = {SIGINT, SIGTERM, SIGKILL};

START_TEST(an_ended_eval_leaves_nothing)
{
    struct process eval = start_long_eval(LONG_EVAL);
    process_signal(eval, endings[_i]);
    struct outcome outcome = process_finish(eval);
    ck_assert_int_eq(outcome.status, -endings[_i]);
    ck_assert_str_eq(outcome.out, "");
    ck_assert_str_eq(outcome.err, "");
    assert_nothing_is_left();
}
END_TEST

START_TEST(eval_fails_if_its_supervisor_is_killed)
{
    struct process eval = start_long_eval(LONG_EVAL);
    kill(supervisor_of(eval), SIGKILL);
    struct outcome outcome = process_finish(eval);
    ck_assert_int_eq(outcome.status, 1);
    ASSERT_CONTAINS(outcome.err, "supervisor");
    assert_nothing_is_left();
}
END_TEST

static int call(struct tenshm_client *client, struct tenshm_answer *answer)
{
    struct tenshm_array row = {"x", TENSHM_U8, 2, {1, CLASSES}, x};
    return tenshm_client_call(client, &row, 1, 10, answer);
}

START_TEST(serve_follows_the_weights_until_ctrl_c)
{
    bool keep = _i;
    struct process serve = process_start(keep ? SERVE " --keep-version" : SERVE);
    struct tenshm_client *client;
    struct tenshm_answer answer;
    ASSERT_OK(tenshm_client_open("model", 10, &client));
    ASSERT_OK(call(client, &answer));
    ck_assert(answer.version == 1 && *(float *)answer.arrays[0].data == 2);
    publish_zeros();
    ASSERT_OK(call(client, &answer));
    ck_assert(answer.version == 2U - keep && *(float *)answer.arrays[0].data == 2 * keep);

    process_signal(serve, SIGINT);
    struct outcome outcome = process_finish(serve);
    ck_assert_int_eq(outcome.status, 0);
    ASSERT_CONTAINS(outcome.err, "serving 'model' on cpu");
    tenshm_client_close(client);
    assert_nothing_is_left();
}
END_TEST

START_TEST(a_killed_server_fails_its_clients_and_frees_its_name)
{
    struct process serve = process_start(SERVE " --name policy");
    struct tenshm_client *client;
    struct tenshm_answer answer;
    ASSERT_OK(tenshm_client_open("policy", 10, &client));
    assert_refused(SERVE " --name policy", 1, "policy");
    process_signal(serve, SIGKILL);
    process_finish(serve);
    ASSERT_FAILS(call(client, &answer), EOWNERDEAD, "policy");

    serve = process_start(SERVE " --name policy");
    await_output(serve.err, "serving", 1);
    ASSERT_OK(call(client, &answer));
    process_signal(serve, SIGKILL);
    process_finish(serve);
    tenshm_client_close(client);
    assert_nothing_is_left();
}
END_TEST

START_TEST(the_demo_survives_a_kill_and_stops_on_ctrl_c)
{
    struct process demo = process_start("demo --device cpu --epochs 1000");
    await_output(demo.out, "were ready", 1);
    pid_t worker = 0;
    REQUIRE(children_of(supervisor_of(demo), &worker, 1) == 1 && kill(worker, SIGKILL) == 0);
    await_output(demo.out, "all 100 results are within", 2);
    process_signal(demo, SIGINT);
    struct outcome outcome = process_finish(demo);
    ck_assert_int_eq(outcome.status, -SIGINT);
    ck_assert_str_eq(outcome.err, "");
    assert_nothing_is_left();
}
END_TEST

START_TEST(the_benchmark_runs_and_its_workers_map_no_blas)
{
    struct outcome outcome = process_run("bench/serving/dense --device cpu -n 8 --shape 30,20,10 "
                                         "--json --seconds 0.1 --idle 0.1 --reads 2000");
    ck_assert_msg(outcome.status == 0, "%s", outcome.err);
    ASSERT_CONTAINS(outcome.out, "\"map CUDA or BLAS\", \"value\": 0.0,");
    ASSERT_CONTAINS(outcome.out, "\"publishing: reads\", \"value\": 2000.0,");
}
END_TEST

int main(void)
{
    TCase *tests = test_case("eval");
    tcase_add_checked_fixture(tests, make_model_and_rows, NULL);
    tcase_add_loop_test(tests, eval_scores_every_row_once, 0, TSM_COUNT(commands));
    tcase_add_test(tests, eval_writes_the_outputs_in_order);
    tcase_add_test(tests, eval_counts_nan_as_wrong);
    tcase_add_loop_test(tests, eval_refuses_bad_input_in_one_line, 0, TSM_COUNT(refusals));
    tcase_add_loop_test(tests, killed_workers_and_new_weights_change_nothing_in_eval, 0, 2);
    tcase_add_loop_test(tests, an_ended_eval_leaves_nothing, 0, TSM_COUNT(endings));
    tcase_add_test(tests, eval_fails_if_its_supervisor_is_killed);
    tcase_add_loop_test(tests, serve_follows_the_weights_until_ctrl_c, 0, 2);
    tcase_add_test(tests, a_killed_server_fails_its_clients_and_frees_its_name);
    tcase_add_test(tests, the_demo_survives_a_kill_and_stops_on_ctrl_c);
    tcase_add_test(tests, the_benchmark_runs_and_its_workers_map_no_blas);
    return run_case(tests);
}
