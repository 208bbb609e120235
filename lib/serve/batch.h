/* Forming a batch from the queue of requests. */
#pragma once

#include "serve/connection.h"

struct tsm_share {
    struct tsm_guest *guest;
    uint64_t first_row; /* Within the guest's request. */
};

struct tenshm_batch {
    struct tsm_guests *guests;
    unsigned lane;
    bool running, declared;
    int64_t started;
    uint64_t rows;
    size_t count;
    char *joined; /* For tenshm_batch_gather(). */
    uint64_t joined_size;
    struct tsm_signature outputs;
    struct tenshm_array inputs[TENSHM_MAX_CALL_ARRAYS], gathered[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_share shares[TENSHM_MAX_PIECES];
    struct tenshm_piece pieces[TENSHM_MAX_PIECES];
};

/*
 * Take the oldest request from the queue, and as many like it as fit. A request of over `max_rows`
 * gives that many, to a batch of its own, and goes to the back with the rest, so it holds nobody
 * up.
 */
void tsm_batch_form(struct tenshm_batch *batch, uint64_t max_rows, bool alone);

/* Put the batch's requests, which are several and so are whole, back at the front of the queue. */
void tsm_batch_put_back(struct tenshm_batch *batch);

/* Give up the rows that the oldest request, which has failed, has not started. */
void tsm_batch_drop_oldest(struct tsm_guests *guests);

/* Move a request that is part done to the front of the queue. False if there is none. */
bool tsm_batch_prefer_started(struct tsm_guests *guests);

/* Answer the requests that have nothing else to wait for. A negative `code` fails them. */
void tsm_batch_finish(struct tenshm_batch *batch, int code, uint64_t version);
