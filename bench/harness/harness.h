/* What the benchmarks in C share: checks, percentiles, a process's costs, and the report. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Exit, printing tenshm_error(), if `call` gives a negative errno. */
#define BENCH_OK(call) ((call) < 0 ? bench_failed(#call, true) : (void)0)
/* Exit, printing errno's text, unless `condition` holds. */
#define BENCH_REQUIRE(condition) ((condition) ? (void)0 : bench_failed(#condition, false))
_Noreturn void bench_failed(const char *what, bool in_tenshm);

void bench_sleep(double seconds);

/* Map zeroed memory that forked children share. Release it with munmap(). */
void *bench_shared_memory(size_t size);

/* The value that `fraction` of `values` do not exceed: 0.5 is the median. Sorts them. */
double bench_percentile(double *values, size_t count, double fraction);

/* Counts durations to within 2%, when there are too many to keep. All zeros is empty. */
struct bench_histogram {
    uint64_t counts[1152];
};
void bench_histogram_add(struct bench_histogram *histogram, double seconds);
void bench_histogram_merge(struct bench_histogram *into, const struct bench_histogram *from);
double bench_histogram_percentile(const struct bench_histogram *histogram, double fraction);

/* A process's proportional set size, in bytes; 0 if it has died. */
uint64_t bench_pss(pid_t pid);

/* The CPU time of all of a process's threads so far, in seconds. */
double bench_cpu_seconds(pid_t pid);

/* Whether the path of some file that the process maps contains `text`. */
bool bench_maps(pid_t pid, const char *text);

/* Name the benchmark, and choose between a table and JSON lines. */
void bench_begin(const char *benchmark, bool json);

/*
 * Print one figure at once, as a row of the table or as a JSON object with these keys and
 * "benchmark": bench_report("64 B, 4 producers", "tenshm", "throughput", 5e7, "messages/s").
 */
void bench_report(const char *scenario, const char *subject, const char *measure, double value,
                  const char *unit);
