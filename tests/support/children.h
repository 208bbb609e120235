/* Real child processes: starting, stopping and killing them, and waiting for them to reach a step.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* Fork a child that runs `body`, exits with 0, and dies with the test. */
pid_t child_start(void (*body)(void *argument), void *argument);

/* Wait for a child, and assert that it exited with 0. */
void child_join(pid_t child);

/* SIGKILL a child and wait for it. Gives its wait status, which is SIGKILL unless it had ended. */
int child_kill(pid_t child);

/* SIGSTOP a child and wait until it has stopped; let it go on. */
void child_stop(pid_t child);
void child_resume(pid_t child);

/* Run `body` in a child that must die at the fault point `point`. */
void child_run_to_fault(const char *point, void (*body)(void *argument), void *argument);

/* A pipe by which one process tells another that it has reached a step. */
struct gate {
    int fds[2];
};
struct gate gate_new(void);
void gate_open(const struct gate *gate);
void gate_wait(const struct gate *gate);

/* Run `body` in `count` children at once, and assert that each succeeds. */
void run_children(unsigned count, void (*body)(void *argument), void *argument);

/* Start a child, and wait until it has opened `ready`. */
pid_t child_start_ready(const struct gate *ready, void (*body)(void *argument), void *argument);

/* Start `count` children, and wait until each has opened `ready`, which this creates. */
void start_ready_children(pid_t *children, size_t count, struct gate *ready,
                          void (*body)(void *argument), void *argument);

/* Whether `probe` returns true in a child. It is for trying what cannot be undone. */
bool succeeds_in_child(bool (*probe)(void));
