/*
 * Containers made of the kernel's namespaces. Like those of a Kubernetes pod, they share only
 * /dev/shm.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Give this process a /dev/shm of its own. Returns false where the kernel does not allow that. */
bool use_private_shm(unsigned mebibytes);
bool can_use_private_shm(void);

/* Become the user nobody, if this process is root. Returns whether that worked. */
bool leave_root(void);

/* Become an ordinary user with a /dev/shm of its own, who can start containers. */
bool enter_pod(unsigned shm_mebibytes);

/* Whether the kernel, and the build folder's permissions, allow that. */
bool can_enter_pod(void);

/* As child_start(), for pid 1 of new PID and network namespaces, with no capabilities. */
pid_t container_start(void (*body)(void *argument), void *argument);
