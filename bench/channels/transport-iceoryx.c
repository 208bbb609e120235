/*
 * iceoryx: publishers that wait for one subscriber, which polls. A machine can have one of its
 * daemons, so each trial starts its own, and is skipped if another is running.
 */
#include <glob.h>
#include <grp.h>
#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/publisher.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/subscriber.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/util.h"
#include "transport.h"

enum { DEEPEST = 256 };

static pid_t daemon_pid;
static FILE *daemon_output;
static unsigned routes;

static unsigned depth_of(const struct route *route)
{
    return route->depth < DEEPEST ? route->depth : DEEPEST;
}

static _Noreturn void become_daemon(const struct route *route, int output)
{
    int config = memfd_create("roudi", 0);
    char path[32];
    dprintf(config, "[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\n");
    /* A publisher keeps its last chunk, and one more while it waits. There may be two routes. */
    dprintf(config, "size = %zu\ncount = %u\n", tsm_round_up(route->size, 8),
            (route->senders == 1 ? 2 : 1) * (depth_of(route) + 2 * route->senders + 4));
    snprintf(path, sizeof(path), "/proc/self/fd/%d", config);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execlp("iox-roudi", "iox-roudi", "-c", path, "-l", "off", "-m", "off", "-k", "0", (char *)NULL);
    _exit(1);
}

static bool start_daemon(const struct route *route)
{
    int ends[2];
    BENCH_REQUIRE(pipe(ends) == 0 && (daemon_pid = fork()) >= 0);
    if (daemon_pid == 0)
        become_daemon(route, ends[1]);
    close(ends[1]);
    BENCH_REQUIRE(daemon_output = fdopen(ends[0], "r"));
    for (char line[256]; fgets(line, sizeof(line), daemon_output);)
        if (strstr(line, "RouDi is ready"))
            return true;
    fclose(daemon_output);
    waitpid(daemon_pid, NULL, 0);
    return false;
}

static bool create(struct route *route)
{
    if (!routes && !start_daemon(route))
        return false;
    routes++;
    return true;
}

static void attach(struct route *route, bool to_send)
{
    static bool has_runtime;
    char name[80];
    snprintf(name, sizeof(name), "%s.%d", route->name, getpid());
    iox_set_loglevel(Iceoryx_LogLevel_Off);
    if (!has_runtime)
        iox_runtime_init(name);
    has_runtime = true;
    if (to_send) {
        static iox_pub_storage_t storage;
        iox_pub_options_t options;
        iox_pub_options_init(&options);
        options.subscriberTooSlowPolicy = ConsumerTooSlowPolicy_WAIT_FOR_CONSUMER;
        route->state = iox_pub_init(&storage, route->name, "bench", "message", &options);
        while (!iox_pub_has_subscribers(route->state))
            bench_sleep(0.001);
    } else {
        static iox_sub_storage_t storage;
        iox_sub_options_t options;
        iox_sub_options_init(&options);
        options.queueCapacity = depth_of(route);
        options.queueFullPolicy = QueueFullPolicy_BLOCK_PRODUCER;
        route->state = iox_sub_init(&storage, route->name, "bench", "message", &options);
    }
}

static void publish(struct route *route, const void *data, size_t written)
{
    void *chunk;
    BENCH_REQUIRE(iox_pub_loan_chunk(route->state, &chunk, route->size) ==
                  AllocationResult_SUCCESS);
    memcpy(chunk, data, written);
    iox_pub_publish_chunk(route->state, chunk);
}

static void take(struct route *route, void *buffer, size_t read)
{
    const void *chunk;
    for (unsigned tries = 0;
         iox_sub_take_chunk(route->state, &chunk) != ChunkReceiveResult_SUCCESS;)
        if (++tries > 64)
            sched_yield();
    memcpy(buffer, chunk, read);
    iox_sub_release_chunk(route->state, chunk);
}

static void send_copy(struct route *route, const void *data)
{
    publish(route, data, route->size);
}

static void receive_copy(struct route *route, void *buffer)
{
    take(route, buffer, route->size);
}

static void send_in_place(struct route *route, const void *data)
{
    publish(route, data, 8);
}

static void receive_in_place(struct route *route, void *buffer)
{
    take(route, buffer, 8);
}

/*
 * The daemon gets SIGKILL, because on SIGTERM it would wait for ever on a lock that a killed
 * publisher holds. So its files have to be removed here.
 */
static void stop_daemon(void)
{
    kill(daemon_pid, SIGKILL);
    waitpid(daemon_pid, NULL, 0);
    fclose(daemon_output);
    const struct group *group = getgrgid(getegid());
    if (group)
        shm_unlink(group->gr_name); /* Its pool of chunks. */
    shm_unlink("iceoryx_mgmt");
    unlink("/tmp/roudi");
    unlink("/tmp/roudi.lock");
    unlink("/tmp/iox-unique-roudi.lock");
}

static void destroy(struct route *route)
{
    if (--routes == 0)
        stop_daemon();
    /* Remove the sockets and locks of the workers that were killed. */
    char pattern[80];
    glob_t found = {0};
    snprintf(pattern, sizeof(pattern), "/tmp/%s.*", route->name);
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
}

const struct transport iceoryx_transport = {"iceoryx", create,       attach,
                                            send_copy, receive_copy, destroy};
const struct transport iceoryx_in_place_transport = {"iceoryx",     create,           attach,
                                                     send_in_place, receive_in_place, destroy};
