/* Taking names away: from objects that are dead, and from live ones on request. */
#pragma once

#include "core/os/shm-file.h"

/* Whether a file stays when nobody holds it. */
bool tsm_is_kept(const struct tsm_name *name, const struct tsm_file *file);

struct tsm_reaping {
    size_t removed; /* Objects that users could see. */
    uint64_t bytes;
    size_t mortal; /* Files that stay only as long as someone holds them. */
    bool loans_ended;
};

/* Remove `name` unless it is held or kept. 0 if the name is now free, else -EEXIST or an error. */
int tsm_reap(const struct tsm_name *name, struct tsm_reaping *tally);

/* Reap a whole namespace. */
int tsm_reap_namespace(const char *ns, struct tsm_reaping *tally);

/* Sweep, and wait for the keeper, if there is one, to let go of what it kept for the dead. */
int tsm_collect(const char *ns, struct tsm_reaping *tally);

#define TSM_ANY_ID 0

/*
 * Take `name` from the object `id`, held or not, which is then no longer kept. The file at the path
 * `successor`, unless that is NULL, gets the name in the same step. -ENOENT, with no message, if
 * the name is not that object's.
 */
int tsm_remove_name(const struct tsm_name *name, uint64_t id, const char *successor);
