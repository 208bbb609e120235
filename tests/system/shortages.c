/*
 * Running out of each resource. Each scenario is run with nothing to spare, then with a little
 * more, until it succeeds. So each of its requests for the resource fails in turn.
 */
#include <fcntl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>

#include "tests/support/payload.h"
#include "tests/support/scenarios.h"

enum { RAN_SHORT = 9, MOST_DESCRIPTORS = 256, MESSAGE_BYTES = 512 };

struct shortage {
    const char *remedy; /* The message must name it. */
    void (*impose)(uint64_t spare);
    void (*lift)(void); /* It may be NULL, if the shortage ends with the process. */
};

struct attempt {
    const struct shortage *shortage;
    const struct scenario *scenario;
    uint64_t spare;
    char *message; /* In shared memory, as the child may be unable to write to a file. */
};

static void set_limit(int resource, uint64_t value)
{
    REQUIRE(setrlimit(resource, &(struct rlimit){value, value}) == 0);
}

static unsigned open_descriptors(void)
{
    unsigned count = 0;
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

static void limit_descriptors(uint64_t spare)
{
    int limit = 0;
    while (fcntl(limit, F_GETFD) >= 0 || spare-- > 0)
        limit++;
    set_limit(RLIMIT_NOFILE, limit);
}

/* Fine steps at first, and then coarse enough to get past a thread's stack. */
static uint64_t spare_bytes(uint64_t step)
{
    return step * step * step * 4 * KIB;
}

static void limit_addresses(uint64_t spare)
{
    char pages[32] = "";
    TSM_AUTO_CLOSE int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    REQUIRE(fd >= 0 && read(fd, pages, sizeof(pages) - 1) > 0);
    set_limit(RLIMIT_AS, strtoull(pages, NULL, 10) * tsm_page_size() + spare_bytes(spare));
}

static void limit_file_size(uint64_t spare)
{
    set_limit(RLIMIT_FSIZE, spare_bytes(spare));
}

static void limit_processes(uint64_t spare)
{
    set_limit(RLIMIT_NPROC, spare * spare);
}

static void fill(const char *folder, uint64_t spare)
{
    char path[64];
    struct statvfs space;
    snprintf(path, sizeof(path), "%s/filler", folder);
    TSM_AUTO_CLOSE int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(fd >= 0 && fstatvfs(fd, &space) == 0);
    off_t size = (off_t)(space.f_bavail * space.f_frsize - spare_bytes(spare));
    REQUIRE(size <= 0 || fallocate(fd, 0, 0, size) == 0);
}

static void fill_shm(uint64_t spare)
{
    fill("/dev/shm", spare);
}

static void empty_shm(void)
{
    unlink("/dev/shm/filler");
}

static void run_with_shortage(void *argument)
{
    const struct attempt *attempt = argument;
    unsigned descriptors = open_descriptors();
    attempt->shortage->impose(attempt->spare);
    int code = attempt->scenario->run();
    bool explained = code == 0 || strstr(tenshm_error(), attempt->shortage->remedy);
    bool leaked = open_descriptors() != descriptors;
    snprintf(attempt->message, MESSAGE_BYTES, "%s",
             leaked ? "a descriptor leaked" : tenshm_error());
    _exit(!explained || leaked ? 1 : code < 0 ? RAN_SHORT : 0);
}

/* Returns whether the scenario failed for lack of the resource. */
static bool runs_short(struct attempt attempt)
{
    int status;
    pid_t child = child_start(run_with_shortage, &attempt);
    REQUIRE(waitpid(child, &status, 0) == child);
    if (attempt.shortage->lift)
        attempt.shortage->lift();
    ck_assert_msg(status == 0 || (WIFEXITED(status) && WEXITSTATUS(status) == RAN_SHORT),
                  "%s, with %d to spare, ended with 0x%x: %s", attempt.scenario->name,
                  (int)attempt.spare, (unsigned)status, attempt.message);
    background_check(attempt.scenario);
    return status != 0;
}

static void run_every_scenario(struct shortage shortage)
{
    unsigned failures = 0;
    char *message = shared_memory(MESSAGE_BYTES);
    background_start();
    for (const struct scenario *scenario = scenarios; scenario < scenarios + scenario_count;
         scenario++)
        for (uint64_t spare = 0; runs_short((struct attempt){&shortage, scenario, spare, message});
             spare++) {
            ck_assert_msg(spare < 100, "%s never has enough", scenario->name);
            failures++;
        }
    ck_assert_uint_gt(failures, 0);
    background_stop();
}

START_TEST(descriptors_run_out)
{
    run_every_scenario((struct shortage){"ulimit -n", limit_descriptors});
}
END_TEST

START_TEST(address_space_runs_out)
{
    run_every_scenario((struct shortage){"ulimit -v", limit_addresses});
}
END_TEST

START_TEST(the_limit_on_file_sizes_is_met)
{
    run_every_scenario((struct shortage){"ulimit -f", limit_file_size});
}
END_TEST

START_TEST(processes_run_out)
{
    ck_assert(enter_pod(64));
    run_every_scenario((struct shortage){"ulimit -u", limit_processes});
}
END_TEST

START_TEST(shm_runs_out)
{
    ck_assert(enter_pod(24));
    run_every_scenario((struct shortage){"--shm-size", fill_shm, empty_shm});
}
END_TEST

START_TEST(a_ring_loses_nothing_when_shm_fills_up)
{
    ck_assert(enter_pod(8));
    struct tenshm_ring *ring;
    struct tenshm_message message;
    ASSERT_OK(tenshm_ring_create(NULL, NULL, &ring));
    ASSERT_OK(tenshm_ring_put(ring, payload(1000, 0), 1000, 0, 0));
    fill_shm(0);
    uint64_t sent = 1, received = 0;
    for (int lap = 0; lap < 20; lap++) {
        int code;
        while ((code = tenshm_ring_put(ring, payload(1000, sent), 1000, sent, 0)) == 0)
            sent++;
        ck_assert_msg(code == -ETIMEDOUT || code == -ENOSPC, "%s", tenshm_error());
        for (char got[1000]; tenshm_ring_get(ring, got, sizeof(got), 0, &message) == 0; received++)
            REQUIRE(message.tag == received && payload_is(got, sizeof(got), received));
        ck_assert_uint_eq(received, sent);
    }
    ck_assert_uint_gt(sent, 100);
}
END_TEST

enum { LARGEST_VALUE = 200 << 10 };

static void write_until_full(void *unused)
{
    (void)unused;
    struct tenshm_dict *dict;
    REQUIRE(tenshm_dict_open("dict", 0, &dict) == 0);
    uint64_t first = (uint64_t)getpid() << 32, key = first;
    int code;
    for (size_t size;; key++) {
        size = payload_size(key, LARGEST_VALUE);
        if ((code = tenshm_dict_set(dict, &key, sizeof(key), payload(size, key), size, 60)) < 0)
            break;
    }
    REQUIRE(code == -ENOSPC);
    static char value[LARGEST_VALUE];
    struct tenshm_entry entry;
    REQUIRE(tenshm_dict_get(dict, &key, sizeof(key), value, sizeof(value), 0, &entry) == -ENOENT);
    while (key-- > first) {
        REQUIRE(tenshm_dict_get(dict, &key, sizeof(key), value, sizeof(value), 0, &entry) == 0);
        REQUIRE(entry.size == payload_size(key, LARGEST_VALUE) &&
                payload_is(value, entry.size, key));
    }
}

START_TEST(twenty_writers_fill_shm_and_lose_nothing)
{
    ck_assert(enter_pod(64));
    ASSERT_OK(tenshm_dict_create("dict", 0, &(struct tenshm_dict *){0}));
    run_children(20, write_until_full, NULL);
}
END_TEST

START_TEST(a_full_disk_fails_a_save_and_keeps_the_old_file)
{
    ck_assert(enter_pod(64));
    ck_assert(mkdir("/dev/shm/disk", 0700) == 0);
    ck_assert(mount("tmpfs", "/dev/shm/disk", "tmpfs", 0, "size=1m") == 0);
    const char *path = _i ? "/dev/shm/disk/a.safetensors.lz4" : "/dev/shm/disk/a.safetensors";
    ASSERT_OK(tenshm_dataset_save(create_number(NULL, 7, 0), path, NULL));
    struct tenshm_array large = vector_of("x", TENSHM_U8, 8 << 20, payload(8 << 20, 1));
    struct tenshm_dataset *dataset;
    ASSERT_OK(tenshm_dataset_create(NULL, &large, 1, NULL, &dataset));
    ASSERT_FAILS(tenshm_dataset_save(dataset, path, NULL), ENOSPC, "free some space");
    ASSERT_OK(tenshm_dataset_load(NULL, &(struct tenshm_source){path}, 1, NULL, 0, &dataset));
    ck_assert_int_eq(number_in(dataset), 7);
    struct statvfs disk;
    ck_assert(unlink(path) == 0 && statvfs("/dev/shm/disk", &disk) == 0);
    ck_assert_uint_eq(disk.f_bfree, disk.f_blocks);
}
END_TEST

int main(void)
{
    TCase *tests = test_case("shortages");
    tcase_add_test(tests, descriptors_run_out);
    tcase_add_test(tests, the_limit_on_file_sizes_is_met);
    if (!SANITIZED)
        tcase_add_test(tests, address_space_runs_out);
    if (can_enter_pod()) {
        tcase_add_test(tests, processes_run_out);
        tcase_add_test(tests, shm_runs_out);
        tcase_add_test(tests, a_ring_loses_nothing_when_shm_fills_up);
        tcase_add_test(tests, twenty_writers_fill_shm_and_lose_nothing);
        tcase_add_loop_test(tests, a_full_disk_fails_a_save_and_keeps_the_old_file, 0, 2);
    }
    return run_case(tests);
}
