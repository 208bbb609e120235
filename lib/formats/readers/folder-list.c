/* Walks a folder and its subfolders, following symbolic links. */
#include "formats/readers/folder-list.h"

#include <dirent.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdio.h>

/* Links that branch at every level would lead to the same folder by countless paths. */
enum { MAX_PATHS_TO_A_FOLDER = 100 };

/* A folder found during the walk. Following `parent` reveals a loop of symbolic links. */
struct subfolder {
    char *prefix; /* Its path followed by a slash, or "" for the top folder. */
    size_t parent;
    dev_t device;
    ino_t inode;
};

struct walk {
    int fd;
    struct tsm_progress_counter *counter;
    struct tsm_path_list *files;
    TSM_LIST(struct subfolder) subfolders;
    json_t *visits; /* How many paths have led to each folder. */
};

TSM_DEFINE_CLEANUP(DIR, closedir)

void tsm_path_list_free(struct tsm_path_list *list)
{
    for (size_t i = 0; i < list->paths.count; i++)
        free(list->paths.items[i]);
    free(list->paths.items);
}

static void release_walk(struct walk *walk)
{
    for (size_t i = 0; i < walk->subfolders.count; i++)
        free(walk->subfolders.items[i].prefix);
    free(walk->subfolders.items);
    json_decref(walk->visits);
}

static int count_visit(struct walk *walk, const char *path, const struct stat *status)
{
    char key[40];
    snprintf(key, sizeof(key), "%jx:%jx", (uintmax_t)status->st_dev, (uintmax_t)status->st_ino);
    json_int_t visits = json_integer_value(json_object_get(walk->visits, key)) + 1;
    if (visits > MAX_PATHS_TO_A_FOLDER)
        return tsm_fail(EINVAL,
                        "links lead to the folder %.200s by more paths than the limit of %d; "
                        "remove some of the links",
                        path, MAX_PATHS_TO_A_FOLDER);
    return json_object_set_new(walk->visits, key, json_integer(visits)) < 0 ? tsm_fail_memory() : 0;
}

static int add_entry(struct walk *walk, size_t subfolder, const struct dirent *entry)
{
    const char *prefix = walk->subfolders.items[subfolder].prefix;
    TSM_AUTO_FREE char *path = malloc(strlen(prefix) + strlen(entry->d_name) + 2);
    if (!path)
        return tsm_fail_memory();
    char *end = stpcpy(stpcpy(path, prefix), entry->d_name);
    struct stat status = {.st_mode = S_IFREG};
    if (entry->d_type != DT_REG && fstatat(walk->fd, path, &status, 0) < 0)
        return tsm_fail_errno("cannot examine %s", path);
    if (S_ISREG(status.st_mode))
        return TSM_APPEND(&walk->files->paths, TSM_TAKE(path));
    if (!S_ISDIR(status.st_mode))
        return tsm_fail(EINVAL, "%s is neither a file nor a folder; move it out", path);
    for (size_t up = subfolder; up != SIZE_MAX; up = walk->subfolders.items[up].parent) {
        const struct subfolder *above = &walk->subfolders.items[up];
        if (above->device == status.st_dev && above->inode == status.st_ino)
            return tsm_fail(EINVAL, "%s is a link to a folder above it; remove the link", path);
    }
    TSM_TRY(count_visit(walk, path, &status));
    stpcpy(end, "/");
    return TSM_APPEND(&walk->subfolders,
                      (struct subfolder){TSM_TAKE(path), subfolder, status.st_dev, status.st_ino});
}

static int list_subfolder(struct walk *walk, size_t subfolder)
{
    const char *path = subfolder ? walk->subfolders.items[subfolder].prefix : ".";
    TSM_AUTO_CLOSE int fd = openat(walk->fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TSM_CLEANUP(closedir_pointer) DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return tsm_fail_errno("cannot list %s", path);
    tsm_take_fd(&fd);
    for (;;) {
        TSM_TRY(tsm_progress_add(walk->counter, 0));
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno ? tsm_fail_errno("cannot list %s", path) : 0;
        if (entry->d_name[0] != '.')
            TSM_TRY(add_entry(walk, subfolder, entry));
    }
}

static int compare_paths(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

int tsm_folder_list(int fd, struct tsm_progress_counter *counter, struct tsm_path_list *out)
{
    TSM_CLEANUP(release_walk) struct walk walk = {fd, counter, out, .visits = json_object()};
    struct stat status;
    if (fstat(fd, &status) < 0)
        return tsm_fail_errno("cannot examine it");
    TSM_AUTO_FREE char *root = strdup("");
    if (!root)
        return tsm_fail_memory();
    TSM_TRY(TSM_APPEND(&walk.subfolders,
                       (struct subfolder){TSM_TAKE(root), SIZE_MAX, status.st_dev, status.st_ino}));
    for (size_t i = 0; i < walk.subfolders.count; i++)
        TSM_TRY(list_subfolder(&walk, i));
    if (out->paths.count == 0)
        return tsm_fail(EINVAL, "it is a folder with no files but hidden ones; check the path");
    qsort(out->paths.items, out->paths.count, sizeof(char *), compare_paths);
    return 0;
}
