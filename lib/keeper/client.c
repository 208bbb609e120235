#include "keeper/client.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/socket.h>

#include "core/error.h"
#include "core/os/shm-file.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/socket.h"

/* The keeper answers within microseconds, unless it is stopped or the machine is swamped. */
#define ANSWER_TIMEOUT (10 * TSM_SECOND)
#define WAIT_AFTER_SIGNAL (500 * TSM_MILLISECOND)

static int send_request(const char *ns, const struct tsm_keeper_message *message)
{
    TSM_AUTO_CLOSE int sender = tsm_keeper_connect(ns);
    return sender < 0 ? sender : tsm_keeper_send(sender, message);
}

/*
 * Send a request, and return the socket that the reply will come to. That socket reads end-of-file
 * if the keeper dies.
 */
static int send_with_reply_socket(const char *ns, struct tsm_keeper_message message)
{
    int ends[2];
    /* A child forked now would keep the keeper's end open, and so hide the keeper's death. */
    tsm_fork_lock();
    int code = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ? -errno : 0;
    if (code == 0) {
        message.fds[TSM_REPLY_FD] = ends[1];
        code = send_request(ns, &message);
        close(ends[1]);
        if (code < 0)
            close(ends[0]);
    }
    tsm_fork_unlock();
    return code < 0 ? code : ends[0];
}

/*
 * A signal only shortens the wait, to WAIT_AFTER_SIGNAL. So Ctrl-C ends a wait for a stopped
 * keeper, but a profiler's timer does not make a publish fail.
 */
static int await_reply(int socket, int64_t deadline)
{
    struct pollfd waiting = {.fd = socket, .events = POLLIN};
    int code = -ETIMEDOUT;
    for (int64_t now; (now = tsm_now()) < deadline;) {
        int ready = poll(&waiting, 1, (int)((deadline - now) / TSM_MILLISECOND) + 1);
        if (ready > 0)
            return 0;
        if (ready < 0 && errno == EINTR) {
            code = -EINTR;
            deadline = (int64_t)tsm_min(deadline, tsm_now() + WAIT_AFTER_SIGNAL);
        }
    }
    return code;
}

/* Send the request once, setting no error message. A descriptor in the reply goes to `memory`. */
static int exchange(const char *ns, struct tsm_keeper_message *message, int64_t deadline,
                    struct tsm_clofork_fd *memory)
{
    TSM_AUTO_CLOSE int socket = send_with_reply_socket(ns, *message);
    TSM_TRY(socket);
    TSM_TRY(await_reply(socket, deadline));
    struct tsm_keeper_message reply;
    tsm_fork_lock();
    int code = tsm_keeper_receive(socket, &reply);
    if (code == 0 && memory && reply.fd_count == 1)
        tsm_clofork_adopt(memory, reply.fds[--reply.fd_count]);
    tsm_keeper_message_close_fds(&reply);
    tsm_fork_unlock();
    if (code == 0)
        message->body = reply.body;
    return code;
}

/*
 * Whether to try again, because the keeper is starting, exiting or dead, or has a full queue. A
 * queue is also full when it holds more of this user's descriptors than `ulimit -n`.
 */
static bool is_transient(int code)
{
    return code == -ENOENT || code == -ECONNREFUSED || code == -ECONNRESET || code == -EPIPE ||
           code == -EAGAIN || code == -ETOOMANYREFS;
}

/* Send a request, starting a keeper and retrying as needed. The reply replaces the body. */
static int exchange_with_retries(const char *ns, struct tsm_keeper_message *message,
                                 struct tsm_clofork_fd *memory)
{
    int64_t started = tsm_now();
    int64_t deadline = started + ANSWER_TIMEOUT;
    int code;
    while (is_transient(code = exchange(ns, message, deadline, memory))) {
        TSM_TRY(tsm_keeper_ensure(ns));
        if ((code = tsm_back_off(started, deadline)) == -ETIMEDOUT)
            break;
    }
    if (code == -ETIMEDOUT)
        return tsm_fail(ETIMEDOUT, "the process `tenshm-keeper %s` does not answer; resume it", ns);
    errno = -code;
    return code < 0 ? tsm_fail_errno("cannot reach the keeper of the namespace '%s'", ns) : 0;
}

static struct tsm_keeper_message request_about(enum tsm_keeper_request request,
                                               const struct tsm_segment *segment)
{
    return (struct tsm_keeper_message){
        .body = {.request = request, .id = segment ? segment->id : 0},
        .fd_count = TSM_REPLY_FD + 1};
}

static void add_fd(struct tsm_keeper_message *message, int fd)
{
    message->fds[message->fd_count++] = fd;
}

/*
 * Add a descriptor of the segment, and return it for the caller to close. It is a new
 * description with no hold. Otherwise a message that waits in the keeper's queue would keep a dead
 * sender's object alive.
 */
static int add_segment_fd(struct tsm_keeper_message *message, const struct tsm_segment *segment)
{
    int fd = tsm_file_reopen(segment->fd, O_RDONLY);
    if (fd >= 0)
        add_fd(message, fd);
    return fd;
}

static int fail_refused(const struct tsm_segment *segment, int code)
{
    errno = -code;
    return tsm_fail_errno("the keeper cannot look after '%s'", segment->name.text);
}

void tsm_keeper_drop_dead(const char *ns)
{
    struct tsm_keeper_message message = request_about(TSM_KEEPER_DROP_DEAD, NULL);
    /* A keeper that was killed has left its files, which the next one takes over and removes. */
    if (exchange(ns, &message, tsm_now() + TSM_SECOND, NULL) == -ECONNREFUSED)
        tsm_keeper_ensure(ns);
}

int tsm_keeper_store_fd(const struct tsm_segment *segment, int memory, uint64_t *keeper)
{
    struct tsm_keeper_message message = request_about(TSM_KEEPER_STORE_FD, segment);
    TSM_AUTO_CLOSE int added = add_segment_fd(&message, segment);
    TSM_TRY(added);
    add_fd(&message, memory);
    TSM_TRY(exchange_with_retries(segment->name.ns, &message, NULL));
    if (message.body.code < 0)
        return fail_refused(segment, message.body.code);
    *keeper = message.body.id;
    return 0;
}

int tsm_keeper_fetch_fd(const struct tsm_segment *segment, struct tsm_clofork_fd *memory,
                        uint64_t *keeper)
{
    struct tsm_keeper_message message = request_about(TSM_KEEPER_FETCH_FD, segment);
    TSM_TRY(exchange_with_retries(segment->name.ns, &message, memory));
    *keeper = message.body.id;
    int code = message.body.code;
    return code < 0 && code != -ENODATA ? fail_refused(segment, code) : code;
}

int tsm_keeper_pin(const struct tsm_segment *segment)
{
    struct tsm_keeper_message message = request_about(TSM_KEEPER_PIN, segment);
    TSM_AUTO_CLOSE int added = add_segment_fd(&message, segment);
    TSM_TRY(added);
    TSM_TRY(exchange_with_retries(segment->name.ns, &message, NULL));
    int code = message.body.code;
    if (code == -ENOMEM || code == -EPERM || code == -EAGAIN)
        return tsm_fail(ENOMEM,
                        "cannot lock the %" PRIu64 " bytes of '%s' in RAM, with a memlock limit of "
                        "%" PRIu64 " bytes for all datasets together; raise `ulimit -l` (Docker: "
                        "--ulimit memlock=-1)",
                        segment->size, segment->name.text, message.body.detail);
    return code < 0 ? fail_refused(segment, code) : 0;
}

bool tsm_keeper_has_pinned(const struct tsm_segment *segment)
{
    struct tsm_keeper_message message = request_about(TSM_KEEPER_IS_PINNED, segment);
    return exchange(segment->name.ns, &message, tsm_now() + TSM_SECOND, NULL) == 0 &&
           message.body.code == 0;
}
