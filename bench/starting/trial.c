/* Starting one set of workers, and measuring them. */
#include <math.h>
#include <poll.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "core/util.h"
#include "leader.h"
#include "tools/common/cleanup.h"
#include "tools/common/clock.h"
#include "tools/common/nvml.h"
#include "tools/common/proc.h"

enum { MAX_ROUNDS = 15, TIMEOUT_MS = 180000 };
#define ROUNDS_SECONDS 0.3
/* With more than this to read in all, each worker reads only the start of the data. */
#define MOST_BYTES_READ 16e9

struct trial_round {
    const struct trial *trial;
    struct shared_state *shared;
    int shared_file, done, go, leave; /* The leader's ends. */
    struct tenshm_pool *pool;
};

static bool on_gpu(const struct trial *trial)
{
    return trial->method->access == OWN_CONTEXT || trial->method->access == SERVED;
}

static void report(const struct trial *trial, const char *measure, double value, const char *unit)
{
    bench_report(trial->scenario, trial->method->name, measure, value, unit);
}

static void open_pipe(int *from, int *to)
{
    int ends[2];
    BENCH_REQUIRE(pipe(ends) == 0);
    *from = ends[0];
    *to = ends[1];
}

static struct trial_round prepare(const struct trial *trial)
{
    struct trial_round round = {trial, .shared_file = memfd_create("shared", 0)};
    BENCH_REQUIRE(ftruncate(round.shared_file, sizeof(struct shared_state)) == 0);
    struct shared_state *shared = round.shared =
        mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, round.shared_file, 0);
    BENCH_REQUIRE(shared != MAP_FAILED);
    *shared =
        (struct shared_state){trial->method->access, trial->shape, .data_file = trial->data_file};
    open_pipe(&round.done, &shared->done);
    open_pipe(&shared->go, &round.go);
    open_pipe(&shared->leave, &round.leave);
    return round;
}

/* Fork and spawn are the bare calls. The fork server is the pool's, and starts cold. */
static void start_workers(struct trial_round *round)
{
    const struct trial *trial = round->trial;
    char shared[16], rank[16] = "server",
                     *argv[] = {"/proc/self/exe", WORKER_OPTION, shared, rank, NULL};
    snprintf(shared, sizeof(shared), "%d", round->shared_file);
    if (trial->method->start == TENSHM_START_FORK_SERVER) {
        struct tenshm_pool_options options = {trial->workers, TENSHM_START_FORK_SERVER, argv};
        BENCH_OK(tenshm_pool_start(&options, &round->pool));
        return;
    }
    for (unsigned i = 0; i < trial->workers; i++) {
        pid_t pid;
        snprintf(rank, sizeof(rank), "%u", i);
        if (trial->method->start == TENSHM_START_SPAWN)
            BENCH_REQUIRE((errno = posix_spawn(&pid, argv[0], NULL, NULL, argv, environ)) == 0);
        else if ((pid = fork()) == 0)
            starting_worker_main(round->shared, i, &trial->data);
        BENCH_REQUIRE(pid > 0);
    }
}

static void await_workers(const struct trial_round *round)
{
    char tokens[MAX_WORKERS];
    for (ssize_t left = round->trial->workers, got; left > 0; left -= got) {
        errno = ETIMEDOUT;
        BENCH_REQUIRE(poll(&(struct pollfd){round->done, POLLIN}, 1, TIMEOUT_MS) == 1);
        BENCH_REQUIRE((got = read(round->done, tokens, (size_t)left)) > 0);
    }
}

static void release_workers(const struct trial_round *round, int gate)
{
    static const char tokens[MAX_WORKERS];
    BENCH_REQUIRE(write(gate, tokens, round->trial->workers) == round->trial->workers);
}

static void reap_workers(struct trial_round *round)
{
    if (round->pool)
        BENCH_OK(tenshm_pool_join(round->pool, TENSHM_FOREVER));
    for (unsigned i = 0; !round->pool && i < round->trial->workers; i++) {
        int status;
        BENCH_REQUIRE(waitpid(round->shared->workers[i].pid, &status, 0) > 0 && status == 0);
    }
    tenshm_pool_close(TSM_TAKE(round->pool));
}

/*
 * `start` is the time until the last worker has its data or its server. `first_result` is the time
 * until the first worker has a result.
 */
static void time_start(struct trial_round *round, double *start, double *first_result)
{
    const char *name;
    double began = cli_now();
    start_workers(round);
    /* The server starts last, so that forked workers inherit no CUDA. */
    if (round->trial->method->access == SERVED)
        BENCH_OK(model_serve(MODEL_NAME, &name));
    await_workers(round);
    *start = 0;
    *first_result = INFINITY;
    for (unsigned i = 0; i < round->trial->workers; i++) {
        *start = fmax(*start, round->shared->workers[i].ready - began);
        *first_result = fmin(*first_result, round->shared->workers[i].first_result - began);
    }
}

/* The model's input is (1, 0, 0, ...), so its first output is one weight plus one bias. */
static uint64_t expected_checksum(const struct trial *trial, uint64_t units)
{
    if (!on_gpu(trial))
        return data_checksum(&trial->data, units);
    TSM_CLEANUP(tenshm_weights_close_pointer) struct tenshm_weights *weights = NULL;
    struct tenshm_dataset *model;
    size_t count;
    BENCH_OK(tenshm_weights_open(MODEL_NAME, 0, &weights));
    BENCH_OK(tenshm_weights_map(weights, &model));
    const struct tenshm_array *arrays = tenshm_dataset_arrays(model, &count);
    float output = *(float *)arrays[0].data + *(float *)arrays[1].data;
    uint64_t bits = 0;
    memcpy(&bits, &output, sizeof(output));
    return bits;
}

static void measure_throughput(struct trial_round *round)
{
    const struct trial *trial = round->trial;
    uint64_t units = trial->shape.records
                         ? trial->shape.records
                         : tsm_min(trial->shape.bytes, (uint64_t)MOST_BYTES_READ / trial->workers);
    uint64_t expected = expected_checksum(trial, units), done = 0;
    round->shared->units_to_read = tsm_max(units, 1);
    double began = cli_now(), ended = 0;
    release_workers(round, round->go);
    await_workers(round);
    for (unsigned i = 0; i < trial->workers; i++) {
        errno = EBADMSG;
        BENCH_REQUIRE(round->shared->workers[i].checksum == expected);
        done += round->shared->workers[i].units;
        ended = fmax(ended, round->shared->workers[i].finished);
    }
    double rate = (double)done / (ended - began);
    if (on_gpu(trial))
        report(trial, "throughput", rate, "rows/s");
    else if (trial->shape.records)
        report(trial, "throughput", rate, "strings/s");
    else
        report(trial, "throughput", rate / 1e9, "GB/s");
}

static void add_gpu_use(void *sum, const struct nvml_use *use)
{
    *(double *)sum += use->bytes == NVML_UNKNOWN_BYTES ? NAN : (double)use->bytes;
}

static void measure_memory(const struct trial_round *round)
{
    const struct trial *trial = round->trial;
    double pss = 0, private = 0, tables = 0, gpu = 0, each = (double)trial->workers * TSM_MIB;
    for (unsigned i = 0; i < trial->workers; i++) {
        pid_t pid = round->shared->workers[i].pid;
        pss += (double)bench_pss(pid);
        private += (double)(proc_read_field(pid, "smaps_rollup", "Private_Clean:") +
                            proc_read_field(pid, "smaps_rollup", "Private_Dirty:"));
        tables += (double)proc_read_field(pid, "status", "VmPTE:");
    }
    report(trial, "total PSS", (pss + (double)bench_pss(getpid())) / TSM_MIB, "MiB");
    report(trial, "worker private", private / each, "MiB");
    report(trial, "worker page tables", tables / each, "MiB");
    if (on_gpu(trial) && nvml_each_use(add_gpu_use, &gpu) == 0)
        report(trial, "GPU memory", gpu / TSM_MIB, "MiB");
}

void trial_run(const struct trial *trial)
{
    struct trial_round round = prepare(trial);
    double starts[MAX_ROUNDS], first_results[MAX_ROUNDS], began = cli_now();
    size_t rounds = 0;
    for (;;) {
        time_start(&round, &starts[rounds], &first_results[rounds]);
        if (++rounds == MAX_ROUNDS || on_gpu(trial) || cli_now() - began > ROUNDS_SECONDS)
            break;
        release_workers(&round, round.go);
        reap_workers(&round);
    }
    report(trial, "start", 1e3 * bench_percentile(starts, rounds, 0.5), "ms");
    report(trial, "first result", 1e3 * bench_percentile(first_results, rounds, 0.5), "ms");
    measure_throughput(&round);
    measure_memory(&round);
    release_workers(&round, round.leave);
    reap_workers(&round);
}
