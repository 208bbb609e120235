/* tdb in /dev/shm: robust mutexes, a chain for each key, and reads that allocate nothing. */
#include <fcntl.h>
#include <string.h>
#include <sys/types.h>
#include <tdb.h>

#include "store.h"

static struct tdb_context *database;

static void open_tdb(const struct store_config *config)
{
    int flags = TDB_MUTEX_LOCKING | TDB_CLEAR_IF_FIRST | TDB_INCOMPATIBLE_HASH | TDB_NOSYNC;
    BENCH_REQUIRE(tdb_runtime_check_for_robust_mutexes());
    database =
        tdb_open(config->path, (int)(2 * config->keys + 1009), flags, O_RDWR | O_CREAT, 0600);
    BENCH_REQUIRE(database);
}

static void set(const char *key, size_t key_size, const void *value, size_t size)
{
    TDB_DATA name = {(unsigned char *)key, key_size}, data = {(unsigned char *)value, size};
    BENCH_REQUIRE(tdb_store(database, name, data, TDB_REPLACE) == 0);
}

static int copy_out(TDB_DATA name, TDB_DATA data, void *buffer)
{
    (void)name;
    memcpy(buffer, data.dptr, data.dsize);
    return 0;
}

static void get(const char *key, size_t key_size, void *buffer, size_t size)
{
    (void)size;
    TDB_DATA name = {(unsigned char *)key, key_size};
    BENCH_REQUIRE(tdb_parse_record(database, name, copy_out, buffer) == 0);
}

const struct store tdb_store_with_mutexes = {"tdb", open_tdb, set, get};
