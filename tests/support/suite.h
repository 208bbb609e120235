/* Assertions, and running a suite with a namespace for each test. */
#pragma once

#include <check.h>
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/types.h>

#include "core/util.h"
#include "tenshm.h"

#define ASSERT_OK(call)                                                                            \
    do {                                                                                           \
        int code_ = (call);                                                                        \
        ck_assert_msg(code_ >= 0, "%s gave %d: %s", #call, code_, tenshm_error());                 \
    } while (0)

/* `call` fails with exactly -`code`, and its message contains `text`. */
#define ASSERT_FAILS(call, code, text)                                                             \
    do {                                                                                           \
        int code_ = (call);                                                                        \
        ck_assert_msg(code_ == -(code) && strstr(tenshm_error(), text), "%s gave %d: %s", #call,   \
                      code_, tenshm_error());                                                      \
    } while (0)

/* For children and hot loops, where Check's own assertions are unsafe or slow. */
#define REQUIRE(condition) ((condition) ? (void)0 : require_failed(#condition, __FILE__, __LINE__))
_Noreturn void require_failed(const char *condition, const char *file, int line);

/* How long a test waits for something that must happen. It is generous, for overloaded machines. */
enum { WAIT_SECONDS = 30 };

/* Poll until `condition` holds, and fail after WAIT_SECONDS. */
#define ASSERT_EVENTUALLY(condition)                                                               \
    for (double started_ = seconds_now(); !(condition);)                                           \
    pause_or_fail(started_, #condition)
void pause_or_fail(double started, const char *condition);

/* A case whose tests each run in a namespace of their own, which is emptied afterwards. */
TCase *test_case(const char *name);

/* The files of the namespaces that match the pattern `ns`. Release them with globfree(). */
glob_t namespace_glob(const char *ns);

/* With $TENSHM_TESTS set, a suite has only the tests whose names contain that text. */
void add_if_chosen(TCase *tests, const TTest *test, int first, int end);
#undef tcase_add_test
#undef tcase_add_loop_test
#define tcase_add_test(tests, test) add_if_chosen(tests, test, 0, 1)
#define tcase_add_loop_test add_if_chosen

/* Run the one case as a suite, and give main() its status. */
int run_case(TCase *tests);

/*
 * Under AddressSanitizer, fail this suite's tests for leaks too. That is off by default, because
 * most tests do not free what they use.
 */
void check_for_leaks(void);

/* Exit with the status that means "skipped", saying why. */
_Noreturn void skip_suite(const char *reason);

/* Skip the suite unless there is a GPU. Starts no CUDA in this process. */
void require_gpu(void);

/* Sanitizers take memory, addresses and threads of their own. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#else
#define SANITIZED false
#endif

/* CLOCK_MONOTONIC. */
double seconds_now(void);

/* A seeded generator, for property tests. */
uint64_t random_next(uint64_t *state);
