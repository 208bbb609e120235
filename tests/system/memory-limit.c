/*
 * Having less memory than /dev/shm has space: in a real cgroup, and with fake files in /proc and
 * /sys.
 */
#include <fcntl.h>
#include <limits.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/support/fixtures.h"

enum { SHM_MEBIBYTES = 1024 };

static bool write_text(const char *folder, const char *file, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%.4000s/%s", folder, file);
    TSM_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return fd >= 0 && write(fd, text, strlen(text)) > 0;
}

/* It is never published, so no keeper starts in the cgroup. */
static int reserve(uint64_t mebibytes, struct tenshm_dataset **out)
{
    struct tenshm_array array = vector_of("x", TENSHM_U8, mebibytes * TSM_MIB, NULL);
    return tenshm_dataset_declare("large", &array, 1, NULL, out);
}

/* ---- A real cgroup of 128 MiB with no swap, inside the one that the suite runs in ---- */

static char cgroup[PATH_MAX];

static bool make_cgroup_in(const char *mount, const char *entry, const char *limit)
{
    char entries[4096] = "\n";
    TSM_AUTO_CLOSE int fd = open("/proc/self/cgroup", O_RDONLY | O_CLOEXEC);
    const char *own =
        read(fd, entries + 1, sizeof(entries) - 2) > 0 ? strstr(entries, entry) : NULL;
    if (!own)
        return false;
    own += strlen(entry);
    snprintf(cgroup, sizeof(cgroup), "%s%.*s/tenshm-test-%d", mount, (int)strcspn(own, "\n"), own,
             getpid());
    if (mkdir(cgroup, 0700) < 0)
        return false;
    TSM_AUTO_CLOSE int folder = open(cgroup, O_PATH | O_CLOEXEC);
    if (faccessat(folder, limit, W_OK, 0) == 0 && write_text(cgroup, limit, "128M") &&
        (write_text(cgroup, "memory.swap.max", "0") ||
         write_text(cgroup, "memory.memsw.limit_in_bytes", "128M")))
        return true;
    rmdir(cgroup);
    return false;
}

static bool make_cgroup(void)
{
    return make_cgroup_in("/sys/fs/cgroup/memory", ":memory:", "memory.limit_in_bytes") ||
           make_cgroup_in("/sys/fs/cgroup", "\n0::", "memory.max");
}

static void enter_cgroup(void)
{
    ck_assert(use_private_shm(SHM_MEBIBYTES) && write_text(cgroup, "cgroup.procs", "0"));
}

START_TEST(dataset_over_the_cgroups_limit_is_refused)
{
    enter_cgroup();
    struct tenshm_dataset *dataset;
    ASSERT_FAILS(reserve(200, &dataset), ENOSPC, "the limit of 134217728 in /sys/fs/cgroup");
    ASSERT_OK(reserve(80, &dataset));
    ASSERT_FAILS(reserve(80, &dataset), ENOSPC, "docker run --memory");
}
END_TEST

START_TEST(small_datasets_add_up_to_the_cgroups_limit)
{
    enter_cgroup();
    struct tenshm_dataset *dataset;
    unsigned mebibytes = 0;
    while (reserve(3, &dataset) == 0)
        mebibytes += 3;
    ck_assert(strstr(tenshm_error(), "the limit of 134217728"));
    ck_assert_uint_gt(mebibytes, 100);
}
END_TEST

START_TEST(cached_files_make_way)
{
    enter_cgroup();
    TSM_AUTO_CLOSE int sparse = open(".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    ck_assert(ftruncate(sparse, 110 * TSM_MIB) == 0);
    for (char block[1 << 16]; read(sparse, block, sizeof(block)) > 0;)
        continue;
    struct tenshm_dataset *dataset;
    ASSERT_OK(reserve(80, &dataset));
}
END_TEST

/* ---- Fake machines, each with 20 MiB free ---- */

#define PLENTY "MemAvailable: 9000000 kB\n"

struct machine {
    const char *meminfo, *entries;
    const char *message;
    const char *files[8][2]; /* Under /sys/fs/cgroup. */
    const char *arcstats;
};

static const struct machine machines[] = {
    {"MemAvailable: 10000 kB\nSwapFree: 11000 kB\n", "0::/\n", "the machine has 21504000 free"},
    /* ZFS has a cache of its own. */
    {"MemAvailable: 1000 kB\n", "0::/\n", "the machine has 21024000 free",
     .arcstats = "name   type data\nc_min  4    1\nsize   4    20000000\ndata_size 4 2\n"},
    /* Nothing says how much of the usage is cache, as under gVisor. */
    {PLENTY,
     "5:memory:/\n",
     "leaves 21000000",
     {{"memory/memory.limit_in_bytes", "21000000\n"},
      {"memory/memory.usage_in_bytes", "20000000\n"}}},
    /* The limit is above the process's cgroup, and caches count as free. */
    {PLENTY,
     "0::/pod/box\n",
     "/pod/memory.max leaves 21000000",
     {{"pod/box/memory.max", "max\n"},
      {"pod/memory.max", "100000000\n"},
      {"pod/memory.current", "97000000\n"},
      {"pod/memory.stat",
       "file 90000000\ninactive_file 5000000\nactive_file 6000000\nslab_reclaimable 7000000\n"}}},
    /* A container with a cgroup namespace, and a limit on swap. */
    {PLENTY "SwapFree: 9000000 kB\n",
     "0::/\n",
     "/sys/fs/cgroup/memory.max leaves 21000000",
     {{"memory.max", "10000000\n"},
      {"memory.swap.max", "15000000\n"},
      {"memory.swap.current", "4000000\n"}}},
    /* No limit on swap, but little of it. */
    {PLENTY "SwapFree: 1000 kB\n",
     "0::/pod\n",
     "leaves 21024000",
     {{"pod/memory.max", "20000000\n"}, {"pod/memory.swap.max", "max\n"}}},
    /* Version 1, in a container that is told its path on the host. */
    {PLENTY "SwapFree: 9000000 kB\n",
     "5:memory:/docker/1f\n0::/\n",
     "/memory/memory.limit_in_bytes leaves 21000000",
     {{"memory/memory.limit_in_bytes", "50000000\n"},
      {"memory/memory.usage_in_bytes", "45000000\n"},
      {"memory/memory.memsw.limit_in_bytes", "60000000\n"},
      {"memory/memory.memsw.usage_in_bytes", "48000000\n"},
      {"memory/memory.stat", "active_file 1\ntotal_active_file 9000000\n"}}},
};

/* Only this process sees the mounts. */
static bool fake_machine(const struct machine *machine)
{
    const char *top = "/sys/fs/cgroup";
    const char *folders[] = {"memory",
                             "pod",
                             "pod/box",
                             "/proc/self",
                             "/proc/spl",
                             "/proc/spl/kstat",
                             "/proc/spl/kstat/zfs"};
    bool done = use_private_shm(SHM_MEBIBYTES) && mount("tmpfs", top, "tmpfs", 0, NULL) == 0 &&
                mount("tmpfs", "/proc", "tmpfs", 0, NULL) == 0 && chdir(top) == 0;
    for (size_t i = 0; done && i < TSM_COUNT(folders); i++)
        done = mkdir(folders[i], 0700) == 0;
    done = done && write_text("/proc", "meminfo", machine->meminfo) &&
           write_text("/proc/self", "cgroup", machine->entries) &&
           (!machine->arcstats || write_text("/proc/spl/kstat/zfs", "arcstats", machine->arcstats));
    for (size_t i = 0; done && machine->files[i][0]; i++)
        done = write_text(top, machine->files[i][0], machine->files[i][1]);
    return done;
}

static bool try_faking(void)
{
    return fake_machine(machines);
}

START_TEST(only_what_cannot_fit_is_refused)
{
    struct tenshm_dataset *dataset;
    ck_assert(fake_machine(&machines[_i]));
    ASSERT_FAILS(reserve(21, &dataset), ENOSPC, machines[_i].message);
    ASSERT_OK(reserve(20, &dataset));
    ck_assert(umount("/proc") == 0); /* The sanitizers read it at exit. */
}
END_TEST

int main(void)
{
    if (!succeeds_in_child(try_faking))
        skip_suite("these need root, for mounts and a cgroup of their own");
    TCase *tests = test_case("memory-limit");
    tcase_add_loop_test(tests, only_what_cannot_fit_is_refused, 0, TSM_COUNT(machines));
    if (SANITIZED || !make_cgroup()) {
        puts("skipped: the tests that need a memory cgroup of their own, and no sanitizer");
        return run_case(tests);
    }
    tcase_add_test(tests, dataset_over_the_cgroups_limit_is_refused);
    tcase_add_test(tests, small_datasets_add_up_to_the_cgroups_limit);
    tcase_add_test(tests, cached_files_make_way);
    int status = run_case(tests);
    return rmdir(cgroup) == 0 ? status : 1;
}
