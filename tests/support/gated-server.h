/*
 * A server in a child whose batches the test can hold up, and which records what it computes. It
 * answers the I32 number n with n + `offset`, and fails a negative one.
 */
#pragma once

#include <stdatomic.h>

#include "support.h"

enum { GATED_LOG_SIZE = 4096 };

/* This lies in memory that the test shares with its children. */
struct gated {
    struct tenshm_server_options options;
    int offset;
    uint64_t max_rows;
    pid_t pid;

    atomic_bool is_held;      /* While this is set, a batch does not end. */
    atomic_bool is_computing; /* A batch has begun, and is held. */
    atomic_int computed;
    int log[GATED_LOG_SIZE]; /* The numbers, in the order in which they were computed. */
};

struct gated *gated_new(struct tenshm_server_options options, int offset);

/* Start the server under the name "gated". It stops at SIGTERM, and its child then exits. */
struct gated *gated_start(struct gated *gated);

struct tenshm_client *gated_connect(void);
struct tenshm_server_stats gated_stats(void);

/* Returns the call, which must be accepted. */
struct tenshm_call *submit_number(struct tenshm_client *client, int number);

/* Wait for the call, close it, and give its number or its error. */
int finish_call(struct tenshm_call *call);

/* Submit `number`, and wait until the server is held in the middle of it. */
struct tenshm_call *hold_with(struct gated *gated, struct tenshm_client *client, int number);
