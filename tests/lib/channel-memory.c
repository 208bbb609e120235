/* A channel's memory and mappings follow what it holds, however long it runs and whoever dies. */
#include "tests/support/payload.h"

enum { HANDLES = 4, WAITING = 16, LARGEST = 200 << 10, WARM_UP = 20000, ROUNDS = 30 };

static struct tenshm_ring *rings[HANDLES];
static struct tenshm_queue *queues[HANDLES];
static struct tenshm_dict *dicts[HANDLES];
static char bytes[LARGEST];
static uint64_t seed = 1;
static struct gate gate;

static void open_rings(void)
{
    struct tenshm_ring_options options = {.lane_bytes = 32 * KIB, .patient = true};
    ASSERT_OK(tenshm_ring_create("it", &options, &rings[0]));
    for (int i = 1; i < HANDLES; i++)
        ASSERT_OK(tenshm_ring_open("it", 0, &rings[i]));
}

static void step_ring(size_t size)
{
    static unsigned waiting;
    struct tenshm_message message;
    waiting += tenshm_ring_put(rings[random_next(&seed) % HANDLES], bytes, size, 0, 0) == 0;
    for (; waiting > WAITING; waiting--)
        REQUIRE(tenshm_ring_get(rings[0], bytes, LARGEST, 0, &message) == 0);
    if (random_next(&seed) % 64 == 0) /* Or a few large ones could fill every lane. */
        while (tenshm_ring_get(rings[0], bytes, LARGEST, 0, &message) == 0)
            waiting = 0;
}

static void hold_room(void *size)
{
    REQUIRE(tenshm_ring_reserve(rings[0], (uintptr_t)size, 0, &(void *){0}) == 0);
    report_and_hang(&gate);
}

static void open_queues(void)
{
    struct tenshm_queue_options options = {.redeliver = true, .patient = true};
    ASSERT_OK(tenshm_queue_create("it", &options, &queues[0]));
    for (int i = 1; i < HANDLES; i++)
        ASSERT_OK(tenshm_queue_open("it", 0, &queues[i]));
}

static void step_queue(size_t size)
{
    struct tenshm_job job;
    struct tenshm_queue *queue = queues[random_next(&seed) % HANDLES];
    REQUIRE(tenshm_queue_put(queue, bytes, size, 0, 0, NULL) == 0);
    while (tenshm_queue_size(queue) > WAITING)
        REQUIRE(tenshm_queue_take(queue, 0, &job) == 0 && tenshm_queue_done(queue, &job) == 0);
}

static void hold_job(void *size)
{
    REQUIRE(tenshm_queue_put(queues[0], bytes, (uintptr_t)size, 0, 0, NULL) == 0);
    REQUIRE(tenshm_queue_take(queues[0], 0, &(struct tenshm_job){0}) == 0);
    report_and_hang(&gate);
}

static void open_dicts(void)
{
    ASSERT_OK(tenshm_dict_create("it", 0, &dicts[0]));
    for (int i = 1; i < HANDLES; i++)
        ASSERT_OK(tenshm_dict_open("it", 0, &dicts[i]));
}

static void step_dict(size_t size)
{
    uint64_t key = random_next(&seed) % WAITING;
    struct tenshm_dict *dict = dicts[random_next(&seed) % HANDLES];
    REQUIRE(tenshm_dict_set(dict, &key, sizeof(key), bytes, size, FOREVER) == 0);
}

static void write_for_ever(void *size)
{
    uint64_t key = 0;
    for (gate_open(&gate);;)
        REQUIRE(tenshm_dict_set(dicts[0], &key, sizeof(key), bytes, (uintptr_t)size, FOREVER) == 0);
}

static const struct kind {
    void (*open)(void);
    void (*step)(size_t size);
    void (*victim)(void *size);
    uint64_t most_bytes; /* Once it carries only small things. */
} kinds[] = {{open_rings, step_ring, hold_room, 1280 * KIB},
             {open_queues, step_queue, hold_job, 640 * KIB},
             {open_dicts, step_dict, write_for_ever, 640 * KIB}};

static void work(const struct kind *kind, unsigned steps)
{
    for (unsigned i = 0; i < steps; i++)
        kind->step(payload_size(random_next(&seed), LARGEST));
}

static uint64_t bytes_after_small_steps(const struct kind *kind)
{
    for (int i = 0; i < 300; i++)
        kind->step(8);
    return namespace_bytes();
}

static unsigned count_mappings(void)
{
    char line[4096];
    unsigned count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    REQUIRE(maps);
    while (fgets(line, sizeof(line), maps))
        count += strstr(line, "/dev/shm/") != NULL;
    fclose(maps);
    return count;
}

START_TEST(time_and_kills_add_no_memory_and_no_mappings)
{
    const struct kind *kind = &kinds[_i];
    gate = gate_new();
    kind->open();
    work(kind, WARM_UP);
    unsigned mappings = count_mappings();
    for (int round = 0; round < ROUNDS; round++) {
        pid_t victim = child_start(kind->victim, (void *)(random_next(&seed) % LARGEST));
        gate_wait(&gate);
        child_kill(victim);
        work(kind, WARM_UP);
    }
    ck_assert_uint_le(count_mappings(), mappings);
    ASSERT_EVENTUALLY(bytes_after_small_steps(kind) < kind->most_bytes);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("channel-memory");
    tcase_add_loop_test(tests, time_and_kills_add_no_memory_and_no_mappings, 0, TSM_COUNT(kinds));
    return run_case(tests);
}
