#include "workers.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

/* Only deaths before a worker is ready make a crash loop. The queue catches a deadly job. */
enum { MAX_FALSE_STARTS = 10 };
enum { JOBS_AHEAD_PER_WORKER = 8, LANE_BYTES = 64 * 1024 };
#define CHECK_PERIOD 0.02

/* The jobs of one crew_run(). */
struct round {
    uint64_t first_id, count, accepted;
    bool *seen;
    crew_accept_fn accept;
    void *context;
};

static int work_forked(void *context, unsigned rank)
{
    (void)rank;
    const struct crew *crew = context;
    return cli_finish(crew_work(crew->name, crew->duty));
}

static int start_workers(struct crew *crew)
{
    TSM_AUTO_FREE char *path = realpath("/proc/self/exe", NULL);
    char *with_verb[] = {path, crew->verb, CREW_WORKER_OPTION, (char *)crew->name, NULL};
    char *without[] = {path, CREW_WORKER_OPTION, (char *)crew->name, NULL};
    if (!path)
        return cli_fail(ENOENT, "cannot find this program's own file: %s", strerror(errno));
    struct tenshm_pool_options options = {
        .workers = crew->size,
        .start = crew->start,
        .argv = crew->verb ? with_verb : without,
        .function = work_forked,
        .context = crew,
        .restart = TENSHM_RESTART_ALWAYS,
        .max_failures = UINT_MAX,
    };
    return tenshm_pool_start(&options, &crew->pool);
}

int crew_start(struct crew *crew)
{
    cli_catch_interrupts(NULL);
    crew->members = calloc(crew->size, sizeof(*crew->members));
    if (!crew->members)
        return cli_fail_memory();
    struct tenshm_ring_options ring = {.lane_bytes = LANE_BYTES, .patient = true};
    CLI_TRY(tenshm_ring_create(NULL, &ring, &crew->results));
    crew->name = tenshm_ring_name(crew->results);
    struct tenshm_queue_options queue = {.redeliver = true, .patient = true};
    CLI_TRY(tenshm_queue_create(crew_name_of(crew->name, "jobs").text, &queue, &crew->jobs));
    return start_workers(crew);
}

int crew_share_plan(struct crew *crew, const struct tenshm_array *arrays, size_t count,
                    const struct tenshm_note *notes, size_t note_count)
{
    struct tenshm_dataset_options options = {.metadata = notes, .metadata_count = note_count};
    return tenshm_dataset_create(crew_name_of(crew->name, "plan").text, arrays, count, &options,
                                 &crew->plan);
}

static int check_workers(struct crew *crew)
{
    uint64_t deaths_before = crew->deaths;
    struct tenshm_pool_event event;
    int result;
    while ((result = tenshm_pool_next(crew->pool, 0, &event)) == 0) {
        crew->deaths += event.ended;
        if (event.ended && ++crew->members[event.rank].false_starts >= MAX_FALSE_STARTS)
            return cli_fail(ECANCELED, "worker %u keeps dying as it starts, and last %s",
                            event.rank, tenshm_pool_status_text(event.status));
    }
    if (result != -ETIMEDOUT)
        return result;
    return crew->deaths > deaths_before ? tenshm_queue_recover(crew->jobs) : 0;
}

static bool is_awaited(const struct round *round, uint64_t id)
{
    return id - round->first_id < round->count && !round->seen[id - round->first_id];
}

static int check_failed_jobs(struct crew *crew, const struct round *round)
{
    struct tenshm_job job;
    while (tenshm_queue_take_failed(crew->jobs, &job) == 0) {
        if (is_awaited(round, job.id))
            return cli_fail(ENOTRECOVERABLE,
                            "%d workers in a row died during job %" PRIu64
                            "; look in dmesg for a lack of memory",
                            TENSHM_MAX_ATTEMPTS, job.tag);
        CLI_TRY(tenshm_queue_done(crew->jobs, &job));
    }
    return 0;
}

static int adopt_failure(struct crew *crew, const struct tenshm_message *report)
{
    int code = *(const int *)report->data;
    /* Workers only see that the server is gone. It knows why. */
    if (code == EOWNERDEAD && (code = -tenshm_server_close(TSM_TAKE(crew->server))) != 0)
        return cli_fail(code, "the server failed: %s", tenshm_error());
    return cli_fail(code ? code : EOWNERDEAD, "%s", (const char *)report->data + sizeof(code));
}

static int handle_message(struct crew *crew, struct round *round,
                          const struct tenshm_message *message)
{
    if (message->tag == CREW_TAG_FAILED)
        return adopt_failure(crew, message);
    if (message->tag == CREW_TAG_READY) {
        const struct crew_greeting *greeting = message->data;
        struct crew_member *member = &crew->members[greeting->rank];
        crew->ready += member->pid == 0;
        *member = (struct crew_member){greeting->pid, member->false_starts - 1};
        crew->supervisor = greeting->supervisor;
        return 0;
    }
    if (!is_awaited(round, message->tag))
        return 0;
    uint64_t index = message->tag - round->first_id;
    round->seen[index] = true;
    round->accepted++;
    return round->accept(round->context, index, message->data, message->size);
}

/* Handle one message, if one comes. The checks go by the clock, as there may be no silence. */
static int listen_once(struct crew *crew, struct round *round)
{
    if (cli_interrupted())
        return cli_fail(EINTR, "interrupted");
    double now = cli_now();
    if (now >= crew->next_check) {
        crew->next_check = now + CHECK_PERIOD;
        CLI_TRY(check_workers(crew));
        CLI_TRY(check_failed_jobs(crew, round));
    }
    struct tenshm_message message;
    int result = tenshm_ring_peek(crew->results, CHECK_PERIOD, &message);
    if (result == -ETIMEDOUT)
        return 0;
    CLI_TRY(result);
    CLI_TRY(handle_message(crew, round, &message));
    return tenshm_ring_release(crew->results, 1);
}

int crew_serve(struct crew *crew, const struct tenshm_engine *engine, bool keep_version)
{
    struct tenshm_server_options options = {.keep_version = keep_version};
    CLI_TRY(tenshm_server_create(crew->name, engine, &options, &crew->server));
    CLI_TRY(tenshm_server_start(crew->server));
    while (crew->ready < crew->size)
        CLI_TRY(listen_once(crew, &(struct round){0}));
    return 0;
}

int crew_run(struct crew *crew, uint64_t count, struct tenshm_bytes brief, crew_accept_fn accept,
             void *context)
{
    TSM_AUTO_FREE bool *seen = calloc(count, sizeof(*seen));
    if (!seen)
        return cli_fail_memory();
    struct round round = {crew->jobs_put + 1, count, 0, seen, accept, context};
    uint64_t most_ahead = (uint64_t)crew->size * JOBS_AHEAD_PER_WORKER;
    for (uint64_t next = 0; round.accepted < count;) {
        for (; next < count && next - round.accepted < most_ahead; next++)
            CLI_TRY(tenshm_queue_put(crew->jobs, brief.data, brief.size, next, 0, &crew->jobs_put));
        CLI_TRY(listen_once(crew, &round));
    }
    return check_workers(crew);
}

void crew_close(struct crew *crew)
{
    TSM_AUTO_FREE char *error = strdup(tenshm_error());
    tenshm_pool_close(TSM_TAKE(crew->pool));
    tenshm_server_close(TSM_TAKE(crew->server));
    tenshm_dataset_close(TSM_TAKE(crew->plan));
    tenshm_queue_close(TSM_TAKE(crew->jobs));
    tenshm_ring_close(TSM_TAKE(crew->results));
    free(TSM_TAKE(crew->members));
    if (error)
        tenshm_error_set("%s", error);
}
