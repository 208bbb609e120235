/*
 * Kill and stop the users of a busy channel at random moments, and then check that nothing was
 * lost.
 *
 *     tests/lib/channel-kill [--faults N] [--seed N]    N faults for each channel; 300 by default
 */
#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>

#include "channel/common/channel.h" /* Only for the heap's layout, in which leaks are counted. */
#include "tests/support/payload.h"

enum { SLOTS = 6, WRITERS = 3, KEYS = 40, LARGEST = 150 << 10 };

static uint64_t faults = 300, seed = 1;
static char buffer[LARGEST + 64];

/* A life is one process, from its start to its kill. Its slot decides its role. */
static struct life {
    unsigned slot;
    _Atomic uint64_t acknowledged; /* Puts that returned. */
    _Atomic uint64_t seen, released;
} * lives, *me;
static uint64_t life_count;

static struct totals {
    _Atomic uint64_t progress;
    struct {
        _Atomic uint64_t tags[KEYS]; /* Of the writer's own keys; 0 for one that is absent. */
        _Atomic uint64_t key, tag;   /* The change that it was making. */
    } writers[WRITERS];
} * totals;

struct trial {
    void (*work)(void);
    bool (*may_stall)(unsigned slot); /* Whether all progress may wait for that slot. */
    void (*after_kill)(unsigned slot);
};

static void live(void *trial)
{
    ((const struct trial *)trial)->work();
}

static pid_t start_life(const struct trial *trial, unsigned slot)
{
    me = &lives[life_count++];
    me->slot = slot;
    return child_start(live, (void *)trial);
}

static void await_progress(void)
{
    uint64_t before = totals->progress;
    for (time_t start = time(NULL); totals->progress < before + 50; usleep(20))
        REQUIRE(time(NULL) - start < 20 && "the others go on");
}

/* A worker that has ended by itself has failed a check, and said which. */
static void stop_and_kill(pid_t child)
{
    child_stop(child);
    child_kill(child);
}

static void run(const struct trial *trial)
{
    lives = shared_memory((faults + SLOTS + 1) * sizeof(*lives));
    totals = shared_memory(sizeof(*totals));
    pid_t children[SLOTS];
    for (unsigned slot = 0; slot < SLOTS; slot++)
        children[slot] = start_life(trial, slot);
    uint64_t state = seed;
    for (uint64_t fault = 0; fault < faults; fault++) {
        usleep(random_next(&state) % 1000);
        unsigned slot = random_next(&state) % SLOTS;
        if (random_next(&state) % 3 == 0) {
            child_stop(children[slot]);
            if (!trial->may_stall || !trial->may_stall(slot))
                await_progress();
            child_resume(children[slot]);
            continue;
        }
        stop_and_kill(children[slot]);
        if (trial->after_kill)
            trial->after_kill(slot);
        children[slot] = start_life(trial, slot);
    }
    await_progress();
    for (unsigned slot = 0; slot < SLOTS; slot++) {
        stop_and_kill(children[slot]);
        if (trial->after_kill)
            trial->after_kill(slot);
    }
    printf("%" PRIu64 " faults, %" PRIu64 " of them kills, over %" PRIu64 " operations\n", faults,
           life_count - SLOTS, totals->progress);
}

static uint64_t busy_blocks_of(int fd, const struct tsm_shared_slab_array *blocks,
                               unsigned size_class)
{
    uint64_t busy = 0, stride = tsm_class_stride(size_class), left = blocks->count, state;
    uint64_t skip = size_class < TSM_SMALL_CLASSES ? 0 : sizeof(struct tsm_large_prefix);
    for (unsigned slab = 0; left; slab++)
        for (uint64_t i = 0; blocks->slabs[slab] && i < 1U << slab && left; i++, left--) {
            REQUIRE(pread(fd, &state, 8, (off_t)(blocks->slabs[slab] + i * stride + skip)) == 8);
            busy += tsm_phase(state) != TSM_BLOCK_FREE;
        }
    return busy;
}

static uint64_t busy_blocks(const char *name)
{
    struct tenshm_object object;
    static struct tsm_shared_channel shared;
    REQUIRE(tenshm_inspect(name, &object) == 0);
    TSM_AUTO_CLOSE int fd = open(object.path, O_RDONLY);
    REQUIRE(pread(fd, &shared, sizeof(shared), 0) == sizeof(shared));
    uint64_t busy = 0;
    for (unsigned size_class = 0; size_class < TSM_CLASSES; size_class++)
        busy += busy_blocks_of(fd, &shared.heap.classes[size_class].blocks, size_class);
    return busy;
}

/* A tag holds the life's index in its high bits, and a count in its low bits. */
static uint64_t my_tag(uint64_t count)
{
    return (uint64_t)(me - lives) << 32 | count;
}

static bool is_whole(const void *data, size_t size, uint64_t tag)
{
    return size == payload_size(tag, LARGEST) && payload_is(data, size, tag);
}

/* A put that was under way at the kill may have gone through, or not. */
static void check_nothing_is_lost(void)
{
    for (struct life *life = lives; life < lives + life_count; life++)
        REQUIRE(life->seen == life->acknowledged || life->seen == life->acknowledged + 1);
}

/* ---- Ring: slot 0 consumes ----------------------------------------------------------------- */

static struct tenshm_ring *ring;

/* Only a consumer's first message of a lane may be one that was seen before, but not released. */
static void consume(double timeout)
{
    struct tenshm_message message;
    int code;
    bool was_seen_first[1024] = {false};
    while ((code = tenshm_ring_peek(ring, timeout, &message)) == 0) {
        struct life *sender = &lives[message.tag >> 32];
        uint64_t count = (uint32_t)message.tag;
        REQUIRE(is_whole(message.data, message.size, message.tag) && message.lane < 1024);
        REQUIRE(count == sender->seen || (count + 1 == sender->seen && count >= sender->released &&
                                          !was_seen_first[message.lane]));
        was_seen_first[message.lane] = true;
        sender->seen = count + 1;
        REQUIRE(tenshm_ring_release(ring, 1) == 0);
        sender->released = count + 1;
        totals->progress++;
    }
    REQUIRE(code == -ETIMEDOUT);
}

static void use_ring(void)
{
    if (me->slot == 0)
        consume(FOREVER);
    for (;; me->acknowledged++) {
        uint64_t tag = my_tag(me->acknowledged);
        size_t size = payload_size(tag, LARGEST);
        void *room;
        REQUIRE(tenshm_ring_reserve(ring, size, FOREVER, &room) == 0);
        payload_fill(room, size, tag);
        REQUIRE(tenshm_ring_commit(ring, size, tag) == 0);
    }
}

static bool is_consumer(unsigned slot)
{
    return slot == 0;
}

START_TEST(a_ring_survives)
{
    struct tenshm_ring_options options = {.lane_bytes = 16 << 10, .patient = true};
    ASSERT_OK(tenshm_ring_create("ring", &options, &ring));
    run(&(struct trial){use_ring, is_consumer});
    consume(0.6);
    check_nothing_is_lost();
    ck_assert_uint_eq(busy_blocks("ring"), 0);
}
END_TEST

/* ---- Queue: even slots put ----------------------------------------------------------------- */

static struct tenshm_queue *queue;
/* Indexed by job id. Each word holds the job's tag plus 1, and below that its latest attempt. */
static _Atomic uint64_t *ledger;

static void enter_job(const struct tenshm_job *job, bool failed)
{
    REQUIRE(is_whole(job->data, job->size, job->tag));
    uint64_t before = atomic_exchange(&ledger[job->id], (job->tag + 1) << 2 | job->attempt);
    REQUIRE(!before || (before >> 2 == job->tag + 1 && (failed || (before & 3) < job->attempt)));
    REQUIRE(tenshm_queue_done(queue, job) == 0);
    totals->progress++;
}

static void take_jobs(double timeout)
{
    struct tenshm_job job;
    int code;
    while (!(code = me->slot == 1 ? tenshm_queue_get(queue, buffer, sizeof(buffer), timeout, &job)
                                  : tenshm_queue_take(queue, timeout, &job)))
        enter_job(&job, false);
    REQUIRE(code == -ETIMEDOUT);
}

static void use_queue(void)
{
    if (me->slot % 2)
        take_jobs(FOREVER);
    for (;; me->acknowledged++) {
        uint64_t tag = my_tag(me->acknowledged);
        size_t size = payload_size(tag, LARGEST);
        REQUIRE(tenshm_queue_put(queue, payload(size, tag), size, tag, FOREVER, NULL) == 0);
    }
}

/* Each producer's jobs must be there once each, in order. Gives how many were never seen. */
static uint64_t read_ledger(uint64_t jobs)
{
    uint64_t unseen = 0;
    for (uint64_t id = 1; id <= jobs; id++) {
        uint64_t tag = (ledger[id] >> 2) - 1;
        if (!ledger[id]) {
            unseen++;
            continue;
        }
        struct life *sender = &lives[tag >> 32];
        REQUIRE((uint32_t)tag >= sender->seen && (uint32_t)tag <= sender->seen + unseen);
        sender->seen = (uint32_t)tag + 1;
    }
    return unseen;
}

START_TEST(a_queue_survives)
{
    bool redeliver = _i;
    struct tenshm_queue_options options = {
        .max_jobs = 100, .redeliver = redeliver, .patient = true};
    ASSERT_OK(tenshm_queue_create("queue", &options, &queue));
    ledger = shared_memory((faults + 10000) * 50000 * sizeof(*ledger));
    run(&(struct trial){use_queue});
    take_jobs(0.6);
    take_jobs(0);
    for (struct tenshm_job job; tenshm_queue_take_failed(queue, &job) == 0;)
        enter_job(&job, true);

    struct tenshm_queue_stats stats;
    ASSERT_OK(tenshm_queue_stats(queue, &stats));
    uint64_t unseen = read_ledger(stats.put);
    /* Without redelivery, a killed taker takes at most one job with it, and join says so. */
    ck_assert(unseen <= stats.unfinished && stats.unfinished <= (redeliver ? 0 : life_count));
    ck_assert_int_eq(tenshm_queue_join(queue, 0), stats.unfinished ? -ENOTRECOVERABLE : 0);
    if (redeliver)
        check_nothing_is_lost();
    ck_assert_uint_eq(busy_blocks("queue"), 1); /* The one that starts the list. */
}
END_TEST

/* ---- Dict: the first slots write ----------------------------------------------------------- */

static struct tenshm_dict *dict;

/* The tag of a key's value, or 0. */
static uint64_t look_up(uint64_t key)
{
    struct tenshm_entry entry;
    int code = tenshm_dict_get(dict, &key, sizeof(key), buffer, sizeof(buffer), 0, &entry);
    REQUIRE(code == -ENOENT || (code == 0 && is_whole(buffer, entry.size, entry.tag)));
    return code ? 0 : entry.tag;
}

static void change(uint64_t key, uint64_t tag)
{
    size_t size = payload_size(tag, LARGEST);
    struct tenshm_item item = {.key = {&key, sizeof(key)}, .count = 1, .tag = tag};
    item.pieces = &(struct tenshm_bytes){payload(size, tag), size};
    int code = tag ? tenshm_dict_swap(dict, &item, TENSHM_ANY_VERSION, FOREVER)
                   : tenshm_dict_delete(dict, &key, sizeof(key), TENSHM_ANY_VERSION, FOREVER);
    REQUIRE(code == 0 || (!tag && code == -ENOENT));
}

static void write_keys(void)
{
    __auto_type mine = &totals->writers[me->slot];
    for (uint64_t state = my_tag(0);; me->acknowledged++) {
        uint64_t key = random_next(&state) % KEYS;
        REQUIRE(look_up(key * WRITERS + me->slot) == mine->tags[key]);
        mine->key = key;
        mine->tag = random_next(&state) % 3 ? my_tag(me->acknowledged + 1) : 0;
        change(key * WRITERS + me->slot, mine->tag);
        mine->tags[key] = mine->tag;
        REQUIRE(tenshm_dict_add(dict, &(struct tenshm_item){.key = {"n", 1}}, 1, FOREVER, NULL) ==
                0);
    }
}

static void use_dict(void)
{
    if (me->slot < WRITERS)
        write_keys();
    for (;; usleep(1)) {
        struct tenshm_entry entry;
        struct tenshm_cursor cursor = {0};
        int code, counters = 0;
        while (!(code = tenshm_dict_next(dict, &cursor, buffer, sizeof(buffer), &entry))) {
            REQUIRE(entry.key.size == 1 ? !counters++ : is_whole(buffer, entry.size, entry.tag));
            totals->progress++;
        }
        REQUIRE(code == -ENOENT && counters == 1);
    }
}

static void settle_change(unsigned slot)
{
    if (slot >= WRITERS)
        return;
    __auto_type writer = &totals->writers[slot];
    uint64_t tag = look_up(writer->key * WRITERS + slot);
    REQUIRE(tag == writer->tags[writer->key] || tag == writer->tag);
    writer->tags[writer->key] = tag;
}

START_TEST(a_dict_survives)
{
    struct tenshm_item counter = {.key = {"n", 1}};
    ASSERT_OK(tenshm_dict_create("dict", 0, &dict));
    ASSERT_OK(tenshm_dict_add(dict, &counter, 0, 0, NULL));
    run(&(struct trial){use_dict, NULL, settle_change});

    uint64_t keys = 1, length, acknowledged = 0;
    for (unsigned key = 0; key < KEYS * WRITERS; key++) {
        REQUIRE(look_up(key) == totals->writers[key % WRITERS].tags[key / WRITERS]);
        keys += look_up(key) != 0;
    }
    ck_assert(tenshm_dict_length(dict, &length) == 0 && length == keys);
    for (uint64_t i = 0; i < life_count; i++)
        acknowledged += lives[i].acknowledged;
    int64_t sum;
    ASSERT_OK(tenshm_dict_add(dict, &counter, 0, 0, &sum));
    ck_assert(acknowledged && (uint64_t)sum - acknowledged <= life_count);
    ck_assert_uint_eq(busy_blocks("dict"), keys);
}
END_TEST

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"faults", required_argument, NULL, 'b'}, {"seed", required_argument, NULL, 's'}, {0}};
    for (int key; (key = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (key == '?')
            return 2;
        *(key == 'b' ? &faults : &seed) = strtoull(optarg, NULL, 10);
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    TCase *tests = test_case("channel-kill");
    tcase_set_timeout(tests, 120 + (double)faults / 10);
    tcase_add_test(tests, a_ring_survives);
    tcase_add_loop_test(tests, a_queue_survives, 0, 2);
    tcase_add_test(tests, a_dict_survives);
    return run_case(tests);
}
