#include "support.h"

#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

enum { SKIPPED = 77, TEST_SECONDS = 120 };

static pid_t runner;

_Noreturn void require_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not true: %s (last error: %s)\n", file, line, condition,
            tenshm_error());
    _exit(1);
}

static glob_t find_files(const char *ns)
{
    char pattern[128];
    snprintf(pattern, sizeof(pattern), "/dev/shm/tenshm.%s.*", ns);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    return found;
}

size_t namespace_files(void)
{
    glob_t found = find_files(getenv("TENSHM_NAMESPACE"));
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

uint64_t namespace_bytes(void)
{
    glob_t found = find_files(getenv("TENSHM_NAMESPACE"));
    uint64_t bytes = 0;
    struct stat status;
    for (size_t i = 0; i < found.gl_pathc; i++)
        if (stat(found.gl_pathv[i], &status) == 0)
            bytes += (uint64_t)status.st_blocks * 512;
    globfree(&found);
    return bytes;
}

uint64_t private_bytes(pid_t pid)
{
    char path[64], status[4096] = "";
    snprintf(path, sizeof(path), "/proc/%d/status", pid);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    REQUIRE(fd >= 0 && read(fd, status, sizeof(status) - 1) > 0);
    const char *line = strstr(status, "RssAnon:");
    REQUIRE(line);
    return strtoull(line + strlen("RssAnon:"), NULL, 10) << 10;
}

static void enter_namespace(void)
{
    char ns[64];
    snprintf(ns, sizeof(ns), "test-%d-%d", runner, getpid());
    setenv("TENSHM_NAMESPACE", ns, 1);
}

/* Runs in the runner, because a test that fails never reaches its own teardown. */
static void empty_namespaces(void)
{
    char pattern[64];
    snprintf(pattern, sizeof(pattern), "test-%d-*", runner);
    glob_t found = find_files(pattern);
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
}

TCase *test_case(const char *name)
{
    runner = getpid();
    TCase *tests = tcase_create(name);
    tcase_set_timeout(tests, TEST_SECONDS);
    tcase_add_checked_fixture(tests, enter_namespace, NULL);
    return tests;
}

void add_if_chosen(TCase *tests, const TTest *test, int first, int end)
{
    const char *chosen = getenv("TENSHM_TESTS");
    if (!chosen || strstr(test->name, chosen))
        _tcase_add_test(tests, test, 0, 0, first, end);
}

int run_case(TCase *tests)
{
    Suite *suite = suite_create(program_invocation_short_name);
    suite_add_tcase(suite, tests);
    SRunner *suites = srunner_create(suite);
    srunner_run_all(suites, CK_ENV);
    int failed = srunner_ntests_failed(suites);
    srunner_free(suites);
    empty_namespaces();
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static bool leaks_count;

void check_for_leaks(void)
{
    leaks_count = true;
}

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

__attribute__((visibility("default"))) int __lsan_is_turned_off(void)
{
    return !leaks_count;
}
#endif

_Noreturn void skip_suite(const char *reason)
{
    printf("skipped: %s\n", reason);
    fflush(stdout);
    _exit(SKIPPED);
}

void require_gpu(void)
{
    /* In a child, since the tests are forked and CUDA does not survive that. */
    pid_t probe = fork();
    struct tenshm_device_info info;
    if (probe == 0 && tenshm_device_inspect(TENSHM_CUDA(0), &info) < 0)
        skip_suite(tenshm_error());
    if (probe == 0)
        _exit(0);
    int status;
    REQUIRE(probe > 0 && waitpid(probe, &status, 0) == probe && WIFEXITED(status));
    if (WEXITSTATUS(status) != 0)
        _exit(WEXITSTATUS(status));
}

pid_t child_start(void (*body)(void *argument), void *argument)
{
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child > 0)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Check's handlers pass these on to the whole process group. */
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    body(argument);
    _exit(0);
}

static int await_child(pid_t child, int options)
{
    int status;
    REQUIRE(child > 0 && waitpid(child, &status, options) == child);
    return status;
}

/* waitid() proves that the pid is still a child of ours before it gets a signal. */
static void signal_child(pid_t child, int number)
{
    siginfo_t info;
    REQUIRE(child > 0 && waitid(P_PID, (id_t)child, &info, WEXITED | WNOHANG | WNOWAIT) == 0);
    REQUIRE(kill(child, number) == 0);
}

void child_join(pid_t child)
{
    int status = await_child(child, 0);
    ck_assert_msg(status == 0, "a child ended with status 0x%x", (unsigned)status);
}

int child_kill(pid_t child)
{
    signal_child(child, SIGKILL);
    return await_child(child, 0);
}

void child_stop(pid_t child)
{
    signal_child(child, SIGSTOP);
    REQUIRE(WIFSTOPPED(await_child(child, WUNTRACED)));
}

void child_resume(pid_t child)
{
    signal_child(child, SIGCONT);
}

void child_run_to_fault(const char *point, void (*body)(void *argument), void *argument)
{
    setenv("TENSHM_FAULT", point, 1);
    pid_t child = child_start(body, argument);
    unsetenv("TENSHM_FAULT");
    int status = await_child(child, 0);
    ck_assert_msg(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "never reached %s", point);
}

struct gate gate_new(void)
{
    struct gate gate;
    REQUIRE(pipe2(gate.fds, O_CLOEXEC) == 0);
    return gate;
}

void gate_open(const struct gate *gate)
{
    REQUIRE(write(gate->fds[1], "", 1) == 1);
}

void gate_wait(const struct gate *gate)
{
    char byte;
    REQUIRE(read(gate->fds[0], &byte, 1) == 1);
}

bool use_private_shm(unsigned mebibytes)
{
    char options[32];
    snprintf(options, sizeof(options), "size=%um", mebibytes);
    return unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", "/dev/shm", "tmpfs", 0, options) == 0;
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

uint64_t random_next(uint64_t *state)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (*state ^ *state >> 32) * 0xd6e8feb86659fd93 >> 8;
}
