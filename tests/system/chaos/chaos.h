/*
 * Two whole systems, or troupes, share a namespace and its keeper. Any actor may be stopped. In the
 * doomed troupe any may be killed too; in the steady one only some workers, so that the others live
 * long enough to show a leak. What is true is in the ledger, plain memory that all of them share.
 */
#pragma once

#include <stdatomic.h>

#include "tests/support/fixtures.h"

enum { INPUTS = 24, HIDDEN = 16, OUTPUTS = 4, DATA_ROWS = 512 };
enum { KEPT_VERSIONS = 1 << 14, MOST_JOBS = 1 << 28 };

/* Linear, ReLU, Linear. */
struct model {
    float first[HIDDEN][INPUTS], first_bias[HIDDEN];
    float second[OUTPUTS][HIDDEN], second_bias[OUTPUTS];
};

enum role { TRAINER, SERVER, PRODUCER, CONSUMER, READER, LOADER, OUTSIDER, WORKER, ROLES };
enum { WORKERS = 4, CAST = WORKER + WORKERS, STEADY = 0, DOOMED = 1, TROUPES = 2 };

struct troupe {
    struct model models[KEPT_VERSIONS]; /* By version. Written before that is published. */
    atomic_bool seen[MOST_JOBS];        /* By job id. */
    atomic_ullong checks[ROLES];        /* Rounds of work that each role has finished. */
};

struct actor {
    unsigned troupe;
    enum role role;
    bool immortal;
    uint64_t seed;
    atomic_int pid;
    atomic_bool ready;
    double resume_at; /* If it is stopped. */
};

struct ledger {
    int device;
    atomic_bool resting; /* Nobody starts new work. */
    float data[DATA_ROWS][INPUTS];
    struct actor actors[TROUPES * CAST];
    struct troupe troupes[TROUPES];
};
extern struct ledger *ledger;

/* ---- roles.c ---- */

struct name {
    char text[32];
};
struct name name_in(unsigned troupe, const char *object);

float random_float(uint64_t *seed);

/* Play a part until killed. Any wrong result ends the process with a message. */
_Noreturn void play(struct actor *actor);

/* ---- survey.c ---- */

/* Start measuring the immortals and /dev/shm, over a run of `seconds`. */
void survey_start(double seconds);

/* Stop, print the figures, and assert that they are flat. */
void survey_finish(void);
