/*
 * Finds which processes hold each object, for tenshm_observe(). OFD locks name no process, but
 * /proc shows the locks of each descriptor.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/list.h"
#include "core/os/shm-file.h"

TSM_DEFINE_CLEANUP(DIR, closedir)

struct target {
    dev_t device;
    ino_t inode;
    size_t index; /* The object's position in the listing. */
    int last_holder;
};

struct hold {
    size_t index;
    int pid;
};

struct holder_search {
    struct target *targets; /* Sorted by inode. */
    size_t target_count;
    TSM_LIST(struct hold) holds;
};

static void free_search(struct holder_search *search)
{
    free(search->targets);
    free(search->holds.items);
}

static int compare_targets(const void *left, const void *right)
{
    const struct target *a = left, *b = right;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

/* The keeper, and whoever only inspects an object, has a descriptor but no read lock. */
static bool carries_hold(int pid, const char *fd)
{
    char path[NAME_MAX + 32], text[1024] = "";
    snprintf(path, sizeof(path), "/proc/%d/fdinfo/%s", pid, fd);
    TSM_AUTO_CLOSE int info = open(path, O_RDONLY | O_CLOEXEC);
    return info >= 0 && read(info, text, sizeof(text) - 1) > 0 && strstr(text, "OFDLCK") &&
           strstr(text, " READ ");
}

static struct target *target_behind(const struct holder_search *search, int folder, const char *fd)
{
    /* Check the path first, because a stat() of a file on a network could hang. */
    char start[sizeof(TSM_SHM_DIR)];
    struct stat status;
    if (readlinkat(folder, fd, start, sizeof(start)) != sizeof(start) ||
        memcmp(start, TSM_SHM_DIR "/", sizeof(start)) != 0 || fstatat(folder, fd, &status, 0) < 0)
        return NULL;
    struct target *target = bsearch(&(struct target){.inode = status.st_ino}, search->targets,
                                    search->target_count, sizeof(*target), compare_targets);
    return target && target->device == status.st_dev ? target : NULL;
}

static int search_process(struct holder_search *search, int pid)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/fd", pid);
    TSM_CLEANUP(closedir_pointer) DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        struct target *target = target_behind(search, dirfd(folder), entry->d_name);
        if (!target || target->last_holder == pid || !carries_hold(pid, entry->d_name))
            continue;
        TSM_TRY(TSM_APPEND(&search->holds, (struct hold){target->index, pid}));
        target->last_holder = pid;
    }
    return 0;
}

static int find_holds(struct holder_search *search, const struct tenshm_object *objects,
                      size_t count)
{
    search->targets = calloc(count + 1, sizeof(*search->targets));
    if (!search->targets)
        return tsm_fail_memory();
    for (size_t i = 0; i < count; i++) {
        struct stat status;
        if (objects[i].held && lstat(objects[i].path, &status) == 0)
            search->targets[search->target_count++] =
                (struct target){status.st_dev, status.st_ino, i};
    }
    if (search->target_count == 0)
        return 0;
    qsort(search->targets, search->target_count, sizeof(*search->targets), compare_targets);

    TSM_CLEANUP(closedir_pointer) DIR *processes = opendir("/proc");
    if (!processes)
        return tsm_fail_errno("cannot read /proc");
    /* /proc lists pids in rising order, so each object's holders come out sorted. */
    for (const struct dirent *entry; (entry = readdir(processes));) {
        int pid = (int)strtol(entry->d_name, NULL, 10);
        if (pid > 0)
            TSM_TRY(search_process(search, pid));
    }
    return 0;
}

static uint64_t current_version(const struct tenshm_object *object)
{
    struct tsm_file file;
    struct tsm_header header;
    if (object->kind != TENSHM_WEIGHTS)
        return 0;
    TSM_AUTO_CLOSE int fd = tsm_file_open(object->path, false, &file);
    tsm_file_header(fd, &header);
    return header.current >> TSM_PART_BITS;
}

/* Fill in `pids`, grouped by object, and point each observation at its group. */
static void group_holders(const struct holder_search *search,
                          struct tenshm_observation *observations, size_t count, int *pids)
{
    for (size_t i = 0; i < search->holds.count; i++)
        observations[search->holds.items[i].index].holder_count++;
    for (size_t i = 0, used = 0; i < count; i++) {
        observations[i].holders = pids + used;
        used += observations[i].holder_count;
        observations[i].holder_count = 0;
    }
    for (size_t i = 0; i < search->holds.count; i++) {
        struct tenshm_observation *observation = &observations[search->holds.items[i].index];
        pids[observation->holders - pids + observation->holder_count++] =
            search->holds.items[i].pid;
    }
}

int tenshm_observe(struct tenshm_observation **out, size_t *count)
{
    TSM_AUTO_FREE struct tenshm_object *objects = NULL;
    TSM_CLEANUP(free_search) struct holder_search search = {0};
    size_t listed;
    TSM_TRY(tenshm_list(&objects, &listed));
    TSM_TRY(find_holds(&search, objects, listed));

    struct tenshm_observation *observations =
        calloc(1, listed * sizeof(*observations) + (search.holds.count + 1) * sizeof(int));
    if (!observations)
        return tsm_fail_memory();
    for (size_t i = 0; i < listed; i++)
        observations[i] = (struct tenshm_observation){objects[i], current_version(&objects[i])};
    group_holders(&search, observations, listed, (int *)(observations + listed));
    *out = observations;
    *count = listed;
    return 0;
}
