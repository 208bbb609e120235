/* What the leader and the workers of the fork-versus-spawn benchmark share. */
#pragma once

#include "bench/harness/harness.h"
#include "tenshm.h"

/* How a worker gets its data, or its use of the GPU. */
enum data_access { INHERITED, COPIED, ATTACHED, OWN_CONTEXT, SERVED };

enum { MAX_WORKERS = 1000, MODEL_WIDTH = 1000 };

/* An array of bytes, or with `records` that many strings: their offsets, then their text. */
struct data_shape {
    uint64_t bytes, records;
};

/* Times are by cli_now(). Each worker writes its own, and then a byte to the `done` pipe. */
struct worker_progress {
    int pid;
    double ready, first_result, finished;
    uint64_t units, checksum; /* Bytes, strings or rows. */
};

/* This lies in a memfd that the leader and the workers map. */
struct shared_state {
    enum data_access access;
    struct data_shape shape;
    uint64_t units_to_read; /* 0 ends each worker after its first result. */
    int data_file;          /* For COPIED. */
    int done, go, leave;    /* Pipes. A worker takes one byte from `go`, and later from `leave`. */
    struct worker_progress workers[MAX_WORKERS];
};

#define WORKER_OPTION "--worker"
#define DATA_NAME "data"
#define MODEL_NAME "model"

/* Do a worker's whole job. `inherited` is the data if the access is INHERITED. */
_Noreturn void starting_worker_main(struct shared_state *shared, unsigned rank,
                                    const struct tenshm_array *inherited);

/* The array that lies in `block`, which has data_block_size() bytes. */
struct tenshm_array data_view(struct data_shape shape, void *block);
uint64_t data_block_size(struct data_shape shape);

/* Read the first `units` bytes or strings. */
uint64_t data_checksum(const struct tenshm_array *data, uint64_t units);

/* Serve the weights MODEL_NAME on the GPU from a thread, until the process exits. */
int model_serve(const char *server_name, const char **actual_name);

/* Send one row through the model, and give the bits of its first output. */
int model_call(struct tenshm_client *client, uint64_t *first_output);

/* ---- The leader ---- */

struct start_method {
    const char *name;
    enum tenshm_start start;
    enum data_access access;
    bool huge_pages;
};

struct trial {
    const char *scenario;
    const struct start_method *method;
    unsigned workers;
    struct data_shape shape;
    struct tenshm_array data; /* As the leader holds it. */
    int data_file;
};

/* Start the workers, several times if that is quick, and report the figures. */
void trial_run(const struct trial *trial);
