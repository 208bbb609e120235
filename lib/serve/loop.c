/*
 * The serving loop. It reads requests, keeps the weights up to date, starts and finishes batches,
 * and tells clients how long to yield before they sleep.
 */
#include <sched.h>

#include "core/fault.h"
#include "serve/server.h"

/*
 * Waking a sleeping client costs the server about 3 us, which would limit the throughput of a fast
 * engine. So clients yield while batches are quick. When batches are slow, clients sleep at once
 * and leave the cores free.
 */
#define QUICK_BATCH (400 * TSM_MICROSECOND)
#define QUICK_REQUEST (8 * TSM_MICROSECOND) /* Engine time for each request. */
#define SLOW_BATCHES_TO_SLEEP 4
#define CLIENT_SPIN_NS (2 * TSM_MILLISECOND)
/* This is more than a wake costs, so that clients stop sleeping even if all of them have slept. */
#define SPIN_NS_PER_CLIENT (20 * TSM_MICROSECOND)
#define SERVER_SPIN_NS (200 * TSM_MICROSECOND)

/*
 * Whether clients should yield through a batch like this one. They should if waking them would be a
 * large part of its cost. Otherwise they should only if it is short, and if they would not take
 * cores away from an engine on the host.
 */
static bool is_quick(const struct tenshm_server *server, const struct tenshm_batch *batch,
                     int64_t batch_time)
{
    bool outweighs_wakes =
        batch_time >= QUICK_REQUEST * (int64_t)batch->count * server->engine.depth;
    bool short_of_cores = server->engine.device == TENSHM_HOST &&
                          server->connections.count > tsm_max(1, server->cores / 2);
    return !outweighs_wakes || (!short_of_cores && batch_time < QUICK_BATCH);
}

/*
 * Clients read `spin_ns` at every call, so it is written only when it changes, to keep it in their
 * caches. It is only advice, so relaxed order is enough.
 */
static void set_client_spin(struct tenshm_server *server, bool was_quick)
{
    /* With many clients the server often loses its core, so one slow batch proves nothing. */
    server->slow_batches = was_quick ? 0 : server->slow_batches + 1;
    uint32_t spin_ns = CLIENT_SPIN_NS + SPIN_NS_PER_CLIENT * server->connections.count;
    if (server->slow_batches >= SLOW_BATCHES_TO_SLEEP)
        spin_ns = 0;
    struct tsm_server_shared *shared = server->shared;
    if (atomic_load_explicit(&shared->spin_ns, memory_order_relaxed) != spin_ns)
        atomic_store_explicit(&shared->spin_ns, spin_ns, memory_order_relaxed);
}

/*
 * Leave out the time spent waking clients. Otherwise sleeping clients make batches look slow, and
 * more of them are told to sleep.
 */
static int64_t working_time(const struct tenshm_server *server)
{
    return tsm_now() - server->connections.time_waking;
}

static void finish_batch(struct tenshm_server *server, struct tenshm_batch *batch, int code)
{
    tsm_counter_add(&server->shared->counters.batches, 1);
    set_client_spin(server, is_quick(server, batch, working_time(server) - batch->started));
    tsm_fault_point("server.computed");
    tsm_batch_finish(batch, code, server->version);
}

static bool weights_are_stale(const struct tenshm_server *server)
{
    const struct tenshm_weights *weights = server->engine.weights;
    return weights && !server->keep_version && tenshm_weights_latest(weights) != server->version;
}

/* No batch may be running. */
static int refresh_weights(struct tenshm_server *server)
{
    const struct tenshm_engine *engine = &server->engine;
    TSM_TRY(tenshm_weights_refresh_after(engine->weights, NULL, 0));
    if (engine->reload)
        TSM_TRY(engine->reload(engine->context));
    server->version = tenshm_weights_version(engine->weights);
    atomic_store_explicit(&server->shared->counters.version, server->version, memory_order_relaxed);
    return 0;
}

static void start_batch(struct tenshm_server *server, struct tenshm_batch *batch)
{
    const struct tenshm_engine *engine = &server->engine;
    batch->declared = false;
    int code = engine->start(engine->context, batch);
    if (code >= 0 && !batch->declared)
        code = tsm_fail(EINVAL, "the engine gave no answer");
    if (code < 0 && batch->count > 1) {
        tsm_batch_put_back(batch);
    } else if (code < 0 || !engine->poll) {
        finish_batch(server, batch, code);
    } else {
        batch->running = true;
        server->running++;
    }
}

static struct tenshm_batch *find_idle_batch(struct tenshm_server *server)
{
    struct tenshm_batch *batch = server->batches;
    while (batch->running)
        batch++;
    return batch;
}

/* Start a batch if possible. Returns whether it took anything from the queue. */
static bool start_next(struct tenshm_server *server)
{
    const struct tsm_connection *oldest = server->connections.first;
    if (!oldest || server->running == server->engine.depth)
        return false;
    if (oldest->code < 0) {
        tsm_batch_drop_oldest(&server->connections);
        return true;
    }
    /* The version is checked after the requests were read, so a request that was sent after a
     * publish gets the new weights. Requests that have partly run finish first, because all the
     * rows of a request must use the same version. */
    int code = 0;
    if (weights_are_stale(server) && !tsm_batch_prefer_started(&server->connections)) {
        if (server->running > 0)
            return false;
        code = refresh_weights(server);
    }
    struct tenshm_batch *batch = find_idle_batch(server);
    batch->started = working_time(server);
    tsm_batch_form(batch, server->engine.max_rows, server->engine.unbatched);
    if (code < 0) /* An answer from the old weights would be wrong, so fail. */
        finish_batch(server, batch, code);
    else
        start_batch(server, batch);
    return true;
}

/* Returns the number of batches that ended, or the engine's error. */
static int poll_batches(struct tenshm_server *server)
{
    int ended = 0;
    for (unsigned lane = 0; lane < server->engine.depth; lane++) {
        struct tenshm_batch *batch = &server->batches[lane];
        int done = batch->running ? server->engine.poll(server->engine.context, batch) : 0;
        TSM_TRY(done);
        if (done) {
            batch->running = false;
            server->running--;
            if (done == TENSHM_BATCH_AGAIN)
                start_batch(server, batch);
            else
                finish_batch(server, batch, 0);
            ended++;
        }
    }
    return ended;
}

static bool has_work(void *argument)
{
    const struct tenshm_server *server = argument;
    return atomic_load_explicit(&server->stopping, memory_order_relaxed) ||
           tsm_connections_have_pending(&server->connections);
}

static void periodic_checks(struct tenshm_server *server)
{
    tsm_connections_check_peers(&server->connections);
    /* An idle server must not keep an old version of the weights alive. A failure can be ignored
     * here, because the next request tries again and reports it. */
    if (server->running == 0 && !server->connections.first && weights_are_stale(server))
        refresh_weights(server);
}

static void pause_briefly(struct tenshm_server *server, int64_t idle_for)
{
    if (server->running == 0)
        tsm_await(
            &(struct tsm_wait){&server->shared->work, has_work, server, SERVER_SPIN_NS, TSM_NEVER});
    else if (idle_for < SERVER_SPIN_NS)
        tsm_relax();
    else
        sched_yield();
}

static int serve_until_stopped(struct tenshm_server *server)
{
    int64_t next_check = 0, last_progress = 0;
    for (;;) {
        bool stopping = atomic_load_explicit(&server->stopping, memory_order_relaxed);
        if (stopping && server->running == 0)
            return 0;
        int ended = poll_batches(server);
        TSM_TRY(ended);
        tsm_connections_read_pending(&server->connections);
        bool started = !stopping && start_next(server);

        int64_t now = tsm_now();
        if (now >= next_check) {
            periodic_checks(server);
            next_check = tsm_next_tick(now);
        }
        if (started || ended)
            last_progress = now;
        else
            pause_briefly(server, now - last_progress);
    }
}

int tenshm_server_run(struct tenshm_server *server)
{
    if (server->epoch != tsm_fork_epoch)
        return tsm_fail(EINVAL, "only the process that created the server '%s' can run it",
                        server->name);
    TSM_GPU_SCOPE(gpu);
    int code =
        server->engine.device == TENSHM_HOST ? 0 : tsm_gpu_enter(&gpu, server->engine.device);
    if (code == 0)
        code = serve_until_stopped(server);
    tsm_server_mark_closed(server);
    return code;
}
