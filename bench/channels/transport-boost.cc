/* Boost.Interprocess's message_queue. */
#include <boost/interprocess/ipc/message_queue.hpp>

#include "transport.h"

using boost::interprocess::message_queue;

static message_queue *queue_of(route *route)
{
    return static_cast<message_queue *>(route->state);
}

static bool create(route *route)
{
    route->state =
        new message_queue(boost::interprocess::create_only, route->name, route->depth, route->size);
    message_queue::remove(route->name); /* The workers inherit the mapping. */
    return true;
}

static void send_message(route *route, const void *data)
{
    queue_of(route)->send(data, route->size, 0);
}

static void receive(route *route, void *buffer)
{
    message_queue::size_type size;
    unsigned priority;
    queue_of(route)->receive(buffer, route->size, size, priority);
}

static void destroy(route *route)
{
    delete queue_of(route);
}

const transport boost_transport = {"Boost", create,  nullptr, send_message,
                                   receive, destroy, false,   false};
