/*
 * Roles that one process of a user and namespace has at a time, and files that go with them.
 *
 * Such a file is /dev/shm/tenshm-ROLE.UID.NAMESPACE. Anyone can take that name first, so it may
 * also be that name with a random ending. What makes it the user's is its owner, never its name.
 * A role has up to eight letters. With four, every path fits a socket's address.
 */
#pragma once

#include "core/os/shm-file.h"

/* Visit this user's files of a role. /dev/shm is listed only if the plain name does not end it. */
int tsm_role_each(const char *role, const char *ns, tsm_shm_visit_fn visit, void *context);

/* Whether anything has the plain name. If not, a file of the role is rare, and costly to find. */
bool tsm_role_is_likely(const char *role, const char *ns);

/* Call `make` with the plain name, and if it gives -EEXIST, with one that nobody can guess. */
int tsm_role_make(const char *role, const char *ns, int (*make)(void *context, const char *path),
                  void *context);

/*
 * A claim is an exclusive lock on a role's file, which goes when its owner dies. Gives the
 * descriptor, or -EBUSY with no message if another process has the role or is about to.
 */
int tsm_claim_take(const char *role, const char *ns);

/* Remove the claim's file. Its descriptor is still to be closed. */
void tsm_claim_end(const char *role, const char *ns, int claim);

/* Differs from one claim to the next; 0 if nobody has the role. */
uint64_t tsm_claim_identity(const char *role, const char *ns);
