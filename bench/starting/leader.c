/* Fork versus spawn, in C. __main__.py runs it, and the same cases in Python. */
#include "leader.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "bench/harness/perceptron.h"
#include "core/util.h"
#include "tools/common/errors.h"
#include "tools/common/options.h"

enum { KEY_MEGABYTES = 0x100, KEY_STRINGS, KEY_GPU, KEY_MEMORY_BUDGET };
/* An upper estimate of what a context with cuBLAS takes, both in RAM and on the GPU. */
#define CONTEXT_BYTES (800 * TSM_MIB)
/* A hundred contexts take long to come and go, and the Evaluate benchmark has measured them. */
enum { MOST_CONTEXTS = 32 };

static const struct start_method data_methods[] = {
    {"fork, inherited", TENSHM_START_FORK, INHERITED},
    {"fork, inherited huge", TENSHM_START_FORK, INHERITED, true},
    {"fork, attached", TENSHM_START_FORK, ATTACHED},
    {"spawn, copied", TENSHM_START_SPAWN, COPIED},
    {"spawn, attached", TENSHM_START_SPAWN, ATTACHED},
    {"fork server, copied", TENSHM_START_FORK_SERVER, COPIED},
    {"fork server, attached", TENSHM_START_FORK_SERVER, ATTACHED},
};

static const struct start_method gpu_methods[] = {
    {"spawn, a context each", TENSHM_START_SPAWN, OWN_CONTEXT},
    {"spawn, served", TENSHM_START_SPAWN, SERVED},
    {"fork, served", TENSHM_START_FORK, SERVED},
};

static struct {
    unsigned workers;
    struct data_shape shape;
    bool gpu;
    uint64_t memory_budget; /* Bytes of RAM that a case may take. */
} settings = {1, {.bytes = 400000000}, .memory_budget = UINT64_MAX};

static char scenario[64];

/* ---- The data ------------------------------------------------------------------------------ */

/* Strings have 16 to 47 letters. */
static uint64_t text_bytes(uint64_t strings)
{
    uint64_t cycles = strings / 32, rest = strings % 32;
    return strings * 16 + cycles * (31 * 32 / 2) + rest * (rest - 1) / 2;
}

static void fill(const struct tenshm_array *data)
{
    char letters[26 * 4096];
    for (size_t i = 0; i < sizeof(letters); i++)
        letters[i] = (char)('a' + i % 26);
    for (uint64_t at = 0; at < data->shape[0]; at += sizeof(letters))
        memcpy((char *)data->data + at, letters, tsm_min(sizeof(letters), data->shape[0] - at));
    for (uint64_t i = 0; data->ragged && i <= data->records; i++)
        data->offsets[i] = (int64_t)text_bytes(i);
}

static void hold_in_memory(struct trial *trial)
{
    uint64_t size = data_block_size(trial->shape);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    if (trial->method->access == COPIED) {
        /* Like a file in the page cache, which each worker reads. */
        trial->data_file = memfd_create("data", 0);
        BENCH_REQUIRE(ftruncate(trial->data_file, (off_t)size) == 0);
        flags = MAP_SHARED;
    }
    void *block = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, trial->data_file, 0);
    BENCH_REQUIRE(block != MAP_FAILED);
    madvise(block, size, trial->method->huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    trial->data = data_view(trial->shape, block);
    fill(&trial->data);
}

static int hold_in_dataset(struct trial *trial)
{
    struct tenshm_dataset *dataset;
    struct tenshm_array blank = {DATA_NAME,
                                 TENSHM_U8,
                                 1,
                                 {trial->shape.bytes},
                                 .ragged = trial->shape.records ? TENSHM_RAGGED_TEXT : 0,
                                 .records = trial->shape.records};
    CLI_TRY(tenshm_dataset_declare(DATA_NAME, &blank, 1, NULL, &dataset));
    trial->data = *tenshm_dataset_array(dataset, DATA_NAME);
    fill(&trial->data);
    return tenshm_dataset_publish(dataset);
}

static void skip(const struct start_method *method, uint64_t needed)
{
    bench_report(scenario, method->name, "skipped", (double)needed / 1e9, "GB would not fit");
}

static void run_on_data(const struct start_method *method)
{
    struct trial trial = {scenario, method, settings.workers, settings.shape, .data_file = -1};
    uint64_t needed =
        data_block_size(trial.shape) * (1 + (method->access == COPIED) * trial.workers);
    int result = needed > settings.memory_budget ? -ENOSPC : 0;
    if (result == 0 && method->access == ATTACHED)
        result = hold_in_dataset(&trial);
    else if (result == 0)
        hold_in_memory(&trial);
    if (result == -ENOSPC) {
        skip(method, needed);
        return;
    }
    BENCH_OK(result);
    trial_run(&trial);
}

/* ---- The GPU ------------------------------------------------------------------------------- */

/* Run `body` in a child. CUDA then never starts here, so later children can still use it. */
static bool succeeds_in_child(void (*body)(const struct start_method *method),
                              const struct start_method *method)
{
    pid_t child = fork();
    BENCH_REQUIRE(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(method);
        _exit(0);
    }
    int status;
    BENCH_REQUIRE(waitpid(child, &status, 0) == child);
    return status == 0;
}

static void publish_model(void)
{
    static struct perceptron model;
    struct tenshm_weights *weights;
    perceptron_make(&model, &(struct perceptron_shape){1, {MODEL_WIDTH, MODEL_WIDTH}}, 0);
    BENCH_OK(tenshm_weights_create(MODEL_NAME, model.arrays, model.count, NULL, &weights));
    perceptron_free(&model);
}

static void require_memory_for_contexts(const struct start_method *method)
{
    (void)method;
    struct tenshm_device_info info;
    BENCH_OK(tenshm_device_inspect(TENSHM_CUDA(0), &info));
    _exit(settings.workers * CONTEXT_BYTES > tsm_min(info.total_bytes, settings.memory_budget));
}

static void run_on_gpu(const struct start_method *method)
{
    if (method->access == OWN_CONTEXT && settings.workers > MOST_CONTEXTS)
        return;
    if (method->access == OWN_CONTEXT && !succeeds_in_child(require_memory_for_contexts, method)) {
        skip(method, settings.workers * CONTEXT_BYTES);
        return;
    }
    publish_model();
    trial_run(&(struct trial){scenario, method, settings.workers});
}

static void try_in_child(const struct start_method *method)
{
    const char *server = MODEL_NAME;
    struct tenshm_client *client;
    uint64_t output;
    bool works = (method->access == SERVED || model_serve(NULL, &server) == 0) &&
                 tenshm_client_open(server, 0, &client) == 0 && model_call(client, &output) == 0;
    bench_report("C, forked after CUDA", method->name, "outcome", NAN, works ? "works" : "fails");
}

static void fork_after_cuda(const struct start_method *unused)
{
    (void)unused;
    const char *name;
    publish_model();
    BENCH_OK(model_serve(MODEL_NAME, &name));
    BENCH_REQUIRE(succeeds_in_child(
        try_in_child, &(struct start_method){"its own context", .access = OWN_CONTEXT}));
    BENCH_REQUIRE(
        succeeds_in_child(try_in_child, &(struct start_method){"served", .access = SERVED}));
}

/* ---- The program --------------------------------------------------------------------------- */

/* PROGRAM --worker FD RANK. FD holds the shared state, and a fork server's RANK is "server". */
static _Noreturn void work(char **argv)
{
    struct shared_state *shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED,
                                       (int)strtol(argv[2], NULL, 10), 0);
    BENCH_REQUIRE(shared != MAP_FAILED);
    unsigned rank = (unsigned)strtoul(argv[3], NULL, 10);
    if (strcmp(argv[3], "server") == 0)
        BENCH_OK(tenshm_pool_supervise(NULL, &rank));
    starting_worker_main(shared, rank, NULL);
}

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    (void)state;
    if (key == 'n') {
        settings.workers = cli_parse_count("--workers", value, 1, MAX_WORKERS);
    } else if (key == KEY_MEGABYTES) {
        settings.shape.bytes = cli_parse_count("--megabytes", value, 1, 1000000) * 1000000;
    } else if (key == KEY_STRINGS) {
        settings.shape.records = cli_parse_count("--strings", value, 1, UINT32_MAX);
        settings.shape.bytes = text_bytes(settings.shape.records);
    } else if (key == KEY_MEMORY_BUDGET) {
        settings.memory_budget = cli_parse_count("--memory-budget", value, 0, UINT64_MAX);
    } else if (key == KEY_GPU) {
        settings.gpu = true;
    } else {
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static void name_scenario(void)
{
    char data[48] = "GPU";
    if (settings.shape.records)
        snprintf(data, sizeof(data), "%gM strings", (double)settings.shape.records / 1e6);
    else if (!settings.gpu)
        snprintf(data, sizeof(data), "%g MB", (double)settings.shape.bytes / 1e6);
    snprintf(scenario, sizeof(scenario), "C, %.24s, %u worker%s", data, settings.workers,
             settings.workers == 1 ? "" : "s");
}

int main(int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"workers", 'n', "N", 0, "Workers to start (default 1)"},
        {"megabytes", KEY_MEGABYTES, "N", 0, "They read an array of this size (default 400)"},
        {"strings", KEY_STRINGS, "N", 0, "They read this many strings instead"},
        {"gpu", KEY_GPU, NULL, 0, "They run Linear(1000, 1000) on the GPU instead"},
        {"memory-budget", KEY_MEMORY_BUDGET, "BYTES", 0, "Skip what needs more RAM than this"},
        CLI_OPTION_JSON,
        {0},
    };
    static const struct argp argp = {options, parse_option, NULL,
                                     "Time each way to start workers and give them their data.\v"
                                     "Example:\n  bench/starting/leader -n 10 --megabytes 400"};
    if (argc == 4 && strcmp(argv[1], WORKER_OPTION) == 0)
        work(argv);
    bool json = cli_parse(&argp, argc, argv, NULL, 0, 0).json;
    char space[32];
    snprintf(space, sizeof(space), "startup-%d", getpid());
    setenv("TENSHM_NAMESPACE", space, 1);
    name_scenario();
    bench_begin("starting", json);

    /* Each method runs in a process of its own, which holds the data in that form alone. */
    bool all_succeeded = true;
    for (size_t i = 0; !settings.gpu && i < TSM_COUNT(data_methods); i++)
        all_succeeded &=
            succeeds_in_child(run_on_data, &data_methods[i]) && tenshm_collect(NULL, NULL) == 0;
    for (size_t i = 0; settings.gpu && i < TSM_COUNT(gpu_methods); i++)
        all_succeeded &=
            succeeds_in_child(run_on_gpu, &gpu_methods[i]) && tenshm_collect(NULL, NULL) == 0;
    if (settings.gpu && settings.workers == 1)
        all_succeeded &= succeeds_in_child(fork_after_cuda, NULL);
    return !all_succeeded;
}
