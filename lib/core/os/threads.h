/* A parallel loop over all cores, and threads that never take a signal. */
#pragma once

#include <pthread.h>
#include <stddef.h>

/* The cores that this process may use, up to 32. */
unsigned tsm_parallel_width(void);

/* `thread` is less than the loop's width, and no two calls that run at once have the same one. */
typedef int (*tsm_task_fn)(void *context, size_t index, unsigned thread);

/*
 * Run `task` for each index below `count` on up to `width` threads, the caller's included. Stops at
 * the first failure, whose code it returns and whose message becomes the caller's.
 */
int tsm_parallel(size_t count, unsigned width, tsm_task_fn task, void *context);

/* pthread_create() with all signals blocked, so that they reach the program's own threads. */
int tsm_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);
