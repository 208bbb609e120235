/* A worker of the fork-versus-spawn benchmark: it gets its data or its model, and then uses it. */
#include <string.h>
#include <sys/mman.h>

#include "core/util.h"
#include "leader.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"

enum { FIRST_BYTES = 1 << 20, FIRST_STRINGS = 4096, TIMEOUT_SECONDS = 120 };
#define CALL_SECONDS 0.3

static uint64_t offsets_size(struct data_shape shape)
{
    return shape.records ? (shape.records + 1) * sizeof(int64_t) : 0;
}

uint64_t data_block_size(struct data_shape shape)
{
    return offsets_size(shape) + shape.bytes;
}

struct tenshm_array data_view(struct data_shape shape, void *block)
{
    return (struct tenshm_array){
        DATA_NAME,
        TENSHM_U8,
        1,
        {shape.bytes},
        (char *)block + offsets_size(shape),
        .ragged = shape.records ? TENSHM_RAGGED_TEXT : TENSHM_NOT_RAGGED,
        .records = shape.records,
        .offsets = shape.records ? block : NULL,
    };
}

/* A cache line at a time, in four sums, so that memory is the limit. */
static uint64_t sum_words(const char *bytes, uint64_t size)
{
    uint64_t sums[4] = {0}, line[8];
    for (uint64_t at = 0; at + sizeof(line) <= size; at += sizeof(line)) {
        memcpy(line, bytes + at, sizeof(line));
        for (unsigned i = 0; i < 4; i++)
            sums[i] += line[i] + line[i + 4];
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

uint64_t data_checksum(const struct tenshm_array *data, uint64_t units)
{
    if (!data->ragged)
        return sum_words(data->data, tsm_min(units, data->shape[0]));
    uint64_t sum = 0;
    for (uint64_t i = 0; i < tsm_min(units, data->records); i++) {
        const void *text;
        uint64_t length;
        BENCH_OK(tenshm_array_record(data, i, &text, &length));
        sum += length + ((const unsigned char *)text)[length - 1];
    }
    return sum;
}

int model_serve(const char *server_name, const char **actual_name)
{
    struct tenshm_weights *weights;
    struct tenshm_engine engine;
    struct tenshm_server *server;
    CLI_TRY(tenshm_weights_open(MODEL_NAME, 0, &weights));
    CLI_TRY(tenshm_dense_engine(weights, &(struct tenshm_dense_options){TENSHM_CUDA(0), "relu"},
                                &engine));
    CLI_TRY(tenshm_server_create(server_name, &engine, NULL, &server));
    *actual_name = tenshm_server_name(server);
    return tenshm_server_start(server);
}

int model_call(struct tenshm_client *client, uint64_t *first_output)
{
    static float row[MODEL_WIDTH] = {1};
    struct tenshm_array input = {"x", TENSHM_F32, 2, {1, MODEL_WIDTH}, row};
    struct tenshm_answer answer;
    CLI_TRY(tenshm_client_call(client, &input, 1, TIMEOUT_SECONDS, &answer));
    *first_output = 0;
    memcpy(first_output, answer.arrays[0].data, sizeof(float));
    return 0;
}

static struct tenshm_array copy_data(const struct shared_state *shared)
{
    uint64_t size = data_block_size(shared->shape);
    char *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    BENCH_REQUIRE(block != MAP_FAILED);
    madvise(block, size, MADV_HUGEPAGE);
    for (uint64_t done = 0; done < size;) {
        ssize_t got = pread(shared->data_file, block + done, size - done, (off_t)done);
        BENCH_REQUIRE(got > 0);
        done += (uint64_t)got;
    }
    return data_view(shared->shape, block);
}

static struct tenshm_array attach_data(void)
{
    struct tenshm_dataset *dataset;
    BENCH_OK(tenshm_dataset_open(DATA_NAME, 0, &dataset));
    return *tenshm_dataset_array(dataset, DATA_NAME);
}

static void report_and_wait(const struct shared_state *shared, int gate)
{
    char token = 0;
    BENCH_REQUIRE(write(shared->done, &token, 1) == 1);
    if (read(gate, &token, 1) != 1 || shared->units_to_read == 0)
        _exit(0);
}

static void read_data(const struct shared_state *shared, struct worker_progress *mine,
                      struct tenshm_array data)
{
    mine->ready = cli_now();
    mine->checksum = data_checksum(&data, data.ragged ? FIRST_STRINGS : FIRST_BYTES);
    mine->first_result = cli_now();
    report_and_wait(shared, shared->go);
    mine->checksum = data_checksum(&data, shared->units_to_read);
    mine->units = shared->units_to_read;
}

static void call_model(const struct shared_state *shared, struct worker_progress *mine)
{
    const char *server = MODEL_NAME;
    struct tenshm_client *client;
    if (shared->access == OWN_CONTEXT)
        BENCH_OK(model_serve(NULL, &server));
    BENCH_OK(tenshm_client_open(server, TIMEOUT_SECONDS, &client));
    mine->ready = cli_now();
    BENCH_OK(model_call(client, &mine->checksum));
    mine->first_result = cli_now();
    report_and_wait(shared, shared->go);
    for (double end = cli_now() + CALL_SECONDS; cli_now() < end; mine->units++)
        BENCH_OK(model_call(client, &mine->checksum));
}

_Noreturn void starting_worker_main(struct shared_state *shared, unsigned rank,
                                    const struct tenshm_array *inherited)
{
    struct worker_progress *mine = &shared->workers[rank];
    mine->pid = getpid();
    if (shared->access == INHERITED)
        read_data(shared, mine, *inherited);
    else if (shared->access == COPIED)
        read_data(shared, mine, copy_data(shared));
    else if (shared->access == ATTACHED)
        read_data(shared, mine, attach_data());
    else
        call_model(shared, mine);
    mine->finished = cli_now();
    report_and_wait(shared, shared->leave);
    _exit(0);
}
