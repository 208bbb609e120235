#include "core/os/memory-limit.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/util.h"

/* Larger numbers mean no limit, for which cgroup v1 writes about 2^63 and v2 writes "max". */
#define UNLIMITED (UINT64_C(1) << 62)
#define FIRST_CREDIT (4 * TSM_MIB)
#define MOST_CREDIT (64 * TSM_MIB)

/* Where a version of cgroups keeps its memory figures. */
struct cgroup_version {
    const char *mount;
    const char *entry; /* What stands before the path in /proc/self/cgroup. */
    const char *limit, *usage, *swap_limit, *swap_usage;
    bool swap_counts_memory;
    const char *caches[3]; /* Keys of memory.stat: what the kernel can drop. */
    /* A file of kernel memory, for a version whose memory.stat omits the kernel's caches. */
    const char *kernel_usage;
};

static const struct cgroup_version versions[] = {
    {
        .mount = "/sys/fs/cgroup/memory",
        .entry = ":memory:",
        .limit = "memory.limit_in_bytes",
        .usage = "memory.usage_in_bytes",
        .swap_limit = "memory.memsw.limit_in_bytes",
        .swap_usage = "memory.memsw.usage_in_bytes",
        .swap_counts_memory = true,
        .caches = {"\ntotal_active_file ", "\ntotal_inactive_file "},
        .kernel_usage = "memory.kmem.usage_in_bytes",
    },
    {
        .mount = "/sys/fs/cgroup",
        .entry = "\n0::",
        .limit = "memory.max",
        .usage = "memory.current",
        .swap_limit = "memory.swap.max",
        .swap_usage = "memory.swap.current",
        .caches = {"\nactive_file ", "\ninactive_file ", "\nslab_reclaimable "},
    },
};

/* The tightest bound found so far. */
struct memory_bound {
    uint64_t bytes;
    uint64_t limit; /* The cgroup's, or 0 if the bound is the machine. */
    char cgroup[512];
};

/* The start of a file. A newline is put before it, so that every line follows one. */
struct file_text {
    char bytes[4096];
};

static void read_text(const char *folder, const char *file, struct file_text *out)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", folder, file);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, out->bytes + 1, sizeof(out->bytes) - 2);
    out->bytes[0] = '\n';
    out->bytes[size > 0 ? size + 1 : 1] = '\0';
}

static uint64_t number_after(const struct file_text *text, const char *key, uint64_t otherwise)
{
    const char *line = strstr(text->bytes, key);
    if (!line)
        return otherwise;
    char *end;
    uint64_t number = strtoull(line + strlen(key), &end, 10);
    return end == line + strlen(key) ? otherwise : tsm_min(number, UNLIMITED);
}

static uint64_t read_number(const char *folder, const char *file, uint64_t otherwise)
{
    struct file_text text;
    read_text(folder, file, &text);
    return number_after(&text, "\n", otherwise);
}

static uint64_t subtract_or_zero(uint64_t amount, uint64_t taken)
{
    return amount - tsm_min(amount, taken);
}

/*
 * The cgroup's caches, which the kernel can drop. Some sandboxes do not report them, and all of the
 * usage then counts as cache.
 */
static uint64_t reclaimable(const struct cgroup_version *version, const char *folder)
{
    struct file_text stat;
    read_text(folder, "memory.stat", &stat);
    if (!strstr(stat.bytes, version->caches[0]))
        return UNLIMITED;
    uint64_t bytes = version->kernel_usage ? read_number(folder, version->kernel_usage, 0) : 0;
    for (size_t i = 0; i < TSM_COUNT(version->caches) && version->caches[i]; i++)
        bytes += number_after(&stat, version->caches[i], 0);
    return bytes;
}

static void bound_by_cgroup(const struct cgroup_version *version, const char *folder,
                            uint64_t free_swap, struct memory_bound *bound)
{
    uint64_t limit = read_number(folder, version->limit, UNLIMITED);
    if (limit == UNLIMITED)
        return;
    uint64_t usage = read_number(folder, version->usage, 0),
             unused = subtract_or_zero(limit, usage);
    uint64_t swap = subtract_or_zero(read_number(folder, version->swap_limit, UNLIMITED),
                                     read_number(folder, version->swap_usage, 0));
    if (version->swap_counts_memory)
        swap = subtract_or_zero(swap, unused);
    uint64_t bytes =
        unused + tsm_min(swap, free_swap) + tsm_min(usage, reclaimable(version, folder));
    if (bytes >= bound->bytes)
        return;
    *bound = (struct memory_bound){bytes, limit};
    snprintf(bound->cgroup, sizeof(bound->cgroup), "%.400s/%s", folder, version->limit);
}

/*
 * Apply the limits of this process's cgroup and of each one above it. A container may be told its
 * path on the host, and yet have that cgroup at the top of the mount. The folders in between are
 * then missing, and set no limit.
 */
static void bound_by_cgroups(uint64_t free_swap, struct memory_bound *bound)
{
    struct file_text entries;
    read_text("/proc/self", "cgroup", &entries);
    for (const struct cgroup_version *version = versions; version < versions + TSM_COUNT(versions);
         version++) {
        const char *path = strstr(entries.bytes, version->entry);
        if (!path)
            continue;
        path += strlen(version->entry);
        if (strncmp(path, "/..", 3) == 0) /* Our cgroup namespace hides that cgroup. */
            return;
        char folder[PATH_MAX];
        snprintf(folder, sizeof(folder), "%s%.*s", version->mount, (int)strcspn(path, "\n"), path);
        for (char *end = strchr(folder, '\0'); end >= folder + strlen(version->mount);
             end = strrchr(folder, '/')) {
            *end = '\0';
            if (end[-1] != '/')
                bound_by_cgroup(version, folder, free_swap, bound);
        }
        return;
    }
}

/*
 * The size of ZFS's cache. It shrinks on demand like the page cache, and often fills half of the
 * RAM, but MemAvailable leaves it out.
 */
static uint64_t zfs_cache(void)
{
    static const char key[] = "\nsize ";
    struct file_text stats;
    read_text("/proc/spl/kstat/zfs", "arcstats", &stats);
    char *at = strstr(stats.bytes, key);
    if (!at)
        return 0;
    (void)strtoull(at + strlen(key), &at, 10); /* Skip the column that gives the type. */
    return tsm_min(strtoull(at, NULL, 10), UNLIMITED);
}

/* A file that cannot be read sets no bound. */
static struct memory_bound measure_free_memory(void)
{
    struct file_text meminfo;
    read_text("/proc", "meminfo", &meminfo);
    uint64_t free_swap = number_after(&meminfo, "\nSwapFree:", 0) * 1024;
    struct memory_bound bound = {number_after(&meminfo, "\nMemAvailable:", UNLIMITED / 1024) *
                                     1024 +
                                 zfs_cache() + free_swap};
    bound_by_cgroups(free_swap, &bound);
    return bound;
}

static int fail_no_memory(const char *name, uint64_t size, const struct memory_bound *bound)
{
    if (!bound->cgroup[0])
        return tsm_fail(ENOSPC,
                        "'%s' needs %" PRIu64 " bytes of memory, and the machine has %" PRIu64
                        " free; remove something (`tenshm ls`), or end other programs",
                        name, size, bound->bytes);
    return tsm_fail(ENOSPC,
                    "'%s' needs %" PRIu64 " bytes of memory, and the limit of %" PRIu64
                    " in %s leaves %" PRIu64 "; remove something (`tenshm ls`), or raise the limit "
                    "(`docker run --memory`, a pod's limits.memory, Slurm's --mem)",
                    name, size, bound->limit, bound->cgroup, bound->bytes);
}

/*
 * Measuring reads several files, so each measurement leaves a credit of bytes that later
 * reservations may use without measuring again. Relaxed accesses suffice, because a lost update
 * only moves the next measurement.
 */
int tsm_memory_limit_check(const char *name, uint64_t size)
{
    static _Atomic uint64_t credit = FIRST_CREDIT;
    uint64_t covered = atomic_load_explicit(&credit, memory_order_relaxed);
    if (size > covered) {
        struct memory_bound bound = measure_free_memory();
        if (size > bound.bytes)
            return fail_no_memory(name, size, &bound);
        /* Count on only half of what is left, since other processes reserve memory too. */
        covered = size + tsm_min((bound.bytes - size) / 2, MOST_CREDIT);
    }
    atomic_store_explicit(&credit, covered - size, memory_order_relaxed);
    return 0;
}
