/* mem and doctor on a GPU. This program is also the workers that they look at. */
#include "tests/support/json-reports.h"

static _Noreturn void use_gpu(bool then_fork)
{
    uint64_t bytes;
    usleep(300000);
    REQUIRE(tenshm_device_memory_used(TENSHM_CUDA(0), &bytes) == 0);
    if (then_fork && fork() > 0)
        REQUIRE(fork() >= 0);
    REQUIRE(write(STDERR_FILENO, "up\n", 3) == 3);
    usleep(1500000);
    exit(0);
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
    child_stop(worker.pid);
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
    json_t *report = json_of(0, "env CUDA_MODULE_LOADING=EAGER tenshm mem --json -- "
                                "tenshm run -n 2 tests/command/observe-gpu work");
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
    process_finish(parent);
}
END_TEST

int main(int argc, char **argv)
{
    if (argc > 1)
        use_gpu(strcmp(argv[1], "fork") == 0);
    require_gpu();
    TCase *tests = test_case("observe-gpu");
    tcase_add_test(tests, doctor_shares_device_memory_between_two_processes);
    tcase_add_test(tests, gpu_memory_agrees_with_nvidia_smi);
    tcase_add_test(tests, contexts_and_eager_loading_are_reported);
    tcase_add_test(tests, children_forked_after_cuda_have_no_context);
    return run_case(tests);
}
