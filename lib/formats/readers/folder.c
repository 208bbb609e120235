/*
 * Reads a folder and its subfolders as two ragged arrays: the files' contents and their paths. Both
 * are sorted by the bytes of the paths. All files together form one input, as if they were joined
 * end to end. A file is open only during a read of it.
 */
#include <dirent.h>
#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <sys/uio.h>

#include "core/os/threads.h"
#include "formats/readers/readers.h"

enum { FILES_PER_TASK = 256 };

/* A folder found during the scan. Following `parent` reveals a loop of symbolic links. */
struct subfolder {
    char *prefix; /* Its path followed by a slash, or "" for the top folder. */
    size_t parent;
    dev_t device;
    ino_t inode;
};

struct folder {
    struct tsm_input input;
    int fd;
    struct tsm_progress_counter *counter;
    TSM_LIST(struct subfolder) subfolders;
    TSM_LIST(char *) paths;
    struct tsm_file_identity *identities;
    int64_t *offsets;
};

TSM_DEFINE_CLEANUP(DIR, closedir)

static void release_folder(struct tsm_input *input)
{
    struct folder *folder = (struct folder *)input;
    for (size_t i = 0; i < folder->subfolders.count; i++)
        free(folder->subfolders.items[i].prefix);
    for (size_t i = 0; i < folder->paths.count; i++)
        free(folder->paths.items[i]);
    free(folder->subfolders.items);
    free(folder->paths.items);
    free(folder->identities);
    free(folder->offsets);
    tsm_close_fd(&folder->fd);
}

static int add_entry(struct folder *folder, size_t subfolder, const struct dirent *entry)
{
    const char *prefix = folder->subfolders.items[subfolder].prefix;
    TSM_AUTO_FREE char *path = malloc(strlen(prefix) + strlen(entry->d_name) + 2);
    if (!path)
        return tsm_fail_memory();
    char *end = stpcpy(stpcpy(path, prefix), entry->d_name);
    struct stat status = {.st_mode = S_IFREG};
    if (entry->d_type != DT_REG && fstatat(folder->fd, path, &status, 0) < 0)
        return tsm_fail_errno("cannot examine %s", path);
    if (S_ISREG(status.st_mode))
        return TSM_APPEND(&folder->paths, TSM_TAKE(path));
    if (!S_ISDIR(status.st_mode))
        return tsm_fail(EINVAL, "%s is neither a file nor a folder; move it out", path);
    for (size_t up = subfolder; up != SIZE_MAX; up = folder->subfolders.items[up].parent) {
        const struct subfolder *above = &folder->subfolders.items[up];
        if (above->device == status.st_dev && above->inode == status.st_ino)
            return tsm_fail(EINVAL, "%s is a link to a folder above it; remove the link", path);
    }
    stpcpy(end, "/");
    return TSM_APPEND(&folder->subfolders,
                      (struct subfolder){TSM_TAKE(path), subfolder, status.st_dev, status.st_ino});
}

static int list_subfolder(struct folder *folder, size_t subfolder)
{
    const char *path = subfolder ? folder->subfolders.items[subfolder].prefix : ".";
    TSM_AUTO_CLOSE int fd = openat(folder->fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TSM_CLEANUP(closedir_pointer) DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing)
        return tsm_fail_errno("cannot list %s", path);
    tsm_take_fd(&fd);
    for (;;) {
        TSM_TRY(tsm_progress_add(folder->counter, 0));
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno ? tsm_fail_errno("cannot list %s", path) : 0;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            TSM_TRY(add_entry(folder, subfolder, entry));
    }
}

static int compare_paths(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

static int identify_files(void *context, size_t task, unsigned thread)
{
    (void)thread;
    struct folder *folder = context;
    size_t end = tsm_min((task + 1) * FILES_PER_TASK, folder->paths.count);
    for (size_t i = task * FILES_PER_TASK; i < end; i++) {
        struct stat status;
        if (fstatat(folder->fd, folder->paths.items[i], &status, 0) < 0)
            return tsm_fail_errno("cannot examine %s", folder->paths.items[i]);
        folder->identities[i] = tsm_file_identity_of(&status);
    }
    return tsm_progress_add(folder->counter, 0);
}

static int list_files(struct folder *folder, const char *path)
{
    struct stat status;
    folder->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->fd < 0 || fstat(folder->fd, &status) < 0)
        return tsm_fail_errno("cannot open it");
    TSM_AUTO_FREE char *root = strdup("");
    if (!root)
        return tsm_fail_memory();
    TSM_TRY(TSM_APPEND(&folder->subfolders,
                       (struct subfolder){TSM_TAKE(root), SIZE_MAX, status.st_dev, status.st_ino}));
    for (size_t i = 0; i < folder->subfolders.count; i++)
        TSM_TRY(list_subfolder(folder, i));

    size_t count = folder->paths.count;
    if (count == 0)
        return tsm_fail(EINVAL, "it is a folder with no files; check the path");
    qsort(folder->paths.items, count, sizeof(char *), compare_paths);
    folder->identities = calloc(count, sizeof(*folder->identities));
    folder->offsets = calloc(count + 1, sizeof(*folder->offsets));
    if (!folder->identities || !folder->offsets)
        return tsm_fail_memory();
    TSM_TRY(tsm_parallel((count + FILES_PER_TASK - 1) / FILES_PER_TASK, tsm_parallel_width(),
                         identify_files, folder));
    for (size_t i = 0; i < count; i++) {
        if (__builtin_add_overflow(folder->offsets[i], folder->identities[i].size,
                                   &folder->offsets[i + 1]))
            return tsm_fail(ENOSPC, "its files are too large for any memory; load some of them");
    }
    folder->input.size = (uint64_t)folder->offsets[count];
    return 0;
}

/*
 * A read that reaches the file's end asks for one more byte. That shows whether the file has grown,
 * without another system call.
 */
static int read_from_file(const struct folder *folder, size_t file, uint64_t offset, void *buffer,
                          size_t size)
{
    const char *path = folder->paths.items[file];
    TSM_AUTO_CLOSE int fd = openat(folder->fd, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    char extra;
    const struct iovec parts[] = {{buffer, size}, {&extra, 1}};
    bool to_end = offset + size == folder->identities[file].size;
    ssize_t got = fd < 0 ? -1 : TEMP_FAILURE_RETRY(preadv(fd, parts, 1 + to_end, (off_t)offset));
    if (got < 0)
        return tsm_fail_errno("cannot read %s", path);
    if ((size_t)got != size)
        return tsm_fail(EINVAL, "%s changed while it was read; load it once it is complete", path);
    return 0;
}

static int compare_offset(const void *key, const void *item)
{
    const int64_t *offset = key, *bounds = item;
    return (*offset >= bounds[1]) - (*offset < bounds[0]);
}

static int read_folder(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                       size_t *got)
{
    const struct folder *folder = (struct folder *)input;
    const int64_t *bounds =
        bsearch(&offset, folder->offsets, folder->paths.count, sizeof(*bounds), compare_offset);
    for (*got = 0; *got < size; bounds++) {
        uint64_t at = offset + *got, length = tsm_min((uint64_t)bounds[1] - at, size - *got);
        if (length)
            TSM_TRY(read_from_file(folder, (size_t)(bounds - folder->offsets),
                                   at - (uint64_t)bounds[0], (char *)buffer + *got, length));
        *got += length;
    }
    return 0;
}

static int add_memory_input(struct tsm_catalog *catalog, const void *bytes, size_t size,
                            struct tsm_input_range *range)
{
    *range = (struct tsm_input_range){0};
    TSM_TRY(tsm_input_open_memory(bytes, size, &range->input));
    return tsm_catalog_adopt_input(catalog, range->input, "a folder's list of files");
}

static int add_records(struct tsm_catalog *catalog, const char *name, enum tenshm_ragged kind,
                       struct tsm_input_range values, const int64_t *offsets, size_t count)
{
    struct tenshm_array array = {name,           TENSHM_U8,       1, {(uint64_t)offsets[count]},
                                 .ragged = kind, .records = count};
    struct tsm_input_range bounds;
    TSM_TRY(add_memory_input(catalog, offsets, (count + 1) * sizeof(*offsets), &bounds));
    return tsm_catalog_add(catalog, &array, values, &bounds);
}

static int add_paths(struct tsm_catalog *catalog, const struct folder *folder, const char *name)
{
    size_t count = folder->paths.count;
    int64_t *offsets = calloc(count + 1, sizeof(*offsets));
    TSM_TRY(tsm_catalog_own(catalog, offsets, free));
    enum tenshm_ragged kind = TENSHM_RAGGED_TEXT;
    for (size_t i = 0; i < count; i++) {
        offsets[i + 1] = offsets[i] + (int64_t)strlen(folder->paths.items[i]);
        json_auto_t *as_utf8 = json_string(folder->paths.items[i]);
        if (!as_utf8)
            kind = TENSHM_RAGGED_BYTES;
    }
    char *text = malloc((size_t)offsets[count] + 1);
    TSM_TRY(tsm_catalog_own(catalog, text, free));
    for (size_t i = 0; i < count; i++)
        stpcpy(text + offsets[i], folder->paths.items[i]);
    struct tsm_input_range values;
    TSM_TRY(add_memory_input(catalog, text, (size_t)offsets[count], &values));
    return add_records(catalog, name, kind, values, offsets, count);
}

int tsm_scan_folder(struct tsm_catalog *catalog, const char *path, const char *name)
{
    struct folder *folder = tsm_input_new(
        sizeof(*folder), (struct tsm_input){read_folder, release_folder, .access = TSM_RANDOM});
    if (!folder)
        return -ENOMEM;
    folder->fd = -1;
    folder->counter = catalog->counter;
    TSM_TRY(tsm_catalog_adopt_input(catalog, &folder->input, path));
    TSM_TRY(list_files(folder, path));
    size_t count = folder->paths.count;
    tsm_catalog_hash(catalog, folder->identities, count * sizeof(*folder->identities));
    for (size_t i = 0; i < count; i++)
        tsm_catalog_hash_text(catalog, folder->paths.items[i]);
    if (catalog->key_only)
        return 0;

    TSM_TRY(add_records(catalog, name ? name : TSM_DEFAULT_ARRAY_NAME, TENSHM_RAGGED_BYTES,
                        (struct tsm_input_range){&folder->input}, folder->offsets, count));
    const char *paths_name = name ? tsm_catalog_sprintf(catalog, "%s.names", name) : "names";
    return paths_name ? add_paths(catalog, folder, paths_name) : -ENOMEM;
}
