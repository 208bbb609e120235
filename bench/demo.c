/*
 * The Evaluate job. Linear(1000, 1000) learns to mirror its input, and each epoch publishes its
 * weights. Workers take datasets that it has never seen from a queue, send their rows to the server
 * one at a time, and report through a ring.
 */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "bench/harness/harness.h"
#include "bench/harness/perceptron.h"
#include "core/util.h"
#include "tools/common/cleanup.h"
#include "tools/common/clock.h"
#include "tools/common/device.h"
#include "tools/common/errors.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "tools/common/workers.h"

enum { WIDTH = 1000, DATASETS = 100, ROWS = 200, TRAINING_ROWS = 2048 };
enum { KEY_EPOCHS = 0x100 };
#define TOLERANCE 1e-5
#define LEARNING_RATE 10.0

struct dataset_result {
    uint64_t version;
    double error; /* The mean squared error. */
    /* A weighted mean of the outputs. Each row has its own weight, so swapped answers change it. */
    double mean[WIDTH];
};

struct demo {
    uint64_t epochs;
    struct tenshm_dense_options options;
    struct workers workers;
    struct tenshm_dataset *datasets[DATASETS], *examples;
    struct tenshm_trainer *trainer;
    struct tenshm_dataset *state; /* The trainer's latest weights, which `model` points into. */
    struct perceptron model;
    struct perceptron_weights weights;
    struct dataset_result results[DATASETS];
};

static double weight_of(unsigned row)
{
    return (row + 1) / (ROWS * (ROWS + 1) / 2.0);
}

static struct workers_name dataset_name(const char *name, uint64_t index)
{
    return workers_object_name(name, cli_grouped(index).text);
}

/* ---- Workers ------------------------------------------------------------------------------- */

static int evaluate_dataset(struct worker_context *worker, struct worker_job job,
                            struct worker_result *out)
{
    TSM_CLEANUP(tenshm_dataset_close_pointer) struct tenshm_dataset *dataset = NULL;
    CLI_TRY(tenshm_dataset_open(dataset_name(worker->name, job.index).text, 0, &dataset));
    int8_t(*pixels)[WIDTH] = tenshm_dataset_array(dataset, "x")->data;
    struct dataset_result *summary = worker->state;
    *summary = (struct dataset_result){0};

    for (unsigned row = 0; row < ROWS; row++) {
        struct tenshm_array input = {"x", TENSHM_I8, 2, {1, WIDTH}, pixels[row]};
        struct tenshm_answer answer;
        CLI_TRY(tenshm_client_call(worker->client, &input, 1, TENSHM_FOREVER, &answer));
        const float *output = answer.arrays[0].data;
        for (unsigned i = 0; i < WIDTH; i++) {
            double difference = output[i] - pixels[row][WIDTH - 1 - i];
            summary->error += difference * difference / (ROWS * WIDTH);
            summary->mean[i] += weight_of(row) * output[i];
        }
        summary->version = answer.version;
    }
    out->parts[0] = (struct tenshm_bytes){summary, sizeof(*summary)};
    return 0;
}

static const struct worker_callbacks callbacks = {sizeof(struct dataset_result), NULL,
                                                  evaluate_dataset};

/* ---- The parent ---------------------------------------------------------------------------- */

static void draw_signs(int8_t *pixels, size_t rows, uint64_t seed)
{
    for (size_t i = 0; i < rows * WIDTH; i++)
        pixels[i] = perceptron_random(&seed) < 0.5F ? -1 : 1;
}

static int make_dataset(struct demo *demo, uint64_t index)
{
    struct tenshm_array x = {"x", TENSHM_I8, 2, {ROWS, WIDTH}};
    CLI_TRY(tenshm_dataset_declare(dataset_name(demo->workers.name, index).text, &x, 1, NULL,
                                   &demo->datasets[index]));
    draw_signs(tenshm_dataset_array(demo->datasets[index], "x")->data, ROWS, ~index);
    return tenshm_dataset_publish(demo->datasets[index]);
}

static int make_examples(struct demo *demo)
{
    const struct tenshm_array arrays[] = {{"x", TENSHM_I8, 2, {TRAINING_ROWS, WIDTH}},
                                          {"y", TENSHM_I8, 2, {TRAINING_ROWS, WIDTH}}};
    CLI_TRY(tenshm_dataset_declare(NULL, arrays, TSM_COUNT(arrays), NULL, &demo->examples));
    int8_t(*x)[WIDTH] = tenshm_dataset_array(demo->examples, "x")->data;
    int8_t(*y)[WIDTH] = tenshm_dataset_array(demo->examples, "y")->data;
    draw_signs((int8_t *)x, TRAINING_ROWS, 0);
    for (unsigned row = 0; row < TRAINING_ROWS; row++)
        for (unsigned i = 0; i < WIDTH; i++)
            y[row][i] = x[row][WIDTH - 1 - i];
    return tenshm_dataset_publish(demo->examples);
}

static int fetch_weights(struct demo *demo)
{
    tenshm_dataset_close(TSM_TAKE(demo->state));
    CLI_TRY(tenshm_trainer_weights(demo->trainer, 0, &demo->state));
    const struct tenshm_array *arrays = tenshm_dataset_arrays(demo->state, &demo->model.count);
    memcpy(demo->model.arrays, arrays, demo->model.count * sizeof(*arrays));
    return 0;
}

static int start_trainer(struct demo *demo)
{
    CLI_TRY(make_examples(demo));
    CLI_TRY(cli_choose_device(&demo->options.device));
    CLI_TRY(tenshm_device_shrink_context(demo->options.device));
    struct tenshm_train_options options = {
        .device = demo->options.device,
        .dataset = demo->examples,
        .input = "x",
        .labels = "y",
        .learning_rates = &(double){LEARNING_RATE},
        .learning_rate_count = 1,
        .loss = TENSHM_MSE,
        .optimizer = TENSHM_SGD,
        .epochs = demo->epochs,
    };
    CLI_TRY(tenshm_trainer_create(&options, &demo->trainer));
    return fetch_weights(demo);
}

static int train(struct demo *demo, uint64_t epoch)
{
    size_t count;
    const struct tenshm_trial *trial = tenshm_trainer_trials(demo->trainer, &count);
    while (trial->epochs < epoch) {
        CLI_TRY(tenshm_trainer_advance(demo->trainer));
        if (trial->diverged)
            return cli_fail(EIO, "the training diverged");
    }
    CLI_TRY(fetch_weights(demo));
    return tenshm_weights_publish(demo->weights.published, demo->model.arrays, demo->model.count,
                                  NULL);
}

static int start(struct demo *demo)
{
    CLI_TRY(workers_start(&demo->workers));
    for (uint64_t i = 0; i < DATASETS; i++)
        CLI_TRY(make_dataset(demo, i));
    CLI_TRY(workers_share_plan(&demo->workers, NULL, 0, NULL, 0));
    CLI_TRY(start_trainer(demo));
    return perceptron_serve(&demo->model, &demo->options, &demo->workers, &demo->weights);
}

static int keep_result(void *context, uint64_t index, const void *result, size_t size)
{
    (void)size;
    ((struct demo *)context)->results[index] = *(const struct dataset_result *)result;
    return 0;
}

/* The model is linear, so the mean of its outputs is its output for the mean of the inputs. */
static int check_result(const struct demo *demo, unsigned index, uint64_t version, double *worst)
{
    const struct dataset_result *summary = &demo->results[index];
    if (summary->version != version)
        return cli_fail(EIO, "dataset %u got version %" PRIu64 " after %" PRIu64 " was published",
                        index, summary->version, version);
    int8_t(*pixels)[WIDTH] = tenshm_dataset_array(demo->datasets[index], "x")->data;
    double values[WIDTH] = {0};
    for (unsigned row = 0; row < ROWS; row++)
        for (unsigned i = 0; i < WIDTH; i++)
            values[i] += weight_of(row) * pixels[row][i];
    perceptron_apply(&demo->model, values);

    for (unsigned i = 0; i < WIDTH; i++) {
        double error = fabs(values[i] - summary->mean[i]);
        if (!(error <= TOLERANCE))
            return cli_fail(EIO, "dataset %u is %g from the float64 reference", index, error);
        *worst = fmax(*worst, error);
    }
    return 0;
}

static int run_epoch(struct demo *demo, uint64_t epoch)
{
    CLI_TRY(train(demo, epoch));
    double started = cli_now();
    CLI_TRY(workers_run(&demo->workers, DATASETS, (struct tenshm_bytes){0}, keep_result, demo));
    double seconds = cli_now() - started, worst = 0, error = 0;
    for (unsigned i = 0; i < DATASETS; i++) {
        CLI_TRY(check_result(demo, i, tenshm_weights_version(demo->weights.published), &worst));
        error += demo->results[i].error / DATASETS;
    }
    printf("epoch %" PRIu64 ": error %.4f; %9s rows/s; all %d results are within %.0e of float64\n",
           epoch, error, cli_grouped((uint64_t)(DATASETS * ROWS / seconds)).text, DATASETS, worst);
    fflush(stdout);
    return 0;
}

static int print_memory(const struct demo *demo)
{
    int device = demo->options.device;
    uint64_t on_gpu = 0, pss = 0, measured = 0;
    if (device != TENSHM_HOST)
        CLI_TRY(tenshm_device_memory_used(device, &on_gpu));
    for (unsigned rank = 0; rank < demo->workers.count; rank++) {
        uint64_t bytes = bench_pss(demo->workers.by_rank[rank].pid);
        pss += bytes;
        measured += bytes > 0;
    }
    printf("GPU memory:      %s\n",
           device != TENSHM_HOST ? cli_size(on_gpu).text : "none (ran on the CPU)");
    printf("memory a worker: %s (PSS)\n", cli_size(pss / tsm_max(measured, 1)).text);
    if (demo->workers.deaths)
        printf("%" PRIu64 " workers died and were replaced\n", demo->workers.deaths);
    return 0;
}

static int run(struct demo *demo)
{
    double started = cli_now();
    CLI_TRY(start(demo));
    printf("%u workers, %d datasets of %d rows and Linear(%d, %d) were ready in %.2f s\n",
           demo->workers.count, DATASETS, ROWS, WIDTH, WIDTH, cli_now() - started);
    for (uint64_t epoch = 1; epoch <= demo->epochs; epoch++)
        CLI_TRY(run_epoch(demo, epoch));
    return print_memory(demo);
}

static void close_demo(struct demo *demo)
{
    workers_close(&demo->workers);
    for (unsigned i = 0; i < DATASETS; i++)
        tenshm_dataset_close(demo->datasets[i]);
    perceptron_close(&demo->weights);
    tenshm_dataset_close(demo->state);
    tenshm_trainer_close(demo->trainer);
    tenshm_dataset_close(demo->examples);
}

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct demo *demo = state->input;
    if (key == 'n')
        demo->workers.count = cli_parse_count("--workers", value, 1, TENSHM_MAX_WORKERS);
    else if (key == KEY_EPOCHS)
        demo->epochs = cli_parse_count("--epochs", value, 1, UINT32_MAX);
    else if (key == CLI_KEY_DEVICE)
        demo->options.device = cli_parse_device(value);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

int main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"workers", 'n', "N", 0, "Worker processes (default 100)"},
        {"epochs", KEY_EPOCHS, "N", 0, "Epochs to train and evaluate (default 5)"},
        CLI_OPTION_DEVICE,
        {0},
    };
    static const struct argp argp = {options, parse_option, NULL,
                                     "Train one model, and check each epoch with many workers."
                                     "\vExample:\n  ./dev demo --epochs 20"};
    static struct demo demo = {
        .epochs = 5,
        .options = {.device = TENSHM_AUTO, .activation = "none"},
        .workers = {100, TENSHM_START_SPAWN, &callbacks},
    };
    worker_main_if_spawned(argc, argv, &callbacks);
    cli_parse(&argp, argc, argv, &demo, 0, 0);
    int result = run(&demo);
    close_demo(&demo);
    return cli_finish(result);
}
