#include "plan.h"

#include <regex.h>
#include <stdio.h>
#include <string.h>

#include "bench/harness/harness.h"
#include "tools/common/errors.h"
#include "tools/common/options.h"

enum { KEY_ONLY = 0x100, KEY_SUBJECTS, KEY_ROUNDS, KEY_SECONDS };

struct parsed {
    struct bench_plan plan;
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

struct bench_plan plan_parse(const char *benchmark, const char *about, int argc, char **argv)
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

bool plan_has_scenario(const struct bench_plan *plan, const char *scenario)
{
    return matches(plan->only, scenario);
}

bool plan_has_subject(const struct bench_plan *plan, const char *subject)
{
    return matches(plan->subjects, subject);
}

double plan_median(const struct bench_plan *plan, const double *rounds)
{
    double sorted[PLAN_MOST_ROUNDS];
    memcpy(sorted, rounds, plan->rounds * sizeof(*rounds));
    return bench_percentile(sorted, plan->rounds, 0.5);
}

void plan_report(const struct bench_plan *plan, const char *scenario, const char *subject,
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
