#include "pool/launch.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>

#include "core/error.h"
#include "core/os/module.h"
#include "core/util.h"
#include "pool/protocol.h"

enum { DEFAULT_MAX_FAILURES = 5 };

/* Returns a NULL-terminated list of `first` followed by `rest`. Release it with free(). */
static char **prepend(char *first, char *const *rest)
{
    size_t count = 0;
    while (rest && rest[count])
        count++;
    char **joined = calloc(count + 2, sizeof(*joined));
    for (size_t i = 0; joined && i <= count; i++)
        joined[i] = i ? rest[i - 1] : first;
    return joined;
}

static int spawn_program(char *const *argv, char *const *environment, int socket, pid_t *out)
{
    char variable[48];
    snprintf(variable, sizeof(variable), TSM_POOL_SOCKET "=%d", socket);
    TSM_AUTO_FREE char **variables = prepend(variable, environment ? environment : environ);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    /* Duplicating the socket onto itself clears close-on-exec in the child alone. */
    if (!variables || posix_spawn_file_actions_adddup2(&actions, socket, socket) != 0)
        return tsm_fail_memory();

    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    int failure = posix_spawnp(out, argv[0], &actions, &attributes, argv, variables);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    errno = failure;
    return failure ? tsm_fail_errno("cannot run '%s'", argv[0]) : 0;
}

static int spawn_spawner(const struct tenshm_pool_options *options, int socket, pid_t *out)
{
    char path[PATH_MAX];
    tsm_module_path("tenshm-spawner", path);
    TSM_AUTO_FREE char **argv = prepend(path, options->argv);
    return argv ? spawn_program(argv, options->environment, socket, out) : tsm_fail_memory();
}

/*
 * Reset the signal handlers as exec would, because they refer to the owner's state. Then unblock
 * all signals.
 */
static void reset_signals(void)
{
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            signal(number, SIG_DFL);
    }
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
}

static _Noreturn void run_forked(const struct tenshm_pool_options *options, int socket)
{
    reset_signals();
    unsigned rank;
    if (tsm_pool_supervise(socket, NULL, &rank) < 0)
        _exit(1);
    close(socket);
    int status = options->function(options->context, rank);
    fflush(NULL);
    _exit(status);
}

static _Noreturn void run_forked_server(const struct tenshm_pool_options *options, int socket,
                                        const sigset_t *owner_mask)
{
    char number[16];
    snprintf(number, sizeof(number), "%d", socket);
    if (setenv(TSM_POOL_SOCKET, number, 1) < 0)
        _exit(1);
    pthread_sigmask(SIG_SETMASK, owner_mask, NULL);
    int status = options->function(options->context, 0);
    fflush(NULL);
    _exit(status);
}

/* Leave the owner's process group, and drop the signals that came while this was part of it. */
static void leave_group(const sigset_t *blocked)
{
    setpgid(0, 0);
    while (sigtimedwait(blocked, NULL, &(struct timespec){0}) > 0)
        continue;
}

static int fork_supervisor(const struct tenshm_pool_options *options,
                           struct tsm_clofork_fd *supervisor_end, pid_t *out)
{
    fflush(NULL); /* Otherwise every worker would write the buffered output again. */
    int socket = supervisor_end->fd;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    *out = tsm_fork_keeping_fd(supervisor_end);
    if (*out == 0) {
        leave_group(&all);
        if (options->start == TENSHM_START_FORK_SERVER)
            run_forked_server(options, socket, &before);
        run_forked(options, socket);
    }
    int result = *out < 0 ? tsm_fail_errno("cannot start a pool") : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result;
}

/*
 * If the owner has closed stdin, stdout or stderr, neither end of the socket may take its number.
 */
static bool adopt_above_stdio(struct tsm_clofork_fd *own, int fd)
{
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (moved >= 0)
        tsm_clofork_adopt(own, moved);
    return moved >= 0;
}

/*
 * The fork lock is held because a child that another thread forked meanwhile would keep the socket
 * open, and so hide the death of the owner or the supervisor.
 */
static int open_socket(struct tsm_clofork_fd *owner_end, struct tsm_clofork_fd *supervisor_end)
{
    int ends[2] = {-1, -1};
    tsm_fork_lock();
    bool opened = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0 &&
                  adopt_above_stdio(owner_end, ends[0]) &&
                  adopt_above_stdio(supervisor_end, ends[1]);
    int result = opened ? 0 : tsm_fail_errno("cannot start a pool");
    tsm_close_fd(&ends[0]);
    tsm_close_fd(&ends[1]);
    tsm_fork_unlock();
    return result;
}

static int launch(const struct tenshm_pool_options *options, struct tsm_clofork_fd *socket,
                  pid_t *supervisor)
{
    TSM_CLEANUP(tsm_clofork_close) struct tsm_clofork_fd supervisor_end = {0};
    TSM_TRY(open_socket(socket, &supervisor_end));
    struct tsm_pool_config config = {TSM_POOL_PROTOCOL, options->workers, options->restart,
                                     options->max_failures ? options->max_failures
                                                           : DEFAULT_MAX_FAILURES};
    if (send(socket->fd, &config, sizeof(config), MSG_NOSIGNAL) < 0)
        return tsm_fail_errno("cannot start a pool");
    if (options->start == TENSHM_START_FORK || !options->argv)
        return fork_supervisor(options, &supervisor_end, supervisor);
    if (options->start == TENSHM_START_SPAWN)
        return spawn_spawner(options, supervisor_end.fd, supervisor);
    return spawn_program(options->argv, options->environment, supervisor_end.fd, supervisor);
}

int tsm_pool_launch(const struct tenshm_pool_options *options, struct tsm_clofork_fd *socket,
                    pid_t *supervisor)
{
    int result = launch(options, socket, supervisor);
    if (result < 0)
        tsm_clofork_close(socket);
    return result;
}
