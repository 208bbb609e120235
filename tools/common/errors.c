/* Messages on stderr, Ctrl-C, the clock and the exit status. */
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

#include "cli.h"

static volatile sig_atomic_t caught;
static void (*volatile on_interrupt)(void);

static void say(const char *format, va_list arguments)
{
    char message[2048];
    vsnprintf(message, sizeof(message), format, arguments);

    /* Written at once, so that the lines of several processes do not mix. */
    TSM_AUTO_FREE char *line = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&line, &size);
    if (!stream)
        return;
    fprintf(stream, "%s: ", program_invocation_short_name);
    cli_put_text(stream, message);
    fputc('\n', stream);
    if (fclose(stream) == 0)
        fwrite(line, 1, size, stderr);
}

void cli_say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

_Noreturn void cli_misuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    fprintf(stderr, "Try `%s --help' for more information.\n", program_invocation_short_name);
    exit(CLI_MISUSE);
}

static void note_interrupt(int number)
{
    int saved = errno;
    caught = number;
    if (on_interrupt)
        on_interrupt();
    errno = saved;
}

bool cli_heeds(int number)
{
    struct sigaction action;
    return number != SIGHUP ||
           (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN);
}

void cli_catch_interrupts(void (*notify)(void))
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESETHAND};
    on_interrupt = notify;
    for (size_t i = 0; i < TSM_COUNT(numbers); i++)
        if (cli_heeds(numbers[i]))
            sigaction(numbers[i], &action, NULL);
}

void cli_die_of(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    raise(number);
}

int cli_interrupted(void)
{
    return caught;
}

double cli_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int cli_finish(int result)
{
    bool written = fflush(stdout) == 0 && !ferror(stdout);
    if (result < 0 && caught)
        cli_die_of(caught);
    if (result == 0 && !written)
        result = cli_fail(EIO, "cannot write the output: %s", strerror(errno));
    if (result < 0)
        cli_say("%s", tenshm_error());
    return result < 0 ? CLI_FAILURE : result;
}
