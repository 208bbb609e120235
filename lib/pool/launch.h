/* Starts a pool's supervisor: by fork, through tenshm-spawner, or as the user's fork server. */
#pragma once

#include <sys/types.h>

#include "core/os/fork.h"
#include "tenshm.h"

/* Gives the supervisor's pid, and the owner's end of the socket, with the config already sent. */
int tsm_pool_launch(const struct tenshm_pool_options *options, struct tsm_clofork_fd *socket,
                    pid_t *supervisor);
