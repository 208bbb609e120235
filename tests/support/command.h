/* Running the build's own programs, as a user would. */
#pragma once

#include <jansson.h>

#include "support.h"

struct process {
    pid_t pid;
    int out, err; /* Its standard output and error, as files. */
    /* It and its descendants hold this pipe's other end, so it closes when all have ended. */
    int alive_pipe;
};

struct outcome {
    int status; /* As in struct tenshm_pool_event. */
    char *out, *err;
};

/*
 * Start a shell command, with the build's programs in PATH. The shell execs the command, so the pid
 * is the program's own.
 */
struct process process_start(const char *command);

/* Wait for it to end, and assert that all of its descendants do too. */
struct outcome process_finish(struct process process);

struct outcome process_run(const char *command);

void process_signal(struct process process, int number);

/* Wait until it has written `text` to `file`, its `out` or its `err`, `times` times. */
void await_output(int file, const char *text, unsigned times);

/*
 * Wait until `tenshm mem`, which must be sampling a command that includes `pid`, has taken a whole
 * sample that began after this call. A process that is not a test may call it too.
 */
void await_mem_sample(pid_t pid);

/* List a process's children, oldest first, and give how many there are. */
size_t children_of(pid_t parent, pid_t *children, size_t capacity);

#define ASSERT_CONTAINS(text, part) ck_assert_msg(strstr(text, part), "no '%s' in: %s", part, text)

/*
 * Assert that `command` exits with `status`, and that its first line on stderr contains `text`. If
 * `status` is 1, that must be its only line.
 */
void assert_refused(const char *command, int status, const char *text);
