/* One interface to everything that carries messages between processes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#else
#include "bench/harness/harness.h"
#endif

/* A one-way path for messages, from some senders to their receivers. */
struct route {
    char name[48];  /* Unique on the machine. */
    size_t size;    /* Of every message. */
    unsigned depth; /* Messages that may be in flight: a power of two. */
    unsigned senders;
    unsigned sender; /* Which of them this process is. */
    void *state;     /* The transport's own data. */
};

/*
 * A way to carry messages. Sending and receiving wait as long as it takes. The transports that work
 * "in place" touch only the first 8 bytes of a message.
 */
struct transport {
    const char *name;
    /* Runs before the fork. Gives false if this transport is not available. */
    bool (*create)(struct route *route);
    void (*attach)(struct route *route, bool to_send); /* Optional. Runs in each worker. */
    void (*send)(struct route *route, const void *data);
    void (*receive)(struct route *route, void *buffer);
    void (*destroy)(struct route *route);
    bool has_one_sender;
    bool ignores_depth;
};

extern const struct transport ring_transport, ring_in_place_transport, queue_transport,
    redelivering_transport;
extern const struct transport pipe_transport, zmq_transport, boost_transport;
extern const struct transport ck_single_transport, ck_multi_transport;
extern const struct transport iceoryx_transport, iceoryx_in_place_transport;

#ifdef __cplusplus
}
#endif
