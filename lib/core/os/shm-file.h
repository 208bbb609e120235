/* Looking at a file in /dev/shm, where any user can put anything under any name. */
#pragma once

#include <errno.h>
#include <sys/stat.h>

#include "core/segment/segment.h"

#define TSM_KEEP_BIT S_ISVTX
#define TSM_STRAY_BIT S_IXUSR /* See anchor.h. */

struct tsm_file {
    uint64_t id; /* From the inode and its birth time, so it needs no room in the file. */
    uint64_t inode, size, allocated;
    unsigned links, owner;
    bool keep_bit, stray_bit, foreign, others_may_write;
};

/* open(), close-on-exec. In a process whose stdout is closed, printf() must not reach a segment. */
int tsm_open_above_stdio(const char *path, int flags);

int tsm_file_describe(int fd, struct tsm_file *out);

/*
 * Open and describe a regular file: for writing if it is ours, and another user's only if
 * `allow_foreign`, for reading. Gives the descriptor, -ENOENT with no message, or another error.
 */
int tsm_file_open(const char *path, bool allow_foreign, struct tsm_file *out);

/* Whether that failed because of what has the name, and not for want of a resource. */
static inline bool tsm_is_obstacle(int code)
{
    return code == -EACCES || code == -EPROTO;
}

/* tsm_file_open(), allowing another user's file if the name admits that user. */
int tsm_file_open_public(const struct tsm_name *name, struct tsm_file *out);

/* The same for a file of our own, which is made empty if there is none. */
int tsm_file_open_or_create(const char *path, struct tsm_file *out);

/* A new description of the file behind `fd`, with locks of its own. Works after an unlink. */
int tsm_file_reopen(int fd, int access);

/* Give the file behind `fd` one more name. 0, or -1 with errno, which is EEXIST if it is taken. */
int tsm_file_link(int fd, const char *path);

bool tsm_file_is_at(const struct tsm_file *file, const char *path);

/* Read the header. A host dataset, which has none, gets one that gives only its kind. */
void tsm_file_header(int fd, struct tsm_header *out);

/* Whether there is something at `path`, and this user owns it. Only its owner can then replace it.
 */
bool tsm_shm_is_ours(const char *path, struct stat *status);

/* Gives 0 to go on. Anything else ends the walk, and is its result. */
typedef int (*tsm_shm_visit_fn)(void *context, const char *path, const struct stat *status);

/* Visit what this user owns in /dev/shm under a path that starts with `prefix`. */
int tsm_shm_each(const char *prefix, tsm_shm_visit_fn visit, void *context);
