/* LMDB in /dev/shm: a writable map, no syncing, and one read transaction that is renewed. */
#include <lmdb.h>
#include <string.h>

#include "store.h"

static MDB_env *environment;
static MDB_txn *reading;
static MDB_dbi table;

static void open_lmdb(const struct store_config *config)
{
    unsigned flags =
        MDB_NOSUBDIR | MDB_WRITEMAP | MDB_NOSYNC | MDB_NOMETASYNC | MDB_NOTLS | MDB_NOMEMINIT;
    BENCH_REQUIRE(mdb_env_create(&environment) == 0);
    BENCH_REQUIRE(mdb_env_set_mapsize(environment, (size_t)16 << 30) == 0);
    BENCH_REQUIRE(mdb_env_open(environment, config->path, flags, 0600) == 0);
    BENCH_REQUIRE(mdb_txn_begin(environment, NULL, MDB_RDONLY, &reading) == 0);
    BENCH_REQUIRE(mdb_dbi_open(reading, NULL, 0, &table) == 0);
    mdb_txn_reset(reading);
}

static void set(const char *key, size_t key_size, const void *value, size_t size)
{
    MDB_txn *writing;
    MDB_val name = {key_size, (void *)key}, data = {size, (void *)value};
    BENCH_REQUIRE(mdb_txn_begin(environment, NULL, 0, &writing) == 0);
    BENCH_REQUIRE(mdb_put(writing, table, &name, &data, 0) == 0 && mdb_txn_commit(writing) == 0);
}

static void get(const char *key, size_t key_size, void *buffer, size_t size)
{
    MDB_val name = {key_size, (void *)key}, data;
    BENCH_REQUIRE(mdb_txn_renew(reading) == 0 && mdb_get(reading, table, &name, &data) == 0);
    memcpy(buffer, data.mv_data, size);
    mdb_txn_reset(reading);
}

const struct store lmdb_store = {"LMDB", open_lmdb, set, get};
