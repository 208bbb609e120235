/*
 * Removing files from /dev/shm. To reap is to remove an object that is dead, which means that no
 * process holds it and nothing keeps it (reap.c). A live object loses its name only on request
 * (remove.c).
 */
#pragma once

#include "core/os/shm-file.h"

/*
 * Whether a file stays even when nobody holds it: a kept or lent object, or a hidden file that a
 * live object needs.
 */
bool tsm_is_kept(const struct tsm_name *name, const struct tsm_file *file);

/* What reaping has found and done. */
struct tsm_reaping {
    size_t removed; /* Objects removed, not counting hidden files. */
    uint64_t bytes;
    size_t to_watch; /* Files that may need reaping when some holder dies. */
    bool loans_ended;
    bool may_have_cycles; /* Some loan's carrier is neither held nor kept. */
};

/*
 * Remove `name` unless it is held or kept. Returns 0 if the name is now free, -EEXIST if it is in
 * use, or another error. `tally` may be NULL.
 */
int tsm_reap(const struct tsm_name *name, struct tsm_reaping *tally);

/* Reap the lifetime link `number`, and then its object's current part. -EEXIST if it is in use. */
int tsm_reap_lifetime_link(const struct tsm_name *sibling, uint64_t number,
                           struct tsm_reaping *tally);

/* Reap a whole namespace. */
int tsm_reap_namespace(const char *ns, struct tsm_reaping *tally);

/* Reap a namespace, and wait for its keeper, if any, to release the dead objects' memory. */
int tsm_collect(const char *ns, struct tsm_reaping *tally);

#define TSM_ANY_ID 0

/*
 * Remove `name` if it leads to the object `id`. The object's holders go on using it, but it is no
 * longer kept. If `successor` is not NULL, the file at that path gets the name in the same atomic
 * step. Returns -ENOENT, with no message, if the name is not that object's.
 */
int tsm_remove_name(const struct tsm_name *name, uint64_t id, const char *successor);
