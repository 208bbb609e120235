/* The dict beside its peers. */
#include <stdio.h>
#include <string.h>

#include "core/util.h"
#include "plan.h"
#include "store.h"
#include "timed-workers.h"

enum { KEY_SIZE = 12 };

static const struct store *const stores[] = {
    &dict_store,
#ifdef HAVE_LMDB
    &lmdb_store,
#endif
#ifdef HAVE_TDB
    &tdb_store_with_mutexes,
#endif
};

struct dict_scenario {
    unsigned readers, writers;
    size_t keys, size;
};

struct dict_trial {
    struct dict_scenario scenario;
    const struct store *store;
    struct store_config config;
    char (*keys)[KEY_SIZE];
};

/* The first worker makes and fills the store, and the others open it after that. */
static void work(struct timed_worker *worker, void *context)
{
    const struct dict_trial *trial = context;
    const struct store *store = trial->store;
    size_t keys = trial->scenario.keys, size = trial->scenario.size;
    char *value = calloc(1, size);
    BENCH_REQUIRE(value);
    while (worker->index && !worker->group->by_index[0].ready)
        bench_sleep(0.001);
    store->open(&trial->config);
    for (size_t i = 0; !worker->index && i < keys; i++)
        store->set(trial->keys[i], KEY_SIZE, value, size);
    timed_worker_wait_for_start(worker);
    bool reads = worker->index < trial->scenario.readers;
    for (uint64_t count = 1, random = worker->index;; count++) {
        random = random * 6364136223846793005 + 1442695040888963407;
        const char *key = trial->keys[(random >> 32) * keys >> 32];
        if (reads)
            store->get(key, KEY_SIZE, value, size);
        else
            store->set(key, KEY_SIZE, value, size);
        timed_worker_set_count(worker, count);
    }
}

static void run_trial(const struct bench_plan *plan, struct dict_trial *trial, double rates[2])
{
    static unsigned made;
    char *path = trial->config.path, lock[80];
    snprintf(path, sizeof(trial->config.path), "/dev/shm/tenshm-bench-%d-%u", getpid(), made++);
    struct timed_workers *workers = timed_workers_new();
    for (unsigned i = 0; i < trial->scenario.readers + trial->scenario.writers; i++)
        timed_workers_add(workers, work, trial);
    /* With several workers the run is longer, so that each gets its share of the cores. */
    timed_workers_measure(workers, 0.02, plan->seconds * (workers->count > 1 ? 4 : 1),
                          trial->scenario.readers, rates);
    timed_workers_kill(workers);
    timed_workers_free(workers);
    snprintf(lock, sizeof(lock), "%s-lock", path);
    unlink(path);
    unlink(lock);
}

static void run(const struct bench_plan *plan, struct dict_scenario scenario)
{
    char name[96], text[32];
    snprintf(name, sizeof(name), "%u get, %u set, %zu keys, %zu B", scenario.readers,
             scenario.writers, scenario.keys, scenario.size);
    if (!plan_has_scenario(plan, name))
        return;
    struct dict_trial trial = {scenario, .config = {.keys = scenario.keys, .size = scenario.size}};
    BENCH_REQUIRE(trial.keys = calloc(scenario.keys, KEY_SIZE));
    for (size_t i = 0; i < scenario.keys; i++) {
        snprintf(text, sizeof(text), "key-%08zu", i);
        memcpy(trial.keys[i], text, KEY_SIZE);
    }
    double results[TSM_COUNT(stores)][2][PLAN_MOST_ROUNDS];
    for (unsigned round = 0; round < plan->rounds; round++)
        for (size_t s = 0; s < TSM_COUNT(stores); s++) {
            double rates[2] = {0};
            trial.store = stores[s];
            if (plan_has_subject(plan, stores[s]->name))
                run_trial(plan, &trial, rates);
            results[s][0][round] = rates[0];
            results[s][1][round] = rates[1];
        }
    for (size_t s = 0; s < TSM_COUNT(stores); s++)
        for (int side = 0; side < 2 && plan_has_subject(plan, stores[s]->name); side++)
            if (side ? scenario.writers : scenario.readers)
                plan_report(plan, name, stores[s]->name, side ? "set" : "get", "calls/s",
                            results[s][side], s ? results[0][side] : NULL);
    free(trial.keys);
}

int main(int argc, char **argv)
{
    struct bench_plan plan = plan_parse("dict",
                                        "Time the dict beside its peers.\v"
                                        "Example:\n  bench/channels/dict --only '^8 get'",
                                        argc, argv);
    static const size_t shapes[][2] = {
        {16, 8}, {1000, 64}, {300000, 64}, {1000, 4096}, {16, 1 << 20}};
    for (size_t i = 0; i < TSM_COUNT(shapes); i++) {
        run(&plan, (struct dict_scenario){0, 1, shapes[i][0], shapes[i][1]});
        run(&plan, (struct dict_scenario){1, 0, shapes[i][0], shapes[i][1]});
    }
    run(&plan, (struct dict_scenario){8, 1, 4, 64});
    run(&plan, (struct dict_scenario){8, 1, 16, 64});
    run(&plan, (struct dict_scenario){0, 8, 1000, 64});
    return 0;
}
