/*
 * Copies a pipe or a decompressed stream to a temporary file, for the readers that need to know its
 * size or to seek in it.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#include "formats/input/input.h"
#include "formats/write-all.h"

enum { SPOOL_CHUNK = 1 << 20 };

static int fail_spool(const char *folder)
{
    int code = tsm_fail_errno("cannot hold it in a temporary file in %s", folder);
    return tsm_fail(-code, "%s; set TMPDIR to a folder with room", tenshm_error());
}

static int copy_to_file(struct tsm_input *input, int fd, const char *folder,
                        struct tsm_progress_counter *counter)
{
    TSM_AUTO_FREE char *chunk = malloc(SPOOL_CHUNK);
    if (!chunk)
        return tsm_fail_memory();
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * tsm_page_size();
    size_t got = SPOOL_CHUNK;
    for (uint64_t offset = 0; got == SPOOL_CHUNK; offset += got) {
        if (offset > memory)
            return tsm_fail(ENOSPC, "it is larger than this machine's memory; load a part of it");
        TSM_TRY(tsm_input_read_some(input, offset, chunk, SPOOL_CHUNK, &got));
        if (!tsm_write_all(fd, chunk, got, (off_t)offset))
            return fail_spool(folder);
        TSM_TRY(tsm_progress_add(counter, got));
    }
    return 0;
}

int tsm_input_spool(struct tsm_input **input, struct tsm_progress_counter *counter)
{
    if ((*input)->access != TSM_IN_ORDER)
        return 0;
    const char *folder = secure_getenv("TMPDIR");
    if (!folder || !*folder)
        folder = "/var/tmp"; /* Unlike /tmp, this folder is seldom in memory. */
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/tenshm-XXXXXX", folder);
    TSM_AUTO_CLOSE int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0 || unlink(path) < 0)
        return fail_spool(folder);
    TSM_TRY(copy_to_file(*input, fd, folder, counter));

    struct stat status;
    struct tsm_input *copy;
    if (fstat(fd, &status) < 0)
        return fail_spool(folder);
    TSM_TRY(tsm_input_open_fd(tsm_take_fd(&fd), &status, counter, &copy));
    copy->size = copy->max_size = (uint64_t)status.st_size;
    copy->base = *input;
    copy->label = (*input)->label;
    *input = copy;
    return 0;
}
