#include "core/os/memory-limit.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/util.h"

#define UNLIMITED (UINT64_C(1) << 62) /* Version 1 has no "max", and writes about 2^63. */
#define FIRST_CREDIT (4 * TSM_MIB)
#define MOST_CREDIT (64 * TSM_MIB)

struct cgroup_version {
    const char *mount;
    const char *entry; /* What stands before the path in /proc/self/cgroup. */
    const char *limit, *usage, *swap_limit, *swap_usage;
    bool swap_counts_memory;
    const char *caches[3];    /* Keys of memory.stat: what the kernel can drop. */
    const char *kernel_usage; /* Where no key tells the kernel's caches from its other memory. */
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
struct headroom {
    uint64_t bytes;
    uint64_t limit; /* The cgroup's, or 0 if the bound is the machine. */
    char cgroup[512];
};

/* A file's start, after a newline so that the first line is like the others. */
struct text {
    char bytes[4096];
};

static void read_text(const char *folder, const char *file, struct text *out)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", folder, file);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, out->bytes + 1, sizeof(out->bytes) - 2);
    out->bytes[0] = '\n';
    out->bytes[size > 0 ? size + 1 : 1] = '\0';
}

static uint64_t number_after(const struct text *text, const char *key, uint64_t otherwise)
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
    struct text text;
    read_text(folder, file, &text);
    return number_after(&text, "\n", otherwise);
}

static uint64_t less(uint64_t amount, uint64_t taken)
{
    return amount - tsm_min(amount, taken);
}

/* A sandbox may not say, and then all of the usage could be. */
static uint64_t reclaimable(const struct cgroup_version *version, const char *folder)
{
    struct text stat;
    read_text(folder, "memory.stat", &stat);
    if (!strstr(stat.bytes, version->caches[0]))
        return UNLIMITED;
    uint64_t bytes = version->kernel_usage ? read_number(folder, version->kernel_usage, 0) : 0;
    for (size_t i = 0; i < TSM_COUNT(version->caches) && version->caches[i]; i++)
        bytes += number_after(&stat, version->caches[i], 0);
    return bytes;
}

static void bound_by_cgroup(const struct cgroup_version *version, const char *folder,
                            uint64_t free_swap, struct headroom *room)
{
    uint64_t limit = read_number(folder, version->limit, UNLIMITED);
    if (limit == UNLIMITED)
        return;
    uint64_t usage = read_number(folder, version->usage, 0), unused = less(limit, usage);
    uint64_t swap = less(read_number(folder, version->swap_limit, UNLIMITED),
                         read_number(folder, version->swap_usage, 0));
    if (version->swap_counts_memory)
        swap = less(swap, unused);
    uint64_t bytes =
        unused + tsm_min(swap, free_swap) + tsm_min(usage, reclaimable(version, folder));
    if (bytes >= room->bytes)
        return;
    *room = (struct headroom){bytes, limit};
    snprintf(room->cgroup, sizeof(room->cgroup), "%.400s/%s", folder, version->limit);
}

/*
 * This process's cgroup and each one above it. A container may be told its path on the host, and
 * have that cgroup at the top of the mount: the folders in between are then missing, and harmless.
 */
static void bound_by_cgroups(uint64_t free_swap, struct headroom *room)
{
    struct text entries;
    read_text("/proc/self", "cgroup", &entries);
    for (const struct cgroup_version *version = versions; version < versions + TSM_COUNT(versions);
         version++) {
        const char *path = strstr(entries.bytes, version->entry);
        if (!path)
            continue;
        path += strlen(version->entry);
        if (strncmp(path, "/..", 3) == 0) /* It lies outside what this namespace shows. */
            return;
        char folder[PATH_MAX];
        snprintf(folder, sizeof(folder), "%s%.*s", version->mount, (int)strcspn(path, "\n"), path);
        for (char *end = strchr(folder, '\0'); end >= folder + strlen(version->mount);
             end = strrchr(folder, '/')) {
            *end = '\0';
            if (end[-1] != '/')
                bound_by_cgroup(version, folder, free_swap, room);
        }
        return;
    }
}

/* It gives way like the page cache and often fills half of the RAM, but MemAvailable omits it. */
static uint64_t zfs_cache(void)
{
    static const char key[] = "\nsize ";
    struct text stats;
    read_text("/proc/spl/kstat/zfs", "arcstats", &stats);
    char *at = strstr(stats.bytes, key);
    if (!at)
        return 0;
    (void)strtoull(at + strlen(key), &at, 10); /* The code of its type. */
    return tsm_min(strtoull(at, NULL, 10), UNLIMITED);
}

/* Whatever cannot be read sets no bound. */
static struct headroom measure(void)
{
    struct text meminfo;
    read_text("/proc", "meminfo", &meminfo);
    uint64_t free_swap = number_after(&meminfo, "\nSwapFree:", 0) * 1024;
    struct headroom room = {number_after(&meminfo, "\nMemAvailable:", UNLIMITED / 1024) * 1024 +
                            zfs_cache() + free_swap};
    bound_by_cgroups(free_swap, &room);
    return room;
}

static int fail_short(const char *name, uint64_t size, const struct headroom *room)
{
    if (!room->cgroup[0])
        return tsm_fail(ENOSPC,
                        "'%s' needs %" PRIu64 " bytes of memory, and the machine has %" PRIu64
                        " free; remove something (`tenshm ls`), or end other programs",
                        name, size, room->bytes);
    return tsm_fail(ENOSPC,
                    "'%s' needs %" PRIu64 " bytes of memory, and the limit of %" PRIu64
                    " in %s leaves %" PRIu64 "; remove something (`tenshm ls`), or raise the limit "
                    "(`docker run --memory`, a pod's limits.memory, Slurm's --mem)",
                    name, size, room->limit, room->cgroup, room->bytes);
}

/*
 * Measuring reads several files, so each measurement covers some of what is reserved after it, and
 * small reservations share its cost. Relaxed: a lost update only moves the next measurement.
 */
int tsm_memory_limit_check(const char *name, uint64_t size)
{
    static _Atomic uint64_t credit = FIRST_CREDIT;
    uint64_t covered = atomic_load_explicit(&credit, memory_order_relaxed);
    if (size > covered) {
        struct headroom room = measure();
        if (size > room.bytes)
            return fail_short(name, size, &room);
        /* Half, as other processes reserve too. */
        covered = size + tsm_min((room.bytes - size) / 2, MOST_CREDIT);
    }
    atomic_store_explicit(&credit, covered - size, memory_order_relaxed);
    return 0;
}
