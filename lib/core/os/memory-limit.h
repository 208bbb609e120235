/*
 * /dev/shm may promise more than the machine or a cgroup has. Reserving it then gives no error: the
 * OOM killer answers. So what plainly cannot fit is refused beforehand.
 */
#pragma once

#include <stdint.h>

/* 0, or -ENOSPC if `size` more bytes for the object `name` would not fit in memory and swap. */
int tsm_memory_limit_check(const char *name, uint64_t size);
