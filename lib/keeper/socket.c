#include "keeper/socket.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "core/error.h"
#include "core/lifetime/singleton-lock.h"
#include "core/util.h"

#define SOCKET_ROLE "post"

union control {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(sizeof(int) * TSM_LETTER_FDS)];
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

int tsm_post_open(const char *ns, int *claim, int *socket_fd)
{
    TSM_AUTO_CLOSE int claimed = tsm_claim_take(TSM_KEEPER_ROLE, ns);
    TSM_TRY(claimed);
    int bound = tsm_role_each(SOCKET_ROLE, ns, remove_socket, NULL); /* A dead keeper's. */
    if (bound < 0 || (bound = tsm_role_make(SOCKET_ROLE, ns, bind_at, NULL)) < 0) {
        tsm_claim_end(TSM_KEEPER_ROLE, ns, claimed);
        return bound;
    }
    *claim = tsm_take_fd(&claimed);
    *socket_fd = bound;
    return 0;
}

bool tsm_post_is_current(int claim)
{
    struct stat status;
    return fstat(claim, &status) == 0 && status.st_nlink > 0;
}

void tsm_post_remove(const char *ns, int claim)
{
    if (!tsm_post_is_current(claim))
        return;
    tsm_role_each(SOCKET_ROLE, ns, remove_socket, NULL);
    tsm_claim_end(TSM_KEEPER_ROLE, ns, claim);
}

/* Letters carry descriptors. Looking again shows that no stranger had the name in between. */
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

int tsm_post_connect(const char *ns)
{
    TSM_AUTO_CLOSE int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0)
        return -errno;
    int found = tsm_role_each(SOCKET_ROLE, ns, connect_to, &sender);
    TSM_TRY(found);
    return found ? tsm_take_fd(&sender) : -ENOENT;
}

int tsm_post_send(int socket, const struct tsm_letter *letter)
{
    union control control = {0};
    struct iovec body = {(void *)&letter->body, sizeof(letter->body)};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (letter->fd_count > 0) {
        size_t size = sizeof(int) * letter->fd_count;
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(size);
        control.alignment = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), letter->fds, size);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int tsm_post_receive(int socket, struct tsm_letter *letter)
{
    union control control;
    struct iovec body = {&letter->body, sizeof(letter->body)};
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = CMSG_LEN(sizeof(letter->fds))};
    letter->fd_count = 0;
    ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0)
        return -errno;
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        letter->fd_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(letter->fds, CMSG_DATA(rights), sizeof(int) * letter->fd_count);
    }
    if (message.msg_flags & MSG_CTRUNC)
        return -EMFILE;
    return size == sizeof(letter->body) ? 0 : -EPIPE;
}

void tsm_letter_close_fds(struct tsm_letter *letter)
{
    while (letter->fd_count > 0)
        tsm_close_fd(&letter->fds[--letter->fd_count]);
}
