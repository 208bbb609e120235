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

/*
 * Link the open file to `name`, or create it there if it is not open yet. Returns false and sets
 * errno on failure.
 */
static bool set_temporary_name(struct tsm_atomic_file *file, const char *name)
{
    char self[40];
    snprintf(self, sizeof(self), "/proc/thread-self/fd/%d", file->fd);
    if (file->fd >= 0
            ? linkat(AT_FDCWD, self, AT_FDCWD, name, AT_SYMLINK_FOLLOW) < 0
            : (file->fd = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE)) < 0)
        return false;
    stpcpy(file->temporary, name);
    return true;
}

static int set_random_name(struct tsm_atomic_file *file)
{
    uint64_t unique;
    char name[sizeof(file->temporary)];
    if (getentropy(&unique, sizeof(unique)) < 0)
        return tsm_fail_errno("cannot draw a temporary name");
    snprintf(name, sizeof(name), "%s/.tenshm-%016" PRIx64, file->folder, unique);
    return set_temporary_name(file, name)
               ? 0
               : tsm_fail_errno("cannot create a file in %s", file->folder);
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
 * Only rename() can replace a file, so the finished file needs a temporary name for an instant. A
 * process that is killed in that instant leaves the name behind. All saves in a folder therefore
 * use the same name and lock their file, and each save removes a leftover that nobody has locked.
 * If the name is in use, a random one serves instead.
 */
static int set_shared_name(struct tsm_atomic_file *file)
{
    char name[sizeof(file->temporary)];
    snprintf(name, sizeof(name), "%s/.tenshm-saving", file->folder);
    remove_if_abandoned(name);
    bool named = flock(file->fd, LOCK_EX | LOCK_NB) == 0 && set_temporary_name(file, name);
    return named ? 0 : set_random_name(file);
}

int tsm_atomic_file_open(struct tsm_atomic_file *file, const char *path)
{
    *file = (struct tsm_atomic_file){.fd = -1};
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return tsm_fail(EINVAL, "it exists and is not a regular file; choose another path");
    if (!exists && lstat(path, &old) == 0)
        return tsm_fail(
            EINVAL,
            "it is a symbolic link that leads to no file; remove it, or choose another path");
    /* rename() checks only the folder's permissions, so the file's are checked here. */
    if (exists && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) < 0 && errno == EACCES)
        return tsm_fail(EACCES, "it is read-only; make it writable, or choose another path");
    if (strlen(path) >= PATH_MAX)
        return tsm_fail(ENAMETOOLONG, "the path is too long; choose a shorter one");
    /* A symbolic link stays, and the file that it leads to is replaced. */
    if (!exists || !realpath(path, file->path))
        stpcpy(file->path, path);
    char copy[PATH_MAX];
    stpcpy(copy, file->path);
    stpcpy(file->folder, dirname(copy));

    file->fd = open(file->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
    if (file->fd < 0) /* NFS and FUSE have no O_TMPFILE. */
        TSM_TRY(set_random_name(file));
    if (exists && fchmod(file->fd, old.st_mode & ACCESSPERMS) < 0 && errno != EPERM)
        return tsm_fail_errno("cannot keep its permissions");
    return 0;
}

int tsm_atomic_file_commit(struct tsm_atomic_file *file)
{
    tsm_fault_point("save-written");
    if (fsync(file->fd) < 0)
        return tsm_fail_errno("cannot write it to disk");
    if (!file->temporary[0])
        TSM_TRY(set_shared_name(file));
    if (rename(file->temporary, file->path) < 0)
        return tsm_fail_errno("cannot replace it");
    file->temporary[0] = '\0';
    /* Unlock explicitly, because a child forked meanwhile would keep the lock. */
    flock(file->fd, LOCK_UN);
    /* Some filesystems cannot flush a folder. A crash then leaves the old file, whole. */
    TSM_AUTO_CLOSE int folder = open(file->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0)
        fsync(folder);
    return 0;
}

void tsm_atomic_file_close(struct tsm_atomic_file *file)
{
    if (file->temporary[0])
        unlink(file->temporary);
    tsm_close_fd(&file->fd);
}
