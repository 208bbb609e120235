#include "harness.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "core/util.h"
#include "tenshm.h"
#include "tools/common/proc.h"

#define ROW_FORMAT "%-30s %-24s %-24s %14s %s\n"

/* A histogram has 32 buckets for each doubling of the nanoseconds. */
enum { FINE_BITS = 5, FINE = 1 << FINE_BITS };

static const char *benchmark_name;
static bool as_json;

_Noreturn void bench_failed(const char *what, bool in_tenshm)
{
    fprintf(stderr, "%s: %s: %s\n", program_invocation_short_name, what,
            in_tenshm ? tenshm_error() : strerror(errno));
    _exit(1);
}

void bench_sleep(double seconds)
{
    struct timespec left = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    while (nanosleep(&left, &left) < 0 && errno == EINTR)
        continue;
}

void *bench_shared_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    BENCH_REQUIRE(memory != MAP_FAILED);
    return memory;
}

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static uint64_t rank_of(double fraction, uint64_t count)
{
    return tsm_max(1, (uint64_t)ceil(fraction * (double)count));
}

double bench_percentile(double *values, size_t count, double fraction)
{
    if (count == 0)
        return NAN;
    qsort(values, count, sizeof(*values), compare_doubles);
    return values[rank_of(fraction, count) - 1];
}

void bench_histogram_add(struct bench_histogram *histogram, double seconds)
{
    uint64_t nanoseconds = (uint64_t)(seconds * 1e9);
    unsigned shift = 63 - (unsigned)__builtin_clzll(nanoseconds | FINE) - FINE_BITS;
    uint64_t bucket = (uint64_t)shift * FINE + (nanoseconds >> shift);
    histogram->counts[tsm_min(bucket, TSM_COUNT(histogram->counts) - 1)]++;
}

void bench_histogram_merge(struct bench_histogram *into, const struct bench_histogram *from)
{
    for (size_t i = 0; i < TSM_COUNT(into->counts); i++)
        into->counts[i] += from->counts[i];
}

static double middle_of_bucket(size_t bucket)
{
    size_t shift = bucket < FINE ? 0 : bucket / FINE - 1;
    return ldexp((double)(bucket - shift * FINE) + 0.5, (int)shift) * 1e-9;
}

double bench_histogram_percentile(const struct bench_histogram *histogram, double fraction)
{
    uint64_t total = 0, seen = 0;
    for (size_t i = 0; i < TSM_COUNT(histogram->counts); i++)
        total += histogram->counts[i];
    for (size_t i = 0; i < TSM_COUNT(histogram->counts); i++) {
        seen += histogram->counts[i];
        if (seen >= rank_of(fraction, total))
            return middle_of_bucket(i);
    }
    return NAN;
}

uint64_t bench_pss(pid_t pid)
{
    return (uint64_t)proc_read_field(pid, "smaps_rollup", "Pss:");
}

double bench_cpu_seconds(pid_t pid)
{
    clockid_t clock;
    errno = clock_getcpuclockid(pid, &clock);
    BENCH_REQUIRE(errno == 0);
    struct timespec time;
    BENCH_REQUIRE(clock_gettime(clock, &time) == 0);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool bench_maps(pid_t pid, const char *text)
{
    TSM_CLEANUP(fclose_pointer) FILE *stream = proc_open(pid, "maps");
    TSM_AUTO_FREE char *line = NULL;
    BENCH_REQUIRE(stream);
    for (size_t capacity = 0; getline(&line, &capacity, stream) > 0;)
        if (strstr(line, text))
            return true;
    return false;
}

void bench_begin(const char *benchmark, bool json)
{
    benchmark_name = benchmark;
    as_json = json;
    if (!json)
        printf(ROW_FORMAT, benchmark, "subject", "measure", "value", "unit");
    fflush(stdout);
}

static void print_json(const char *scenario, const char *subject, const char *measure, double value,
                       const char *unit)
{
    json_t *row = json_pack("{ss ss ss ss so ss}", "benchmark", benchmark_name, "scenario",
                            scenario, "subject", subject, "measure", measure, "value",
                            isfinite(value) ? json_real(value) : json_null(), "unit", unit);
    BENCH_REQUIRE(json_dumpf(row, stdout, JSON_REAL_PRECISION(9)) == 0);
    putchar('\n');
    json_decref(row);
}

void bench_report(const char *scenario, const char *subject, const char *measure, double value,
                  const char *unit)
{
    char figure[32];
    snprintf(figure, sizeof(figure), fabs(value) >= 100 ? "%.0f" : "%.3g", value);
    if (as_json)
        print_json(scenario, subject, measure, value, unit);
    else
        printf(ROW_FORMAT, scenario, subject, measure, figure, unit);
    /*
     * Flush at once, so that forked children do not inherit buffered output, and a run that is cut
     * short keeps what it has measured.
     */
    fflush(stdout);
}
