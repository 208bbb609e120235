/* The dense engine against a float64 reference, on OpenBLAS and on cuBLAS. */
#include <math.h>
#include <stdatomic.h>

#include "tests/support/fixtures.h"

enum { MAX_LAYERS = 20, MAX_WIDTH = 16400 };

/* A state_dict, with each tensor also in float64, exactly as it is stored. */
struct network {
    size_t layers, count;
    const char *activation, *output_activation;
    /* If set, its inputs are 0 or 1. Otherwise they are 0 to 255, and are scaled. */
    bool unscaled;
    unsigned widths[MAX_LAYERS + 1];
    double *weights[MAX_LAYERS], *biases[MAX_LAYERS];
    struct tenshm_array arrays[2 * MAX_LAYERS];
};

static double *add_tensor(struct network *network, struct tenshm_array array, size_t layer,
                          uint64_t *seed)
{
    size_t count = array.shape[0] * (array.ndim == 2 ? array.shape[1] : 1);
    double *exact = calloc(count, sizeof(double));
    for (size_t i = 0; i < count; i++)
        exact[i] =
            ((double)(random_next(seed) % 2001) / 1000 - 1) * 2 / sqrt(network->widths[layer]);
    array.data = calloc(count, sizeof(double));
    REQUIRE(tenshm_convert(array.data, array.dtype, exact, TENSHM_F64, count, 1) == 0);
    REQUIRE(tenshm_convert(exact, TENSHM_F64, array.data, array.dtype, count, 1) == 0);
    char *name;
    REQUIRE(asprintf(&name, "module.net.%zu.%s", 2 * layer, array.name) > 0);
    array.name = name;
    network->arrays[network->count++] = array;
    return exact;
}

/* Add the last layer first, to test the ordering, and give the second layer no bias. */
static void add_tensors(struct network *network, enum tenshm_dtype dtype, uint64_t seed)
{
    network->count = 0;
    for (size_t i = network->layers; i-- > 0;) {
        unsigned outputs = network->widths[i + 1];
        network->weights[i] = add_tensor(
            network, matrix_of("weight", dtype, outputs, network->widths[i], NULL), i, &seed);
        network->biases[i] =
            i == 1 ? NULL : add_tensor(network, vector_of("bias", dtype, outputs, NULL), i, &seed);
    }
}

static double activate(const char *name, double x)
{
    if (strcmp(name, "relu") == 0)
        return fmax(x, 0);
    if (strcmp(name, "tanh") == 0)
        return tanh(x);
    if (strcmp(name, "sigmoid") == 0)
        return 1 / (1 + exp(-x));
    return strcmp(name, "gelu") == 0 ? x / 2 * erfc(-x / sqrt(2)) : x;
}

static void check_row(const struct network *network, const uint8_t *input, const float *answer)
{
    static double in[MAX_WIDTH], out[MAX_WIDTH];
    for (unsigned i = 0; i < network->widths[0]; i++)
        in[i] = network->unscaled ? input[i] : input[i] / 255.0;
    for (size_t layer = 0; layer < network->layers; layer++) {
        unsigned width = network->widths[layer];
        for (unsigned o = 0; o < network->widths[layer + 1]; o++) {
            double sum = network->biases[layer] ? network->biases[layer][o] : 0;
            for (unsigned i = 0; i < width; i++)
                sum += network->weights[layer][o * width + i] * in[i];
            out[o] = activate(layer + 1 < network->layers ? network->activation
                                                          : network->output_activation,
                              sum);
        }
        memcpy(in, out, network->widths[layer + 1] * sizeof(*in));
    }
    for (unsigned o = 0; o < network->widths[network->layers]; o++)
        REQUIRE(fabs(answer[o] - out[o]) < 5e-5 * (1 + fabs(out[o])));
}

static void check_answer(const struct network *network, const uint8_t *inputs, uint64_t rows,
                         const struct tenshm_answer *answer)
{
    unsigned outputs = network->widths[network->layers];
    REQUIRE(answer->count == 1 && answer->arrays->shape[0] == rows &&
            answer->arrays->shape[1] == outputs);
    for (uint64_t row = 0; row < rows; row++)
        check_row(network, inputs + row * network->widths[0],
                  (float *)answer->arrays->data + row * outputs);
}

static struct tenshm_array random_rows(const struct network *network, uint64_t rows, uint64_t seed)
{
    uint8_t *values = malloc(rows * network->widths[0] + 1);
    for (size_t i = 0; i < rows * network->widths[0]; i++)
        values[i] = (uint8_t)(random_next(&seed) % (network->unscaled ? 2 : 256));
    return matrix_of("x", TENSHM_U8, rows, network->widths[0], values);
}

/* `versions` holds the network of the odd versions, and then that of the even ones. */
static uint64_t check_call(struct tenshm_client *client, const struct network *versions,
                           uint64_t rows, enum tenshm_dtype dtype)
{
    struct tenshm_array bytes = random_rows(versions, rows, rows + getpid()), input = bytes;
    TSM_AUTO_FREE void *stored = bytes.data,
                       *converted = input.data = calloc(tenshm_array_bytes(&bytes) + 1, 8);
    input.dtype = dtype;
    REQUIRE(tenshm_convert(converted, dtype, stored, TENSHM_U8, tenshm_array_bytes(&bytes), 1) ==
            0);
    struct tenshm_answer answer;
    REQUIRE(tenshm_client_call(client, &input, 1, 60, &answer) == 0);
    check_answer(&versions[(answer.version - 1) % 2], stored, rows, &answer);
    return answer.version;
}

static struct tenshm_weights *create_weights(const struct network *network, int device)
{
    struct tenshm_note notes[] = {{"activation", network->activation}, {"input_scale", "1/255"}};
    struct tenshm_weights *weights;
    struct tenshm_dataset_options options = {TENSHM_REPLACE, device, notes, 2 - network->unscaled};
    REQUIRE(tenshm_weights_create("model", network->arrays, network->count, &options, &weights) ==
            0);
    return weights;
}

struct service {
    struct tenshm_weights *weights;
    struct tenshm_server *server;
    struct tenshm_client *client;
};

static int (*start_dense)(void *context, struct tenshm_batch *batch);
static atomic_bool server_is_paused;
static atomic_size_t last_piece_count;

/* Blocks while the server is paused, so that the requests that arrive meanwhile form one batch. */
static int start_unless_paused(void *context, struct tenshm_batch *batch)
{
    size_t count;
    tenshm_batch_pieces(batch, &count);
    last_piece_count = count;
    while (server_is_paused)
        usleep(100);
    return start_dense(context, batch);
}

static struct service serve(const struct network *network, bool keep_version)
{
    struct service service;
    struct tenshm_engine engine;
    struct tenshm_dense_options options = {.device = DEVICE,
                                           .output_activation = network->output_activation};
    REQUIRE(tenshm_weights_open("model", 0, &service.weights) == 0);
    REQUIRE(tenshm_dense_engine(service.weights, &options, &engine) == 0);
    start_dense = engine.start;
    engine.start = start_unless_paused;
    REQUIRE(tenshm_server_create("model", &engine,
                                 &(struct tenshm_server_options){.keep_version = keep_version},
                                 &service.server) == 0);
    REQUIRE(tenshm_server_start(service.server) == 0);
    REQUIRE(tenshm_client_open("model", 0, &service.client) == 0);
    return service;
}

static void end_service(const struct service *service)
{
    tenshm_client_close(service->client);
    ASSERT_OK(tenshm_server_close(service->server));
    tenshm_weights_close(service->weights);
}

static struct network small_network(uint64_t seed)
{
    struct network network = {
        .layers = 2, .activation = "relu", .output_activation = "none", .widths = {32, 20, 10}};
    add_tensors(&network, TENSHM_F32, seed);
    return network;
}

START_TEST(answers_match_the_reference_for_every_activation_and_dtype)
{
    const char *activations[] = {"relu", "tanh", "sigmoid", "gelu", "none"};
    const enum tenshm_dtype dtypes[] = {TENSHM_F32, TENSHM_F16, TENSHM_BF16, TENSHM_F64};
    const struct network shapes[] = {
        {.layers = 1, .widths = {1100, 1300}},
        {.layers = 3, .widths = {784, 65, 128, 10}},
        {.layers = 7, .widths = {3, 8, 8, 8, 8, 8, 8, 1}}, /* Has both a net.2 and a net.10. */
    };
    for (size_t round = 0; round < 20; round++) {
        struct network network = shapes[round % 3];
        network.activation = activations[round % 5];
        network.output_activation = activations[round / 4];
        add_tensors(&network, dtypes[round % 4], round);
        /* Weights on the host are served too, as on a machine that cannot share device memory. */
        struct tenshm_weights *weights =
            create_weights(&network, round % 8 < 4 ? DEVICE : TENSHM_HOST);
        struct service service = serve(&network, false);
        check_call(service.client, &network, 1, TENSHM_F32);
        check_call(service.client, &network, 0, TENSHM_F32);
        check_call(service.client, &network, 21, TENSHM_U8);
        check_call(service.client, &network, round < 6 ? 300 : 9,
                   round < 3 ? TENSHM_U8 : TENSHM_F32);
        check_call(service.client, &network, 3, dtypes[round / 5]);
        end_service(&service);
        tenshm_weights_close(weights);
    }
}
END_TEST

/*
 * These cover each path on a GPU. It runs up to 8 layers in one launch, but uses cuBLAS for a layer
 * of over 16,384 inputs, or of over 4,096 for a single row. Pieces of 128 KiB or more are moved by
 * copy calls.
 */
static const struct network mixes[] = {
    {.layers = 8, .widths = {40, 33, 8, 17, 64, 9, 20, 31, 1100}},
    {.layers = 9, .widths = {1100, 33, 8, 17, 64, 9, 20, 31, 12, 5}},
    {.layers = 17,
     .widths = {1100, 9, 20, 31, 12, 40, 33, 8, 17, 64, 9, 20, 31, 12, 40, 33, 8, 1101}},
    {.layers = 3, .widths = {MAX_WIDTH, 8, 33, 5}},
    {.layers = 4, .widths = {12, 7, MAX_WIDTH, 6, 1100}},
    {.layers = 2, .widths = {5, MAX_WIDTH - 1, 12}},
    {.layers = 3, .widths = {4100, 8, 4099, 3}},
};

START_TEST(answers_match_the_reference_for_every_mix_of_layers_and_of_ways_in_and_out)
{
    const enum tenshm_dtype dtypes[] = {TENSHM_F32, TENSHM_U8, TENSHM_F16, TENSHM_F64};
    const uint64_t row_counts[] = {1, 2, 13, 130};
    struct network network = mixes[_i / 2];
    network.unscaled = _i % 2;
    network.activation = "tanh";
    network.output_activation = "none";
    add_tensors(&network, TENSHM_F32, _i);
    create_weights(&network, DEVICE);
    struct service service = serve(&network, false);
    for (size_t i = 0; i < TSM_COUNT(dtypes); i++)
        for (size_t k = 0; k < TSM_COUNT(row_counts); k++)
            check_call(service.client, &network, row_counts[k], dtypes[i]);
    end_service(&service);
}
END_TEST

static void send_as_floats(struct tenshm_client *client, const struct tenshm_array *bytes)
{
    struct tenshm_array input = *bytes;
    uint64_t count = tenshm_array_bytes(bytes);
    TSM_AUTO_FREE void *floats = input.data = calloc(count + 1, sizeof(float));
    input.dtype = TENSHM_F32;
    ASSERT_OK(tenshm_convert(floats, TENSHM_F32, bytes->data, TENSHM_U8, count, 1));
    ASSERT_OK(tenshm_client_send(client, &input, 1, 60));
}

START_TEST(pieces_of_a_batch_get_their_own_rows_though_some_are_empty)
{
    enum { PIECES = 6 };
    const uint64_t rows[][PIECES] = {
        {0, 1, 0, 0, 1, 0}, {0, 3, 0, 21, 8, 0}, {0, 3, 0, 22, 8, 0}, {0, 150, 0, 1, 90, 0}};
    struct network network = {.layers = 2, .unscaled = true, .widths = {1100, 9, 1100}};
    network.activation = network.output_activation = "tanh";
    add_tensors(&network, TENSHM_F32, 1);
    create_weights(&network, DEVICE);
    struct service service = serve(&network, false);
    struct tenshm_client *clients[PIECES];
    struct tenshm_array inputs[PIECES], first = random_rows(&network, 1, 0);
    for (int i = 0; i < PIECES; i++) {
        ASSERT_OK(tenshm_client_open("model", 0, &clients[i]));
        check_call(clients[i], &network, rows[_i][i], TENSHM_F32); /* Sizes its buffer. */
        inputs[i] = random_rows(&network, rows[_i][i], i + 1);
    }
    last_piece_count = 0;
    server_is_paused = true;
    send_as_floats(service.client, &first);
    ASSERT_EVENTUALLY(last_piece_count > 0);
    for (int i = 0; i < PIECES; i++)
        send_as_floats(clients[i], &inputs[i]);
    server_is_paused = false;
    for (int i = 0; i < PIECES; i++) {
        struct tenshm_answer answer;
        ASSERT_OK(tenshm_client_receive(clients[i], 60, &answer));
        check_answer(&network, inputs[i].data, rows[_i][i], &answer);
    }
    ck_assert_uint_eq(last_piece_count, PIECES);
    end_service(&service);
}
END_TEST

START_TEST(range_of_a_dataset_larger_than_a_batch_is_answered_whole)
{
    struct network network = small_network(1);
    create_weights(&network, DEVICE);
    struct service service = serve(&network, false);
    struct tenshm_array rows = random_rows(&network, 20000, 1);
    for (int round = 0; round < 2; round++) {
        struct tenshm_dataset *dataset;
        struct tenshm_answer answer;
        ASSERT_OK(tenshm_dataset_create(
            NULL, &rows, 1,
            &(struct tenshm_dataset_options){.device = round ? DEVICE : TENSHM_HOST}, &dataset));
        ASSERT_OK(tenshm_client_send_range(service.client, dataset, (const char *[]){"x"}, 1, 3,
                                           19990, 60));
        ASSERT_OK(tenshm_client_receive(service.client, 60, &answer));
        check_answer(&network, (uint8_t *)rows.data + 3 * 32, 19990, &answer);
    }
    end_service(&service);
}
END_TEST

static void call_through_many_versions(void *versions)
{
    struct tenshm_client *client;
    REQUIRE(tenshm_client_open("model", 60, &client) == 0);
    for (uint64_t call = 0;
         check_call(client, versions, call % 50 ? 1 + call % 3 : 9000, TENSHM_U8) < 60; call++)
        continue;
    REQUIRE(!has_mapped("libcuda") && !has_mapped("blas"));
}

START_TEST(each_call_is_answered_by_the_one_version_that_it_names)
{
    struct network versions[2] = {small_network(1), small_network(2)};
    pid_t callers[8];
    for (int i = 0; i < 8; i++)
        callers[i] = child_start(call_through_many_versions, versions);
    struct tenshm_weights *weights = create_weights(&versions[0], _i ? TENSHM_HOST : DEVICE);
    struct service service = serve(&versions[0], false);
    for (uint64_t version = 2; version <= 60; version++) {
        const struct network *next = &versions[(version - 1) % 2];
        ASSERT_OK(tenshm_weights_publish(weights, next->arrays, next->count, NULL));
        ck_assert_uint_eq(check_call(service.client, versions, 1, TENSHM_F32), version);
    }
    for (int i = 0; i < 8; i++)
        child_join(callers[i]);
    end_service(&service);
}
END_TEST

static void call_once(void *network)
{
    struct tenshm_client *client;
    REQUIRE(tenshm_client_open("model", 0, &client) == 0);
    check_call(client, network, 2, TENSHM_U8);
}

START_TEST(server_can_keep_its_version_and_serves_children_forked_later)
{
    struct network network = small_network(1);
    struct tenshm_weights *weights = create_weights(&network, DEVICE);
    struct service service = serve(&network, true);
    ASSERT_OK(tenshm_weights_publish(weights, network.arrays, network.count, NULL));
    ck_assert_uint_eq(check_call(service.client, &network, 1, TENSHM_U8), 1);
    run_children(3, call_once, &network);

    struct tenshm_array wrong = vector_of("x", TENSHM_U8, 32, (uint8_t[32]){0});
    struct tenshm_answer answer;
    ASSERT_FAILS(tenshm_client_call(service.client, &wrong, 1, 30, &answer), EINVAL,
                 "rows of 32 real numbers, and the input is U8[32]");
    end_service(&service);
}
END_TEST

static void do_nothing(void *unused)
{
    (void)unused;
}

START_TEST(process_can_fork_while_its_server_computes)
{
    struct network network = {
        .layers = 1, .activation = "none", .output_activation = "none", .widths = {1000, 1000}};
    add_tensors(&network, TENSHM_F32, 1);
    create_weights(&network, DEVICE);
    struct service service = serve(&network, false);
    struct tenshm_array rows = random_rows(&network, 1000, 1);
    for (int round = 0; round < 10; round++) {
        ASSERT_OK(tenshm_client_send(service.client, &rows, 1, 60));
        run_children(3, do_nothing, NULL);
    }
    check_call(service.client, &network, 20, TENSHM_U8);
    end_service(&service);
}
END_TEST

static int try_model(const struct tenshm_array *arrays, size_t count,
                     struct tenshm_dense_options options)
{
    struct tenshm_weights *weights;
    struct tenshm_engine engine;
    options.device = DEVICE;
    ASSERT_OK(tenshm_weights_create(NULL, arrays, count, NULL, &weights));
    int code = tenshm_dense_engine(weights, &options, &engine);
    if (code == 0)
        engine.destroy(engine.context);
    tenshm_weights_close(weights);
    return code;
}

START_TEST(what_cannot_run_is_refused_by_name)
{
    float zeros[64] = {0};
    const struct tenshm_dense_options relu = {.activation = "relu"};
    struct tenshm_array arrays[2] = {matrix_of("0.weight", TENSHM_F32, 4, 3, zeros)};
    const struct {
        struct tenshm_array array;
        const char *message;
    } cases[] = {
        {vector_of("1.weight", TENSHM_F32, 4, zeros),
         "'1.weight', F32[4]: a Linear layer's weight has two axes"},
        {vector_of("1.running_mean", TENSHM_F32, 4, zeros), "'1.running_mean'"},
        {vector_of("1.bias", TENSHM_F32, 4, zeros),
         "'1.bias', F32[4]: it is a bias with no weight"},
        {vector_of("0.bias", TENSHM_F32, 3, zeros), "'0.bias', F32[3]"},
        {matrix_of("1.weight", TENSHM_I8, 2, 4, zeros), "'1.weight', I8[2,4]"},
        {matrix_of("1.weight", TENSHM_F32, 2, 5, zeros),
         "'1.weight' takes 5 inputs, but '0.weight' before it gives 4"},
        {matrix_of("head.weight", TENSHM_F32, 2, 4, zeros), "'0' or 'head' comes first"},
    };
    for (size_t i = 0; i < TSM_COUNT(cases); i++) {
        arrays[1] = cases[i].array;
        ASSERT_FAILS(try_model(arrays, 2, relu), EINVAL, cases[i].message);
    }
    ASSERT_OK(try_model(arrays, 2,
                        (struct tenshm_dense_options){.activation = "ReLU", .layers = "0, head"}));
    ASSERT_FAILS(try_model(arrays, 2, (struct tenshm_dense_options){.layers = "0,head"}), EINVAL,
                 "give --activation");
    ASSERT_FAILS(try_model(arrays, 2, (struct tenshm_dense_options){.layers = "0"}), EINVAL,
                 "leaves out 'head'");
    ASSERT_FAILS(try_model(arrays, 2, (struct tenshm_dense_options){.layers = "0,0"}), EINVAL,
                 "named twice");
    ASSERT_FAILS(try_model(arrays, 1, (struct tenshm_dense_options){.activation = "swish"}), EINVAL,
                 "unknown activation 'swish'");
    arrays[0].name = "weight";
    ASSERT_OK(try_model(arrays, 1, (struct tenshm_dense_options){0}));
}
END_TEST

int main(void)
{
    if (DEVICE != TENSHM_HOST)
        require_gpu();
    TCase *tests = test_case("dense");
    tcase_add_test(tests, answers_match_the_reference_for_every_activation_and_dtype);
    tcase_add_loop_test(tests,
                        answers_match_the_reference_for_every_mix_of_layers_and_of_ways_in_and_out,
                        0, 2 * TSM_COUNT(mixes));
    tcase_add_loop_test(tests, pieces_of_a_batch_get_their_own_rows_though_some_are_empty, 0, 4);
    tcase_add_test(tests, range_of_a_dataset_larger_than_a_batch_is_answered_whole);
    tcase_add_loop_test(tests, each_call_is_answered_by_the_one_version_that_it_names, 0,
                        DEVICE == TENSHM_HOST ? 1 : 2);
    tcase_add_test(tests, server_can_keep_its_version_and_serves_children_forked_later);
    tcase_add_test(tests, process_can_fork_while_its_server_computes);
    tcase_add_test(tests, what_cannot_run_is_refused_by_name);
    return run_case(tests);
}
