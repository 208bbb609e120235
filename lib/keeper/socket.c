#include "keeper/socket.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "core/error.h"
#include "core/lifetime/singleton-lock.h"
#include "core/util.h"

/* The socket is the file tenshm-post.UID.NAMESPACE; see singleton-lock.h. */
#define SOCKET_PURPOSE "post"

union control {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(sizeof(int) * TSM_KEEPER_MAX_FDS)];
};

static struct sockaddr_un address_of(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    return address;
}

static int bind_at(void *unused, const char *path)
{
    (void)unused;
    struct sockaddr_un address = address_of(path);
    TSM_AUTO_CLOSE int bound = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    /* bind() gives the file the socket's own mode, so no other user can ever write to it. */
    if (bound >= 0 && fchmod(bound, 0600) == 0 &&
        bind(bound, (const struct sockaddr *)&address, sizeof(address)) == 0)
        return tsm_take_fd(&bound);
    return errno == EADDRINUSE ? -EEXIST
                               : tsm_fail_errno("cannot make the keeper's socket %s", path);
}

static int remove_socket(void *unused, const char *path, const struct stat *status)
{
    (void)unused, (void)status;
    unlink(path);
    return 0;
}

int tsm_keeper_files_open(const char *ns, int *lock, int *socket_fd)
{
    TSM_AUTO_CLOSE int locked = tsm_singleton_lock_take(TSM_KEEPER_PURPOSE, ns);
    TSM_TRY(locked);
    /* Any socket that is there is a dead keeper's. */
    int bound = tsm_singleton_file_each(SOCKET_PURPOSE, ns, remove_socket, NULL);
    if (bound < 0 || (bound = tsm_singleton_file_make(SOCKET_PURPOSE, ns, bind_at, NULL)) < 0) {
        tsm_singleton_lock_remove(TSM_KEEPER_PURPOSE, ns, locked);
        return bound;
    }
    *lock = tsm_take_fd(&locked);
    *socket_fd = bound;
    return 0;
}

bool tsm_keeper_lock_exists(int lock)
{
    struct stat status;
    return fstat(lock, &status) == 0 && status.st_nlink > 0;
}

void tsm_keeper_files_remove(const char *ns, int lock)
{
    if (!tsm_keeper_lock_exists(lock))
        return;
    tsm_singleton_file_each(SOCKET_PURPOSE, ns, remove_socket, NULL);
    tsm_singleton_lock_remove(TSM_KEEPER_PURPOSE, ns, lock);
}

/*
 * Requests carry descriptors, so they must never reach another user. Checking the file again after
 * connecting shows that nobody else had the name in between.
 */
static int connect_to(void *sender, const char *path, const struct stat *before)
{
    struct sockaddr_un address = address_of(path);
    struct stat after;
    if (!S_ISSOCK(before->st_mode))
        return 0;
    bool connected =
        connect(*(int *)sender, (const struct sockaddr *)&address, sizeof(address)) == 0;
    int code = connected ? 1 : -errno;
    return tsm_shm_is_ours(path, &after) && after.st_ino == before->st_ino ? code : -ENOENT;
}

int tsm_keeper_connect(const char *ns)
{
    TSM_AUTO_CLOSE int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0)
        return -errno;
    int found = tsm_singleton_file_each(SOCKET_PURPOSE, ns, connect_to, &sender);
    TSM_TRY(found);
    return found ? tsm_take_fd(&sender) : -ENOENT;
}

int tsm_keeper_send(int socket, const struct tsm_keeper_message *message)
{
    union control control = {0};
    struct iovec body = {(void *)&message->body, sizeof(message->body)};
    struct msghdr header = {.msg_iov = &body, .msg_iovlen = 1};
    if (message->fd_count > 0) {
        size_t size = sizeof(int) * message->fd_count;
        header.msg_control = control.bytes;
        header.msg_controllen = CMSG_SPACE(size);
        control.alignment = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), message->fds, size);
    }
    return sendmsg(socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int tsm_keeper_receive(int socket, struct tsm_keeper_message *message)
{
    union control control;
    struct iovec body = {&message->body, sizeof(message->body)};
    struct msghdr header = {.msg_iov = &body,
                            .msg_iovlen = 1,
                            .msg_control = control.bytes,
                            .msg_controllen = CMSG_LEN(sizeof(message->fds))};
    message->fd_count = 0;
    ssize_t size = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return -errno;
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        message->fd_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(message->fds, CMSG_DATA(rights), sizeof(int) * message->fd_count);
    }
    if (header.msg_flags & MSG_CTRUNC)
        return -EMFILE;
    return size == sizeof(message->body) ? 0 : -EPIPE;
}

void tsm_keeper_message_close_fds(struct tsm_keeper_message *message)
{
    while (message->fd_count > 0)
        tsm_close_fd(&message->fds[--message->fd_count]);
}
