#include "core/lifetime/reap.h"

#include <stdio.h>

#include "core/error.h"
#include "core/lifetime/lifetime-link.h"
#include "core/lifetime/singleton-lock.h"
#include "core/os/file-lock.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/client.h"

/* Of a failure to open an anchor. Running out of descriptors, say, proves nothing. */
static bool proves_gone(int code)
{
    return code == -ENOENT || code == -EACCES;
}

static uint64_t current_part(int fd)
{
    struct tsm_header header;
    tsm_file_header(fd, &header);
    return header.current & TSM_PART_MASK;
}

/* A part is kept while it is the current one of an object that has its anchor. */
static bool is_current_part(const struct tsm_name *name, uint64_t id, uint64_t part)
{
    struct tsm_name anchor;
    struct tsm_file file;
    tsm_name_of_anchor(name, id, &anchor);
    TSM_AUTO_CLOSE int fd = tsm_file_open(anchor.path, false, &file);
    if (fd < 0)
        return !proves_gone(fd);
    /* read() may tear the word, but the next value that stays put is a whole one. */
    for (uint64_t seen = current_part(fd), again; seen != part; seen = again)
        if ((again = current_part(fd)) == seen)
            return false;
    return true;
}

/* Any link but the name and the anchors is a loan. */
static bool is_lent(const struct tsm_name *name, const struct tsm_file *file)
{
    return file->links > 1 && tsm_other_links(name, file) > 1;
}

bool tsm_is_kept(const struct tsm_name *name, const struct tsm_file *file)
{
    uint64_t id, part;
    if (tsm_name_is_part(name, &id, &part))
        return is_current_part(name, id, part);
    if (tsm_name_is_loan(name, &id))
        return true; /* Until a sweep finds its carrier gone. */
    /* With only anchors left, it has lost its name, however that came about. */
    if (tsm_name_is_anchor(name, NULL))
        return tsm_other_links(name, file) > 0;
    return !tsm_name_is_hidden(name) && (file->keep_bit || is_lent(name, file));
}

/* With the exclusive lock, nothing that was checked here can change. */
static int unlink_if_dead(const struct tsm_name *name, int fd, struct tsm_reaping *tally)
{
    struct tsm_file file;
    TSM_TRY(tsm_file_describe(fd, &file));
    if (!tsm_file_is_at(&file, name->path))
        return 0;
    if (tsm_is_kept(name, &file))
        return -EEXIST;
    if (unlink(name->path) < 0)
        return tsm_fail_errno("cannot remove %s", name->path);
    tally->removed += !tsm_name_is_hidden(name);
    tally->bytes += file.links == 1 ? file.allocated : 0;
    return 0;
}

/* Reap one link. Gives the file's descriptor if it removed it, else a negative code. */
static int reap_link(const struct tsm_name *name, struct tsm_file *file, struct tsm_reaping *tally)
{
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, file);
    TSM_TRY(fd);
    /* Checked before locking too, so that a kept object's openers never meet the lock. */
    if (tsm_is_kept(name, file)) {
        /* The holder of even a kept object may be killed between two steps with a part. */
        tally->mortal += tsm_name_is_anchor(name, NULL) && tsm_is_held(fd);
        return -EEXIST;
    }
    if (!tsm_lock_exclusive(fd)) {
        tally->mortal++;
        return -EEXIST;
    }
    int code = unlink_if_dead(name, fd, tally);
    tsm_unlock_all(fd);
    return code < 0 ? code : tsm_take_fd(&fd);
}

static int reap_anchor(const struct tsm_name *sibling, uint64_t number, struct tsm_reaping *tally)
{
    struct tsm_name name;
    struct tsm_file file;
    tsm_name_of_anchor(sibling, number, &name);
    TSM_AUTO_CLOSE int anchor = reap_link(&name, &file, tally);
    TSM_TRY(anchor);
    tsm_name_of_part(sibling, number, current_part(anchor), &name);
    TSM_AUTO_CLOSE int part = reap_link(&name, &file, tally);
    return 0;
}

int tsm_reap(const struct tsm_name *name, struct tsm_reaping *tally)
{
    struct tsm_reaping unwanted = {0};
    tally = tally ? tally : &unwanted;
    uint64_t number;
    if (tsm_name_is_anchor(name, &number)) {
        int code = reap_anchor(name, number, tally);
        return code == -ENOENT ? 0 : code;
    }
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = reap_link(name, &file, tally);
    if (fd < 0)
        return fd == -ENOENT ? 0 : fd;
    if (file.links > 1)
        reap_anchor(name, tsm_anchors_of(name, &file).number, tally);
    return 0;
}

/* A carrier that is itself only lent does not count, so loans cannot keep each other alive. */
static bool is_carried(const struct tsm_name *loan, uint64_t carrier)
{
    struct tsm_name anchor;
    struct tsm_file file;
    tsm_name_of_anchor(loan, carrier, &anchor);
    TSM_AUTO_CLOSE int fd = tsm_file_open(anchor.path, false, &file);
    if (fd < 0)
        return !proves_gone(fd);
    return tsm_is_held(fd) || (file.keep_bit && tsm_other_links(loan, &file) > 0);
}

static int sweep_one(void *context, const struct tsm_name *name)
{
    struct tsm_reaping *tally = context;
    uint64_t carrier;
    /* What cannot be reaped must not stop the rest. */
    if (!tsm_name_is_loan(name, &carrier))
        tsm_reap(name, tally);
    else if (is_carried(name, carrier))
        tally->mortal++;
    else if (unlink(name->path) == 0)
        tally->loans_ended = true;
    return 0;
}

int tsm_reap_namespace(const char *ns, struct tsm_reaping *tally)
{
    do {
        tally->mortal = 0;
        tally->loans_ended = false;
        TSM_TRY(tsm_name_each(ns, sweep_one, tally));
    } while (tally->loans_ended);
    return 0;
}

int tsm_collect(const char *ns, struct tsm_reaping *tally)
{
    TSM_TRY(tsm_reap_namespace(ns, tally));
    tsm_keeper_tidy(ns);
    return 0;
}

#define REMOVER "remover"

/*
 * Any reader of a public dataset can put a read lock on the name byte. A read lock of our own
 * then keeps out those who write-lock it, and a claim the rest.
 */
static int try_lock_name(const struct tsm_name *name, int fd, int *claim)
{
    if (tsm_lock(fd, F_WRLCK, TSM_NAME_BYTE, 1))
        return 0;
    if (tsm_lock_probe(fd, TSM_NAME_BYTE) != F_RDLCK || !tsm_lock(fd, F_RDLCK, TSM_NAME_BYTE, 1))
        return -EBUSY;
    *claim = tsm_claim_take(REMOVER, name->ns);
    if (*claim >= 0)
        return 0;
    tsm_unlock_all(fd);
    return *claim;
}

static int lock_name(const struct tsm_name *name, int fd, int *claim)
{
    int code;
    int64_t started = tsm_now();
    while ((code = try_lock_name(name, fd, claim)) == -EBUSY)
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

static int try_retire(const struct tsm_name *name, uint64_t id, const char *successor)
{
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, &file);
    TSM_TRY(fd);
    if (id != TSM_ANY_ID && file.id != id)
        return -ENOENT;
    TSM_AUTO_CLOSE int claim = -1;
    TSM_TRY(lock_name(name, fd, &claim));
    int code = move_name(name, &file, successor);
    if (claim >= 0)
        tsm_claim_end(REMOVER, name->ns, claim);
    tsm_unlock_all(fd);
    TSM_TRY(code);

    if (reap_anchor(name, tsm_anchors_of(name, &file).number, &(struct tsm_reaping){0}) == -EEXIST)
        tsm_keeper_ensure(name->ns);
    return 0;
}

int tsm_remove_name(const struct tsm_name *name, uint64_t id, const char *successor)
{
    int code;
    while ((code = try_retire(name, id, successor)) == -EAGAIN)
        continue;
    return code;
}
