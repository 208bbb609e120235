/* What the graph engine refuses. Running it takes captured graphs, so tests/python does that. */
#include "tests/support/support.h"

enum { GPU = TENSHM_CUDA(0) };

static struct tenshm_array rows_of(uint64_t rows)
{
    return (struct tenshm_array){"x", TENSHM_F32, 2, {rows, 3}, .device = GPU};
}

static void count(void *context)
{
    ++*(int *)context;
}

/* The engine refuses `options`, and still destroys their context, once. */
static void assert_refused(struct tenshm_graph_options options, const char *text)
{
    int destroyed = 0;
    options.destroy = count;
    options.context = &destroyed;
    struct tenshm_engine engine;
    ASSERT_FAILS(tenshm_graph_engine(&options, &engine), EINVAL, text);
    ck_assert_int_eq(destroyed, 1);
}

START_TEST(engine_needs_a_graph_or_a_function)
{
    assert_refused((struct tenshm_graph_options){.device = GPU}, "needs a graph, or a function");
}
END_TEST

START_TEST(every_array_of_a_graph_has_its_rows_and_is_on_the_gpu)
{
    struct tenshm_array input = rows_of(4), output = rows_of(2);
    struct tenshm_graph graph = {&input, 0, &input, &output, 1, 1};
    const struct tenshm_graph_options options = {GPU, &graph, 1};
    assert_refused(options, "a graph for 4 rows has the array F32[2,3]");
    output = rows_of(4);
    output.device = TENSHM_HOST;
    assert_refused(options, "be on the engine's GPU");
    graph.lane = TENSHM_MAX_DEPTH;
    assert_refused(options, "a lane below 4");
}
END_TEST

START_TEST(mirror_matches_an_array_of_the_weights)
{
    float values[2][3] = {0};
    struct tenshm_array array = rows_of(4), mirror = rows_of(4);
    const struct tenshm_array stored = {"x", TENSHM_F32, 2, {2, 3}, values};
    const struct tenshm_graph graph = {&array, 0, &array, &array, 1, 1};
    struct tenshm_graph_options options = {GPU, &graph, 1, .mirrors = &mirror, .mirror_count = 1};
    assert_refused(options, "mirrors need weights");
    ASSERT_OK(tenshm_weights_create(NULL, &stored, 1, NULL, &options.weights));
    assert_refused(options, "the mirror of 'x' must be F32[2,3]");
    tenshm_weights_close(options.weights);
}
END_TEST

START_TEST(host_has_no_streams)
{
    void *stream;
    ASSERT_FAILS(tenshm_stream_create(TENSHM_HOST, &stream), EINVAL, "need a GPU");
}
END_TEST

int main(void)
{
    TCase *tests = test_case("graph");
    tcase_add_test(tests, engine_needs_a_graph_or_a_function);
    tcase_add_test(tests, every_array_of_a_graph_has_its_rows_and_is_on_the_gpu);
    tcase_add_test(tests, mirror_matches_an_array_of_the_weights);
    tcase_add_test(tests, host_has_no_streams);
    return run_case(tests);
}
