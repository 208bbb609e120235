/* `tenshm top`: its options, and the loop that reads and shows the namespace at each interval. */
#include "top.h"

#include <math.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <time.h>

#include "core/util.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"
#include "tools/common/interrupts.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "tools/verbs/verbs.h"

#define FIRST_INTERVAL 0.5
#define SHORTEST_INTERVAL 0.01
#define LONGEST_INTERVAL 86400

#define CLEAR_SCREEN "\033[H\033[J"
#define CUT_LONG_LINES "\033[?7l"
#define WRAP_LONG_LINES "\033[?7h"

struct top {
    double interval; /* 0 if none was given. */
    uint64_t count;  /* 0 if none was given. */
    bool json, live;
};

static const struct argp_option options[] = {
    {"interval", 'd', "SECONDS", 0, "Report this often (default 1)"},
    {"count", 'n', "N", 0, "Stop after N reports"},
    CLI_OPTION_JSON,
    {0},
};

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct top *top = state->input;
    if (key == 'd') {
        top->interval = cli_parse_number("--interval", value);
        if (top->interval < SHORTEST_INTERVAL || top->interval > LONGEST_INTERVAL)
            cli_misuse("--interval takes %g to %d seconds", SHORTEST_INTERVAL, LONGEST_INTERVAL);
    } else if (key == 'n') {
        top->count = cli_parse_count("--count", value, 1, UINT32_MAX);
    } else {
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static const struct argp argp = {
    options, parse_option, NULL,
    "Watch the namespace's objects: who holds them, queue depths, message rates, batch sizes and "
    "weights versions. On a terminal it goes on until Ctrl-C. With --json, or into a file or a "
    "pipe, it reports once unless --interval or --count is given.\v"
    "Example:\n  tenshm top --json --interval 10"};

static size_t screen_lines(void)
{
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    return size.ws_row ? size.ws_row - 1U : SIZE_MAX;
}

static int show(const struct top *top, json_t *objects, double seconds)
{
    if (top->json) {
        struct timespec now;
        timespec_get(&now, TIME_UTC);
        return cli_print_json(json_pack("{sf sf sO}", "time",
                                        (double)now.tv_sec + (double)now.tv_nsec * 1e-9,
                                        "interval_seconds", seconds, "objects", objects));
    }
    fputs(top->live ? CLEAR_SCREEN CUT_LONG_LINES : "", stdout);
    top_print(objects, top->live ? screen_lines() : SIZE_MAX);
    fputs(top->live ? WRAP_LONG_LINES : "", stdout);
    return 0;
}

/* Gives false if Ctrl-C cut the sleep short. */
static bool sleep_until(double deadline)
{
    while (!cli_interrupted() && cli_now() < deadline)
        poll(NULL, 0, (int)fmin(1000, fmax(1, 1000 * (deadline - cli_now()))));
    return !cli_interrupted();
}

int verb_top(int argc, char **argv)
{
    struct top top = {0};
    top.json = cli_parse(&argp, argc, argv, &top, 0, 0).json;
    top.live = !top.json && top.count != 1 && isatty(STDOUT_FILENO);
    if (top.count == 0)
        top.count = top.live || top.interval > 0 ? UINT64_MAX : 1;
    double interval = top.interval > 0 ? top.interval : 1;
    /* Catch Ctrl-C, so that it cannot leave the terminal with line wrapping turned off. */
    cli_catch_interrupts(NULL);
    setvbuf(stdout, NULL, _IOFBF, 1 << 16);

    json_auto_t *objects = NULL;
    double then = cli_now();
    CLI_TRY(top_read(NULL, 0, &objects));
    double pause = top.interval > 0 && !top.live ? interval : fmin(interval, FIRST_INTERVAL);
    for (uint64_t done = 0; done < top.count && sleep_until(then + pause); done++) {
        json_auto_t *earlier = TSM_TAKE(objects);
        double seconds = cli_now() - then;
        then += seconds;
        pause = interval;
        CLI_TRY(top_read(earlier, seconds, &objects));
        CLI_TRY(show(&top, objects, seconds));
        if (fflush(stdout) != 0)
            break;
    }
    return 0;
}
