/* A server's handle. server.c creates and closes a server, and loop.c runs it. */
#pragma once

#include <pthread.h>

#include "core/error.h"
#include "serve/batch.h"

struct tenshm_server {
    struct tsm_segment segment;
    struct tsm_server_shared *shared;
    char name[sizeof(((struct tsm_name *)0)->text)];
    unsigned epoch; /* The fork epoch of the process that serves. */

    struct tenshm_engine engine;
    bool keep_version;
    uint64_t version; /* The version of the weights that the engine is using. */

    atomic_bool stopping;
    bool has_thread;
    pthread_t thread;
    int thread_code;
    char thread_message[TSM_ERROR_SIZE];

    unsigned running;      /* The number of batches that are running. */
    uint64_t slow_batches; /* How many batches in a row have been slow. */
    unsigned cores;
    struct tenshm_batch batches[TENSHM_MAX_DEPTH];
    struct tsm_connections connections;
};

/* Tell every client, at once, that no answer will come. */
void tsm_server_mark_closed(struct tenshm_server *server);
