/* tenshm's dict. */
#include <string.h>

#include "store.h"
#include "tenshm.h"

static struct tenshm_dict *dict;

static void open_dict(const struct store_config *config)
{
    const char *name = strrchr(config->path, '/') + 1;
    if (tenshm_dict_open(name, 0, &dict) < 0)
        BENCH_OK(tenshm_dict_create(name, 0, &dict));
}

static void set(const char *key, size_t key_size, const void *value, size_t size)
{
    BENCH_OK(tenshm_dict_set(dict, key, key_size, value, size, TENSHM_FOREVER));
}

static void get(const char *key, size_t key_size, void *buffer, size_t size)
{
    struct tenshm_entry entry;
    BENCH_OK(tenshm_dict_get(dict, key, key_size, buffer, size, 0, &entry));
}

const struct store dict_store = {"tenshm", open_dict, set, get};
