#include "command.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum { ALIVE_PIPE_FD = 9, TIMEOUT_MS = 20000 };

struct command_launch {
    const char *command;
    struct process process;
};

static void exec_command(void *argument)
{
    const struct command_launch *launch = argument;
    char *script;
    REQUIRE(asprintf(&script, "PATH=$PWD/tools:$PWD:$PATH; exec %s", launch->command) > 0);
    REQUIRE(dup2(launch->process.out, STDOUT_FILENO) >= 0);
    REQUIRE(dup2(launch->process.err, STDERR_FILENO) >= 0);
    REQUIRE(fcntl(launch->process.alive_pipe, F_DUPFD, ALIVE_PIPE_FD) >= 0);
    REQUIRE(execlp("sh", "sh", "-c", script, NULL) == 0);
}

static int open_log(void)
{
    int file = memfd_create("log", MFD_CLOEXEC);
    REQUIRE(file >= 0 && fcntl(file, F_SETFL, O_APPEND) == 0);
    return file;
}

struct process process_start(const char *command)
{
    struct gate alive_pipe = gate_new();
    struct command_launch launch = {command, {0, open_log(), open_log(), alive_pipe.fds[1]}};
    launch.process.pid = child_start(exec_command, &launch);
    close(alive_pipe.fds[1]);
    launch.process.alive_pipe = alive_pipe.fds[0];
    return launch.process;
}

static char *read_log(int file)
{
    struct stat status;
    REQUIRE(fstat(file, &status) == 0);
    char *text = calloc((size_t)status.st_size + 1, 1);
    REQUIRE(text && pread(file, text, (size_t)status.st_size, 0) >= 0);
    return text;
}

struct outcome process_finish(struct process process)
{
    int status;
    REQUIRE(waitpid(process.pid, &status, 0) == process.pid);
    ck_assert_msg(poll(&(struct pollfd){process.alive_pipe, 0}, 1, TIMEOUT_MS) == 1,
                  "a descendant outlived the command");
    struct outcome outcome = {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
                              read_log(process.out), read_log(process.err)};
    close(process.out);
    close(process.err);
    close(process.alive_pipe);
    return outcome;
}

struct outcome process_run(const char *command)
{
    return process_finish(process_start(command));
}

void process_signal(struct process process, int number)
{
    REQUIRE(process.pid > 0 && kill(process.pid, number) == 0);
}

static unsigned count_output(int file, const char *text)
{
    TSM_AUTO_FREE char *log = read_log(file);
    unsigned count = 0;
    for (const char *at = log; (at = strstr(at, text)); at++)
        count++;
    return count;
}

void await_output(int file, const char *text, unsigned times)
{
    for (int waited = 0; count_output(file, text) < times; waited++) {
        ck_assert_msg(waited < TIMEOUT_MS, "no '%s' in: %s", text, read_log(file));
        usleep(1000);
    }
}

void await_mem_sample(pid_t pid)
{
    /*
     * Each sample opens the process's smaps once. The first open may belong to a sample that had
     * already begun, and the third shows that the second sample is over. A `tenshm mem` with no
     * operand, run by another suite, could add three more.
     */
    enum { OPENS = 6 };
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/smaps", pid);
    /* This keeps the inode. /proc could otherwise drop it, and make a new one that is not watched.
     */
    TSM_AUTO_CLOSE int smaps = open(path, O_PATH | O_CLOEXEC);
    TSM_AUTO_CLOSE int events = inotify_init1(IN_CLOEXEC);
    REQUIRE(smaps >= 0 && events >= 0 && inotify_add_watch(events, path, IN_OPEN) >= 0);
    for (int i = 0; i < OPENS; i++) {
        struct inotify_event event;
        REQUIRE(poll(&(struct pollfd){events, POLLIN}, 1, TIMEOUT_MS) == 1);
        REQUIRE(read(events, &event, sizeof(event)) == sizeof(event));
    }
}

size_t children_of(pid_t parent, pid_t *children, size_t capacity)
{
    char path[64], list[4096] = "";
    snprintf(path, sizeof(path), "/proc/%d/task/%d/children", parent, parent);
    TSM_AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0 || read(file, list, sizeof(list) - 1) <= 0)
        return 0;
    size_t count = 0;
    for (char *at = list; count < capacity && (children[count] = (pid_t)strtol(at, &at, 10)) > 0;)
        count++;
    return count;
}

void assert_refused(const char *command, int status, const char *text)
{
    struct outcome outcome = process_run(command);
    ck_assert_msg(outcome.status == status, "status %d from %s: %s", outcome.status, command,
                  outcome.err);
    char *rest = outcome.err, *first_line = strsep(&rest, "\n");
    ASSERT_CONTAINS(first_line, text);
    ck_assert_msg(rest && (status != 1 || !*rest), "not one line, but also: %s", rest);
}
