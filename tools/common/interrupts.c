#include "interrupts.h"

#include <errno.h>
#include <signal.h>

#include "core/util.h"

static volatile sig_atomic_t caught;
static void (*volatile on_interrupt)(void);

static void record_interrupt(int number)
{
    int saved = errno;
    caught = number;
    if (on_interrupt)
        on_interrupt();
    errno = saved;
}

bool cli_handles_signal(int number)
{
    struct sigaction action;
    return number != SIGHUP ||
           (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN);
}

void cli_catch_interrupts(void (*notify)(void))
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = record_interrupt, .sa_flags = SA_RESETHAND};
    on_interrupt = notify;
    for (size_t i = 0; i < TSM_COUNT(numbers); i++)
        if (cli_handles_signal(numbers[i]))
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
