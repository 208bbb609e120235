#include "core/segment/segment.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/fault.h"
#include "core/lifetime/lifetime-link.h"
#include "core/lifetime/reap.h"
#include "core/os/file-lock.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/client.h"

/* A reaper's exclusive lock lasts microseconds, unless the reaper is stopped. */
#define REAPER_PATIENCE TSM_SECOND

static int fail_exists(const struct tsm_name *name)
{
    return tsm_fail(EEXIST,
                    "'%s' already exists; choose another name, ask to replace it, or run "
                    "`tenshm rm %s`",
                    name->text, name->text);
}

/* Nobody holds it, so it is being reaped, or lives on a loan. */
static bool is_abandoned(const struct tsm_name *name)
{
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, &file);
    if (fd < 0)
        return fd == -ENOENT;
    return !file.keep_bit && tsm_lock_probe(fd, TSM_HOLD_BYTE) != F_RDLCK;
}

/* Clear a dead run's object out of the way. */
static int free_name(const struct tsm_name *name)
{
    int code;
    int64_t started = tsm_now();
    while ((code = tsm_reap(name, NULL)) == -EEXIST) {
        if (!is_abandoned(name) || tsm_back_off(started, started + REAPER_PATIENCE) == -ETIMEDOUT)
            return fail_exists(name);
        tsm_reap_namespace(name->ns, &(struct tsm_reaping){0});
    }
    return code;
}

int tsm_segment_create(struct tsm_segment *segment, const struct tsm_name *name, unsigned flags)
{
    if (!(flags & TENSHM_REPLACE) && !tsm_name_is_hidden(name))
        TSM_TRY(free_name(name));
    TSM_AUTO_CLOSE int fd = tsm_open_above_stdio(TSM_SHM_DIR, O_TMPFILE | O_RDWR);
    /* The hold comes before any name, so that the object is never seen unheld. */
    if (fd < 0 || fchmod(fd, 0600) < 0 || !tsm_lock(fd, F_RDLCK, TSM_HOLD_BYTE, 1))
        return tsm_fail_errno("cannot create '%s' in " TSM_SHM_DIR, name->text);
    struct tsm_file file;
    TSM_TRY(tsm_file_describe(fd, &file));
    *segment = (struct tsm_segment){
        .open = true, .fd = tsm_take_fd(&fd), .name = *name, .id = file.id, .anchor = file.id};
    return 0;
}

int tsm_segment_create_mapped(struct tsm_segment *segment, const struct tsm_name *name,
                              unsigned flags, enum tenshm_kind kind, uint32_t layout, uint64_t size,
                              void **out)
{
    if (kind != TENSHM_DATASET && (flags & ~(unsigned)(TENSHM_KEEP | TENSHM_REPLACE)))
        return tsm_fail(EINVAL, "a %s takes no flags but TENSHM_KEEP and TENSHM_REPLACE",
                        tenshm_kind_name(kind));
    TSM_TRY(tsm_segment_create(segment, name, flags));
    TSM_TRY(tsm_segment_reserve(segment, 0, size));
    TSM_TRY(tsm_segment_map(segment, 0, size, true, out));
    struct tsm_header *header = *out;
    header->magic = TSM_MAGIC;
    header->kind = kind;
    header->layout = layout;
    segment->size = size;
    return 0;
}

static int link_as(const struct tsm_segment *segment, const struct tsm_name *name)
{
    while (tsm_file_link(segment->fd, name->path) < 0) {
        if (errno != EEXIST)
            return tsm_fail_errno("cannot create %s", name->path);
        int code = free_name(name);
        if (code < 0) /* Whoever wants a hidden name has others to go to. */
            return tsm_is_obstacle(code) && tsm_name_is_hidden(name) ? -EEXIST : code;
    }
    return 0;
}

/* link() never replaces, so a replacement goes by way of a second name and rename(). */
static int link_over(const struct tsm_segment *segment)
{
    struct tsm_name spare;
    uint64_t random;
    TSM_TRY(tsm_random(&random));
    tsm_name_beside(&segment->name, &spare, ".new.%016" PRIx64, random);
    TSM_TRY(link_as(segment, &spare));
    tsm_fault_point("segment.replacing");
    int code;
    do {
        code = tsm_remove_name(&segment->name, TSM_ANY_ID, spare.path);
        if (code == -ENOENT)
            code = link_as(segment, &segment->name);
    } while (code == -EEXIST);
    unlink(spare.path);
    return code;
}

static bool is_part(const struct tsm_name *name)
{
    uint64_t id, part;
    return tsm_name_is_part(name, &id, &part);
}

int tsm_segment_publish(struct tsm_segment *segment, unsigned flags)
{
    bool mortal = !(flags & TENSHM_KEEP);
    if (mortal)
        TSM_TRY(tsm_keeper_ensure(segment->name.ns));
    tsm_fault_point("segment.unnamed");
    /* The mode comes first: a kept object that replaces another must not be lost to a kill. */
    mode_t mode = (flags & TENSHM_PUBLIC ? 0644 : 0600) | (flags & TENSHM_KEEP ? TSM_KEEP_BIT : 0) |
                  (segment->anchor != segment->id ? TSM_STRAY_BIT : 0);
    if (fchmod(segment->fd, mode) < 0)
        return tsm_fail_errno("cannot set the mode of '%s'", segment->name.text);
    TSM_TRY(flags & TENSHM_REPLACE ? link_over(segment) : link_as(segment, &segment->name));
    segment->published = true;
    tsm_fault_point("segment.named");
    /* Again, for a keeper that left just now: either it saw this name, or we see it gone. */
    if (mortal)
        tsm_keeper_ensure(segment->name.ns);
    return 0;
}

int tsm_segment_anchor(struct tsm_segment *segment)
{
    if (segment->anchored)
        return 0;
    TSM_TRY(tsm_anchor(&segment->name, segment->fd, &segment->anchor));
    segment->anchored = true;
    return tsm_keeper_ensure(segment->name.ns);
}

/* Gives a descriptor that holds the object, -ENOENT, or -EAGAIN if it is changing hands. */
static int try_hold(const struct tsm_name *name, bool allow_foreign, struct tsm_file *file)
{
    TSM_AUTO_CLOSE int fd =
        allow_foreign ? tsm_file_open_public(name, file) : tsm_file_open(name->path, false, file);
    TSM_TRY(fd);
    /* A dead run's object must not come back to life because it is opened. */
    if (!is_part(name) && !tsm_is_held(fd) && !tsm_is_kept(name, file))
        return file->foreign || tsm_reap(name, NULL) != -EEXIST ? -ENOENT : -EAGAIN;
    if (!tsm_lock(fd, F_RDLCK, TSM_HOLD_BYTE, 1))
        return errno == EAGAIN ? -EAGAIN : tsm_fail_errno("cannot hold '%s'", name->text);
    TSM_TRY(tsm_file_describe(fd, file));
    return file->links == 0 ? -EAGAIN : tsm_take_fd(&fd);
}

static int hold(const struct tsm_name *name, enum tenshm_kind kind, int64_t deadline,
                struct tsm_file *file)
{
    for (int64_t started = tsm_now();;) {
        int fd = try_hold(name, kind == TENSHM_DATASET && !is_part(name), file);
        if (fd != -ENOENT && fd != -EAGAIN)
            return fd;
        int64_t grace = fd == -EAGAIN ? started + REAPER_PATIENCE : 0;
        int code = tsm_back_off(started, deadline > grace ? deadline : grace);
        if (code == -EINTR)
            return tsm_fail(EINTR, "interrupted while waiting for '%s'", name->text);
        if (code < 0)
            return tsm_fail(ENOENT,
                            "no %s '%s' in the namespace '%s' (see `tenshm ls`); an object that is "
                            "not kept goes with its last holder, and systemd's RemoveIPC deletes "
                            "all at logout",
                            tenshm_kind_name(kind), tsm_name_local(name), name->ns);
    }
}

static int check_header(const struct tsm_name *name, int fd, enum tenshm_kind kind, uint32_t layout)
{
    struct tsm_header header;
    tsm_file_header(fd, &header);
    if (header.kind != kind)
        return tsm_fail(EPROTO, "'%s' is of the kind %s, not %s; check the name with `tenshm ls`",
                        name->text, tenshm_kind_name(header.kind), tenshm_kind_name(kind));
    if (header.magic == TSM_MAGIC && header.layout != layout)
        return tsm_fail(EPROTO,
                        "'%s' has layout %u, and this tenshm reads layout %u; use one version of "
                        "tenshm for all processes",
                        name->text, header.layout, layout);
    return 0;
}

int tsm_segment_open(struct tsm_segment *segment, const struct tsm_name *name,
                     enum tenshm_kind kind, uint32_t layout, int64_t deadline)
{
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = hold(name, kind, deadline, &file);
    TSM_TRY(fd);
    TSM_TRY(check_header(name, fd, kind, layout));
    if (!file.keep_bit && !file.foreign && !is_part(name))
        tsm_keeper_ensure(name->ns);
    *segment = (struct tsm_segment){
        .open = true,
        .fd = tsm_take_fd(&fd),
        .name = *name,
        .id = file.id,
        .anchor = file.stray_bit ? tsm_anchors_of(name, &file).number : file.id,
        .size = file.size,
        .published = true,
        .anchored = file.links > 1,
        .foreign = file.foreign,
    };
    return 0;
}

void tsm_segment_close(struct tsm_segment *segment)
{
    if (!segment->open)
        return;
    TSM_PRESERVE_ERROR;
    tsm_clofork_close(&segment->presence);
    close(segment->fd);
    tsm_fault_point("segment.closed");
    if (segment->published && !segment->foreign)
        tsm_reap(&segment->name, NULL);
    if (segment->anchored && !segment->foreign) {
        struct tsm_name anchor;
        tsm_name_of_anchor(&segment->name, segment->anchor, &anchor);
        tsm_reap(&anchor, NULL);
    }
    *segment = (struct tsm_segment){0};
}

void tsm_segment_drop_hold(const struct tsm_segment *segment)
{
    tsm_unlock_all(segment->fd);
}

bool tsm_segment_outlives_handle(const struct tsm_segment *segment)
{
    struct tsm_file file;
    return tsm_file_describe(segment->fd, &file) == 0 && file.links > 0 &&
           (file.keep_bit || tsm_is_held(segment->fd));
}

int tsm_segment_damaged(const struct tsm_segment *segment)
{
    return tsm_fail(EPROTO, "'%s' is damaged; run `tenshm rm %s` and create it again",
                    segment->name.text, segment->name.text);
}
