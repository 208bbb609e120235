/* Times attaching to a dataset, and building and reading many records. It prints JSON lines. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "bench/harness/harness.h"
#include "core/util.h"
#include "tenshm.h"
#include "tools/common/clock.h"

enum { MOST_ROUNDS = 2001, NAME_SIZE = 16, RECORD_BYTES = 100 };

static struct tenshm_dataset *create(size_t count, uint64_t bytes)
{
    TSM_AUTO_FREE struct tenshm_array *arrays = calloc(count, sizeof(*arrays));
    TSM_AUTO_FREE char *names = calloc(count, NAME_SIZE);
    BENCH_REQUIRE(arrays && names);
    for (size_t i = 0; i < count; i++) {
        snprintf(names + i * NAME_SIZE, NAME_SIZE, "array%u", (unsigned)i);
        arrays[i] = (struct tenshm_array){names + i * NAME_SIZE, TENSHM_U8, 1, {bytes / count}};
    }
    struct tenshm_dataset *dataset;
    BENCH_OK(tenshm_dataset_create("attach", arrays, count, NULL, &dataset));
    return dataset;
}

static double time_open(void)
{
    struct tenshm_dataset *dataset;
    double start = cli_now();
    BENCH_OK(tenshm_dataset_open("attach", 0, &dataset));
    BENCH_REQUIRE(tenshm_dataset_array(dataset, "array0"));
    double seconds = cli_now() - start;
    tenshm_dataset_close(dataset);
    return seconds;
}

/* The lower limit: a plain open and mmap, with no hold, no checks and no header to parse. */
static double time_bare_map(const char *path)
{
    struct stat status;
    double start = cli_now();
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    BENCH_REQUIRE(fd >= 0 && fstat(fd, &status) == 0);
    void *address = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, fd, 0);
    double seconds = cli_now() - start;
    BENCH_REQUIRE(address != MAP_FAILED && munmap(address, (size_t)status.st_size) == 0);
    return seconds;
}

static void measure_attach(const char *scenario, size_t count, uint64_t bytes)
{
    static double ours[MOST_ROUNDS], bare[MOST_ROUNDS];
    struct statvfs shm;
    if (statvfs("/dev/shm", &shm) == 0 && bytes > shm.f_bavail * shm.f_frsize / 3 * 2) {
        fprintf(stderr, "skipping \"%s\": /dev/shm is too small\n", scenario);
        return;
    }
    struct tenshm_dataset *dataset = create(count, bytes);
    struct tenshm_object object;
    BENCH_OK(tenshm_inspect("attach", &object));
    size_t rounds = tsm_min(MOST_ROUNDS, 3 + 100000 / count);
    for (size_t i = 0; i < rounds; i++) {
        ours[i] = time_open();
        bare[i] = time_bare_map(object.path);
    }
    tenshm_dataset_close(dataset);
    bench_report(scenario, "tenshm, C", "time", 1e6 * bench_percentile(ours, rounds, 0.5), "us");
    bench_report(scenario, "limit: open and mmap", "time",
                 1e6 * bench_percentile(bare, rounds, 0.5), "us");
}

/* Declare, fill, publish, and read each record back. */
static double time_records(uint64_t count, uint64_t *bytes)
{
    double start = cli_now();
    struct tenshm_array wanted = {
        "text",          TENSHM_U8, 1, {count * RECORD_BYTES}, .ragged = TENSHM_RAGGED_TEXT,
        .records = count};
    struct tenshm_dataset *dataset;
    BENCH_OK(tenshm_dataset_declare("records", &wanted, 1, NULL, &dataset));
    const struct tenshm_array *array = tenshm_dataset_array(dataset, "text");
    for (uint64_t i = 0; i < count; i++) {
        memset((char *)array->data + i * RECORD_BYTES, 'a' + (int)(i % 26), RECORD_BYTES);
        array->offsets[i + 1] = (int64_t)((i + 1) * RECORD_BYTES);
    }
    BENCH_OK(tenshm_dataset_publish(dataset));
    for (uint64_t i = 0; i < count; i++) {
        const void *record;
        uint64_t size;
        BENCH_OK(tenshm_array_record(array, i, &record, &size));
        BENCH_REQUIRE(size == RECORD_BYTES && *(const char *)record == 'a' + (int)(i % 26));
    }
    double seconds = cli_now() - start;
    struct tenshm_object object;
    BENCH_OK(tenshm_inspect("records", &object));
    *bytes = object.host_bytes;
    tenshm_dataset_close(dataset);
    return seconds;
}

static void measure_records(const char *scenario, uint64_t count)
{
    double times[7];
    uint64_t bytes;
    for (size_t i = 0; i < TSM_COUNT(times); i++)
        times[i] = time_records(count, &bytes);
    bench_report(scenario, "tenshm, C", "time",
                 1e3 * bench_percentile(times, TSM_COUNT(times), 0.5), "ms");
    bench_report(scenario, "tenshm, C", "shared memory", (double)bytes / TSM_MIB, "MiB");
}

int main(void)
{
    bench_begin("files", true);
    measure_attach("attach 1 MB, 2 arrays", 2, 1000000);
    measure_attach("attach 10 GB, 2 arrays", 2, 10000000000);
    measure_attach("attach 1,000 arrays", 1000, 1000000);
    measure_attach("attach 100,000 arrays", 100000, 1000000);
    measure_records("build and read 100,000 records", 100000);
    measure_records("build and read 1,000,000 records", 1000000);
    measure_records("build and read 10,000,000 records", 10000000);
    return 0;
}
