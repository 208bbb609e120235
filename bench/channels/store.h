/* One interface to everything that maps keys to values between processes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "bench/harness/harness.h"

struct store_config {
    /* An unused path in /dev/shm. After the trial it is removed, and so is PATH-lock. */
    char path[64];
    size_t keys, size;
};

/* A process has one store open. Each set and each get is a transaction of its own. */
struct store {
    const char *name;
    void (*open)(const struct store_config *config); /* Creates it if need be. */
    void (*set)(const char *key, size_t key_size, const void *value, size_t size);
    void (*get)(const char *key, size_t key_size, void *buffer, size_t size);
};

extern const struct store dict_store, lmdb_store, tdb_store_with_mutexes;
