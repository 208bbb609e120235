/* The dataset and the model with which the checks try the library, on the host or on a GPU. */
#include <string.h>

#include "core/util.h"
#include "doctor.h"
#include "tools/common/cleanup.h"
#include "tools/common/errors.h"

enum { DATASET_WORDS = DOCTOR_DATASET_BYTES / sizeof(uint32_t), WIDTH = 64, ANSWER_SECONDS = 30 };

static uint32_t words[DATASET_WORDS];

static uint32_t pattern(size_t index)
{
    return (uint32_t)(index + 1) * 0x9e3779b1U;
}

int doctor_create_dataset(int device, struct tenshm_dataset **out)
{
    for (size_t i = 0; i < DATASET_WORDS; i++)
        words[i] = pattern(i);
    struct tenshm_array array = {"pattern", TENSHM_U32, 1, {DATASET_WORDS}, words};
    return tenshm_dataset_create("probe", &array, 1,
                                 &(struct tenshm_dataset_options){.device = device}, out);
}

int doctor_check_pattern(const void *data, int device)
{
    memset(words, 0, sizeof(words));
    CLI_TRY(tenshm_copy(words, TENSHM_HOST, data, device, sizeof(words), NULL));
    for (size_t i = 0; i < DATASET_WORDS; i++)
        if (words[i] != pattern(i))
            return cli_fail(EIO, "what was read back differs from what was written, at byte %zu",
                            i * sizeof(*words));
    return 0;
}

/* The model reverses its input. */
static int call_and_check(void)
{
    float row[WIDTH];
    for (int i = 0; i < WIDTH; i++)
        row[i] = (float)i;
    struct tenshm_array input = {"x", TENSHM_F32, 2, {1, WIDTH}, row};
    struct tenshm_client *client;
    struct tenshm_answer answer;
    CLI_TRY(tenshm_client_open("model", 0, &client));
    int result = tenshm_client_call(client, &input, 1, ANSWER_SECONDS, &answer);
    for (int i = 0; result == 0 && i < WIDTH; i++)
        if (((const float *)answer.arrays[0].data)[i] != row[WIDTH - 1 - i])
            result = cli_fail(EIO, "a small model gave a wrong answer");
    tenshm_client_close(client);
    return result;
}

int doctor_serve_model(int device)
{
    static float matrix[WIDTH][WIDTH];
    for (int i = 0; i < WIDTH; i++)
        matrix[i][WIDTH - 1 - i] = 1;
    struct tenshm_array array = {"0.weight", TENSHM_F32, 2, {WIDTH, WIDTH}, matrix};
    TSM_CLEANUP(tenshm_weights_close_pointer) struct tenshm_weights *weights = NULL;
    struct tenshm_engine engine;
    struct tenshm_server *server;
    CLI_TRY(tenshm_weights_create("model", &array, 1, NULL, &weights));
    CLI_TRY(tenshm_dense_engine(weights, &(struct tenshm_dense_options){device, "none"}, &engine));
    CLI_TRY(tenshm_server_create("model", &engine, NULL, &server));
    int result = tenshm_server_start(server);
    if (result == 0)
        result = call_and_check();
    tenshm_server_close(server);
    return result;
}
