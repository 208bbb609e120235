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

struct route {
    char name[48];  /* Unique on the machine. */
    size_t size;    /* Of every message. */
    unsigned depth; /* Messages that may be in flight: a power of two. */
    unsigned senders;
    unsigned sender; /* Which of them this process is. */
    void *state;     /* The carrier's. */
};

/* Sends and receives wait as long as it takes. In place, they touch only the first 8 bytes. */
struct carrier {
    const char *name;
    bool (*create)(struct route *route);               /* Before the fork. False if it cannot. */
    void (*attach)(struct route *route, bool to_send); /* Optional. After the fork. */
    void (*send)(struct route *route, const void *data);
    void (*receive)(struct route *route, void *buffer);
    void (*destroy)(struct route *route);
    bool has_one_sender;
    bool ignores_depth;
};

extern const struct carrier ring_carrier, ring_in_place_carrier, queue_carrier,
    redelivering_carrier;
extern const struct carrier pipe_carrier, zmq_carrier, boost_carrier;
extern const struct carrier ck_single_carrier, ck_multi_carrier;
extern const struct carrier iceoryx_carrier, iceoryx_in_place_carrier;

#ifdef __cplusplus
}
#endif
