/* The table of a dense engine's module. On a GPU, every call is made inside its context. */
#pragma once

#include "engines/dense/model.h"

struct tsm_backend_setup {
    unsigned depth;
    uint64_t max_rows;
    uint32_t widest;
    uint64_t parameter_count; /* Of the parameters that cannot be used where they are. */
    bool tf32;
};

struct tsm_backend {
    const char *version;

    /* Gives a state, which needs destroy() even on failure, and room for those parameters. */
    int (*create)(const struct tsm_backend_setup *setup, void **state, float **parameters);

    /* Run a batch that has been checked and declared, and has at least one row. */
    int (*start)(void *state, const struct tsm_model *model, const struct tenshm_batch *batch);

    /* As struct tenshm_engine has it. NULL where start() does all the work. */
    int (*poll)(void *state, unsigned lane);

    void (*destroy)(void *state);
};

/* tsm_module_load(), with a message that says which library to install. */
int tsm_dense_module_load(const char *name, bool on_gpu, const void **table);
