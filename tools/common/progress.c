#include "progress.h"

#include <stdio.h>
#include <unistd.h>

#include "output.h"

static struct {
    const char *action;
    unsigned reports;
    bool shown;
} progress;

static int show_progress(void *context, uint64_t done, uint64_t total)
{
    (void)context;
    /* Skipping the first reports keeps quick work from showing a line. */
    enum { QUIET_REPORTS = 3 };
    /* A background job draws nothing. */
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    if (++progress.reports <= QUIET_REPORTS || (foreground > 0 && foreground != getpgrp()))
        return 0;
    progress.shown = true;
    if (total)
        fprintf(stderr, "\r%s: %3.0f%%, %s of %s\033[K", progress.action,
                100.0 * (double)done / (double)total, cli_size(done).text, cli_size(total).text);
    else
        fprintf(stderr, "\r%s: %s\033[K", progress.action, done ? cli_size(done).text : "...");
    return 0;
}

struct tenshm_progress progress_start(const char *action)
{
    progress.action = action;
    return (struct tenshm_progress){isatty(STDERR_FILENO) ? show_progress : NULL};
}

void progress_end(void)
{
    if (progress.shown)
        fputs("\r\033[K", stderr);
}
