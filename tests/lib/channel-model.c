/* Seeded random operations on each channel, beside a model too simple to be wrong. */
#include "tests/support/payload.h"

enum { SEEDS = 8, STEPS = 20000, LARGEST = 200 << 10 };

static uint64_t state;
static char buffer[LARGEST + 64];

static uint64_t below(uint64_t limit)
{
    return random_next(&state) % limit;
}

/* Whether puts should outnumber gets for now, so that a channel both fills and empties. */
static bool should_put(int step)
{
    return below(100) < (step / 1000 % 2 ? 25 : 75);
}

static bool is_whole(const void *data, size_t size, uint64_t tag)
{
    return size == payload_size(tag, LARGEST) && payload_is(data, size, tag);
}

/* ---- A ring is a counter of messages sent, and one of messages released, for each lane ------ */

enum { LANES = 3 };
static uint64_t sent[LANES], released[LANES];

static void ring_put(struct tenshm_ring *ring, unsigned lane)
{
    uint64_t tag = sent[lane] * LANES + lane;
    size_t size = payload_size(tag, LARGEST);
    bool in_place = below(2), abandoned = in_place && !below(8);
    void *room;
    int code = in_place ? tenshm_ring_reserve(ring, size + below(2) * below(3000), 0, &room)
                        : tenshm_ring_put(ring, payload(size, tag), size, tag, 0);
    REQUIRE(code == 0 || (code == -ETIMEDOUT && sent[lane] > released[lane]));
    if (code == 0 && in_place)
        payload_fill(room, size, tag);
    if (code == 0 && in_place && !abandoned)
        REQUIRE(tenshm_ring_commit(ring, size, tag) == 0);
    sent[lane] += code == 0 && !abandoned;
}

static void ring_get(struct tenshm_ring *ring)
{
    struct tenshm_message messages[4];
    size_t count = 1;
    bool in_place = below(2);
    int code = in_place ? tenshm_ring_peek_batch(ring, messages, 1 + below(4), 0, &count)
                        : tenshm_ring_get(ring, buffer, sizeof(buffer), 0, messages);
    REQUIRE(code == (memcmp(sent, released, sizeof(sent)) ? 0 : -ETIMEDOUT));
    if (code)
        return;
    unsigned lane = messages[0].tag % LANES;
    for (size_t i = 0; i < count; i++)
        REQUIRE(messages[i].tag == (released[lane] + i) * LANES + lane &&
                is_whole(messages[i].data, messages[i].size, messages[i].tag));
    count = in_place ? below(count + 1) : 1;
    REQUIRE(!in_place || tenshm_ring_release(ring, count) == 0);
    released[lane] += count;
}

START_TEST(a_ring_matches_its_model)
{
    state = (uint64_t)_i;
    struct tenshm_ring *producers[LANES], *consumer;
    ASSERT_OK(tenshm_ring_create("ring", &(struct tenshm_ring_options){.lane_bytes = 4096 << _i},
                                 &consumer));
    for (unsigned lane = 0; lane < LANES; lane++)
        ASSERT_OK(tenshm_ring_open("ring", 0, &producers[lane]));
    for (int step = 0; step < STEPS; step++) {
        unsigned lane = below(LANES);
        if (should_put(step))
            ring_put(producers[lane], lane);
        else
            ring_get(consumer);
        if (below(500))
            continue;
        tenshm_ring_close(consumer);
        struct tenshm_ring_stats stats;
        REQUIRE(tenshm_ring_open("ring", 0, &consumer) == 0 &&
                tenshm_ring_stats(consumer, &stats) == 0);
        REQUIRE(stats.sent == sent[0] + sent[1] + sent[2] &&
                stats.received == released[0] + released[1] + released[2]);
    }
}
END_TEST

/* ---- A queue is an array of jobs, each with its fate --------------------------------------- */

enum fate { WAITING, HELD, RETRY, FAILED, DONE };
enum { TAKERS = 3 };

static struct {
    enum fate fate;
    unsigned taker, attempts;
    struct tenshm_job job;
} jobs[STEPS + 1];
static uint64_t last_put, last_taken, fates[DONE + 1];
static struct tenshm_queue *takers[TAKERS];

static void set_fate(uint64_t id, enum fate fate)
{
    fates[jobs[id].fate]--;
    fates[jobs[id].fate = fate]++;
}

static void queue_put(struct tenshm_queue *queue, uint64_t max_jobs)
{
    uint64_t id = last_put + 1;
    size_t size = payload_size(id, LARGEST);
    int code = tenshm_queue_put(queue, payload(size, id), size, id, 0, &id);
    REQUIRE(code == (max_jobs && fates[WAITING] == max_jobs ? -ETIMEDOUT : 0) &&
            id == last_put + 1);
    last_put += !code;
    fates[WAITING] += !code;
}

static void queue_take(unsigned taker)
{
    struct tenshm_job job;
    int code = below(2) ? tenshm_queue_take(takers[taker], 0, &job)
                        : tenshm_queue_get(takers[taker], buffer, sizeof(buffer), 0, &job);
    REQUIRE(code == (fates[WAITING] + fates[RETRY] ? 0 : -ETIMEDOUT));
    if (code)
        return;
    REQUIRE(fates[RETRY] ? jobs[job.id].fate == RETRY : job.id == ++last_taken);
    REQUIRE(job.tag == job.id && is_whole(job.data, job.size, job.tag));
    REQUIRE(job.attempt == ++jobs[job.id].attempts);
    if (!below(3))
        tenshm_queue_release(takers[taker], &job);
    jobs[job.id].job = job;
    jobs[job.id].taker = taker;
    set_fate(job.id, HELD);
}

static void queue_finish(unsigned caller, uint64_t id)
{
    int code = tenshm_queue_done(takers[caller], &jobs[id].job);
    REQUIRE(code == (jobs[id].fate == DONE ? -EALREADY : 0));
    set_fate(id, DONE);
}

static void queue_replace(unsigned taker)
{
    tenshm_queue_close(takers[taker]);
    REQUIRE(tenshm_queue_open("queue", 0, &takers[taker]) == 0);
    for (uint64_t id = 1; id <= last_taken; id++)
        if (jobs[id].fate == HELD && jobs[id].taker == taker)
            set_fate(id, jobs[id].attempts == TENSHM_MAX_ATTEMPTS ? FAILED : RETRY);
}

static void queue_compare(struct tenshm_queue *queue)
{
    struct tenshm_queue_stats stats;
    REQUIRE(tenshm_queue_stats(queue, &stats) == 0 && tenshm_queue_size(queue) == fates[WAITING]);
    REQUIRE(stats.put == last_put && stats.waiting == fates[WAITING] + fates[RETRY]);
    REQUIRE(stats.unfinished == last_put - fates[DONE] && stats.failed == fates[FAILED]);
    int verdict = fates[FAILED] ? -ENOTRECOVERABLE : 0;
    REQUIRE(tenshm_queue_join(queue, 0) ==
            (stats.unfinished > stats.failed ? -ETIMEDOUT : verdict));
}

START_TEST(a_queue_matches_its_model)
{
    state = (uint64_t)_i;
    struct tenshm_queue *queue;
    struct tenshm_queue_options options = {.redeliver = true, .max_jobs = _i % 2 ? 10 * _i : 0};
    ASSERT_OK(tenshm_queue_create("queue", &options, &queue));
    for (unsigned taker = 0; taker < TAKERS; taker++)
        ASSERT_OK(tenshm_queue_open("queue", 0, &takers[taker]));
    for (int step = 0; step < STEPS; step++) {
        if (should_put(step))
            queue_put(queue, options.max_jobs);
        else
            queue_take(below(TAKERS));
        if (last_taken && below(2))
            queue_finish(below(TAKERS), last_taken - below(tsm_min(last_taken, 3)));
        if (!below(100))
            queue_replace(below(TAKERS));
        if (!below(20))
            queue_compare(queue);
    }
    while (fates[WAITING])
        queue_take(0);
    for (uint64_t id = 1; id <= last_put; id++)
        if (jobs[id].fate != FAILED)
            queue_finish(1, id);
    queue_compare(queue);
    for (struct tenshm_job job; tenshm_queue_take_failed(takers[2], &job) == 0;) {
        REQUIRE(jobs[job.id].fate == FAILED && is_whole(job.data, job.size, job.id));
        queue_finish(2, job.id);
    }
    ASSERT_OK(tenshm_queue_join(queue, 0));
}
END_TEST

/* ---- A dict is a list of pairs ------------------------------------------------------------- */

enum { MOST_KEYS = 1024 };
static struct pair {
    uint64_t key, tag;
} pairs[MOST_KEYS];
static size_t pair_count;
static struct tenshm_dict *dict;

static size_t position_of(uint64_t key)
{
    size_t at = 0;
    while (at < pair_count && pairs[at].key != key)
        at++;
    return at;
}

static bool is_pair(size_t at, const struct tenshm_entry *entry)
{
    return entry->tag == pairs[at].tag && is_whole(buffer, entry->size, entry->tag) &&
           (!entry->key.data || memcmp(entry->key.data, &pairs[at].key, 8) == 0);
}

static void dict_write(uint64_t key, uint64_t tag)
{
    size_t at = position_of(key), size = payload_size(tag, LARGEST);
    struct tenshm_entry entry = {.version = TENSHM_ABSENT};
    int code = tenshm_dict_get(dict, &key, 8, buffer, sizeof(buffer), 0, &entry);
    REQUIRE(at < pair_count ? code == 0 && is_pair(at, &entry) : code == -ENOENT);
    uint64_t choices[] = {TENSHM_ANY_VERSION, TENSHM_ABSENT, entry.version, entry.version + 1};
    uint64_t expected = choices[below(4)];
    struct tenshm_bytes value = {payload(size, tag), size};
    code =
        tenshm_dict_swap(dict, &(struct tenshm_item){{&key, 8}, {0}, &value, 1, tag}, expected, 0);
    REQUIRE(code == (expected == TENSHM_ANY_VERSION || expected == entry.version ? 0 : -EAGAIN));
    if (code == 0)
        pairs[at] = (struct pair){key, tag};
    pair_count += code == 0 && at == pair_count;
}

static void dict_remove(uint64_t key)
{
    bool last = !below(4);
    key = pair_count && !below(4) ? pairs[0].key : key;
    size_t at = last && pair_count ? pair_count - 1 : position_of(key);
    struct tenshm_entry entry;
    int code = last ? tenshm_dict_pop_last(dict, buffer, sizeof(buffer), 0, &entry)
                    : tenshm_dict_pop(dict, &key, 8, buffer, sizeof(buffer), 0, &entry);
    REQUIRE(at < pair_count ? code == 0 && is_pair(at, &entry) : code == -ENOENT);
    if (code == 0)
        memmove(&pairs[at], &pairs[at + 1], (--pair_count - at) * sizeof(*pairs));
}

static void dict_compare(void)
{
    struct tenshm_cursor cursor = {0};
    struct tenshm_entry entry;
    for (size_t at = 0; at < pair_count; at++)
        REQUIRE(tenshm_dict_next(dict, &cursor, buffer, sizeof(buffer), &entry) == 0 &&
                is_pair(at, &entry));
    REQUIRE(tenshm_dict_next(dict, &cursor, buffer, sizeof(buffer), &entry) == -ENOENT);
}

START_TEST(a_dict_matches_its_model)
{
    state = (uint64_t)_i;
    ASSERT_OK(tenshm_dict_create("dict", 0, &dict));
    for (int step = 0; step < STEPS; step++) {
        uint64_t key = below(MOST_KEYS >> _i), length;
        if (should_put(step))
            dict_write(key, (uint64_t)step);
        else
            dict_remove(key);
        if (!below(5000) && tenshm_dict_clear(dict, 0) == 0)
            pair_count = 0;
        REQUIRE(tenshm_dict_length(dict, &length) == 0 && length == pair_count);
        if (!below(200))
            dict_compare();
    }
}
END_TEST

int main(void)
{
    TCase *tests = test_case("channel-model");
    tcase_add_loop_test(tests, a_ring_matches_its_model, 0, SEEDS);
    tcase_add_loop_test(tests, a_queue_matches_its_model, 0, SEEDS);
    tcase_add_loop_test(tests, a_dict_matches_its_model, 0, SEEDS);
    return run_case(tests);
}
