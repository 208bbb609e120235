#include "core/lifetime/build-election.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/lifetime/loan.h"
#include "core/lifetime/reap.h"
#include "core/os/file-lock.h"
#include "core/segment/member.h"
#include "core/util.h"

enum { LEADER = 1 }; /* As a ticket; see member.h. */

static struct tsm_name name_room(const struct tsm_name *wanted, const char *ending)
{
    struct tsm_name name;
    tsm_name_beside(wanted, &name, ".once.%s%s", tsm_name_local(wanted), ending);
    return name;
}

/* No object's name has an '@', so these are rooms of `wanted` alone. */
static int each_room(const struct tsm_name *wanted, tsm_name_visit_fn visit, void *context)
{
    struct tsm_name plain = name_room(wanted, ""), others = name_room(wanted, "@");
    int result = visit(context, &plain);
    return result != 0 ? result : tsm_name_each_like(&others, visit, context);
}

/* 1 once it is open. */
static int try_entering(void *room, const struct tsm_name *name)
{
    int code = tsm_segment_open(room, name, TENSHM_UNKNOWN, 0, 0);
    return code == 0 ? 1 : code == -ENOENT || tsm_is_obstacle(code) ? 0 : code;
}

int tsm_room_enter(const struct tsm_name *wanted, struct tsm_segment *room)
{
    struct tsm_name name = name_room(wanted, "");
    int code;
    while ((code = each_room(wanted, try_entering, room)) == 0) {
        TSM_TRY(tsm_segment_create(room, &name, 0));
        if ((code = tsm_segment_publish(room, 0)) != -EEXIST)
            break;
        tsm_segment_close(room);
        uint64_t random;
        TSM_TRY(tsm_random(&random));
        tsm_name_beside(wanted, &name, ".once.%s@%016" PRIx64, tsm_name_local(wanted), random);
    }
    return code < 0 ? code : 0;
}

static int check_not_led(void *ours, const struct tsm_name *name)
{
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, &file);
    if (fd < 0)
        return fd == -ENOENT || tsm_is_obstacle(fd) ? 0 : fd;
    bool is_other = file.id != ((const struct tsm_segment *)ours)->id;
    return is_other && tsm_lock_probe(fd, TSM_NAME_BYTE + LEADER) != F_UNLCK ? -EBUSY : 0;
}

/* Each candidate locks its room before it looks at the others, so no two can both see no leader. */
int tsm_room_lead(const struct tsm_name *wanted, struct tsm_segment *room)
{
    TSM_TRY(tsm_member_take(room, LEADER));
    int code = each_room(wanted, check_not_led, room);
    if (code < 0)
        tsm_member_leave(room, LEADER);
    return code;
}

struct offer {
    const struct tsm_segment *built, *ours;
};

static int offer_to(void *context, const struct tsm_name *name)
{
    const struct offer *offer = context;
    struct tsm_file file;
    TSM_AUTO_CLOSE int room = tsm_file_open(name->path, false, &file);
    if (room >= 0 && (file.id != offer->ours->id || tsm_segment_outlives_handle(offer->ours)))
        tsm_lend(name, offer->built->fd, room, &(struct tenshm_loan){0});
    return 0;
}

void tsm_room_offer(const struct tsm_segment *built, const struct tsm_segment *room)
{
    each_room(&built->name, offer_to, &(struct offer){built, room});
}

void tsm_room_leave(struct tsm_segment *room)
{
    TSM_PRESERVE_ERROR;
    struct tsm_name name = room->name;
    struct tsm_file file;
    bool ends_loan = room->published && !tsm_segment_outlives_handle(room) &&
                     tsm_file_describe(room->fd, &file) == 0 && file.links > 1;
    tsm_segment_close(room);
    if (ends_loan) /* Now, and not at the keeper's next round. */
        tsm_reap_namespace(name.ns, &(struct tsm_reaping){0});
}
