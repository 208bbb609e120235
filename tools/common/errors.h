/* How the command fails: error messages, mistakes in the command line, and the exit status. */
#pragma once

#include <errno.h>

#include "tenshm.h"

/* The exit statuses besides 0. Misuse is a mistake in the command line. */
enum { CLI_FAILURE = 1, CLI_MISUSE = 2 };

/* Set tenshm_error() and give a negative errno: return cli_fail(EINVAL, "cause; remedy"); */
#define cli_fail(code, ...) (tenshm_error_set(__VA_ARGS__), -(code))
#define cli_fail_memory() cli_fail(ENOMEM, "out of memory")

/* Return from the calling function if `call` gives a negative errno. */
#define CLI_TRY(call)                                                                              \
    do {                                                                                           \
        int cli_code_ = (call);                                                                    \
        if (cli_code_ < 0)                                                                         \
            return cli_code_;                                                                      \
    } while (0)

/* Print one line on stderr, after "tenshm VERB: ". Control characters in it are escaped. */
void cli_say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Say what is wrong with the command line, point to --help, and exit with CLI_MISUSE. */
_Noreturn void cli_misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

/*
 * Turn a verb's result into an exit status. A negative errno prints tenshm_error() and gives
 * CLI_FAILURE, and so does output that could not be written. If the verb failed after Ctrl-C, the
 * process dies of that signal instead.
 */
int cli_finish(int result);
