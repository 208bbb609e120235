#include "workers.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "clock.h"
#include "core/util.h"
#include "errors.h"
#include "interrupts.h"

/*
 * A rank that dies this often before it is ready is in a crash loop. Later deaths do not count
 * here, because the queue itself gives up on a job that kills each worker that takes it.
 */
enum { MAX_FAILED_STARTS = 10 };
enum { JOBS_AHEAD_PER_WORKER = 8, LANE_BYTES = 64 * 1024 };
#define CHECK_PERIOD 0.02

/* The jobs of one call to workers_run(). Their ids are consecutive. */
struct round {
    uint64_t first_id, count, accepted;
    bool *seen;
    workers_accept_fn accept;
    void *context;
};

static int forked_worker_main(void *context, unsigned rank)
{
    (void)rank;
    const struct workers *workers = context;
    return cli_finish(worker_main(workers->name, workers->callbacks));
}

static int start_pool(struct workers *workers)
{
    TSM_AUTO_FREE char *path = realpath("/proc/self/exe", NULL);
    char *with_verb[] = {path, workers->verb, WORKERS_SPAWN_OPTION, (char *)workers->name, NULL};
    char *without[] = {path, WORKERS_SPAWN_OPTION, (char *)workers->name, NULL};
    if (!path)
        return cli_fail(ENOENT, "cannot find this program's own file: %s", strerror(errno));
    struct tenshm_pool_options options = {
        .workers = workers->count,
        .start = workers->start,
        .argv = workers->verb ? with_verb : without,
        .function = forked_worker_main,
        .context = workers,
        .restart = TENSHM_RESTART_ALWAYS,
        .max_failures = UINT_MAX,
    };
    return tenshm_pool_start(&options, &workers->pool);
}

int workers_start(struct workers *workers)
{
    cli_catch_interrupts(NULL);
    workers->by_rank = calloc(workers->count, sizeof(*workers->by_rank));
    if (!workers->by_rank)
        return cli_fail_memory();
    struct tenshm_ring_options ring = {.lane_bytes = LANE_BYTES, .patient = true};
    CLI_TRY(tenshm_ring_create(NULL, &ring, &workers->results));
    workers->name = tenshm_ring_name(workers->results);
    struct tenshm_queue_options queue = {.redeliver = true, .patient = true};
    CLI_TRY(tenshm_queue_create(workers_object_name(workers->name, "jobs").text, &queue,
                                &workers->jobs));
    return start_pool(workers);
}

int workers_share_plan(struct workers *workers, const struct tenshm_array *arrays, size_t count,
                       const struct tenshm_note *notes, size_t note_count)
{
    struct tenshm_dataset_options options = {.metadata = notes, .metadata_count = note_count};
    return tenshm_dataset_create(workers_object_name(workers->name, "plan").text, arrays, count,
                                 &options, &workers->plan);
}

static int check_workers(struct workers *workers)
{
    uint64_t deaths_before = workers->deaths;
    struct tenshm_pool_event event;
    int result;
    while ((result = tenshm_pool_next(workers->pool, 0, &event)) == 0) {
        workers->deaths += event.ended;
        if (event.ended && ++workers->by_rank[event.rank].failed_starts >= MAX_FAILED_STARTS)
            return cli_fail(ECANCELED, "worker %u keeps dying as it starts, and last %s",
                            event.rank, tenshm_pool_status_text(event.status));
    }
    if (result != -ETIMEDOUT)
        return result;
    return workers->deaths > deaths_before ? tenshm_queue_recover(workers->jobs) : 0;
}

static bool is_awaited(const struct round *round, uint64_t id)
{
    return id - round->first_id < round->count && !round->seen[id - round->first_id];
}

static int check_failed_jobs(struct workers *workers, const struct round *round)
{
    struct tenshm_job job;
    while (tenshm_queue_take_failed(workers->jobs, &job) == 0) {
        if (is_awaited(round, job.id))
            return cli_fail(ENOTRECOVERABLE,
                            "%d workers in a row died during job %" PRIu64
                            "; look in dmesg for a lack of memory",
                            TENSHM_MAX_ATTEMPTS, job.tag);
        CLI_TRY(tenshm_queue_done(workers->jobs, &job));
    }
    return 0;
}

static int fail_as_worker_did(struct workers *workers, const struct tenshm_message *report)
{
    int code = *(const int *)report->data;
    /* A worker sees only that the server has gone. Closing the server gives the reason. */
    if (code == EOWNERDEAD && (code = -tenshm_server_close(TSM_TAKE(workers->server))) != 0)
        return cli_fail(code, "the server failed: %s", tenshm_error());
    return cli_fail(code ? code : EOWNERDEAD, "%s", (const char *)report->data + sizeof(code));
}

static int handle_message(struct workers *workers, struct round *round,
                          const struct tenshm_message *message)
{
    if (message->tag == WORKER_TAG_FAILED)
        return fail_as_worker_did(workers, message);
    if (message->tag == WORKER_TAG_READY) {
        const struct worker_ready_message *ready = message->data;
        struct worker_status *status = &workers->by_rank[ready->rank];
        workers->ready += status->pid == 0;
        *status = (struct worker_status){ready->pid, status->failed_starts - 1};
        workers->supervisor = ready->supervisor;
        return 0;
    }
    if (!is_awaited(round, message->tag))
        return 0;
    uint64_t index = message->tag - round->first_id;
    round->seen[index] = true;
    round->accepted++;
    return round->accept(round->context, index, message->data, message->size);
}

/*
 * Handle one message, if one comes soon. The checks for dead workers and failed jobs run by the
 * clock and not when the ring is idle, because a busy ring may never be idle.
 */
static int poll_workers(struct workers *workers, struct round *round)
{
    if (cli_interrupted())
        return cli_fail(EINTR, "interrupted");
    double now = cli_now();
    if (now >= workers->next_check) {
        workers->next_check = now + CHECK_PERIOD;
        CLI_TRY(check_workers(workers));
        CLI_TRY(check_failed_jobs(workers, round));
    }
    struct tenshm_message message;
    int result = tenshm_ring_peek(workers->results, CHECK_PERIOD, &message);
    if (result == -ETIMEDOUT)
        return 0;
    CLI_TRY(result);
    CLI_TRY(handle_message(workers, round, &message));
    return tenshm_ring_release(workers->results, 1);
}

int workers_serve(struct workers *workers, const struct tenshm_engine *engine, bool keep_version)
{
    struct tenshm_server_options options = {.keep_version = keep_version};
    CLI_TRY(tenshm_server_create(workers->name, engine, &options, &workers->server));
    CLI_TRY(tenshm_server_start(workers->server));
    while (workers->ready < workers->count)
        CLI_TRY(poll_workers(workers, &(struct round){0}));
    return 0;
}

int workers_run(struct workers *workers, uint64_t count, struct tenshm_bytes job_args,
                workers_accept_fn accept, void *context)
{
    TSM_AUTO_FREE bool *seen = calloc(count, sizeof(*seen));
    if (!seen)
        return cli_fail_memory();
    struct round round = {workers->last_job_id + 1, count, 0, seen, accept, context};
    uint64_t most_ahead = (uint64_t)workers->count * JOBS_AHEAD_PER_WORKER;
    for (uint64_t next = 0; round.accepted < count;) {
        for (; next < count && next - round.accepted < most_ahead; next++)
            CLI_TRY(tenshm_queue_put(workers->jobs, job_args.data, job_args.size, next, 0,
                                     &workers->last_job_id));
        CLI_TRY(poll_workers(workers, &round));
    }
    return check_workers(workers);
}

void workers_close(struct workers *workers)
{
    TSM_AUTO_FREE char *error = strdup(tenshm_error());
    tenshm_pool_close(TSM_TAKE(workers->pool));
    tenshm_server_close(TSM_TAKE(workers->server));
    tenshm_dataset_close(TSM_TAKE(workers->plan));
    tenshm_queue_close(TSM_TAKE(workers->jobs));
    tenshm_ring_close(TSM_TAKE(workers->results));
    free(TSM_TAKE(workers->by_rank));
    if (error)
        tenshm_error_set("%s", error);
}
