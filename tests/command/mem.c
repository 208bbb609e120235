/*
 * `tenshm mem`, on process trees whose memory is known. Given the name of a role, this program is
 * the process that is measured.
 */
#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "tests/support/json-reports.h"
#include "tools/mem/mem.h"

enum { WORKERS = 3, DATA = 96, WRITTEN = 16, FRESH = 8 }; /* Sizes are in MiB. */

/* Under the name of a CUDA library, this program's variables are that library's. */
static char variables[40 * TSM_MIB];

/* ---- The processes that are measured ------------------------------------------------------- */

static char *fill(size_t mebibytes, int flags, int fd)
{
    char *block = mmap(NULL, mebibytes * TSM_MIB, PROT_READ | PROT_WRITE, flags, fd, 0);
    REQUIRE(block != MAP_FAILED);
    madvise(block, mebibytes * TSM_MIB, MADV_NOHUGEPAGE);
    return memset(block, 1, mebibytes * TSM_MIB);
}

static char *allocate(size_t mebibytes)
{
    return fill(mebibytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

static void load_library(const char *path, size_t mebibytes)
{
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    REQUIRE(fd >= 0 && unlink(path) == 0 && ftruncate(fd, (off_t)(mebibytes * TSM_MIB)) == 0);
    fill(mebibytes, MAP_PRIVATE, fd);
}

static void map_every_part(void)
{
    char folder[] = "mem-XXXXXX";
    REQUIRE(mkdtemp(folder) && chdir(folder) == 0);
    load_library("libcublasLt.so.13", 40);
    load_library("libtorch_cuda.so", 30);
    load_library("torch notes.txt", 20);
    REQUIRE(chdir("..") == 0 && rmdir(folder) == 0);
    fill(10, MAP_SHARED | MAP_ANONYMOUS, -1);
    allocate(50);
}

static void read_dataset(void)
{
    struct tenshm_dataset *dataset;
    REQUIRE(tenshm_dataset_open("data", 0, &dataset) == 0);
    REQUIRE(!memchr(tenshm_dataset_array(dataset, "x")->data, 2, DATA * TSM_MIB));
}

static void write_to_view(void)
{
    struct tenshm_dataset *dataset;
    void *view;
    REQUIRE(tenshm_dataset_open("data", 0, &dataset) == 0);
    REQUIRE(!tenshm_dataset_private_view(dataset, tenshm_dataset_array(dataset, "x")->data, &view));
    memset(view, 1, WRITTEN * TSM_MIB);
}

static void start_workers(char **argv)
{
    char *data = allocate(DATA);
    for (int i = 0; i < WORKERS; i++) {
        if (fork() != 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (argv[2])
            execv(argv[0], (char *[]){argv[0], argv[2], NULL});
        memset(data, 2, WRITTEN * TSM_MIB);
        allocate(FRESH);
        return;
    }
}

/* `tenshm mem` sees the peak, and then sees that it has passed. */
static void have_peak(void)
{
    char *data = allocate(DATA);
    puts("my own output");
    await_mem_sample(getpid());
    munmap(data, DATA * TSM_MIB);
    await_mem_sample(getpid());
    exit(0);
}

static void fail_once_sampled(void)
{
    await_mem_sample(getpid());
    exit(7);
}

static _Noreturn void run_role(char **argv)
{
    const char *role = argv[1];
    if (strcmp(role, "parts") == 0)
        map_every_part();
    else if (strcmp(role, "parent") == 0)
        start_workers(argv);
    else if (strcmp(role, "copy") == 0)
        allocate(DATA);
    else if (strcmp(role, "attach") == 0)
        read_dataset();
    else if (strcmp(role, "view") == 0)
        write_to_view();
    else if (strcmp(role, "peak") == 0)
        have_peak();
    else if (strcmp(role, "fail") == 0)
        fail_once_sampled();
    else if (strcmp(role, "sampled") == 0)
        await_mem_sample(getpid());
    else if (strcmp(role, "variables") == 0)
        explicit_bzero(variables, sizeof(variables));
    else if (strcmp(role, "secret") == 0)
        prctl(PR_SET_DUMPABLE, 0);
    else if (strcmp(role, "idle") != 0)
        prctl(PR_SET_NAME, role);
    REQUIRE(write(STDOUT_FILENO, "up\n", 3) == 3);
    for (;;)
        pause();
}

/* ---- Tests --------------------------------------------------------------------------------- */

/* Start this program in a role, and wait until its processes are up. They die with the test. */
static pid_t start_role(const char *role, unsigned processes)
{
    char command[128];
    snprintf(command, sizeof(command), "tests/command/mem %s", role);
    struct process process = process_start(command);
    await_output(process.out, "up", processes);
    return process.pid;
}

static json_t *measure(const char *role, unsigned processes)
{
    return json_of(0, "tenshm mem --json %d", start_role(role, processes));
}

static void create_data(void)
{
    struct tenshm_dataset *dataset;
    ASSERT_OK(tenshm_dataset_create(
        "data", &(struct tenshm_array){"x", TENSHM_U8, 1, {DATA * TSM_MIB}}, 1, NULL, &dataset));
}

START_TEST(each_kind_of_mapping_is_its_own_part)
{
    json_t *report = measure("parts", 1);
    ASSERT_MIB(report, "total.parts.cuda_libraries.private_bytes", 40);
    ASSERT_MIB(report, "total.parts.framework_libraries.private_bytes", 30);
    ASSERT_MIB(report, "total.parts.other_files.private_bytes", 20);
    ASSERT_MIB(report, "total.parts.shared_segments.rss_bytes", 10);
    ASSERT_MIB(report, "total.parts.heap.pss_bytes", 50);
    ASSERT_MIB(report, "total.parts.unattributed.rss_bytes", 0);
    ASSERT_MIB(report, "further_worker.host_bytes", 140);
    ck_assert_double_eq(number_at(report, "workers"), 0);
}
END_TEST

START_TEST(a_librarys_variables_are_not_heap)
{
    char path[64], command[160];
    snprintf(path, sizeof(path), "tests/libcublas.so.%d", getpid());
    ck_assert_int_eq(link("tests/command/mem", path), 0);
    snprintf(command, sizeof(command), "%s variables", path);
    struct process process = process_start(command);
    await_output(process.out, "up", 1);
    json_t *report = json_of(0, "tenshm mem --json %d", process.pid);
    unlink(path);
    ASSERT_MIB(report, "total.parts.cuda_libraries.private_bytes", 40);
    ASSERT_MIB(report, "total.parts.heap.private_bytes", 0);
}
END_TEST

START_TEST(totals_agree_with_the_kernels)
{
    json_t *report = measure("parent", 1 + WORKERS);
    int64_t rss = 0, pss = 0, tables = 0;
    ck_assert_uint_eq(json_array_size(at(report, "processes")), 1 + WORKERS);
    for (size_t i = 0; i <= WORKERS; i++) {
        pid_t pid = (pid_t)number_at(json_array_get(at(report, "processes"), i), "pid");
        rss += proc_read_field(pid, "smaps_rollup", "Rss:");
        pss += proc_read_field(pid, "smaps_rollup", "Pss:");
        tables += proc_read_field(pid, "status", "VmPTE:");
    }
    ck_assert_double_eq(number_at(report, "total.rss_bytes"), (double)rss);
    ck_assert_double_eq(number_at(report, "total.page_table_bytes"), (double)tables);
    /* Every process that starts or ends changes the shares of libc. */
    ck_assert_double_eq_tol(number_at(report, "total.pss_bytes"), (double)pss, TSM_MIB);
}
END_TEST

START_TEST(a_mapping_that_is_listed_again_counts_once)
{
    char smaps[] = "1000-9000 rw-p 00000000 00:00 0   [heap]\nRss:  32 kB\nVmFlags: rd wr\n"
                   "1000-a000 rw-p 00000000 00:00 0   [heap]\nRss:  32 kB\nVmFlags: rd wr\n"
                   "b000-c000 rw-p 00000000 00:00 0 \nRss:   4 kB\nVmFlags: rd wr\n";
    struct mem_process process = {0};
    ck_assert_uint_eq(mem_read_mappings(fmemopen(smaps, strlen(smaps), "r"), &process), 2);
    ck_assert_int_eq(process.usage.parts[MEM_HEAP].rss, 36 * 1024);
}
END_TEST

START_TEST(copies_after_fork_are_told_from_new_memory)
{
    json_t *report = measure("parent", 1 + WORKERS);
    ASSERT_MIB(report, "processes.0.parts.fork_copies.rss_bytes", 0);
    ASSERT_MIB(report, "processes.1.parts.fork_copies.private_bytes", WRITTEN);
    ASSERT_MIB(report, "processes.1.parts.heap.private_bytes", FRESH);
    ASSERT_MIB(report, "further_worker.host_bytes", WRITTEN + FRESH);
    ck_assert_double_eq(number_at(report, "workers"), WORKERS);
    ck_assert(FINDING(report, "fork_copies") && !FINDING(report, "parent_data_not_copied"));
}
END_TEST

START_TEST(a_parents_data_is_ruled_out_when_no_worker_has_it)
{
    json_t *report = measure("parent idle", 1 + WORKERS);
    ASSERT_MIB(report, "further_worker.host_bytes", 0);
    ck_assert(FINDING(report, "parent_data_not_copied") && !FINDING(report, "private_data"));
}
END_TEST

START_TEST(private_copies_of_data_are_reported)
{
    json_t *report = measure("parent copy", 1 + WORKERS);
    ASSERT_MIB(report, "further_worker.host_bytes", DATA);
    ASSERT_MIB(report, "total.parts.fork_copies.rss_bytes", 0);
    ck_assert(FINDING(report, "private_data") && !FINDING(report, "parent_data_not_copied"));
}
END_TEST

START_TEST(a_shared_dataset_is_counted_once)
{
    create_data();
    json_t *report = measure("parent attach", 1 + WORKERS);
    ASSERT_MIB(report, "total.parts.shared_segments.rss_bytes", WORKERS * DATA);
    ASSERT_MIB(report, "total.parts.shared_segments.pss_bytes", DATA);
    ASSERT_MIB(report, "further_worker.host_bytes", 0);
    ck_assert(!FINDING(report, "private_data"));
}
END_TEST

START_TEST(writes_to_a_private_view_are_the_writers)
{
    create_data();
    ASSERT_MIB(measure("view", 1), "total.parts.heap.private_bytes", WRITTEN);
}
END_TEST

START_TEST(a_command_is_shown_at_its_peak)
{
    json_t *report = json_of(0, "tenshm mem --json -- tests/command/mem peak");
    ASSERT_MIB(report, "total.parts.heap.pss_bytes", DATA);
    ck_assert_uint_eq(json_array_size(at(report, "processes")), 1);
}
END_TEST

START_TEST(a_commands_orphans_are_followed)
{
    json_t *report = json_of(0, "tenshm mem --json -- sh -c '(tests/command/mem peak &) | cat'");
    ASSERT_MIB(report, "total.parts.heap.pss_bytes", DATA);
}
END_TEST

START_TEST(a_failed_command_is_still_reported)
{
    json_t *report = json_of(1, "tenshm mem --json -- tests/command/mem fail");
    ck_assert_double_eq(number_at(report, "command.status"), 7);
}
END_TEST

START_TEST(a_signal_is_passed_on_and_the_report_follows)
{
    struct process mem = process_start("tenshm mem -- tests/command/mem sampled");
    await_output(mem.out, "up", 1);
    process_signal(mem, SIGINT);
    struct outcome outcome = process_finish(mem);
    ck_assert_int_eq(outcome.status, -SIGINT);
    ASSERT_CONTAINS(outcome.out, "Verdict");
}
END_TEST

START_TEST(odd_names_neither_confuse_it_nor_steer_the_terminal)
{
    char command[64];
    pid_t pid = start_role("'\033[2J) Z 1 \xff\n'", 1);
    snprintf(command, sizeof(command), "tenshm mem --each %d", pid);
    char *text = process_run(command).out;
    ASSERT_CONTAINS(text, "\\x1b[2J) Z 1 \\xff\\n");
    ck_assert_double_eq(number_at(json_of(0, "tenshm mem --json %d", pid), "processes.0.ppid"),
                        getpid());
}
END_TEST

START_TEST(what_cannot_be_read_is_reported)
{
    /* Without this capability, even root cannot look into a process that is not dumpable. */
    prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE), prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN);
    prctl(PR_CAPBSET_DROP, CAP_PERFMON);
    json_t *report = measure("parent secret", 1 + WORKERS);
    ck_assert(json_is_false(at(report, "processes.1.readable")));
    ck_assert(!json_object_get(at(report, "processes.1"), "rss_bytes"));
    ASSERT_CONTAINS(text_at(report, "not_attributed.0.text"), "3 of the processes");
}
END_TEST

START_TEST(with_no_operand_it_shows_the_users_processes)
{
    start_role("a-name-to-find", 1);
    ck_assert(entry_with(at(json_of(0, "tenshm mem --json"), "processes"), "command",
                         "tests/command/mem a-name-to-find"));
}
END_TEST

START_TEST(bad_operands_are_refused)
{
    assert_refused("tenshm mem 2147483647", 1, "there is no running process 2147483647");
    assert_refused("tenshm mem -- ./absent", 1, "cannot run './absent': No such file");
    assert_refused("tenshm mem python", 2, "to run a command, put -- before it");
    assert_refused("tenshm mem --", 2, "expected a command after --");
    assert_refused("tenshm mem 1 -- true", 2, "did not expect '1'");
}
END_TEST

int main(int argc, char **argv)
{
    if (argc > 1)
        run_role(argv);
    TCase *tests = test_case("mem");
    tcase_add_test(tests, each_kind_of_mapping_is_its_own_part);
    tcase_add_test(tests, a_librarys_variables_are_not_heap);
    tcase_add_test(tests, totals_agree_with_the_kernels);
    tcase_add_test(tests, a_mapping_that_is_listed_again_counts_once);
    tcase_add_test(tests, copies_after_fork_are_told_from_new_memory);
    tcase_add_test(tests, a_parents_data_is_ruled_out_when_no_worker_has_it);
    tcase_add_test(tests, private_copies_of_data_are_reported);
    tcase_add_test(tests, a_shared_dataset_is_counted_once);
    tcase_add_test(tests, writes_to_a_private_view_are_the_writers);
    tcase_add_test(tests, a_command_is_shown_at_its_peak);
    tcase_add_test(tests, a_commands_orphans_are_followed);
    tcase_add_test(tests, a_failed_command_is_still_reported);
    tcase_add_test(tests, a_signal_is_passed_on_and_the_report_follows);
    tcase_add_test(tests, odd_names_neither_confuse_it_nor_steer_the_terminal);
    tcase_add_test(tests, what_cannot_be_read_is_reported);
    tcase_add_test(tests, with_no_operand_it_shows_the_users_processes);
    tcase_add_test(tests, bad_operands_are_refused);
    return run_case(tests);
}
