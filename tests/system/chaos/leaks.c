/*
 * Looks for leaks. The use of a resource swings with the load, but a leak raises its minimum. So
 * each gauge's lowest reading in the run's last quarter is compared with that in its second
 * quarter. Only the run's own processes and files count.
 */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>

#include "channel/common/channel.h" /* Only for the heap's layout. */
#include "chaos.h"
#include "tests/support/payload.h"
#include "tools/common/nvml.h"

enum {
    DESCRIPTORS,
    MAPPINGS,
    CHANNEL_MAPPINGS,
    PRIVATE_KIB,
    GPU_KIB,
    SHM_FILES,
    SHM_KIB,
    BLOCK_KIB,
    GAUGES
};
enum { QUARTERS = 4, MOST_READINGS = 2000, LONG_RUN = 120 };
static const char *const channels[] = {"jobs", "results", "notes"};

/* A short run needs more slack, for heaps and lanes that have yet to meet their usual load. */
static const struct {
    const char *name;
    uint64_t short_slack, long_slack;
} gauges[GAUGES] = {
    {"descriptors", 12, 4},
    {"mappings", 96, 48}, /* Each spare client slot has four, and lasts for a while. */
    {"of channels", 6, 0},
    {"private KiB", 6 << 10, 1 << 10},
    {"GPU KiB", 16 << 10, 16 << 10},
    {"files in shm", 8, 4},
    {"KiB in shm", 6 << 10, 3 << 10},
    {"in small blocks", 1 << 10, 512},
};

static struct leak_check {
    double seconds;
    uint64_t lowest[QUARTERS][GAUGES];
    unsigned readings[QUARTERS];
} * leak_check;
static pid_t sampler;

static void add_process(int pid, uint64_t reading[GAUGES])
{
    char path[64], line[4096];
    glob_t found = {0};
    snprintf(path, sizeof(path), "/proc/%d/fd/*", pid);
    REQUIRE(glob(path, GLOB_NOSORT, NULL, &found) == 0);
    reading[DESCRIPTORS] += found.gl_pathc;
    globfree(&found);

    snprintf(path, sizeof(path), "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "re");
    REQUIRE(maps);
    while (fgets(line, sizeof(line), maps)) {
        reading[MAPPINGS]++;
        for (size_t i = 0; i < TSM_COUNT(channels); i++)
            reading[CHANNEL_MAPPINGS] += strstr(line, name_in(STABLE, channels[i]).text) != NULL;
    }
    fclose(maps);
    reading[PRIVATE_KIB] += private_bytes(pid) / KIB;
}

static void add_gpu_use(void *reading, const struct nvml_use *use)
{
    for (const struct chaos_process *process = truth->processes;
         process < truth->processes + GROUP_SIZE; process++)
        if (process->never_killed && (unsigned)process->pid == use->pid &&
            use->bytes != NVML_UNKNOWN_BYTES)
            ((uint64_t *)reading)[GPU_KIB] += use->bytes / KIB;
}

/* Small blocks keep their pages for good, so unlike the rest of /dev/shm, this has no swings. */
static uint64_t bytes_in_small_blocks(unsigned group, const char *object)
{
    static struct tsm_shared_channel shared;
    char path[160];
    snprintf(path, sizeof(path), "/dev/shm/tenshm.%s.%s", getenv("TENSHM_NAMESPACE"),
             name_in(group, object).text);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    REQUIRE(read(fd, &shared, sizeof(shared)) == sizeof(shared));
    uint64_t bytes = 0;
    for (unsigned bin = 0; bin < TSM_SMALL_CLASSES; bin++)
        bytes += shared.heap.classes[bin].blocks.count * tsm_class_stride(bin);
    return bytes;
}

static void take_readings(void *unused)
{
    (void)unused;
    for (double started = seconds_now();;
         usleep(leak_check->seconds * 1e6 / MOST_READINGS + 50000)) {
        uint64_t reading[GAUGES] = {
            [SHM_FILES] = namespace_files(), [SHM_KIB] = namespace_bytes() / KIB};
        for (const struct chaos_process *process = truth->processes;
             process < truth->processes + GROUP_SIZE; process++)
            if (process->never_killed)
                add_process(process->pid, reading);
        if (truth->device != TENSHM_HOST)
            nvml_each_use(add_gpu_use, reading);
        size_t quarter = (size_t)((seconds_now() - started) / leak_check->seconds * QUARTERS);
        if (quarter >= QUARTERS)
            continue;
        for (unsigned group = 0; group < GROUPS; group++)
            for (size_t i = 0; i < TSM_COUNT(channels); i++)
                reading[BLOCK_KIB] += bytes_in_small_blocks(group, channels[i]) / KIB;
        bool first = leak_check->readings[quarter]++ == 0;
        for (size_t i = 0; i < GAUGES; i++)
            if (first || reading[i] < leak_check->lowest[quarter][i])
                leak_check->lowest[quarter][i] = reading[i];
    }
}

void leak_check_start(double seconds)
{
    leak_check = shared_memory(sizeof(*leak_check));
    leak_check->seconds = seconds;
    sampler = child_start(take_readings, NULL);
}

static uint64_t slack_of(size_t gauge)
{
    if (SANITIZED && (gauge == PRIVATE_KIB || gauge == MAPPINGS))
        return UINT32_MAX;            /* AddressSanitizer holds freed memory back. */
    if (truth->device != TENSHM_HOST) /* The driver maps and allocates as it goes. */
        return gauge == MAPPINGS ? 100 : gauges[gauge].short_slack;
    return leak_check->seconds < LONG_RUN ? gauges[gauge].short_slack : gauges[gauge].long_slack;
}

void leak_check_finish(void)
{
    child_kill(sampler);
    if (!leak_check->readings[1] || !leak_check->readings[3]) {
        puts("the machine was too busy to measure leaks");
        return;
    }
    puts("lowest, by quarter");
    for (size_t i = 0; i < GAUGES; i++) {
        if (leak_check->lowest[3][i] == 0) {
            printf("  %-15s not measured\n", gauges[i].name);
            continue;
        }
        printf("  %-15s", gauges[i].name);
        for (size_t quarter = 0; quarter < QUARTERS; quarter++)
            printf(" %9" PRIu64, leak_check->lowest[quarter][i]);
        puts("");
    }
    fflush(stdout);
    for (size_t i = 0; i < GAUGES; i++)
        ck_assert_msg(leak_check->lowest[3][i] <= leak_check->lowest[1][i] + slack_of(i), "%s grew",
                      gauges[i].name);
}
