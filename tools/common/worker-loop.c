/* The worker's side of workers.h: take a job, do it, and send its result. */
#include <stdio.h>
#include <string.h>

#include "core/util.h"
#include "errors.h"
#include "workers.h"

struct workers_name workers_object_name(const char *name, const char *suffix)
{
    struct workers_name joined;
    snprintf(joined.text, sizeof(joined.text), "%s.%s", name, suffix);
    return joined;
}

static int do_job(const struct worker_callbacks *callbacks, struct worker_context *worker,
                  struct tenshm_queue *jobs, struct tenshm_ring *results)
{
    struct tenshm_job job;
    struct worker_result result = {0};
    CLI_TRY(tenshm_queue_take(jobs, TENSHM_FOREVER, &job));
    CLI_TRY(callbacks->work(worker, (struct worker_job){job.tag, job.data}, &result));
    /*
     * Send the result before marking the job done. A kill between the two then repeats the result,
     * and cannot lose it.
     */
    CLI_TRY(
        tenshm_ring_putv(results, result.parts, TSM_COUNT(result.parts), job.id, TENSHM_FOREVER));
    return tenshm_queue_done(jobs, &job);
}

/* Returns only on failure. Nothing is closed, as the leader ends the worker by a signal. */
static int do_jobs(const char *name, const struct worker_callbacks *callbacks,
                   struct tenshm_ring *results)
{
    TSM_AUTO_FREE void *state = calloc(1, callbacks->state_size);
    if (!state)
        return cli_fail_memory();
    struct worker_context worker = {.name = name, .state = state};
    struct tenshm_queue *jobs;
    struct tenshm_dataset *plan;
    CLI_TRY(tenshm_queue_open(workers_object_name(name, "jobs").text, 0, &jobs));
    CLI_TRY(tenshm_client_open(name, TENSHM_FOREVER, &worker.client));
    CLI_TRY(tenshm_dataset_open(workers_object_name(name, "plan").text, 0, &plan));
    worker.plan = plan;
    if (callbacks->prepare)
        CLI_TRY(callbacks->prepare(&worker));

    struct worker_ready_message self = {getpid(), getppid(), (unsigned)tenshm_pool_rank()};
    CLI_TRY(tenshm_ring_put(results, &self, sizeof(self), WORKER_TAG_READY, TENSHM_FOREVER));
    for (;;)
        CLI_TRY(do_job(callbacks, &worker, jobs, results));
}

int worker_main(const char *name, const struct worker_callbacks *callbacks)
{
    struct tenshm_ring *results;
    CLI_TRY(tenshm_ring_open(name, 0, &results));
    int code = -do_jobs(name, callbacks, results);

    /*
     * Send the failure to the leader, which prints only the first one that it gets. Otherwise a
     * hundred workers would print the same line. The leader then ends this process.
     */
    TSM_AUTO_FREE char *message = strdup(tenshm_error());
    if (!message)
        return -code;
    struct tenshm_bytes report[] = {{&code, sizeof(code)}, {message, strlen(message) + 1}};
    CLI_TRY(
        tenshm_ring_putv(results, report, TSM_COUNT(report), WORKER_TAG_FAILED, TENSHM_FOREVER));
    for (;;)
        pause();
}

void worker_main_if_spawned(int argc, char **argv, const struct worker_callbacks *callbacks)
{
    if (argc == 3 && strcmp(argv[1], WORKERS_SPAWN_OPTION) == 0 && tenshm_pool_rank() >= 0)
        exit(cli_finish(worker_main(argv[2], callbacks)));
}
