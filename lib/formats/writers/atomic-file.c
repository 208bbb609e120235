#include "formats/writers/atomic-file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "core/error.h"
#include "core/fault.h"
#include "core/util.h"

/* Creates the file under a temporary name, or links it there if it is open. False sets errno. */
static bool take_name(struct tsm_output *output, const char *name)
{
    char self[40];
    snprintf(self, sizeof(self), "/proc/thread-self/fd/%d", output->fd);
    if (output->fd >= 0
            ? linkat(AT_FDCWD, self, AT_FDCWD, name, AT_SYMLINK_FOLLOW) < 0
            : (output->fd = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE)) < 0)
        return false;
    stpcpy(output->temporary, name);
    return true;
}

static int take_random_name(struct tsm_output *output)
{
    uint64_t unique;
    char name[sizeof(output->temporary)];
    if (getentropy(&unique, sizeof(unique)) < 0)
        return tsm_fail_errno("cannot draw a temporary name");
    snprintf(name, sizeof(name), "%s/.tenshm-%016" PRIx64, output->folder, unique);
    return take_name(output, name) ? 0
                                   : tsm_fail_errno("cannot create a file in %s", output->folder);
}

static void remove_if_abandoned(const char *name)
{
    struct stat locked, named;
    TSM_AUTO_CLOSE int fd = open(name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 && fstat(fd, &locked) == 0 &&
        lstat(name, &named) == 0 && named.st_ino == locked.st_ino)
        unlink(name);
}

/*
 * Only rename() replaces a file, so a finished one needs another name for an instant. If every save
 * in a folder uses the same, under a lock, each removes what a kill in that instant left.
 */
static int take_passing_name(struct tsm_output *output)
{
    char name[sizeof(output->temporary)];
    snprintf(name, sizeof(name), "%s/.tenshm-saving", output->folder);
    remove_if_abandoned(name);
    bool taken = flock(output->fd, LOCK_EX | LOCK_NB) == 0 && take_name(output, name);
    return taken ? 0 : take_random_name(output);
}

int tsm_output_open(struct tsm_output *output, const char *path)
{
    *output = (struct tsm_output){.fd = -1};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return tsm_fail(EINVAL, "it exists and is not a regular file; choose another path");
    if (!exists && lstat(path, &old) == 0)
        return tsm_fail(
            EINVAL,
            "it is a symbolic link that leads to no file; remove it, or choose another path");
    /* rename() asks only the folder. */
    if (exists && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) < 0 && errno == EACCES)
        return tsm_fail(EACCES, "it is read-only; make it writable, or choose another path");
    if (strlen(path) >= PATH_MAX)
        return tsm_fail(ENAMETOOLONG, "the path is too long; choose a shorter one");
    /* A symbolic link stays, and the file that it leads to is replaced. */
    if (!exists || !realpath(path, output->path))
        stpcpy(output->path, path);
    char copy[PATH_MAX];
    stpcpy(copy, output->path);
    stpcpy(output->folder, dirname(copy));

    output->fd = open(output->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
    if (output->fd < 0) /* NFS and FUSE have no O_TMPFILE. */
        TSM_TRY(take_random_name(output));
    if (exists && fchmod(output->fd, old.st_mode & ACCESSPERMS) < 0 && errno != EPERM)
        return tsm_fail_errno("cannot keep its permissions");
    return 0;
}

int tsm_output_commit(struct tsm_output *output)
{
    tsm_fault_point("save-written");
    if (fsync(output->fd) < 0)
        return tsm_fail_errno("cannot write it to disk");
    if (!output->temporary[0])
        TSM_TRY(take_passing_name(output));
    if (rename(output->temporary, output->path) < 0)
        return tsm_fail_errno("cannot replace it");
    output->temporary[0] = '\0';
    flock(output->fd, LOCK_UN); /* A child forked meanwhile would keep it. */
    /* Some filesystems cannot flush a folder. A crash then leaves the old file, whole. */
    TSM_AUTO_CLOSE int folder = open(output->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0)
        fsync(folder);
    return 0;
}

void tsm_output_close(struct tsm_output *output)
{
    if (output->temporary[0])
        unlink(output->temporary);
    tsm_close_fd(&output->fd);
}

static bool is_too_large(int fd, size_t size, off_t offset)
{
    struct stat status;
    off_t start = offset < 0 ? lseek(fd, 0, SEEK_CUR) : offset;
    return start >= 0 && tsm_check_file_size((uint64_t)start + size) < 0 &&
           fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

bool tsm_write_all(int fd, const void *bytes, size_t size, off_t offset)
{
    if (is_too_large(fd, size, offset))
        return false;
    for (size_t done = 0; done < size;) {
        const char *rest = (const char *)bytes + done;
        ssize_t count = offset < 0 ? write(fd, rest, size - done)
                                   : pwrite(fd, rest, size - done, offset + (off_t)done);
        if (count < 0 && errno != EINTR)
            return false;
        if (count > 0)
            done += (size_t)count;
    }
    return true;
}
