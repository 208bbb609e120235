/* Workers in C that call a dense server. evaluate.py and shapes.py run it beside its peers. */
#include "dense.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "bench/harness/perceptron.h"
#include "core/util.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"
#include "tools/common/keeper-pid.h"
#include "tools/common/options.h"
#include "tools/common/output.h"

enum { KEY_SECONDS = 0x100, KEY_SHAPE, KEY_ROWS, KEY_RANGE, KEY_IDLE, KEY_READS, KEY_LAUNCHED };
#define WARM_UP_SECONDS 0.2
#define SETTLE_SECONDS 0.3

static struct {
    double seconds, idle_seconds, launched_at;
    uint64_t rows, reads;
    struct perceptron_shape shape;
    struct tenshm_dense_options dense;
    bool by_range;
} settings = {2, 2, 0, 1, 100000, {1, {1000, 1000}}, {TENSHM_AUTO, "relu"}};

static struct workers workers = {100, TENSHM_START_SPAWN, &dense_callbacks};
static struct perceptron models[MODELS];
static struct tenshm_dataset *expected, *sources[MODELS];
static struct perceptron_weights weights;
static char scenario[32];

static void report(const char *measure, double value, const char *unit)
{
    bench_report(scenario, settings.by_range ? "tenshm, C by range" : "tenshm, C", measure, value,
                 unit);
}

/* ---- Starting ------------------------------------------------------------------------------ */

static int share_inputs(void)
{
    struct tenshm_array inputs = {
        "inputs", TENSHM_F32, 2, {workers.count * settings.rows, settings.shape.widths[0]}};
    uint64_t bytes = tenshm_array_bytes(&inputs), seed = MODELS;
    TSM_AUTO_FREE float *values = inputs.data = malloc(bytes);
    if (!values)
        return cli_fail_memory();
    for (uint64_t i = 0; i < bytes / sizeof(float); i++)
        values[i] = perceptron_random(&seed);
    char rows[24];
    snprintf(rows, sizeof(rows), "%u", (unsigned)settings.rows);
    struct tenshm_note notes[] = {{NOTE_ROWS, rows},
                                  {NOTE_BY_RANGE, settings.by_range ? "1" : "0"}};
    return workers_share_plan(&workers, &inputs, 1, notes, TSM_COUNT(notes));
}

static int start(void)
{
    CLI_TRY(workers_start(&workers));
    CLI_TRY(share_inputs());
    perceptron_make(&models[0], &settings.shape, 0);
    CLI_TRY(perceptron_serve(&models[0], &settings.dense, &workers, &weights));
    report("start", cli_now() - settings.launched_at, "s");
    return 0;
}

static int share_expected_outputs(void)
{
    uint64_t inputs = settings.shape.widths[0];
    uint64_t outputs = settings.shape.widths[settings.shape.layers];
    struct tenshm_array array = {"expected", TENSHM_F32, 3, {workers.count, MODELS, outputs}};
    CLI_TRY(tenshm_dataset_declare(workers_object_name(workers.name, "expected").text, &array, 1,
                                   NULL, &expected));
    const float *from = tenshm_dataset_array(workers.plan, "inputs")->data;
    float *to = tenshm_dataset_array(expected, "expected")->data;
    for (unsigned model = 0; model < (settings.reads ? MODELS : 1); model++) {
        if (model > 0)
            perceptron_make(&models[model], &settings.shape, model);
        for (uint64_t job = 0; job < workers.count; job++) {
            double values[PERCEPTRON_MAX_WIDTH];
            CLI_TRY(tenshm_convert(values, TENSHM_F64, from + job * settings.rows * inputs,
                                   TENSHM_F32, inputs, 1));
            perceptron_apply(&models[model], values);
            CLI_TRY(tenshm_convert(to + (job * MODELS + model) * outputs, TENSHM_F32, values,
                                   TENSHM_F64, outputs, 1));
        }
    }
    return tenshm_dataset_publish(expected);
}

/* ---- Serving ------------------------------------------------------------------------------- */

/* The CPU time so far of the server, the workers, their supervisor and the keeper together. */
static double cpu_seconds(pid_t keeper)
{
    double sum = bench_cpu_seconds(keeper) + bench_cpu_seconds(workers.supervisor);
    for (unsigned rank = 0; rank < workers.count; rank++)
        sum += bench_cpu_seconds(workers.by_rank[rank].pid);
    return sum + bench_cpu_seconds(getpid());
}

static int add_stats(void *context, uint64_t index, const void *result, size_t size)
{
    (void)index, (void)size;
    struct call_stats *total = context;
    const struct call_stats *stats = result;
    total->calls += stats->calls;
    total->wrong += stats->wrong;
    total->versions = tsm_max(total->versions, stats->versions);
    bench_histogram_merge(&total->round_trips, &stats->round_trips);
    return 0;
}

static int run_workers(struct dense_job_args job_args, struct call_stats *total)
{
    return workers_run(&workers, workers.count, (struct tenshm_bytes){&job_args, sizeof(job_args)},
                       add_stats, total);
}

static int check_answers(const struct call_stats *total)
{
    return total->wrong ? cli_fail(EIO, "%s answers were wrong", cli_grouped(total->wrong).text)
                        : 0;
}

static int measure_serving(pid_t keeper)
{
    struct call_stats total = {0};
    double cpu = cpu_seconds(keeper), started = cli_now(), from = started + WARM_UP_SECONDS;
    CLI_TRY(run_workers((struct dense_job_args){from, from + settings.seconds}, &total));
    double cores = (cpu_seconds(keeper) - cpu) / (cli_now() - started);

    report("throughput", (double)(total.calls * settings.rows) / settings.seconds, "rows/s");
    report("round trip p50", 1e6 * bench_histogram_percentile(&total.round_trips, 0.5), "us");
    report("round trip p99", 1e6 * bench_histogram_percentile(&total.round_trips, 0.99), "us");
    report("CPU used", cores, "cores");
    return check_answers(&total);
}

static int measure_memory(void)
{
    uint64_t pss = 0, with_libraries = 0, on_gpu;
    for (unsigned rank = 0; rank < workers.count; rank++) {
        pid_t pid = workers.by_rank[rank].pid;
        pss += bench_pss(pid);
        with_libraries += bench_maps(pid, "libcuda") || bench_maps(pid, "blas");
    }
    report("worker PSS", (double)pss / workers.count / TSM_MIB, "MiB");
    report("parent PSS", (double)bench_pss(getpid()) / TSM_MIB, "MiB");
    report("map CUDA or BLAS", (double)with_libraries, "workers");
    if (settings.dense.device == TENSHM_HOST)
        return 0;
    CLI_TRY(tenshm_device_memory_used(settings.dense.device, &on_gpu));
    report("GPU memory", (double)on_gpu / TSM_MIB, "MiB");
    return 0;
}

static void measure_idling(pid_t keeper)
{
    bench_sleep(SETTLE_SECONDS);
    double cpu = cpu_seconds(keeper), started = cli_now();
    bench_sleep(settings.idle_seconds);
    report("idle CPU", 100 * (cpu_seconds(keeper) - cpu) / (cli_now() - started), "% of a core");
}

/* ---- Publishing ---------------------------------------------------------------------------- */

/* Copy each model to the device that the weights are on, where a trainer would have it. */
static int place_sources(void)
{
    struct tenshm_dataset_options options = {.device = weights.device};
    for (unsigned i = 0; i < MODELS; i++)
        CLI_TRY(
            tenshm_dataset_create(NULL, models[i].arrays, models[i].count, &options, &sources[i]));
    return 0;
}

static int publish_next(void)
{
    size_t count;
    const struct tenshm_array *arrays =
        tenshm_dataset_arrays(sources[tenshm_weights_latest(weights.published) % MODELS], &count);
    return tenshm_weights_publish(weights.published, arrays, count, NULL);
}

static void *keep_publishing(void *stop)
{
    /* Relaxed, as the flag carries no data. */
    while (!atomic_load_explicit((atomic_bool *)stop, memory_order_relaxed))
        BENCH_OK(publish_next());
    return NULL;
}

/* Every answer reads all of the weights, and is checked against the version that it names. */
static int measure_reads_under_publishing(void)
{
    atomic_bool stop = false;
    pthread_t publisher;
    struct call_stats total = {0};
    struct dense_job_args job_args = {.calls = 1 + (settings.reads - 1) / workers.count,
                                      .check_every_answer = true};
    CLI_TRY(place_sources());
    BENCH_REQUIRE((errno = pthread_create(&publisher, NULL, keep_publishing, &stop)) == 0);
    double started = cli_now();
    int result = run_workers(job_args, &total);
    double seconds = cli_now() - started;
    atomic_store_explicit(&stop, true, memory_order_relaxed);
    pthread_join(publisher, NULL);
    CLI_TRY(result);

    report("publishing: reads", (double)total.calls, "reads");
    report("publishing: versions", (double)total.versions, "seen by a worker");
    report("publishing: mixed", (double)total.wrong, "reads");
    report("publishing: throughput", (double)(total.calls * settings.rows) / seconds, "rows/s");
    return check_answers(&total);
}

/* ---- The program --------------------------------------------------------------------------- */

static int run(void)
{
    CLI_TRY(start());
    CLI_TRY(share_expected_outputs());
    pid_t keeper = keeper_pid();
    BENCH_REQUIRE(keeper > 0);
    CLI_TRY(measure_serving(keeper));
    CLI_TRY(measure_memory());
    if (settings.idle_seconds > 0)
        measure_idling(keeper);
    return settings.reads ? measure_reads_under_publishing() : 0;
}

static void close_all(void)
{
    workers_close(&workers);
    perceptron_close(&weights);
    tenshm_dataset_close(expected);
    for (unsigned i = 0; i < MODELS; i++) {
        tenshm_dataset_close(sources[i]);
        perceptron_free(&models[i]);
    }
}

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    (void)state;
    if (key == 'n')
        workers.count = cli_parse_count("--workers", value, 1, TENSHM_MAX_WORKERS);
    else if (key == KEY_SECONDS)
        settings.seconds = cli_parse_number("--seconds", value);
    else if (key == KEY_SHAPE)
        settings.shape = perceptron_parse_shape(value);
    else if (key == KEY_ROWS)
        settings.rows = cli_parse_count("--rows", value, 1, 1000000);
    else if (key == KEY_RANGE)
        settings.by_range = true;
    else if (key == KEY_IDLE)
        settings.idle_seconds = cli_parse_number("--idle", value);
    else if (key == KEY_READS)
        settings.reads = cli_parse_count("--reads", value, 0, UINT32_MAX);
    else if (key == 'q')
        settings.idle_seconds = 0, settings.reads = 0;
    else if (key == KEY_LAUNCHED)
        settings.launched_at = cli_parse_number("--launched-at", value);
    else if (key == CLI_KEY_DEVICE)
        settings.dense.device = cli_parse_device(value);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

int main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"workers", 'n', "N", 0, "Workers, each waiting for its answer (default 100)"},
        {"seconds", KEY_SECONDS, "S", 0, "How long they call (default 2)"},
        {"shape", KEY_SHAPE, "A,B,...", 0, "The model's widths (default 1000,1000)"},
        {"rows", KEY_ROWS, "N", 0, "Rows in a request (default 1)"},
        {"by-range", KEY_RANGE, NULL, 0, "Send them as a range of a dataset, rather than a copy"},
        {"idle", KEY_IDLE, "S", 0, "How long to watch them idle (default 2)"},
        {"reads", KEY_READS, "N", 0, "Answers to check under constant publishing (default 100000)"},
        {"quick", 'q', NULL, 0, "Set the last two to 0, which skips them"},
        {"launched-at", KEY_LAUNCHED, "S", 0, "When this command was given, by CLOCK_MONOTONIC"},
        CLI_OPTION_DEVICE,
        CLI_OPTION_JSON,
        {0},
    };
    static const struct argp argp = {options, parse_option, NULL,
                                     "Time many workers that call one server.\vExample:\n"
                                     "  bench/serving/dense --quick -n 16 --shape 784,512,512,10"};
    worker_main_if_spawned(argc, argv, &dense_callbacks);
    settings.launched_at = cli_now();
    bool json = cli_parse(&argp, argc, argv, NULL, 0, 0).json;
    if (settings.seconds <= 0)
        cli_misuse("--seconds must be above 0");

    /* A new namespace needs a new keeper, so the keeper's start and CPU time are measured too. */
    char space[32];
    snprintf(space, sizeof(space), "evaluate-%d", getpid());
    setenv("TENSHM_NAMESPACE", space, 1);
    snprintf(scenario, sizeof(scenario), "%u worker%s", workers.count,
             workers.count == 1 ? "" : "s");
    bench_begin("evaluate", json);
    int result = run();
    close_all();
    return cli_finish(result);
}
