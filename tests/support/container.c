#include "container.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "payload.h"

enum { NOBODY = 65534 };

bool use_private_shm(unsigned mebibytes)
{
    char options[32];
    snprintf(options, sizeof(options), "size=%um", mebibytes);
    return unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", "/dev/shm", "tmpfs", 0, options) == 0;
}

static bool try_private_shm(void)
{
    return use_private_shm(1);
}

bool can_use_private_shm(void)
{
    return succeeds_in_child(try_private_shm);
}

bool leave_root(void)
{
    /*
     * Changing user makes /proc/self root's. A real user's process would have undone that by
     * exec(), so we do it with PR_SET_DUMPABLE.
     */
    return geteuid() != 0 || (setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 &&
                              setuid(NOBODY) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0);
}

static bool write_text(const char *path, const char *text)
{
    TSM_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd >= 0 && write(fd, text, strlen(text)) > 0;
}

bool enter_pod(unsigned shm_mebibytes)
{
    if (!leave_root())
        return false;
    char user[32], group[32];
    snprintf(user, sizeof(user), "%u %u 1", geteuid(), geteuid());
    snprintf(group, sizeof(group), "%u %u 1", getegid(), getegid());
    return unshare(CLONE_NEWUSER) == 0 && write_text("/proc/self/setgroups", "deny") &&
           write_text("/proc/self/uid_map", user) && write_text("/proc/self/gid_map", group) &&
           use_private_shm(shm_mebibytes);
}

/* It creates an object to see that the new user can run the keeper from the build folder. */
static bool try_pod(void)
{
    struct tenshm_dict *dict;
    return enter_pod(8) && tenshm_dict_create(NULL, 0, &dict) == 0 &&
           unshare(CLONE_NEWPID | CLONE_NEWNET) == 0;
}

bool can_enter_pod(void)
{
    if (succeeds_in_child(try_pod))
        return true;
    puts("skipped: the tests that need an ordinary user with namespaces of its own");
    fflush(stdout);
    return false;
}

struct launch {
    void (*body)(void *argument);
    void *argument;
    struct gate adopted;
    pid_t *pid;
};

static void fork_into_container(void *argument)
{
    const struct launch *launch = argument;
    REQUIRE(unshare(CLONE_NEWPID | CLONE_NEWNET) == 0);
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child > 0) {
        *launch->pid = child;
        return;
    }
    close(launch->adopted.fds[1]);
    gate_wait(&launch->adopted);
    close(launch->adopted.fds[0]);
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    REQUIRE(syscall(SYS_capset, &header, none) == 0 && getpid() == 1 && geteuid() != 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    launch->body(launch->argument);
}

/*
 * A process can make only one PID namespace. So an intermediate child makes it, forks the
 * container's process and exits, and we adopt that process as a subreaper.
 */
pid_t container_start(void (*body)(void *argument), void *argument)
{
    struct launch launch = {body, argument, gate_new(), shared_memory(sizeof(pid_t))};
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    child_join(child_start(fork_into_container, &launch));
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 0) == 0);
    gate_open(&launch.adopted);
    pid_t pid = *launch.pid;
    munmap(launch.pid, sizeof(pid));
    close(launch.adopted.fds[0]);
    close(launch.adopted.fds[1]);
    return pid;
}
