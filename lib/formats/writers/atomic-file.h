/* Replaces a file atomically, so that a failed or killed save leaves the old file whole. */
#pragma once

#include <limits.h>

/* The new file has no name until it is committed, if the filesystem supports O_TMPFILE. */
struct tsm_atomic_file {
    int fd;
    char path[PATH_MAX];
    char folder[PATH_MAX];
    char temporary[PATH_MAX + 32]; /* Its temporary name, or "" if it has none. */
};

/* Call tsm_atomic_file_close() afterwards, even if this fails. */
int tsm_atomic_file_open(struct tsm_atomic_file *file, const char *path);

/* Flush the new file to disk, and rename it to its final path. */
int tsm_atomic_file_commit(struct tsm_atomic_file *file);

/* Close the new file, and remove it if it was not committed. */
void tsm_atomic_file_close(struct tsm_atomic_file *file);
