#include "formats/progress.h"

#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "core/error.h"
#include "core/os/threads.h"
#include "core/util.h"

enum { REPORT_MILLISECONDS = 100 };

struct background_job {
    int (*job)(void *context);
    void *context;
    int finished; /* An eventfd that becomes readable when the job has returned. */
    int code;
    char message[TSM_ERROR_SIZE];
};

void tsm_progress_restart(struct tsm_progress_counter *counter, uint64_t total)
{
    atomic_store_explicit(&counter->done, 0, memory_order_relaxed);
    atomic_store_explicit(&counter->total, total, memory_order_relaxed);
}

int tsm_progress_add(struct tsm_progress_counter *counter, uint64_t bytes)
{
    atomic_fetch_add_explicit(&counter->done, bytes, memory_order_relaxed);
    if (atomic_load_explicit(&counter->cancelled, memory_order_relaxed))
        return tsm_fail(ECANCELED, "cancelled");
    return 0;
}

static void *run_job(void *argument)
{
    struct background_job *background = argument;
    background->code = background->job(background->context);
    snprintf(background->message, sizeof(background->message), "%s", tenshm_error());
    eventfd_write(background->finished, 1);
    return NULL;
}

int tsm_progress_run(struct tsm_progress_counter *counter, const struct tenshm_progress *progress,
                     int (*job)(void *context), void *context)
{
    if (!progress || !progress->report)
        return job(context);
    TSM_AUTO_CLOSE int finished = eventfd(0, EFD_CLOEXEC);
    if (finished < 0)
        return tsm_fail_errno("cannot watch the progress");
    struct background_job background = {.job = job, .context = context, .finished = finished};
    pthread_t thread;
    TSM_TRY(tsm_thread_start(&thread, run_job, &background));

    int callback_result = 0;
    struct pollfd event = {.fd = finished, .events = POLLIN};
    while (callback_result >= 0 && poll(&event, 1, REPORT_MILLISECONDS) <= 0) {
        uint64_t done = atomic_load_explicit(&counter->done, memory_order_relaxed);
        uint64_t total = atomic_load_explicit(&counter->total, memory_order_relaxed);
        callback_result =
            progress->report(progress->context, total ? tsm_min(done, total) : done, total);
    }
    atomic_store_explicit(&counter->cancelled, callback_result < 0, memory_order_relaxed);
    pthread_join(thread, NULL);
    if (callback_result < 0)
        return tsm_fail(-callback_result, "cancelled by the progress callback");
    if (background.code < 0)
        tenshm_error_set("%s", background.message);
    return background.code;
}
