/* Another user of the same /dev/shm. Each test has a /dev/shm of its own, and needs root. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "tests/support/fixtures.h"
#include "tests/support/payload.h"

enum { OTHER_USER = 65533, SHM_MEBIBYTES = 16 };

enum obstacle {
    PRIVATE_FILE,
    WRITABLE_FILE,
    LOCKED_FILE,
    LEASED_FILE,
    LINK,
    FOLDER,
    FIFO,
    SOCKET,
    KINDS
};

struct path {
    char text[108];
};

__attribute__((format(printf, 1, 2))) static struct path path_of(const char *format, ...)
{
    struct path path = {"/dev/shm/"};
    size_t used = strlen(path.text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text + used, sizeof(path.text) - used, format, arguments);
    va_end(arguments);
    return path;
}

/*
 * Drop root's privileges, so that permissions bind the test and its keeper although they stay uid
 * 0.
 */
static void become_ordinary(void)
{
    REQUIRE(use_private_shm(SHM_MEBIBYTES));
    REQUIRE(prctl(PR_SET_SECUREBITS, SECBIT_NOROOT) == 0);
    const unsigned kept = 1U << CAP_SETUID | 1U << CAP_SETGID | 1U << CAP_KILL;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2] = {{kept, kept}};
    REQUIRE(syscall(SYS_capset, &header, sets) == 0);
}

static const char *test_namespace(void)
{
    return getenv("TENSHM_NAMESPACE");
}

static void become_other_user(void)
{
    REQUIRE(setgid(OTHER_USER) == 0 && setuid(OTHER_USER) == 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* A change of user clears it. */
    umask(0);
}

/* What the other user does to a path, and keeps doing until it is killed. */
struct interference {
    struct path path;
    enum obstacle obstacle;
    struct gate done;
};

static bool plant_file(const char *path, enum obstacle obstacle)
{
    int fd = open(path, O_CREAT | O_RDWR | O_CLOEXEC, obstacle == PRIVATE_FILE ? 0600 : 0666);
    if (obstacle == LEASED_FILE)
        return signal(SIGIO, SIG_IGN) != SIG_ERR && fcntl(fd, F_SETLEASE, F_WRLCK) == 0;
    if (obstacle == LOCKED_FILE)
        return fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0;
    return fd >= 0;
}

static struct sockaddr_un address_of(const char *path)
{
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    return address;
}

static bool plant_obstacle(const char *path, enum obstacle obstacle)
{
    struct sockaddr_un address = address_of(path);
    switch (obstacle) {
    case LINK:
        return symlink("/dev/shm/bait", path) == 0;
    case FOLDER:
        return mkdir(path, 0777) == 0;
    case FIFO:
        return mkfifo(path, 0666) == 0;
    case SOCKET:
        return bind(socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&address, sizeof(address)) == 0;
    default:
        return plant_file(path, obstacle);
    }
}

static void plant_and_stay(void *argument)
{
    const struct interference *interference = argument;
    become_other_user();
    REQUIRE(plant_obstacle(interference->path.text, interference->obstacle));
    gate_open(&interference->done);
    for (;;)
        pause();
}

static void lock_and_stay(void *argument)
{
    const struct interference *interference = argument;
    become_other_user();
    int fd = open(interference->path.text, O_RDONLY | O_CLOEXEC);
    REQUIRE(fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}) == 0);
    gate_open(&interference->done);
    pause();
}

static pid_t start_other_user(void (*body)(void *), struct path path, enum obstacle obstacle)
{
    struct interference interference = {path, obstacle, gate_new()};
    pid_t other = child_start(body, &interference);
    close(interference.done.fds[1]);
    gate_wait(&interference.done);
    return other;
}

static size_t count_ours(const char *pattern)
{
    glob_t found = {0};
    glob(path_of("%s", pattern).text, 0, NULL, &found);
    size_t count = 0;
    struct stat status;
    for (size_t i = 0; i < found.gl_pathc; i++)
        count += lstat(found.gl_pathv[i], &status) == 0 && status.st_uid == geteuid();
    globfree(&found);
    return count;
}

static void take_the_keepers_names(enum obstacle obstacle)
{
    start_other_user(plant_and_stay, path_of("tenshm-keeper.0.%s", test_namespace()), obstacle);
    start_other_user(plant_and_stay, path_of("tenshm-keeper.0.%s.0", test_namespace()), obstacle);
    start_other_user(plant_and_stay, path_of("tenshm-post.0.%s", test_namespace()), obstacle);
}

/*
 * Only the keeper that pinned a dataset reports it as pinned, so this shows that both requests
 * reached the same one.
 */
static struct tenshm_dataset *create_pinned(const char *name)
{
    struct tenshm_dataset *dataset = create_number(name, 7, 0);
    REQUIRE(tenshm_dataset_pin(dataset, TENSHM_PIN_RAM, TENSHM_HOST) == 0);
    REQUIRE(tenshm_dataset_pinned(dataset) == TENSHM_PIN_RAM);
    return dataset;
}

START_TEST(keeper_works_whatever_has_its_names)
{
    take_the_keepers_names(_i);
    tenshm_dataset_close(create_pinned("data"));
    ck_assert_int_eq(access("/dev/shm/bait", F_OK), -1);
    ASSERT_EVENTUALLY(count_ours("*") == 0);
}
END_TEST

START_TEST(keeper_stays_the_only_one_when_its_names_come_free)
{
    take_the_keepers_names(PRIVATE_FILE);
    struct tenshm_dataset *first = create_pinned("first");
    REQUIRE(unlink(path_of("tenshm-keeper.0.%s", test_namespace()).text) == 0);
    REQUIRE(unlink(path_of("tenshm-post.0.%s", test_namespace()).text) == 0);
    create_pinned("second");
    ck_assert_uint_eq(tenshm_dataset_pinned(first), TENSHM_PIN_RAM);
    ck_assert_uint_eq(count_ours("tenshm-keeper.*"), 1);
}
END_TEST

static void pin_a_kept_dataset(void *unused)
{
    (void)unused;
    REQUIRE(tenshm_dataset_pin(create_number(NULL, 7, TENSHM_KEEP), TENSHM_PIN_RAM, 0) == 0);
}

START_TEST(many_processes_agree_on_one_keeper_and_replace_a_dead_one)
{
    take_the_keepers_names(PRIVATE_FILE);
    for (int round = 0; round < 5; round++) {
        run_children(16, pin_a_kept_dataset, NULL);
        ck_assert_uint_eq(count_ours("tenshm-keeper.*"), 1);
        ck_assert_uint_eq(count_ours("tenshm-post.*"), 1);
        kill_keeper();
    }
}
END_TEST

static void try_every_file(void *expected)
{
    become_other_user();
    glob_t found = {0};
    REQUIRE(glob("/dev/shm/*", 0, NULL, &found) == 0 && found.gl_pathc == *(size_t *)expected);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        REQUIRE(access(path, R_OK) < 0 && access(path, W_OK) < 0 && unlink(path) < 0);
    }
}

START_TEST(nothing_is_open_to_others_whatever_the_umask)
{
    umask(0);
    int number = 7;
    struct tenshm_array array = vector_of("w", TENSHM_I32, 1, &number);
    struct tenshm_weights *weights;
    struct tenshm_ring *ring;
    struct tenshm_queue *queue;
    struct tenshm_dict *dict;
    create_pinned("data");
    ASSERT_OK(tenshm_weights_create("weights", &array, 1, NULL, &weights));
    ASSERT_OK(tenshm_ring_create("ring", NULL, &ring));
    ASSERT_OK(tenshm_queue_create("queue", NULL, &queue));
    ASSERT_OK(tenshm_dict_create("dict", 0, &dict));
    size_t files = namespace_files() + 2; /* The keeper has two. */
    child_join(child_start(try_every_file, &files));
}
END_TEST

START_TEST(planted_name_is_refused_and_troubles_no_other)
{
    struct tenshm_dataset *dataset;
    struct tenshm_queue *queue;
    start_other_user(plant_and_stay, path_of("tenshm.%s.data", test_namespace()), _i);
    ASSERT_FAILS(tenshm_dataset_open("data", 0, &dataset), EACCES, "another user");
    ASSERT_FAILS(tenshm_queue_open("data", 0, &queue), EACCES, "another user");
    ASSERT_FAILS(tenshm_remove("data"), EACCES, "another user");
    struct tenshm_dataset_options replacing = {TENSHM_REPLACE};
    ASSERT_FAILS(tenshm_dataset_create("data", NULL, 0, &replacing, &dataset), EACCES,
                 "another user");
    ASSERT_OK(tenshm_collect(NULL, NULL));
    ck_assert_int_eq(number_in(create_number("other", 7, 0)), 7);
    ck_assert_int_eq(access("/dev/shm/bait", F_OK), -1);
}
END_TEST

static void publish_as_other_user(void *name)
{
    become_other_user();
    create_number(name, 13, TENSHM_KEEP | TENSHM_PUBLIC);
}

static void plant_a_name_with_a_colon(void *unused)
{
    (void)unused;
    publish_as_other_user("theirs:lure");
    REQUIRE(plant_file(path_of("tenshm.%s.theirs:lure", test_namespace()).text, PRIVATE_FILE));
}

START_TEST(listing_shows_only_ones_own)
{
    child_join(child_start(publish_as_other_user, "data"));
    child_join(child_start(plant_a_name_with_a_colon, NULL));
    TSM_AUTO_FREE struct tenshm_object *objects = NULL;
    size_t count;
    ASSERT_OK(tenshm_list(&objects, &count));
    ck_assert_uint_eq(count, 0);
}
END_TEST

START_TEST(nobody_publishes_under_anothers_uid)
{
    struct tenshm_dataset *dataset;
    struct tenshm_object object;
    child_join(child_start(publish_as_other_user, "1000:data"));
    child_join(child_start(publish_as_other_user, "65533:data"));
    ASSERT_FAILS(tenshm_dataset_open("1000:data", 0, &dataset), EACCES, "uid 65533, not 1000");
    ASSERT_FAILS(tenshm_inspect("1000:data", &object), EACCES, "uid 65533, not 1000");
    ck_assert_int_eq(open_number("65533:data"), 13);
}
END_TEST

START_TEST(once_never_takes_anothers_dataset_for_its_own)
{
    struct tenshm_dataset *dataset;
    child_join(child_start(publish_as_other_user, "team:data"));
    ASSERT_FAILS(tenshm_dataset_once("team:data", NULL, NULL, NULL, NULL, 0, &dataset), EACCES,
                 "another user");
}
END_TEST

static void share_a_queue(void *unused)
{
    (void)unused;
    become_other_user();
    struct tenshm_queue *queue;
    struct tenshm_queue_options options = {.flags = TENSHM_KEEP};
    REQUIRE(tenshm_queue_create("team:jobs", &options, &queue) == 0);
    REQUIRE(chmod("/dev/shm/tenshm.team.jobs", 01666) == 0);
}

/* Python unpickles only what comes out of channels, and they all open in this one way. */
START_TEST(channel_that_another_user_can_write_is_refused)
{
    struct tenshm_queue *queue;
    struct tenshm_dict *dict;
    child_join(child_start(share_a_queue, NULL));
    ASSERT_FAILS(tenshm_queue_open("team:jobs", 0, &queue), EACCES, "another user");
    ASSERT_OK(tenshm_dict_create("team:ours", TENSHM_KEEP, &dict));
    REQUIRE(chmod("/dev/shm/tenshm.team.ours", 01660) == 0);
    ASSERT_FAILS(tenshm_dict_open("team:ours", 0, &dict), EACCES, "other users can write");
}
END_TEST

START_TEST(readers_locks_stop_neither_replacing_nor_removing)
{
    struct path path = path_of("tenshm.%s.data", test_namespace());
    tenshm_dataset_close(create_number("data", 1, TENSHM_KEEP | TENSHM_PUBLIC));
    start_other_user(lock_and_stay, path, 0);
    ck_assert_int_eq(open_number("data"), 1);
    tenshm_dataset_close(create_number("data", 2, TENSHM_KEEP | TENSHM_PUBLIC | TENSHM_REPLACE));
    start_other_user(lock_and_stay, path, 0);
    ck_assert_int_eq(open_number("data"), 2);
    ASSERT_OK(tenshm_remove("data"));
    ck_assert_uint_eq(namespace_files() + count_ours("tenshm-remover.*"), 0);
}
END_TEST

START_TEST(weights_pass_over_planted_versions)
{
    int number = 7;
    struct tenshm_array array = vector_of("number", TENSHM_I32, 1, &number);
    struct tenshm_weights *weights;
    ASSERT_OK(tenshm_weights_create("policy", &array, 1, NULL, &weights));
    uint64_t id = tenshm_weights_id(weights);
    start_other_user(plant_and_stay, path_of("tenshm.%s..%016" PRIx64 ".1", test_namespace(), id),
                     PRIVATE_FILE);
    number = 8;
    ASSERT_OK(tenshm_weights_publish(weights, &array, 1, NULL));
    ck_assert_int_eq(number_in(tenshm_weights_describe(weights)), 8);
    ck_assert_uint_eq(tenshm_weights_version(weights), 2);
}
END_TEST

/* The other user's process is a forked child, and would hold the dataset if it stayed alive. */
static void take_the_lifetime_links_name(const struct tenshm_dataset *dataset,
                                         enum obstacle obstacle)
{
    uint64_t id = tenshm_dataset_id(dataset);
    struct path link = path_of("tenshm.%s..%016" PRIx64, test_namespace(), id);
    child_kill(start_other_user(plant_and_stay, link, obstacle));
}

/*
 * The keeper and tenshm_collect() reap with the same code. So only the first kind of obstacle waits
 * for the keeper's next round, which is up to half a second away.
 */
static void assert_all_is_reaped(enum obstacle obstacle)
{
    if (obstacle != PRIVATE_FILE)
        ASSERT_OK(tenshm_collect(NULL, NULL));
    ASSERT_EVENTUALLY(count_ours("tenshm.*") == 0);
}

static void lend(void *lent)
{
    REQUIRE(tenshm_lend("lent", tenshm_dataset_id(lent), "carrier", &(struct tenshm_loan){0}) == 0);
}

START_TEST(loans_last_as_their_carrier_does_whatever_has_its_lifetime_links_name)
{
    struct tenshm_dataset *lent = create_number("lent", 1, 0),
                          *carrier = create_number("carrier", 2, 0);
    take_the_lifetime_links_name(carrier, _i);
    run_children(8, lend, lent);
    tenshm_dataset_close(lent);
    ASSERT_OK(tenshm_collect(NULL, NULL));
    struct tenshm_object object;
    ASSERT_OK(tenshm_inspect("lent", &object));
    tenshm_dataset_close(carrier);
    assert_all_is_reaped(_i);
}
END_TEST

START_TEST(draft_is_shared_whatever_has_its_lifetime_links_name)
{
    struct tenshm_array array = vector_of("number", TENSHM_I32, 1, &(int){7});
    struct tenshm_dataset *draft;
    const char *name;
    ASSERT_OK(tenshm_dataset_declare("data", &array, 1, NULL, &draft));
    take_the_lifetime_links_name(draft, PRIVATE_FILE);
    ASSERT_OK(tenshm_dataset_draft_name(draft, &name));
    ck_assert_int_eq(open_number(name), 7);
    ASSERT_OK(tenshm_dataset_publish(draft));
    ck_assert_uint_eq(count_ours("tenshm.*"), 1);
}
END_TEST

enum { CALLERS = 8 };
struct counts {
    atomic_int arrived, builds, served;
    _Atomic pid_t callers[CALLERS];
};

/* Goes on only when every other caller sleeps, either waiting for us or as a second builder. */
static int build_slowly(void *argument, const char *name,
                        const struct tenshm_dataset_options *options, struct tenshm_dataset **out)
{
    struct counts *counts = argument;
    counts->builds++;
    for (_Atomic pid_t *caller = counts->callers; caller < counts->callers + CALLERS; caller++)
        ASSERT_EVENTUALLY(*caller && (*caller == getpid() || is_asleep(*caller)));
    struct tenshm_array array = vector_of("number", TENSHM_I32, 1, &(int){7});
    return tenshm_dataset_declare(name, &array, 1, options, out);
}

static void ask_once(void *argument)
{
    struct counts *counts = argument;
    struct tenshm_dataset *dataset;
    counts->callers[counts->arrived++] = getpid();
    REQUIRE(tenshm_dataset_once("data", NULL, build_slowly, counts, NULL, 20, &dataset) == 0);
    REQUIRE(number_in(dataset) == 7);
    counts->served++;
    ASSERT_EVENTUALLY(counts->served == CALLERS);
}

START_TEST(once_builds_once_whatever_has_its_elections_name)
{
    struct counts *counts = shared_memory(sizeof(*counts));
    start_other_user(plant_and_stay, path_of("tenshm.%s..once.data", test_namespace()), _i);
    start_other_user(plant_and_stay, path_of("tenshm.%s..once.data@0", test_namespace()), _i);
    run_children(CALLERS, ask_once, counts);
    ck_assert_int_eq(counts->builds, 1);
    assert_all_is_reaped(_i);
}
END_TEST

static struct gate ready;

static void create_train(void *user)
{
    unsetenv("TENSHM_NAMESPACE");
    REQUIRE(!user || leave_root());
    create_number("train", (int)geteuid(), 0);
    REQUIRE(open_number("train") == (int)geteuid());
    report_and_hang(&ready);
}

START_TEST(two_users_each_have_their_own_object_of_one_name)
{
    pid_t users[2];
    start_ready_children(users, 1, &ready, create_train, NULL);
    start_ready_children(users + 1, 1, &ready, create_train, "another");
    ck_assert(child_kill(users[0]) == SIGKILL && child_kill(users[1]) == SIGKILL);
}
END_TEST

static bool has_a_second_user(void)
{
    return geteuid() == 0 && seteuid(OTHER_USER) == 0 && seteuid(0) == 0;
}

int main(void)
{
    if (!has_a_second_user() || !can_use_private_shm())
        skip_suite("these need root, to be two users with a /dev/shm of their own");
    TCase *tests = test_case("users");
    tcase_add_checked_fixture(tests, become_ordinary, NULL);
    tcase_add_loop_test(tests, keeper_works_whatever_has_its_names, 0, KINDS);
    tcase_add_test(tests, keeper_stays_the_only_one_when_its_names_come_free);
    tcase_add_test(tests, many_processes_agree_on_one_keeper_and_replace_a_dead_one);
    tcase_add_test(tests, nothing_is_open_to_others_whatever_the_umask);
    tcase_add_loop_test(tests, planted_name_is_refused_and_troubles_no_other, 0, KINDS);
    tcase_add_test(tests, listing_shows_only_ones_own);
    tcase_add_test(tests, nobody_publishes_under_anothers_uid);
    tcase_add_test(tests, once_never_takes_anothers_dataset_for_its_own);
    tcase_add_test(tests, channel_that_another_user_can_write_is_refused);
    tcase_add_test(tests, readers_locks_stop_neither_replacing_nor_removing);
    tcase_add_test(tests, weights_pass_over_planted_versions);
    tcase_add_loop_test(
        tests, loans_last_as_their_carrier_does_whatever_has_its_lifetime_links_name, 0, KINDS);
    tcase_add_test(tests, draft_is_shared_whatever_has_its_lifetime_links_name);
    tcase_add_loop_test(tests, once_builds_once_whatever_has_its_elections_name, 0, KINDS);
    if (can_enter_pod()) /* Which shows that another user can run the keeper. */
        tcase_add_test(tests, two_users_each_have_their_own_object_of_one_name);
    return run_case(tests);
}
