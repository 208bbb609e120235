/* `tenshm run`: run copies of a program, and pass signals on to them. */
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/signalfd.h>

#include "core/util.h"
#include "tools/common/errors.h"
#include "tools/common/interrupts.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "verbs.h"

enum { KEY_RESTART = 0x100 };

struct run_state {
    struct tenshm_pool_options options;
    bool json;
    struct tenshm_pool *pool;
    unsigned succeeded;
    int ending_signal; /* The signal by which the user asked the workers to end, or 0. */
};

static const struct argp_option options[] = {
    {"workers", 'n', "N", 0, "How many copies to run (default 1)"},
    {"restart", KEY_RESTART, NULL, 0,
     "Replace a worker that fails, until five in a row have within ten seconds of their start"},
    CLI_OPTION_JSON,
    {0},
};

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct run_state *run = state->input;
    if (key == 'n')
        run->options.workers = cli_parse_count("--workers", value, 1, TENSHM_MAX_WORKERS);
    else if (key == KEY_RESTART)
        run->options.restart = TENSHM_RESTART_FAILED;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp argp = {
    options, parse_option, "[--] COMMAND...",
    "Run copies of a program, each with TENSHM_RANK and TENSHM_WORKERS in its environment. "
    "Signals are passed on to them, and none outlives this command, even if it is killed. "
    "It fails if any rank does.\v"
    "Example:\n  tenshm run -n 8 --restart -- python actor.py"};

/*
 * Signals are read from a signalfd. With a handler, one could arrive just before the wait starts,
 * and be missed.
 */
static int open_signals(void)
{
    static const int passed_on[] = {SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                    SIGUSR1, SIGUSR2, SIGTSTP, SIGWINCH};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < TSM_COUNT(passed_on); i++)
        if (cli_handles_signal(passed_on[i]))
            sigaddset(&set, passed_on[i]);
    sigprocmask(SIG_BLOCK, &set, NULL);
    /* A script's background jobs start with SIGINT ignored, and the workers would inherit that. */
    signal(SIGINT, SIG_DFL);
    int fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    return fd >= 0 ? fd : cli_fail(EIO, "cannot watch for signals: %s", strerror(errno));
}

static void forward_signal(struct run_state *run, int number)
{
    if (number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT) {
        tenshm_pool_wind_down(run->pool);
        run->ending_signal = number;
    }
    tenshm_pool_signal(run->pool, 0, number);
    if (number == SIGTSTP) {
        raise(SIGSTOP);
        tenshm_pool_signal(run->pool, 0, SIGCONT);
    }
}

static int report_ended_worker(struct run_state *run, const struct tenshm_pool_event *event)
{
    if (!event->ended)
        return 0;
    run->succeeded += event->status == 0;
    if (run->json) {
        CLI_TRY(cli_print_json(json_pack("{si si si sb}", "rank", event->rank, "pid", event->pid,
                                         "status", event->status, "replaced", event->replaced)));
        fflush(stdout);
    } else if (event->status != 0 && event->status != -run->ending_signal) {
        bool given_up = run->options.restart != TENSHM_RESTART_NEVER && !run->ending_signal;
        const char *otherwise = given_up ? "; giving up, as it keeps failing" : "";
        cli_say("worker %u (pid %d) %s%s", event->rank, event->pid,
                tenshm_pool_status_text(event->status),
                event->replaced ? "; restarting" : otherwise);
    }
    return 0;
}

static int wait_for_workers(struct run_state *run, int signals)
{
    for (;;) {
        struct signalfd_siginfo caught;
        while (read(signals, &caught, sizeof(caught)) == sizeof(caught))
            forward_signal(run, (int)caught.ssi_signo);

        struct tenshm_pool_event event;
        int result = tenshm_pool_next(run->pool, 0, &event);
        if (result == 0)
            CLI_TRY(report_ended_worker(run, &event));
        else if (result == -ETIMEDOUT)
            poll((struct pollfd[]){{signals, POLLIN}, {tenshm_pool_fd(run->pool), POLLIN}}, 2, -1);
        else
            return result == -ECHILD ? 0 : result;
    }
}

int verb_run(int argc, char **argv)
{
    struct run_state run = {.options.workers = 1};
    struct cli_operands command = cli_parse_command(&argp, argc, argv, &run);
    run.options.argv = command.items;
    run.json = command.json;
    TSM_AUTO_CLOSE int signals = open_signals();
    CLI_TRY(signals);
    CLI_TRY(tenshm_pool_start(&run.options, &run.pool));
    int result = wait_for_workers(&run, signals);
    tenshm_pool_close(run.pool);
    CLI_TRY(result);
    if (run.succeeded == run.options.workers)
        return 0;
    if (run.ending_signal)
        cli_die_of(run.ending_signal);
    return CLI_FAILURE;
}
