/* Several processes and one GPU: each finds the right card, and only the server pays for CUDA. */
#include "tests/support/fixtures.h"
#include "tests/support/payload.h"
#include "tools/common/nvml.h"

static struct gate ready;

static void keep_on_gpu(void *unused)
{
    (void)unused;
    struct tenshm_array number = vector_of("number", TENSHM_I32, 1, &(int){7});
    struct tenshm_dataset_options options = {TENSHM_KEEP, DEVICE};
    REQUIRE(tenshm_dataset_create("data", &number, 1, &options, &(struct tenshm_dataset *){0}) ==
            0);
}

START_TEST(a_gpu_is_found_however_the_reader_numbers_it)
{
    child_join(child_start(keep_on_gpu, NULL));
    /* The cards that this process may use, by UUID and backwards. */
    char uuids[4096] = "";
    FILE *list = popen("nvidia-smi ${CUDA_VISIBLE_DEVICES:+-i $CUDA_VISIBLE_DEVICES} "
                       "--query-gpu=uuid --format=csv,noheader | tac | paste -sd,",
                       "re");
    ck_assert(list && fscanf(list, "%4095s", uuids) == 1 && pclose(list) == 0);
    setenv("CUDA_VISIBLE_DEVICES", uuids, 1);
    ck_assert_int_eq(open_number("data"), 7);
    ASSERT_OK(tenshm_remove("data"));
}
END_TEST

static void serve_a_doubling_layer(void *unused)
{
    (void)unused;
    struct tenshm_array layer = matrix_of("weight", TENSHM_F32, 1, 1, &(float){2});
    struct tenshm_weights *weights;
    struct tenshm_engine engine;
    struct tenshm_server *server;
    REQUIRE(tenshm_weights_create("model", &layer, 1, NULL, &weights) == 0);
    REQUIRE(tenshm_dense_engine(weights, &(struct tenshm_dense_options){DEVICE}, &engine) == 0);
    REQUIRE(tenshm_server_create("model", &engine, NULL, &server) == 0);
    tenshm_server_run(server);
}

static void call_and_stay(void *unused)
{
    (void)unused;
    struct tenshm_client *client;
    struct tenshm_answer answer;
    struct tenshm_array row = matrix_of("x", TENSHM_F32, 1, 1, &(float){21});
    REQUIRE(tenshm_client_open("model", 60, &client) == 0);
    REQUIRE(tenshm_client_call(client, &row, 1, 60, &answer) == 0);
    REQUIRE(*(float *)answer.arrays->data == 42);
    REQUIRE(!has_mapped("libcu") && !has_mapped("nvidia"));
    report_and_hang(&ready);
}

static void note_use(void *wanted, const struct nvml_use *use)
{
    if (use->pid == ((struct nvml_use *)wanted)->pid)
        *(struct nvml_use *)wanted = *use;
}

static void look_up_use(void *wanted)
{
    nvml_each_use(note_use, wanted);
}

/* Asked in a child, or the workers that are forked later would inherit NVML's mappings. */
static double gpu_mebibytes(pid_t process)
{
    struct nvml_use *use = shared_memory(sizeof(*use));
    use->pid = process;
    child_join(child_start(look_up_use, use));
    return (double)use->bytes / TSM_MIB; /* 0 in containers where the driver has other pids. */
}

START_TEST(a_hundred_workers_load_no_cuda_and_take_no_gpu_memory)
{
    pid_t server = child_start(serve_a_doubling_layer, NULL), workers[100];
    start_ready_children(workers, 1, &ready, call_and_stay, NULL);
    double few = gpu_mebibytes(server);
    start_ready_children(workers + 1, 99, &ready, call_and_stay, NULL);
    double many = gpu_mebibytes(server);
    printf("the server's GPU memory: %.0f MiB, then %.0f\n", few, many);
    fflush(stdout);
    ck_assert_double_le(many, few + 16);
}
END_TEST

int main(void)
{
    require_gpu();
    TCase *tests = test_case("system-gpu");
    tcase_add_test(tests, a_gpu_is_found_however_the_reader_numbers_it);
    tcase_add_test(tests, a_hundred_workers_load_no_cuda_and_take_no_gpu_memory);
    return run_case(tests);
}
