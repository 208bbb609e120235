#include "timed-workers.h"

#include <regex.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "bench/harness/harness.h"
#include "tools/common/cli.h"

void *crew_share(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    BENCH_REQUIRE(memory != MAP_FAILED);
    return memory;
}

struct crew *crew_new(void)
{
    struct crew *crew = crew_share(sizeof(*crew));
    BENCH_REQUIRE(pipe(crew->gate) == 0);
    return crew;
}

void crew_hire(struct crew *crew, void (*work)(struct hand *hand, void *context), void *context)
{
    BENCH_REQUIRE(crew->size < CREW_LIMIT);
    struct hand *hand = &crew->hands[crew->size];
    hand->index = crew->size++;
    hand->crew = crew;
    pid_t pid = fork();
    BENCH_REQUIRE(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(crew->gate[1]);
        work(hand, context);
        _exit(EXIT_FAILURE);
    }
    hand->pid = pid;
}

void crew_ready(struct hand *hand)
{
    char byte;
    hand->ready = true;
    BENCH_REQUIRE(read(hand->crew->gate[0], &byte, 1) == 0);
}

static void check_on(const struct hand *hand)
{
    siginfo_t ended = {0};
    BENCH_REQUIRE(waitid(P_PID, (id_t)hand->pid, &ended, WEXITED | WNOHANG | WNOWAIT) == 0);
    BENCH_REQUIRE(ended.si_pid == 0 && "a worker has failed");
}

static double add_counts(const struct crew *crew, unsigned split, double sign, double sums[2])
{
    for (unsigned i = 0; i < crew->size; i++)
        sums[i >= split] += sign * (double)crew->hands[i].count;
    return bench_now();
}

void crew_measure(struct crew *crew, double warm_up, double seconds, unsigned split,
                  double rates[2])
{
    for (unsigned i = 0; i < crew->size; i++)
        for (; !crew->hands[i].ready; bench_sleep(0.001))
            check_on(&crew->hands[i]);
    close(crew->gate[1]);
    bench_sleep(warm_up);
    rates[0] = rates[1] = 0;
    crew->measuring = true;
    double start = add_counts(crew, split, -1, rates);
    bench_sleep(seconds);
    double elapsed = add_counts(crew, split, 1, rates) - start;
    crew->measuring = false;
    rates[0] /= elapsed;
    rates[1] /= elapsed;
    for (unsigned i = 0; i < crew->size; i++)
        check_on(&crew->hands[i]);
}

void crew_halt(struct crew *crew)
{
    /* All stop before any dies, so that none has time to complain of a dead peer. */
    for (unsigned i = 0; i < crew->size; i++)
        kill(crew->hands[i].pid, SIGSTOP);
    for (unsigned i = 0; i < crew->size; i++)
        kill(crew->hands[i].pid, SIGKILL);
    for (unsigned i = 0; i < crew->size; i++)
        waitid(P_PID, (id_t)crew->hands[i].pid, &(siginfo_t){0}, WEXITED | WNOWAIT);
}

void crew_free(struct crew *crew)
{
    for (unsigned i = 0; i < crew->size; i++)
        waitpid(crew->hands[i].pid, NULL, 0);
    close(crew->gate[0]);
    munmap(crew, sizeof(*crew));
}

enum { KEY_ONLY = 0x100, KEY_SUBJECTS, KEY_ROUNDS, KEY_SECONDS };

struct parsed {
    struct plan plan;
    bool json;
};

static error_t parse_option(int key, char *text, struct argp_state *state)
{
    struct parsed *parsed = state->input;
    if (key == CLI_KEY_JSON)
        parsed->json = true;
    else if (key == KEY_ONLY)
        parsed->plan.only = text;
    else if (key == KEY_SUBJECTS)
        parsed->plan.subjects = text;
    else if (key == KEY_ROUNDS)
        parsed->plan.rounds = cli_parse_count("--rounds", text, 1, PLAN_MOST_ROUNDS);
    else if (key == KEY_SECONDS)
        parsed->plan.seconds = cli_parse_number("--seconds", text);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

struct plan plan_parse(const char *benchmark, const char *about, int argc, char **argv)
{
    static const struct argp_option options[] = {
        {"only", KEY_ONLY, "REGEX", 0, "Run only the scenarios that match"},
        {"subjects", KEY_SUBJECTS, "REGEX", 0, "Run only the subjects that match"},
        {"rounds", KEY_ROUNDS, "N", 0, "Report the median of N interleaved rounds (3)"},
        {"seconds", KEY_SECONDS, "S", 0, "Measure each for this long (0.06)"},
        CLI_OPTION_JSON,
        {0}};
    struct parsed parsed = {{.only = "", .subjects = "", .rounds = 3, .seconds = 0.06}};
    cli_parse(&(struct argp){options, parse_option, NULL, about}, argc, argv, &parsed, 0, 0);
    bench_begin(benchmark, parsed.json);
    return parsed.plan;
}

static bool matches(const char *pattern, const char *text)
{
    regex_t regex;
    if (regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB) != 0)
        cli_misuse("'%s' is not a regular expression", pattern);
    bool found = regexec(&regex, text, 0, NULL, 0) == 0;
    regfree(&regex);
    return found;
}

bool plan_has_scenario(const struct plan *plan, const char *scenario)
{
    return matches(plan->only, scenario);
}

bool plan_has_subject(const struct plan *plan, const char *subject)
{
    return matches(plan->subjects, subject);
}

double plan_median(const struct plan *plan, const double *rounds)
{
    double sorted[PLAN_MOST_ROUNDS];
    memcpy(sorted, rounds, plan->rounds * sizeof(*rounds));
    return bench_percentile(sorted, plan->rounds, 0.5);
}

void plan_report(const struct plan *plan, const char *scenario, const char *subject,
                 const char *measure, const char *unit, const double *rounds, const double *ours)
{
    bench_report(scenario, subject, measure, plan_median(plan, rounds), unit);
    if (!ours || ours[0] == 0)
        return;
    double ratios[PLAN_MOST_ROUNDS];
    char name[48];
    for (unsigned i = 0; i < plan->rounds; i++)
        ratios[i] = ours[i] / rounds[i];
    snprintf(name, sizeof(name), "%s, tenshm over this", measure);
    bench_report(scenario, subject, name, plan_median(plan, ratios), "x");
}
