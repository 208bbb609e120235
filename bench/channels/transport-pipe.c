/*
 * Pipes. Messages small enough to be written atomically share one pipe, which is read in bulk. For
 * larger messages, each sender has a pipe of its own.
 */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "timed-workers.h"
#include "transport.h"

struct pipes {
    unsigned count, turn;
    struct pollfd readers[MOST_TIMED_WORKERS];
    int writers[MOST_TIMED_WORKERS];
    size_t start, end;
    char bulk[1 << 16];
};

static bool create(struct route *route)
{
    struct pipes *pipes = route->state = calloc(1, sizeof(*pipes));
    BENCH_REQUIRE(pipes);
    pipes->count = route->size <= PIPE_BUF ? 1 : route->senders;
    for (unsigned i = 0; i < pipes->count; i++) {
        int ends[2];
        BENCH_REQUIRE(pipe(ends) == 0);
        fcntl(ends[0], F_SETPIPE_SZ, 1 << 20); /* As far as the user's limit allows. */
        pipes->readers[i] = (struct pollfd){.fd = ends[0], .events = POLLIN};
        pipes->writers[i] = ends[1];
    }
    return true;
}

static void send_message(struct route *route, const void *data)
{
    struct pipes *pipes = route->state;
    BENCH_REQUIRE(write(pipes->writers[route->sender % pipes->count], data, route->size) > 0);
}

static size_t read_at_least(int fd, char *buffer, size_t least, size_t most)
{
    size_t done = 0;
    while (done < least) {
        ssize_t count = read(fd, buffer + done, most - done);
        BENCH_REQUIRE(count > 0);
        done += (size_t)count;
    }
    return done;
}

static void receive_large(struct pipes *pipes, void *buffer, size_t size)
{
    BENCH_REQUIRE(poll(pipes->readers, pipes->count, -1) > 0);
    do
        pipes->turn = (pipes->turn + 1) % pipes->count;
    while (!pipes->readers[pipes->turn].revents);
    read_at_least(pipes->readers[pipes->turn].fd, buffer, size, size);
}

static void receive(struct route *route, void *buffer)
{
    struct pipes *pipes = route->state;
    if (route->size > PIPE_BUF) {
        receive_large(pipes, buffer, route->size);
        return;
    }
    if (pipes->start == pipes->end) {
        pipes->start = 0;
        pipes->end = read_at_least(pipes->readers[0].fd, pipes->bulk, route->size,
                                   sizeof(pipes->bulk) / route->size * route->size);
    }
    memcpy(buffer, pipes->bulk + pipes->start, route->size);
    pipes->start += route->size;
}

static void destroy(struct route *route)
{
    struct pipes *pipes = route->state;
    for (unsigned i = 0; i < pipes->count; i++) {
        close(pipes->readers[i].fd);
        close(pipes->writers[i]);
    }
    free(pipes);
}

const struct transport pipe_transport = {
    "pipe", create, NULL, send_message, receive, destroy, .ignores_depth = true};
