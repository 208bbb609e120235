#include <string.h>

#include "workers.h"

struct crew_name crew_name_of(const char *crew, const char *part)
{
    struct crew_name name;
    snprintf(name.text, sizeof(name.text), "%s.%s", crew, part);
    return name;
}

static int do_job(const struct crew_duty *duty, struct crew_worker *worker,
                  struct tenshm_queue *jobs, struct tenshm_ring *results)
{
    struct tenshm_job job;
    struct crew_result result = {0};
    CLI_TRY(tenshm_queue_take(jobs, TENSHM_FOREVER, &job));
    CLI_TRY(duty->work(worker, (struct crew_job){job.tag, job.data}, &result));
    /* In this order, a kill between the two repeats the result rather than lose it. */
    CLI_TRY(
        tenshm_ring_putv(results, result.pieces, TSM_COUNT(result.pieces), job.id, TENSHM_FOREVER));
    return tenshm_queue_done(jobs, &job);
}

/* Returns only on failure. Nothing is closed, as the leader ends the worker by a signal. */
static int do_jobs(const char *crew, const struct crew_duty *duty, struct tenshm_ring *results)
{
    TSM_AUTO_FREE void *state = calloc(1, duty->state_size);
    if (!state)
        return cli_fail_memory();
    struct crew_worker worker = {.crew = crew, .state = state};
    struct tenshm_queue *jobs;
    struct tenshm_dataset *plan;
    CLI_TRY(tenshm_queue_open(crew_name_of(crew, "jobs").text, 0, &jobs));
    CLI_TRY(tenshm_client_open(crew, TENSHM_FOREVER, &worker.client));
    CLI_TRY(tenshm_dataset_open(crew_name_of(crew, "plan").text, 0, &plan));
    worker.plan = plan;
    if (duty->prepare)
        CLI_TRY(duty->prepare(&worker));

    struct crew_greeting self = {getpid(), getppid(), (unsigned)tenshm_pool_rank()};
    CLI_TRY(tenshm_ring_put(results, &self, sizeof(self), CREW_TAG_READY, TENSHM_FOREVER));
    for (;;)
        CLI_TRY(do_job(duty, &worker, jobs, results));
}

int crew_work(const char *crew, const struct crew_duty *duty)
{
    struct tenshm_ring *results;
    CLI_TRY(tenshm_ring_open(crew, 0, &results));
    int code = -do_jobs(crew, duty, results);

    /* The leader prints the first failure, so that a hundred alike make one line. */
    TSM_AUTO_FREE char *message = strdup(tenshm_error());
    if (!message)
        return -code;
    struct tenshm_bytes report[] = {{&code, sizeof(code)}, {message, strlen(message) + 1}};
    CLI_TRY(tenshm_ring_putv(results, report, TSM_COUNT(report), CREW_TAG_FAILED, TENSHM_FOREVER));
    for (;;)
        pause();
}

void crew_work_if_spawned(int argc, char **argv, const struct crew_duty *duty)
{
    if (argc == 3 && strcmp(argv[1], CREW_WORKER_OPTION) == 0 && tenshm_pool_rank() >= 0)
        exit(cli_finish(crew_work(argv[2], duty)));
}
