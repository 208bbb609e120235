/*
 * Batches: forming one from the queue of requests, showing it to the engine, and answering its
 * requests when it ends.
 */
#pragma once

#include "serve/connection.h"

/* The request that a piece of a batch came from. */
struct tsm_piece_origin {
    struct tsm_connection *connection;
    uint64_t first_row; /* Where the piece starts within the request. */
};

struct tenshm_batch {
    struct tsm_connections *connections;
    unsigned lane; /* Its index in the server's batches. */
    bool running, declared;
    int64_t started;
    uint64_t rows;
    size_t count; /* The number of pieces. */
    char *joined; /* Where tenshm_batch_gather() joins the pieces. */
    uint64_t joined_size;
    struct tsm_signature outputs;
    struct tenshm_array inputs[TENSHM_MAX_CALL_ARRAYS], gathered[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_piece_origin origins[TENSHM_MAX_PIECES];
    struct tenshm_piece pieces[TENSHM_MAX_PIECES];
};

/*
 * Fill the batch with the oldest request in the queue and, unless `alone`, with as many requests of
 * the same signature as fit. A request of more than `max_rows` rows is split: its next `max_rows`
 * rows get a batch to themselves, and the rest goes to the back of the queue, so that it does not
 * delay other clients.
 */
void tsm_batch_form(struct tenshm_batch *batch, uint64_t max_rows, bool alone);

/*
 * Return the requests of a failed batch to the front of the queue, to be retried one at a time. The
 * batch must have several requests, which means that none of them was split.
 */
void tsm_batch_put_back(struct tenshm_batch *batch);

/*
 * Remove the oldest request, which has failed, from the queue. It is answered as soon as none of
 * its rows are running.
 */
void tsm_batch_drop_oldest(struct tsm_connections *connections);

/* Move a request that has partly run to the front of the queue. Returns false if there is none. */
bool tsm_batch_prefer_started(struct tsm_connections *connections);

/*
 * Answer each request of the batch that has no other rows queued or running. A negative `code`
 * fails all of the batch's requests.
 */
void tsm_batch_finish(struct tenshm_batch *batch, int code, uint64_t version);
