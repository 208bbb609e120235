/* `tenshm mem`: its options, and when to sample: once, or again and again while a command runs. */
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "core/util.h"
#include "mem.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"
#include "tools/common/interrupts.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "tools/verbs/verbs.h"

enum { KEY_EACH = 0x100, MOST_TRIES = 3, TOLERATED_PERCENT = 2 };

/* Reading smaps blocks a process's own mmap calls, so the sampler pauses most of the time. */
#define PAUSE_PER_SAMPLE_TIME 3
#define SHORTEST_PAUSE 0.01

struct mem {
    bool json, each;
    struct mem_sample peak, latest;
    /* With a command: */
    size_t samples;
    double peak_seconds;
    int status; /* As in struct tenshm_pool_event. */
};

static const struct argp_option options[] = {
    {"each", KEY_EACH, NULL, 0, "Split every process into its parts, as JSON always does"},
    CLI_OPTION_JSON,
    {0},
};

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    (void)value;
    struct mem *mem = state->input;
    if (key == KEY_EACH)
        mem->each = true;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp argp = {
    options, parse_option, "[PID]\n-- COMMAND...",
    "Show where the memory of a process and its descendants went, what each further worker costs, "
    "and what would remove that cost. They need not use tenshm. A command is run, and shown at its "
    "peak; with --json its output goes to stderr. With neither, all of your processes are shown.\v"
    "Example:\n  tenshm mem -- python train.py"};

/* ---- A command, at its peak ---------------------------------------------------------------- */

static int spawn(char *const *argv, bool output_to_stderr, const sigset_t *mask, pid_t *out)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (output_to_stderr)
        posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, mask);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int error = posix_spawnp(out, argv[0], &actions, &attributes, argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error ? cli_fail(error, "cannot run '%s': %s", argv[0], strerror(error)) : 0;
}

static void remember_before_cuda(struct mem_sample *sample, const struct mem_sample *earlier)
{
    for (size_t i = 0; i < sample->count; i++) {
        struct mem_process *now = &sample->processes[i];
        const struct mem_process *then = mem_sample_find(earlier, now->pid);
        if (!then || then->start_time != now->start_time || then->unreadable)
            continue;
        now->seen_before_cuda = then->seen_before_cuda || !then->started_cuda;
        now->before_cuda = then->started_cuda ? then->before_cuda : then->usage;
    }
}

/*
 * The peak is the sample with the highest score. Memory that vanished during a sample is subtracted
 * twice, so that a sample that counted some memory twice loses to one that did not.
 */
static int64_t peak_score(const struct mem_sample *sample)
{
    const struct mem_usage *total = &sample->total;
    return mem_usage_sum(total).pss + total->page_tables + total->gpu - 2 * sample->vanished_rss;
}

static int sample_descendants(struct mem *mem, double seconds)
{
    struct mem_sample sample = {0};
    int result = mem_sample_take(getpid(), &sample);
    remember_before_cuda(&sample, &mem->latest);
    mem_sample_free(&mem->latest);
    mem->latest = sample;
    mem->samples++;
    if (result < 0 || sample.count == 0 ||
        (mem->peak.count && peak_score(&sample) <= peak_score(&mem->peak)))
        return result;

    size_t size = sample.count * sizeof(*sample.processes);
    sample.processes = malloc(size);
    if (!sample.processes)
        return cli_fail_memory();
    memcpy(sample.processes, mem->latest.processes, size);
    mem_sample_free(&mem->peak);
    mem->peak = sample;
    mem->peak_seconds = seconds;
    return 0;
}

/* Whether the command has ended. This also reaps the orphans that this process has adopted. */
static bool has_ended(pid_t command, int *status)
{
    for (siginfo_t ended = {0}; waitid(P_ALL, 0, &ended, WEXITED | WNOHANG) == 0 && ended.si_pid;) {
        *status = ended.si_code == CLD_EXITED ? ended.si_status : -ended.si_status;
        if (ended.si_pid == command)
            return true;
    }
    return false;
}

/* Pause until `deadline`, passing signals on. Gives false once the command has ended. */
static bool pause_until(double deadline, const sigset_t *signals, pid_t command, int *status)
{
    for (double left; !has_ended(command, status);) {
        if ((left = deadline - cli_now()) <= 0)
            return true;
        siginfo_t caught;
        struct timespec timeout = {(time_t)left, (long)(fmod(left, 1) * 1e9)};
        int number = sigtimedwait(signals, &caught, &timeout);
        /* A signal from the terminal has reached the command already. */
        if (number > 0 && number != SIGCHLD && caught.si_code != SI_KERNEL)
            kill(command, number);
    }
    return false;
}

static int measure_command(struct mem *mem, char *const *argv)
{
    static const int awaited[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    sigset_t signals, before;
    sigemptyset(&signals);
    for (size_t i = 0; i < TSM_COUNT(awaited); i++)
        sigaddset(&signals, awaited[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    /* Adopt the command's orphans, so that they stay in the tree that is measured. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    pid_t command;
    CLI_TRY(spawn(argv, mem->json, &before, &command));
    double start = cli_now(), deadline;
    int result = 0;
    do {
        double began = cli_now();
        if (result == 0)
            result = sample_descendants(mem, began - start);
        deadline = cli_now() + fmax(SHORTEST_PAUSE, PAUSE_PER_SAMPLE_TIME * (cli_now() - began));
    } while (pause_until(deadline, &signals, command, &mem->status));
    if (result == 0 && mem->peak.count == 0)
        return cli_fail(ESRCH, "'%s' %s before it could be measured", argv[0],
                        tenshm_pool_status_text(mem->status));
    return result;
}

/* ---- The verb ------------------------------------------------------------------------------ */

static int measure_running(struct mem *mem, const char *operand)
{
    if (operand && operand[strspn(operand, "0123456789")])
        cli_misuse("'%s' is no PID; to run a command, put -- before it", operand);
    pid_t root = operand ? (pid_t)cli_parse_count("PID", operand, 1, INT32_MAX) : MEM_ALL_OF_MINE;
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        mem_sample_free(&mem->peak);
        CLI_TRY(mem_sample_take(root, &mem->peak));
        if (mem->peak.vanished_rss <= mem_usage_sum(&mem->peak.total).rss * TOLERATED_PERCENT / 100)
            break;
    }
    if (mem->peak.count == 0 && operand)
        return cli_fail(ESRCH, "there is no running process %d", root);
    return mem->peak.count ? 0 : cli_fail(ESRCH, "you have no other process");
}

static int report(const struct mem *mem)
{
    TSM_CLEANUP(mem_verdict_free) struct mem_verdict verdict;
    CLI_TRY(mem_verdict_make(&mem->peak, &verdict));
    if (!mem->json) {
        if (mem->samples > 0)
            printf("At the peak, %.1f s after the start (the highest of %zu samples):\n\n",
                   mem->peak_seconds, mem->samples);
        mem_print(&mem->peak, &verdict, mem->each);
        return 0;
    }
    json_t *object = mem_json(&mem->peak, &verdict);
    if (mem->samples > 0)
        json_object_set_new(object, "command",
                            json_pack("{si sf sI}", "status", mem->status, "peak_seconds",
                                      mem->peak_seconds, "samples", (json_int_t)mem->samples));
    return cli_print_json(object);
}

static void free_samples(struct mem *mem)
{
    mem_sample_free(&mem->peak);
    mem_sample_free(&mem->latest);
}

int verb_mem(int argc, char **argv)
{
    TSM_CLEANUP(free_samples) struct mem mem = {0};
    int ours = 1;
    while (ours < argc && strcmp(argv[ours], "--") != 0)
        ours++;
    bool has_command = ours < argc;
    if (has_command && ours + 1 == argc)
        cli_misuse("expected a command after --");
    argv[ours] = NULL;
    struct cli_operands operands = cli_parse(&argp, ours, argv, &mem, 0, has_command ? 0 : 1);
    mem.json = operands.json;

    CLI_TRY(has_command ? measure_command(&mem, argv + ours + 1)
                        : measure_running(&mem, operands.items[0]));
    CLI_TRY(report(&mem));
    if (mem.status == -SIGINT && fflush(stdout) == 0)
        cli_die_of(SIGINT);
    if (mem.status != 0)
        return cli_fail(ECANCELED, "'%s' %s", argv[ours + 1], tenshm_pool_status_text(mem.status));
    return 0;
}
