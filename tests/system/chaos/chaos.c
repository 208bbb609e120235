/*
 * Kill, stop and restart the whole system's processes at random; see chaos-parts/chaos.h.
 *
 *     CHAOS_SECONDS  how long (3)                 CHAOS_SEED    the faults and the data (1)
 *     CHAOS_BUSY     percent of the time (100)    CHAOS_PLACE   "host" or "containers" (both)
 */
#include "chaos.h"

#include <inttypes.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "tests/support/container.h"
#include "tests/support/payload.h"

enum { ACTORS = TROUPES * CAST, PATIENCE = 60, TRUCE_AFTER = 10, WARM_UP_JOBS = 1000 };
#define BEAT 1.0 /* Seconds from one busy spell to the next. */

struct ledger *ledger;

static const char *const role_names[ROLES] = {"trainer", "server", "producer", "consumer",
                                              "reader",  "loader", "outsider", "worker"};
static uint64_t seed;
static bool in_containers;
static struct {
    unsigned kills, stops, keeper_kills, keeper_stops;
} tally;

static struct tenshm_dataset *data;
static struct {
    struct tenshm_queue *jobs;
    struct tenshm_ring *results;
    struct tenshm_dict *notes;
    uint64_t seen; /* Every job up to this one has had its result. */
    double progress_at;
} stages[TROUPES];

static double setting(const char *name, double otherwise)
{
    const char *text = getenv(name);
    return text ? strtod(text, NULL) : otherwise;
}

static void act(void *actor)
{
    play(actor);
}

static void start(struct actor *actor)
{
    actor->seed = random_next(&seed);
    actor->ready = false;
    actor->resume_at = 0;
    actor->pid = (in_containers ? container_start : child_start)(act, actor);
}

static void set_the_stage(void)
{
    ledger = shared_memory(sizeof(*ledger));
    ledger->device = DEVICE;
    for (size_t i = 0; i < (size_t)DATA_ROWS * INPUTS; i++)
        ledger->data[i / INPUTS][i % INPUTS] = random_float(&seed);
    uint8_t labels[DATA_ROWS];
    for (size_t i = 0; i < DATA_ROWS; i++)
        labels[i] = i % OUTPUTS;
    struct tenshm_array arrays[] = {matrix_of("x", TENSHM_F32, DATA_ROWS, INPUTS, ledger->data),
                                    vector_of("y", TENSHM_U8, DATA_ROWS, labels)};
    ASSERT_OK(tenshm_dataset_create("data", arrays, 2, NULL, &data));
    struct tenshm_queue_options queue = {.max_jobs = 32, .redeliver = true, .patient = true};
    struct tenshm_ring_options ring = {.lane_bytes = 32 * KIB, .patient = true};
    for (unsigned i = 0; i < TROUPES; i++) {
        ASSERT_OK(tenshm_queue_create(name_in(i, "jobs").text, &queue, &stages[i].jobs));
        ASSERT_OK(tenshm_ring_create(name_in(i, "results").text, &ring, &stages[i].results));
        ASSERT_OK(tenshm_dict_create(name_in(i, "notes").text, 0, &stages[i].notes));
        stages[i].progress_at = seconds_now();
    }
    for (unsigned i = 0; i < ACTORS; i++) {
        struct actor *actor = &ledger->actors[i];
        *actor = (struct actor){i / CAST, tsm_min(i % CAST, WORKER), .immortal = i <= WORKER};
        start(actor);
    }
}

static void disturb_keeper(void)
{
    /* Through a descriptor, since it may leave and its pid be used again. */
    pid_t keeper = keeper_pid();
    TSM_AUTO_CLOSE int fd = keeper > 0 ? (int)syscall(SYS_pidfd_open, keeper, 0) : -1;
    if (fd < 0 || keeper_pid() != keeper)
        return;
    bool deadly = random_next(&seed) % 2;
    syscall(SYS_pidfd_send_signal, fd, deadly ? SIGKILL : SIGSTOP, NULL, 0);
    ++*(deadly ? &tally.keeper_kills : &tally.keeper_stops);
    if (!deadly) {
        usleep(random_next(&seed) % 30000);
        syscall(SYS_pidfd_send_signal, fd, SIGCONT, NULL, 0);
    }
}

static void disturb_someone(void)
{
    size_t index = random_next(&seed) % (ACTORS + 1);
    if (index == ACTORS) {
        disturb_keeper();
        return;
    }
    struct actor *actor = &ledger->actors[index];
    bool deadly = random_next(&seed) % 3 != 0;
    /* Some are struck as they start, but not so many that none gets as far as its work. */
    if (!actor->ready && random_next(&seed) % 16 != 0)
        return;
    if (deadly && !actor->immortal) {
        int status = child_kill(actor->pid);
        ck_assert_msg(status == SIGKILL, "the %s had failed", role_names[actor->role]);
        start(actor);
        tally.kills++;
    } else if (!deadly && !actor->resume_at) {
        child_stop(actor->pid);
        /* Now and then for longer than it takes others to check on a peer. */
        double longest = random_next(&seed) % 32 ? 0.03 : 1.2;
        actor->resume_at = seconds_now() + longest * (random_float(&seed) + 1) / 2;
        tally.stops++;
    }
}

static void look_after_the_cast(void)
{
    double now = seconds_now();
    for (struct actor *actor = ledger->actors; actor < ledger->actors + ACTORS; actor++) {
        int status = 0;
        pid_t ended = waitpid(actor->pid, &status, WNOHANG);
        ck_assert_msg(ended == 0, "a %s ended with status 0x%x", role_names[actor->role], status);
        if (actor->resume_at && now >= actor->resume_at) {
            child_resume(actor->pid);
            actor->resume_at = 0;
        }
    }
    for (unsigned i = 0; i < TROUPES; i++) {
        for (; ledger->troupes[i].seen[stages[i].seen + 1]; stages[i].seen++)
            stages[i].progress_at = now;
        ck_assert_msg(now - stages[i].progress_at < PATIENCE, "job %" PRIu64 " of %s has no result",
                      stages[i].seen + 1, name_in(i, "jobs").text);
    }
}

static bool has_warmed_up(void)
{
    look_after_the_cast();
    return stages[STEADY].seen >= WARM_UP_JOBS && stages[DOOMED].seen >= WARM_UP_JOBS &&
           ledger->actors[READER].ready;
}

/* On a busy GPU, servers can be killed faster than they start. Only a stall in peace is a hang. */
static bool needs_a_truce(void)
{
    double now = seconds_now();
    return now - stages[STEADY].progress_at > TRUCE_AFTER ||
           now - stages[DOOMED].progress_at > TRUCE_AFTER;
}

static void wreak_havoc(double seconds)
{
    double busy = setting("CHAOS_BUSY", 100) / 100 * BEAT;
    for (double started = seconds_now(), age; (age = seconds_now() - started) < seconds;) {
        ledger->resting = age - BEAT * (double)(uint64_t)(age / BEAT) > busy;
        usleep(ledger->resting ? 20000 : random_next(&seed) % (DEVICE ? 40000 : 8000));
        if (!ledger->resting && !needs_a_truce())
            disturb_someone();
        look_after_the_cast();
    }
}

static bool every_job_has_its_result(void)
{
    look_after_the_cast();
    for (unsigned i = 0; i < TROUPES; i++) {
        struct tenshm_queue_stats stats;
        ASSERT_OK(tenshm_queue_stats(stages[i].jobs, &stats));
        if (stats.unfinished > 0 || stats.put != stages[i].seen)
            return false;
        stages[i].progress_at = seconds_now();
    }
    return true;
}

/* Whatever was struck, each role must be able to work again. */
static bool everyone_is_ready(void)
{
    look_after_the_cast();
    for (const struct actor *actor = ledger->actors; actor < ledger->actors + ACTORS; actor++)
        if (!actor->ready)
            return false;
    return true;
}

static void await(bool (*condition)(void))
{
    for (double started = seconds_now(); !condition(); usleep(10000))
        ck_assert_msg(seconds_now() - started < 2 * PATIENCE, "the system has stalled");
}

static void report(void)
{
    printf("%u kills and %u stops, and %u and %u of the keeper\n", tally.kills, tally.stops,
           tally.keeper_kills, tally.keeper_stops);
    for (unsigned i = 0; i < TROUPES; i++) {
        printf("%s %" PRIu64 "; rounds:", name_in(i, "jobs").text, stages[i].seen);
        for (unsigned role = 0; role < ROLES; role++)
            printf(" %s %llu", role_names[role], ledger->troupes[i].checks[role]);
        puts("");
    }
    fflush(stdout);
}

static void clear_the_stage(void)
{
    for (unsigned i = 0; i < ACTORS; i++)
        ck_assert_int_eq(child_kill(ledger->actors[i].pid), SIGKILL);
    for (unsigned i = 0; i < TROUPES; i++) {
        ASSERT_OK(tenshm_remove(name_in(i, "weights").text));
        tenshm_queue_close(stages[i].jobs);
        tenshm_ring_close(stages[i].results);
        tenshm_dict_close(stages[i].notes);
    }
    tenshm_dataset_close(data);
    ASSERT_EVENTUALLY(namespace_files() == 0 && keeper_pid() == 0);
}

static void run_chaos(void)
{
    double seconds = setting("CHAOS_SECONDS", 3);
    seed = (uint64_t)setting("CHAOS_SEED", 1);
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    set_the_stage();
    await(has_warmed_up);
    survey_start(seconds);
    wreak_havoc(seconds);
    ledger->resting = false;
    await(everyone_is_ready);
    ledger->resting = true;
    await(every_job_has_its_result);
    report();
    survey_finish();
    clear_the_stage();
}

START_TEST(every_result_is_right_and_nothing_grows)
{
    run_chaos();
}
END_TEST

START_TEST(the_same_holds_with_a_container_each_a_small_shm_and_no_root)
{
    ck_assert(enter_pod(64));
    in_containers = true;
    run_chaos();
}
END_TEST

int main(void)
{
    if (DEVICE != TENSHM_HOST)
        require_gpu();
    const char *place = getenv("CHAOS_PLACE");
    TCase *tests = test_case("chaos");
    tcase_set_timeout(tests, setting("CHAOS_SECONDS", 0) + 5 * PATIENCE);
    if (!place || strcmp(place, "host") == 0)
        tcase_add_test(tests, every_result_is_right_and_nothing_grows);
    if ((!place || strcmp(place, "containers") == 0) && DEVICE == TENSHM_HOST && can_enter_pod())
        tcase_add_test(tests, the_same_holds_with_a_container_each_a_small_shm_and_no_root);
    return run_case(tests);
}
