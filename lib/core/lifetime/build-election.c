#include "core/lifetime/build-election.h"

#include <inttypes.h>

#include "core/error.h"
#include "core/lifetime/loan.h"
#include "core/lifetime/reap.h"
#include "core/os/file-lock.h"
#include "core/segment/member.h"
#include "core/util.h"

enum { BUILDER = 1 }; /* The member id that the builder takes; see member.h. */

static struct tsm_name election_name(const struct tsm_name *wanted, const char *ending)
{
    struct tsm_name name;
    tsm_name_beside(wanted, &name, ".once.%s%s", tsm_name_local(wanted), ending);
    return name;
}

/* No object's name has an '@', so the prefix matches only the election segments of `wanted`. */
static int each_election(const struct tsm_name *wanted, tsm_name_visit_fn visit, void *context)
{
    struct tsm_name plain = election_name(wanted, ""), others = election_name(wanted, "@");
    int result = visit(context, &plain);
    return result != 0 ? result : tsm_name_each_like(&others, visit, context);
}

/* Returns 1 if it opened the segment, 0 to try the next name, or an error. */
static int try_joining(void *election, const struct tsm_name *name)
{
    int code = tsm_segment_open(election, name, TENSHM_UNKNOWN, 0, 0);
    return code == 0 ? 1 : code == -ENOENT || tsm_is_name_conflict(code) ? 0 : code;
}

int tsm_election_join(const struct tsm_name *wanted, struct tsm_segment *election)
{
    struct tsm_name name = election_name(wanted, "");
    int code;
    while ((code = each_election(wanted, try_joining, election)) == 0) {
        TSM_TRY(tsm_segment_create(election, &name, 0));
        if ((code = tsm_segment_publish(election, 0)) != -EEXIST)
            break;
        tsm_segment_close(election);
        uint64_t random;
        TSM_TRY(tsm_random(&random));
        tsm_name_beside(wanted, &name, ".once.%s@%016" PRIx64, tsm_name_local(wanted), random);
    }
    return code < 0 ? code : 0;
}

static int check_no_other_builder(void *ours, const struct tsm_name *name)
{
    struct tsm_file file;
    TSM_AUTO_CLOSE int fd = tsm_file_open(name->path, false, &file);
    if (fd < 0)
        return fd == -ENOENT || tsm_is_name_conflict(fd) ? 0 : fd;
    bool is_other = file.id != ((const struct tsm_segment *)ours)->id;
    return is_other && tsm_lock_probe(fd, TSM_NAME_BYTE + BUILDER) != F_UNLCK ? -EBUSY : 0;
}

/* Each candidate locks its own segment before it checks the others, so two cannot both win. */
int tsm_election_try_win(const struct tsm_name *wanted, struct tsm_segment *election)
{
    TSM_TRY(tsm_member_take(election, BUILDER));
    int code = each_election(wanted, check_no_other_builder, election);
    if (code < 0)
        tsm_member_leave(election, BUILDER);
    return code;
}

struct lending {
    const struct tsm_segment *built, *ours;
};

static int lend_to_election(void *context, const struct tsm_name *name)
{
    const struct lending *lending = context;
    struct tsm_file file;
    TSM_AUTO_CLOSE int election = tsm_file_open(name->path, false, &file);
    if (election >= 0 &&
        (file.id != lending->ours->id || tsm_segment_outlives_handle(lending->ours)))
        tsm_lend(name, lending->built->fd, election, &(struct tenshm_loan){0});
    return 0;
}

void tsm_election_lend_to_waiters(const struct tsm_segment *built,
                                  const struct tsm_segment *election)
{
    each_election(&built->name, lend_to_election, &(struct lending){built, election});
}

void tsm_election_leave(struct tsm_segment *election)
{
    TSM_PRESERVE_ERROR;
    struct tsm_name name = election->name;
    struct tsm_file file;
    bool ends_loan = election->published && !tsm_segment_outlives_handle(election) &&
                     tsm_file_describe(election->fd, &file) == 0 && file.links > 1;
    tsm_segment_close(election);
    if (ends_loan) /* Reap now, so that the loan does not last until the keeper's next round. */
        tsm_reap_namespace(name.ns, &(struct tsm_reaping){0});
}
