#include "children.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "suite.h"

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

void run_children(unsigned count, void (*body)(void *argument), void *argument)
{
    TSM_AUTO_FREE pid_t *children = calloc(count, sizeof(*children));
    for (unsigned i = 0; i < count; i++)
        children[i] = child_start(body, argument);
    for (unsigned i = 0; i < count; i++)
        child_join(children[i]);
}

pid_t child_start_ready(const struct gate *ready, void (*body)(void *argument), void *argument)
{
    pid_t child = child_start(body, argument);
    gate_wait(ready);
    return child;
}

void start_ready_children(pid_t *children, size_t count, struct gate *ready,
                          void (*body)(void *argument), void *argument)
{
    *ready = gate_new();
    for (size_t i = 0; i < count; i++)
        children[i] = child_start(body, argument);
    for (size_t i = 0; i < count; i++) {
        struct pollfd gate = {ready->fds[0], POLLIN};
        ck_assert_msg(poll(&gate, 1, 1000 * WAIT_SECONDS) == 1, "a child never got ready");
        gate_wait(ready);
    }
}

bool succeeds_in_child(bool (*probe)(void))
{
    pid_t child = fork();
    if (child == 0)
        _exit(!probe());
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}
