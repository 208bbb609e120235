/* Removing or replacing the name of an object that may still be in use; see reap.h. */
#include <stdio.h>

#include "core/error.h"
#include "core/lifetime/lifetime-link.h"
#include "core/lifetime/reap.h"
#include "core/lifetime/singleton-lock.h"
#include "core/os/file-lock.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/client.h"
#include "keeper/socket.h"

#define REMOVER_PURPOSE "remover"

/*
 * Get the sole right to change the file's names, which is normally a write lock on its name byte.
 * But any user who can read a public dataset can block that with a read lock. In that case we take
 * a read lock too, which keeps out the removers that want the write lock, and a singleton lock,
 * which keeps out those that do as we do.
 */
static int try_lock_name(const struct tsm_name *name, int fd, int *lock)
{
    if (tsm_lock(fd, F_WRLCK, TSM_NAME_BYTE, 1))
        return 0;
    if (tsm_lock_probe(fd, TSM_NAME_BYTE) != F_RDLCK || !tsm_lock(fd, F_RDLCK, TSM_NAME_BYTE, 1))
        return -EBUSY;
    *lock = tsm_singleton_lock_take(REMOVER_PURPOSE, name->ns);
    if (*lock >= 0)
        return 0;
    tsm_unlock_all(fd);
    return *lock;
}

static int lock_name(const struct tsm_name *name, int fd, int *lock)
{
    int code;
    int64_t started = tsm_now();
    while ((code = try_lock_name(name, fd, lock)) == -EBUSY)
        if (tsm_back_off(started, started + 2 * TSM_SECOND) == -ETIMEDOUT)
            return tsm_fail(EBUSY, "a stopped process is removing '%s'; resume it, or kill it",
                            name->text);
    return code;
}

static int move_name(const struct tsm_name *name, const struct tsm_file *file,
                     const char *successor)
{
    if (!tsm_file_is_at(file, name->path))
        return -EAGAIN;
    if ((successor ? rename(successor, name->path) : unlink(name->path)) < 0)
        return tsm_fail_errno("cannot %s %s", successor ? "replace" : "remove", name->path);
    return 0;
}

static int try_remove_name(const struct tsm_name *name, uint64_t id, const char *successor)
{
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, &file);
    TSM_TRY(fd);
    if (id != TSM_ANY_ID && file.id != id)
        return -ENOENT;
    TSM_AUTO_CLOSE int lock = -1;
    TSM_TRY(lock_name(name, fd, &lock));
    int code = move_name(name, &file, successor);
    if (lock >= 0)
        tsm_singleton_lock_remove(REMOVER_PURPOSE, name->ns, lock);
    tsm_unlock_all(fd);
    TSM_TRY(code);

    if (tsm_reap_lifetime_link(name, tsm_lifetime_links_of(name, &file).number,
                               &(struct tsm_reaping){0}) == -EEXIST)
        tsm_keeper_ensure(name->ns);
    return 0;
}

int tsm_remove_name(const struct tsm_name *name, uint64_t id, const char *successor)
{
    int code;
    while ((code = try_remove_name(name, id, successor)) == -EAGAIN)
        continue;
    return code;
}

int tenshm_remove(const char *name)
{
    struct tsm_name parsed;
    TSM_TRY(tsm_name_parse(name, &parsed));
    int code = tsm_remove_name(&parsed, TSM_ANY_ID, NULL);
    if (code < 0)
        return code == -ENOENT ? tsm_fail_missing(&parsed) : code;
    /*
     * Skip the costly search for a keeper with a random name. It frees the memory at its next
     * round.
     */
    if (tsm_singleton_plain_name_exists(TSM_KEEPER_PURPOSE, parsed.ns))
        tsm_keeper_drop_dead(parsed.ns);
    return 0;
}
