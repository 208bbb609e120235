/* Starting the keeper, so that it is nobody's child and keeps nothing of its starter's open. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "core/error.h"
#include "core/lifetime/singleton-lock.h"
#include "core/os/module.h"
#include "core/util.h"
#include "keeper/client.h"
#include "keeper/socket.h"

#ifndef SYS_close_range
#define SYS_close_range 436 /* Linux 5.9 */
#endif

enum { STACK_SIZE = 256 * 1024 };

struct keeper_launch {
    char path[PATH_MAX];
    char *arguments[3];
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    int error;
    unsigned low_fd, high_fd; /* The two descriptors that the keeper gets. */
};

/*
 * The copies of the starter's descriptors would outlast the start by a moment. If the starter were
 * killed then, they would hold its objects, and a rerun would find their names taken. This does
 * nothing before Linux 5.9, where the keeper closes them a little later.
 */
static void close_other_fds(unsigned low, unsigned high)
{
    if (low > 0)
        syscall(SYS_close_range, 0, low - 1, 0);
    if (high > low + 1)
        syscall(SYS_close_range, low + 1, high - 1, 0);
    syscall(SYS_close_range, high + 1, UINT_MAX, 0);
}

static int spawn_keeper(void *argument)
{
    struct keeper_launch *launch = argument;
    close_other_fds(launch->low_fd, launch->high_fd);
    pid_t keeper;
    launch->error = posix_spawn(&keeper, launch->path, &launch->actions, &launch->attributes,
                                launch->arguments, (char *[]){NULL});
    return 0;
}

/*
 * A plain child would hold up a caller that waits for all its children, and a double fork would
 * copy the caller's page tables. So an intermediate process that shares our memory, and raises no
 * SIGCHLD, spawns the keeper and exits.
 */
static int spawn_orphan(struct keeper_launch *launch)
{
    char *stack = mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED)
        return errno;
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    pid_t intermediate = clone(spawn_keeper, stack + STACK_SIZE, CLONE_VM | CLONE_VFORK, launch);
    if (intermediate < 0 && errno == EINVAL) /* qemu-user refuses a clone() without SIGCHLD. */
        intermediate =
            clone(spawn_keeper, stack + STACK_SIZE, CLONE_VM | CLONE_VFORK | SIGCHLD, launch);
    int error = intermediate < 0 ? errno : launch->error;
    if (intermediate > 0)
        waitpid(intermediate, NULL, __WALL);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    munmap(stack, STACK_SIZE);
    return error;
}

static void prepare_launch(struct keeper_launch *launch, int lock, int socket)
{
    tsm_module_path("tenshm-keeper", launch->path);
    launch->low_fd = (unsigned)(lock < socket ? lock : socket);
    launch->high_fd = (unsigned)(lock < socket ? socket : lock);
    posix_spawn_file_actions_init(&launch->actions);
    posix_spawn_file_actions_adddup2(&launch->actions, lock, TSM_KEEPER_LOCK_FD);
    posix_spawn_file_actions_adddup2(&launch->actions, socket, TSM_KEEPER_SOCKET_FD);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        posix_spawn_file_actions_addopen(&launch->actions, fd, "/dev/null", O_RDWR, 0);

    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_init(&launch->attributes);
    posix_spawnattr_setsigmask(&launch->attributes, &none);
    posix_spawnattr_setsigdefault(&launch->attributes, &all);
    posix_spawnattr_setflags(&launch->attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
}

/* We take the lock and bind the socket, and hand both over, so requests can be sent at once. */
static int launch_keeper(const char *ns)
{
    TSM_AUTO_CLOSE int lock = -1, socket = -1;
    int code = tsm_keeper_files_open(ns, &lock, &socket);
    if (code < 0)
        return code == -EBUSY ? 0 : code;

    /* Move the socket to a high number, or the dup2() of the lock could overwrite it. */
    TSM_AUTO_CLOSE int high_socket = fcntl(socket, F_DUPFD_CLOEXEC, TSM_KEEPER_SOCKET_FD + 1);
    struct keeper_launch launch = {.arguments = {"tenshm-keeper", (char *)ns, NULL}};
    prepare_launch(&launch, lock, high_socket);
    int error = high_socket < 0 ? EMFILE : spawn_orphan(&launch);
    posix_spawn_file_actions_destroy(&launch.actions);
    posix_spawnattr_destroy(&launch.attributes);
    if (error == 0)
        return 0;
    tsm_close_fd(&socket); /* Close first, since removing the files needs a free descriptor. */
    tsm_keeper_files_remove(ns, lock);
    errno = error;
    return tsm_fail_errno("cannot start %s", launch.path);
}

uint64_t tsm_keeper_identity(const char *ns)
{
    return tsm_singleton_lock_identity(TSM_KEEPER_PURPOSE, ns);
}

int tsm_keeper_ensure(const char *ns)
{
    if (tsm_keeper_identity(ns) != 0)
        return 0;
    /* A child forked now would inherit the keeper's lock, and so hide the keeper's death. */
    tsm_fork_lock();
    int code = launch_keeper(ns);
    tsm_fork_unlock();
    return code;
}
