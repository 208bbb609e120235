#include "core/lifetime/singleton-lock.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/os/file-lock.h"
#include "core/util.h"

struct path {
    char text[112];
};

static struct path plain_path(const char *role, const char *ns)
{
    struct path path;
    snprintf(path.text, sizeof(path.text), TSM_SHM_DIR "/tenshm-%.8s.%u.%.64s", role, geteuid(),
             ns);
    return path;
}

int tsm_role_each(const char *role, const char *ns, tsm_shm_visit_fn visit, void *context)
{
    struct path plain = plain_path(role, ns);
    struct stat status;
    int result = tsm_shm_is_ours(plain.text, &status) ? visit(context, plain.text, &status) : 0;
    if (result != 0)
        return result;
    char prefix[sizeof(plain.text) + 1];
    snprintf(prefix, sizeof(prefix), "%s.", plain.text);
    return tsm_shm_each(prefix, visit, context);
}

bool tsm_role_is_likely(const char *role, const char *ns)
{
    struct stat status;
    return lstat(plain_path(role, ns).text, &status) == 0;
}

int tsm_role_make(const char *role, const char *ns, int (*make)(void *context, const char *path),
                  void *context)
{
    struct path path = plain_path(role, ns);
    size_t length = strlen(path.text);
    int result = make(context, path.text);
    if (result != -EEXIST)
        return result;
    uint64_t random;
    TSM_TRY(tsm_random(&random));
    snprintf(path.text + length, sizeof(path.text) - length, ".%010" PRIx64, random >> 24);
    result = make(context, path.text);
    return result == -EEXIST
               ? tsm_fail(EACCES, "cannot create %s; " TSM_SHM_DIR " needs the mode 1777",
                          path.text)
               : result;
}

/* Gives the descriptor, -EBUSY, or -EEXIST if something else has the name. */
static int lock_file(void *unused, const char *path)
{
    (void)unused;
    for (;;) {
        struct tsm_file file;
        TSM_AUTO_CLOSE int fd = tsm_file_open_or_create(path, &file);
        if (tsm_is_obstacle(fd))
            return -EEXIST;
        TSM_TRY(fd);
        if (!tsm_lock_exclusive(fd))
            return -EBUSY;
        /* Otherwise its last owner unlinked it between our open and our lock. */
        if (!tsm_file_is_at(&file, path))
            continue;
        /* A size marks the file as used. A dead owner's is replaced, so each claim has a new id. */
        if (file.size == 0 && tsm_check_file_size(1) == 0 && ftruncate(fd, 1) == 0)
            return tsm_take_fd(&fd);
        if (file.size == 0 || unlink(path) < 0)
            return tsm_fail_errno("cannot claim %s", path);
    }
}

/* Remove a dead process's claim. -EBUSY for a live one that is not `mine`. */
static int clear_rival(void *mine, const char *path, const struct stat *status)
{
    if (status->st_ino == ((const struct tsm_file *)mine)->inode)
        return 0;
    TSM_AUTO_CLOSE int fd = lock_file(NULL, path);
    if (fd < 0)
        return fd == -EEXIST ? 0 : fd;
    unlink(path);
    tsm_unlock_all(fd);
    return 0;
}

/*
 * Each candidate locks its file before it looks for the others', so no two can both see none. Each
 * that gives way looks once more afterwards, so the last of them to do so tries again.
 */
int tsm_claim_take(const char *role, const char *ns)
{
    for (;;) {
        struct tsm_file file;
        TSM_AUTO_CLOSE int claim = tsm_role_make(role, ns, lock_file, NULL);
        TSM_TRY(claim);
        int code = tsm_file_describe(claim, &file);
        if (code == 0 && (code = tsm_role_each(role, ns, clear_rival, &file)) == 0)
            return tsm_take_fd(&claim);
        tsm_claim_end(role, ns, claim);
        if (code != -EBUSY || tsm_claim_identity(role, ns) != 0)
            return code;
    }
}

static int unlink_if_same(void *wanted, const char *path, const struct stat *status)
{
    return status->st_ino == ((const struct stat *)wanted)->st_ino && unlink(path) == 0;
}

void tsm_claim_end(const char *role, const char *ns, int claim)
{
    TSM_PRESERVE_ERROR;
    struct stat status;
    if (fstat(claim, &status) == 0)
        tsm_role_each(role, ns, unlink_if_same, &status);
}

static int note_if_held(void *identity, const char *path, const struct stat *status)
{
    (void)status;
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = tsm_file_open(path, false, &file);
    if (fd < 0 || !tsm_is_held(fd))
        return 0;
    *(uint64_t *)identity = file.id;
    return 1;
}

uint64_t tsm_claim_identity(const char *role, const char *ns)
{
    uint64_t identity = 0;
    tsm_role_each(role, ns, note_if_held, &identity);
    return identity;
}
