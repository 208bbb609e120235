#include "suite.h"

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

/* The pauses start short, because most conditions come true within a few milliseconds. */
void pause_or_fail(double started, const char *condition)
{
    double waited = seconds_now() - started;
    if (waited > WAIT_SECONDS)
        ck_abort_msg("never true: %s", condition);
    usleep(waited < 0.02 ? 1000 : 10000);
}

glob_t namespace_glob(const char *ns)
{
    char pattern[128];
    snprintf(pattern, sizeof(pattern), "/dev/shm/tenshm.%s.*", ns);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    return found;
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
    glob_t found = namespace_glob(pattern);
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
