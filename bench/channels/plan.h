/* What a run of a channel benchmark is to measure, from its options, and its report. */
#pragma once

#include <stdbool.h>

struct bench_plan {
    const char *only, *subjects; /* Regular expressions that choose scenarios and subjects. */
    unsigned rounds;
    double seconds;
};
#define PLAN_MOST_ROUNDS 99

/* Parse the command line, or exit, and begin the report. `about` is the text for --help. */
struct bench_plan plan_parse(const char *benchmark, const char *about, int argc, char **argv);
bool plan_has_scenario(const struct bench_plan *plan, const char *scenario);
bool plan_has_subject(const struct bench_plan *plan, const char *subject);

/* The median of `rounds`, which has a figure for each round. */
double plan_median(const struct bench_plan *plan, const double *rounds);

/*
 * Report the median of a subject's rounds. For a peer, `ours` has tenshm's rounds, and the median
 * ratio of the two is reported as well. That ratio holds steady when the machine's speed drifts.
 */
void plan_report(const struct bench_plan *plan, const char *scenario, const char *subject,
                 const char *measure, const char *unit, const double *rounds, const double *ours);
