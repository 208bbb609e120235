/*
 * /dev/shm may be larger than the memory that the machine or a cgroup has. Reserving too much then
 * returns no error, and the OOM killer ends a process instead. So the library refuses beforehand
 * what plainly cannot fit.
 */
#pragma once

#include <stdint.h>

/* Returns -ENOSPC if `size` more bytes for the object `name` would not fit in memory and swap. */
int tsm_memory_limit_check(const char *name, uint64_t size);
