/* mem and doctor on a GPU. This program is also the workers that they look at. */
#include <signal.h>
#include <sys/prctl.h>

#include "tests/support/json-reports.h"

static void fork_two_children(void)
{
    for (int i = 0; i < 2; i++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            return;
        }
    }
}

/* Start CUDA, say so, and stay until killed. */
static _Noreturn void use_gpu(const char *role)
{
    uint64_t bytes;
    if (strcmp(role, "sampled") == 0)
        await_mem_sample(getpid());
    REQUIRE(tenshm_device_memory_used(TENSHM_CUDA(0), &bytes) == 0);
    if (strcmp(role, "fork") == 0)
        fork_two_children();
    REQUIRE(write(STDERR_FILENO, "up\n", 3) == 3);
    for (;;)
        pause();
}

START_TEST(doctor_shares_device_memory_between_two_processes)
{
    json_t *report = json_of(0, "tenshm doctor --json");
    ck_assert_str_eq(text_at(CHECK_NAMED(report, "toolkit"), "status"), "ok");
    ck_assert_str_eq(text_at(CHECK_NAMED(report, "host-registration"), "status"), "ok");
    const char *sharing = text_at(CHECK_NAMED(report, "device-sharing"), "detail");
    ck_assert(strstr(sharing, "a second process read") || strstr(sharing, "cannot share"));
}
END_TEST

START_TEST(gpu_memory_agrees_with_nvidia_smi)
{
    struct process worker = process_start("tests/command/observe-gpu work");
    await_output(worker.err, "up", 1);
    json_t *report = json_of(0, "tenshm mem --json %d", worker.pid);
    char *listed = process_run("nvidia-smi --query-compute-apps=pid,used_memory --format=csv").out;
    char start[32];
    int length = snprintf(start, sizeof(start), "\n%d,", worker.pid);
    const char *line = strstr(listed, start);
    if (line)
        ASSERT_MIB(report, "total.gpu_bytes", strtod(line + length, NULL));
    else /* The driver knows the worker by another PID namespace's number. */
        ck_assert(entry_with(at(report, "not_attributed"), "code", "gpu"));
    ck_assert_double_gt(number_at(report, "total.parts.driver.rss_bytes"), 0);
}
END_TEST

START_TEST(contexts_and_eager_loading_are_reported)
{
    struct process mem = process_start("env CUDA_MODULE_LOADING=EAGER tenshm mem --json -- "
                                       "tenshm run -n 2 tests/command/observe-gpu sampled");
    await_output(mem.err, "up\n", 2);
    pid_t run = 0;
    REQUIRE(children_of(mem.pid, &run, 1) == 1);
    await_mem_sample(run);
    process_signal(mem, SIGTERM);
    struct outcome outcome = process_finish(mem);
    json_t *report = json_loads(outcome.out, 0, NULL);
    ck_assert_msg(report, "no report: %.1000s", outcome.err);
    ck_assert_double_eq(number_at(report, "command.status"), -SIGTERM);
    ck_assert(FINDING(report, "context_per_worker") && FINDING(report, "eager_loading"));
    ck_assert_double_gt(number_at(report, "since_first_gpu_call.parts.driver.rss_bytes"), 0);
}
END_TEST

START_TEST(children_forked_after_cuda_have_no_context)
{
    struct process parent = process_start("tests/command/observe-gpu fork");
    await_output(parent.err, "up", 3);
    json_t *report = json_of(0, "tenshm mem --json %d", parent.pid);
    ck_assert_double_eq(number_at(report, "workers"), 2);
    ck_assert(json_is_true(at(report, "processes.0.cuda")));
    ck_assert(json_is_false(at(report, "processes.1.cuda")));
    process_signal(parent, SIGKILL);
    process_finish(parent);
}
END_TEST

int main(int argc, char **argv)
{
    if (argc > 1)
        use_gpu(argv[1]);
    require_gpu();
    TCase *tests = test_case("observe-gpu");
    tcase_add_test(tests, doctor_shares_device_memory_between_two_processes);
    tcase_add_test(tests, gpu_memory_agrees_with_nvidia_smi);
    tcase_add_test(tests, contexts_and_eager_loading_are_reported);
    tcase_add_test(tests, children_forked_after_cuda_have_no_context);
    return run_case(tests);
}
