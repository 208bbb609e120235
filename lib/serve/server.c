#include "serve/server.h"

#include <stdio.h>
#include <string.h>

#include "core/lifetime/reap.h"
#include "core/os/threads.h"
#include "core/reserved.h"
#include "core/segment/member.h"

TSM_DEFINE_CLEANUP(struct tenshm_server, tenshm_server_close)

/*
 * The clients of a dead server still hold its segment, so nothing else would free the name for a
 * new server.
 */
static void evict_if_dead(const struct tsm_name *name)
{
    struct tsm_segment segment;
    struct tsm_server_shared *shared;
    if (tsm_server_attach(name, 0, &segment, &shared) < 0)
        return;
    if (!tsm_server_is_alive(&segment, shared))
        tsm_remove_name(name, segment.id, NULL);
    tsm_server_detach(&segment, &shared);
}

static int check_options(const struct tenshm_server_options *options)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_server_options, options));
    if (options->flags & ~(unsigned)TENSHM_REPLACE)
        return tsm_fail(EINVAL, "a server takes no flag but TENSHM_REPLACE");
    if (options->description && strlen(options->description) > TENSHM_MAX_DESCRIPTION)
        return tsm_fail(EINVAL, "a server's description has at most %d bytes",
                        TENSHM_MAX_DESCRIPTION);
    return 0;
}

static int open_for_clients(struct tenshm_server *server, const char *text,
                            const struct tenshm_server_options *options)
{
    unsigned flags = options->flags;
    struct tsm_name name;
    TSM_TRY(tsm_server_name(text, &name));
    snprintf(server->name, sizeof(server->name), "%.*s", (int)strcspn(name.text, "@"), name.text);
    evict_if_dead(&name);
    TSM_TRY(tsm_segment_create_mapped(&server->segment, &name, flags, TENSHM_SERVER,
                                      TSM_SERVER_LAYOUT, sizeof(*server->shared),
                                      (void **)&server->shared));
    struct tsm_server_shared *shared = server->shared;
    tsm_connections_init(&server->connections, &server->segment, shared, server->engine.device);
    shared->pid = getpid();
    shared->on_gpu = server->engine.device != TENSHM_HOST;
    stpcpy(shared->description, options->description ? options->description : "");
    atomic_init(&shared->counters.version, server->version);
    TSM_TRY(tsm_member_join(&server->segment, &shared->header, &shared->member_id));
    return tsm_segment_publish(&server->segment, flags);
}

static int adopt_engine(struct tenshm_server *server)
{
    struct tenshm_engine *engine = &server->engine;
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_engine, engine));
    if (!engine->start || engine->depth > TENSHM_MAX_DEPTH || engine->device < TENSHM_HOST)
        return tsm_fail(EINVAL,
                        "an engine needs start(), a depth of at most %d, and a device that is "
                        "not TENSHM_AUTO",
                        TENSHM_MAX_DEPTH);
    if (!engine->poll || engine->depth == 0)
        engine->depth = 1;
    if (engine->max_rows == 0)
        engine->max_rows = TSM_MAX_ROWS;
    server->version = engine->weights ? tenshm_weights_version(engine->weights) : 0;
    for (unsigned lane = 0; lane < engine->depth; lane++) {
        server->batches[lane].connections = &server->connections;
        server->batches[lane].lane = lane;
    }
    return 0;
}

int tenshm_server_create(const char *name, const struct tenshm_engine *engine,
                         const struct tenshm_server_options *options, struct tenshm_server **out)
{
    TSM_CLEANUP(tenshm_server_close_pointer)
    struct tenshm_server *server = calloc(1, sizeof(*server));
    if (!server) {
        if (engine->destroy)
            engine->destroy(engine->context);
        return tsm_fail_memory();
    }
    server->epoch = tsm_fork_epoch;
    server->engine = *engine;
    server->cores = tsm_parallel_width();
    const struct tenshm_server_options defaults = {0};
    options = options ? options : &defaults;
    server->keep_version = options->keep_version;
    TSM_TRY(check_options(options));
    TSM_TRY(adopt_engine(server));
    TSM_TRY(open_for_clients(server, name, options));
    *out = TSM_TAKE(server);
    return 0;
}

static void *serve(void *argument)
{
    struct tenshm_server *server = argument;
    pthread_setname_np(pthread_self(), "tenshm-server");
    server->thread_code = tenshm_server_run(server);
    snprintf(server->thread_message, sizeof(server->thread_message), "%s", tenshm_error());
    return NULL;
}

int tenshm_server_start(struct tenshm_server *server)
{
    if (server->has_thread)
        return tsm_fail(EINVAL, "the server '%s' has been started already", server->name);
    TSM_TRY(tsm_thread_start(&server->thread, serve, server));
    server->has_thread = true;
    return 0;
}

void tenshm_server_stop(struct tenshm_server *server)
{
    int saved = errno;
    atomic_store(&server->stopping, true);
    tsm_event_notify(&server->shared->work);
    errno = saved;
}

void tsm_server_mark_closed(struct tenshm_server *server)
{
    atomic_store(&server->shared->closed, 1);
    tsm_connections_wake_all(&server->connections);
}

static int stop_and_destroy(struct tenshm_server *server)
{
    if (server->has_thread) {
        tenshm_server_stop(server);
        pthread_join(server->thread, NULL);
    }
    if (server->segment.published) {
        tsm_server_mark_closed(server);
        tsm_remove_name(&server->segment.name, server->segment.id, NULL);
    }
    /* Destroy the engine before unmapping the regions. It waits for any GPU work that a failure
     * left running on them. */
    if (server->engine.destroy)
        server->engine.destroy(server->engine.context);
    tsm_connections_close(&server->connections);
    for (unsigned lane = 0; lane < TENSHM_MAX_DEPTH; lane++)
        free(server->batches[lane].joined);
    if (server->thread_code < 0)
        tenshm_error_set("%s", server->thread_message);
    return server->thread_code;
}

int tenshm_server_close(struct tenshm_server *server)
{
    if (!server)
        return 0;
    /* A fork may have copied the server's state in the middle of a step, so a forked child only
     * unmaps the segment and frees the handle. */
    int code = server->epoch == tsm_fork_epoch ? stop_and_destroy(server) : 0;
    tsm_server_detach(&server->segment, &server->shared);
    free(server);
    return code;
}

const char *tenshm_server_name(const struct tenshm_server *server)
{
    return server->name;
}

uint64_t tenshm_server_id(const struct tenshm_server *server)
{
    return server->segment.id;
}

int tenshm_server_stats(const char *name, struct tenshm_server_stats *out)
{
    struct tsm_name parsed;
    struct tsm_segment segment;
    struct tsm_server_shared *shared;
    TSM_TRY(name && !strchr(name, '@') ? tsm_server_name(name, &parsed)
                                       : tsm_name_parse(name, &parsed));
    TSM_TRY(tsm_server_attach(&parsed, 0, &segment, &shared));
    const struct tsm_counters *counters = &shared->counters;
    *out = (struct tenshm_server_stats){
        .requests = counters->requests,
        .failures = counters->failures,
        .rows = counters->rows,
        .batches = counters->batches,
        .version = counters->version,
        .pid = shared->pid,
        .alive = tsm_server_is_alive(&segment, shared),
    };
    for (uint64_t slot = tsm_min(shared->slots_used, TENSHM_MAX_CLIENTS); slot-- > 0;)
        out->clients += shared->slots[slot].owner != 0;
    tsm_server_detach(&segment, &shared);
    return 0;
}
