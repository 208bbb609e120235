#include "core/lifetime/reap.h"

#include "core/error.h"
#include "core/lifetime/lifetime-link.h"
#include "core/lifetime/loan-cycles.h"
#include "core/os/file-lock.h"
#include "core/util.h"
#include "keeper/client.h"

static uint64_t current_part(int fd)
{
    struct tsm_header header;
    tsm_file_header(fd, &header);
    return header.current & TSM_PART_MASK;
}

/* A part is kept while its object has a lifetime link, and names this part as the current one. */
static bool is_current_part(const struct tsm_name *name, uint64_t id, uint64_t part)
{
    struct tsm_name link;
    struct tsm_file file;
    tsm_name_of_lifetime_link(name, id, &link);
    TSM_AUTO_CLOSE int fd = tsm_file_open(link.path, false, &file);
    if (fd < 0)
        return !tsm_proves_gone(fd);
    /* read() may tear the word while a publisher changes it, so read until two reads agree. */
    for (uint64_t seen = current_part(fd), again; seen != part; seen = again)
        if ((again = current_part(fd)) == seen)
            return false;
    return true;
}

/* Any hard link other than the name and the lifetime links is a loan. */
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
        return true; /* Only reap_or_end_loan() removes a loan. */
    /* An object that has only lifetime links left has lost its name, and is no longer kept. */
    if (tsm_name_is_lifetime_link(name, NULL))
        return tsm_other_links(name, file) > 0;
    return !tsm_name_is_hidden(name) && (file->keep_bit || is_lent(name, file));
}

/*
 * The caller has the exclusive lock, so nothing that is checked here can change before the unlink.
 */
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

/* Reap one hard link. Returns the file's descriptor if the link is gone, or a negative code. */
static int reap_link(const struct tsm_name *name, struct tsm_file *file, struct tsm_reaping *tally)
{
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, file);
    TSM_TRY(fd);
    /* Check before locking too, so that the lock never gets in the way of opening a kept object. */
    if (tsm_is_kept(name, file)) {
        /*
         * The keeper must watch a kept object too while it is held: a publisher that is killed
         * between two steps leaves a part behind.
         */
        tally->to_watch += tsm_name_is_lifetime_link(name, NULL) && tsm_is_held(fd);
        return -EEXIST;
    }
    if (!tsm_lock_exclusive(fd)) {
        tally->to_watch++;
        return -EEXIST;
    }
    int code = unlink_if_dead(name, fd, tally);
    tsm_unlock_all(fd);
    return code < 0 ? code : tsm_take_fd(&fd);
}

int tsm_reap_lifetime_link(const struct tsm_name *sibling, uint64_t number,
                           struct tsm_reaping *tally)
{
    struct tsm_name name;
    struct tsm_file file;
    tsm_name_of_lifetime_link(sibling, number, &name);
    TSM_AUTO_CLOSE int link = reap_link(&name, &file, tally);
    TSM_TRY(link);
    tsm_name_of_part(sibling, number, current_part(link), &name);
    TSM_AUTO_CLOSE int part = reap_link(&name, &file, tally);
    return 0;
}

int tsm_reap(const struct tsm_name *name, struct tsm_reaping *tally)
{
    struct tsm_reaping unwanted = {0};
    tally = tally ? tally : &unwanted;
    uint64_t number;
    if (tsm_name_is_lifetime_link(name, &number)) {
        int code = tsm_reap_lifetime_link(name, number, tally);
        return code == -ENOENT ? 0 : code;
    }
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = reap_link(name, &file, tally);
    if (fd < 0)
        return fd == -ENOENT ? 0 : fd;
    if (file.links > 1)
        tsm_reap_lifetime_link(name, tsm_lifetime_links_of(name, &file).number, tally);
    return 0;
}

/* Whether the loan's carrier is alive, which it may be only because it is lent in turn. */
static bool is_carried(const struct tsm_name *loan, uint64_t carrier, struct tsm_reaping *tally)
{
    struct tsm_name link;
    struct tsm_file file;
    tsm_name_of_lifetime_link(loan, carrier, &link);
    TSM_AUTO_CLOSE int fd = tsm_file_open(link.path, false, &file);
    if (fd < 0)
        return !tsm_proves_gone(fd);
    if (tsm_is_held(fd))
        return true;
    tally->may_have_cycles |= !file.keep_bit;
    /* A holder may have lent it and let go since we opened it, so count its links afresh. */
    return tsm_file_describe(fd, &file) < 0 || tsm_other_links(loan, &file) > 0;
}

static int reap_or_end_loan(void *context, const struct tsm_name *name)
{
    struct tsm_reaping *tally = context;
    uint64_t carrier;
    /* Errors are ignored, so that one file that cannot be reaped does not stop the rest. */
    if (!tsm_name_is_loan(name, &carrier))
        tsm_reap(name, tally);
    else if (is_carried(name, carrier, tally))
        tally->to_watch++;
    else if (unlink(name->path) == 0)
        tally->loans_ended = true;
    return 0;
}

int tsm_reap_namespace(const char *ns, struct tsm_reaping *tally)
{
    do {
        tally->to_watch = 0;
        tally->loans_ended = tally->may_have_cycles = false;
        TSM_TRY(tsm_name_each(ns, reap_or_end_loan, tally));
        if (tally->may_have_cycles && !tally->loans_ended)
            tsm_end_loan_cycles(ns, tally);
        /* An object may have lived only on a loan that has just ended, so look again. */
    } while (tally->loans_ended);
    return 0;
}

int tsm_collect(const char *ns, struct tsm_reaping *tally)
{
    TSM_TRY(tsm_reap_namespace(ns, tally));
    tsm_keeper_drop_dead(ns);
    return 0;
}

int tenshm_collect(size_t *removed, uint64_t *bytes)
{
    char ns[TSM_MAX_NAMESPACE + 1];
    struct tsm_reaping tally = {0};
    TSM_TRY(tsm_default_namespace(ns));
    TSM_TRY(tsm_collect(ns, &tally));
    if (removed)
        *removed = tally.removed;
    if (bytes)
        *bytes = tally.bytes;
    return 0;
}
