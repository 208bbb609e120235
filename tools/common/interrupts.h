/* Ctrl-C and the other signals that ask the command to end, which it catches to clean up first. */
#pragma once

#include <stdbool.h>

/*
 * After this call SIGINT, SIGTERM and SIGHUP do not kill the process, but end its waits with
 * -EINTR. The signal handler calls `notify`, if there is one. A second signal of one kind kills.
 */
void cli_catch_interrupts(void (*notify)(void));

/* The signal that was caught, or 0. Check it in every loop: it may arrive between two waits. */
int cli_interrupted(void);

/* Whether the command should act on a signal. It acts on all but a SIGHUP that nohup ignores. */
bool cli_handles_signal(int number);

/*
 * End this process by a signal's default action. A shell stops its script after Ctrl-C only if the
 * command died of the signal.
 */
void cli_die_of(int number);
