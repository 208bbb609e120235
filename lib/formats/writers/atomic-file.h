/* Writing files. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* A file that replaces another all at once. Until then it has no name, where Linux allows. */
struct tsm_output {
    int fd;
    char path[PATH_MAX];
    char folder[PATH_MAX];
    char temporary[PATH_MAX + 32]; /* Its name for now, or "". */
};

/* tsm_output_close() follows, whether or not this fails. */
int tsm_output_open(struct tsm_output *output, const char *path);

/* Flush it to disk, and give it its name. */
int tsm_output_commit(struct tsm_output *output);

/* Without a commit, this leaves no trace of it. */
void tsm_output_close(struct tsm_output *output);

/* Write all of `size` at `offset`, or at the file's position if that is negative. Sets errno. */
bool tsm_write_all(int fd, const void *bytes, size_t size, off_t offset);
