/* ZeroMQ: PUSH sockets to one PULL socket, over its Unix socket transport. */
#include <stdio.h>
#include <zmq.h>

#include "transport.h"

static bool create(struct route *route)
{
    (void)route;
    return true;
}

static void attach(struct route *route, bool to_send)
{
    char address[64];
    snprintf(address, sizeof(address), "ipc://@%s", route->name);
    void *socket = route->state = zmq_socket(zmq_ctx_new(), to_send ? ZMQ_PUSH : ZMQ_PULL);
    int depth = (int)route->depth, retry_ms = 1, backlog = 1024;
    BENCH_REQUIRE(socket);
    zmq_setsockopt(socket, to_send ? ZMQ_SNDHWM : ZMQ_RCVHWM, &depth, sizeof(depth));
    zmq_setsockopt(socket, ZMQ_RECONNECT_IVL, &retry_ms, sizeof(retry_ms));
    zmq_setsockopt(socket, ZMQ_BACKLOG, &backlog, sizeof(backlog));
    BENCH_REQUIRE((to_send ? zmq_connect : zmq_bind)(socket, address) == 0);
}

static void send_message(struct route *route, const void *data)
{
    BENCH_REQUIRE(zmq_send(route->state, data, route->size, 0) >= 0);
}

static void receive(struct route *route, void *buffer)
{
    BENCH_REQUIRE(zmq_recv(route->state, buffer, route->size, 0) >= 0);
}

static void destroy(struct route *route)
{
    (void)route;
}

const struct transport zmq_transport = {"ZeroMQ", create, attach, send_message, receive, destroy};
