/* Asking things of the keeper. */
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

static int send_request(const char *ns, const struct tsm_letter *letter)
{
    TSM_AUTO_CLOSE int sender = tsm_post_connect(ns);
    return sender < 0 ? sender : tsm_post_send(sender, letter);
}

/* Gives the socket that the reply comes to. It closes if the keeper dies. */
static int post(const char *ns, struct tsm_letter letter)
{
    int ends[2];
    tsm_fork_lock(); /* A child with a copy of the far end would keep it from closing. */
    int code = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ? -errno : 0;
    if (code == 0) {
        letter.fds[TSM_REPLY_FD] = ends[1];
        code = send_request(ns, &letter);
        close(ends[1]);
        if (code < 0)
            close(ends[0]);
    }
    tsm_fork_unlock();
    return code < 0 ? code : ends[0];
}

/* A signal ends the wait only if the keeper is slow, so a profiler's timer fails no publish. */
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

/* One try, with no message. A descriptor in the reply goes to `memory`. */
static int exchange(const char *ns, struct tsm_letter *letter, int64_t deadline,
                    struct tsm_clofork_fd *memory)
{
    TSM_AUTO_CLOSE int socket = post(ns, *letter);
    TSM_TRY(socket);
    TSM_TRY(await_reply(socket, deadline));
    struct tsm_letter reply;
    tsm_fork_lock();
    int code = tsm_post_receive(socket, &reply);
    if (code == 0 && memory && reply.fd_count == 1)
        tsm_clofork_adopt(memory, reply.fds[--reply.fd_count]);
    tsm_letter_close_fds(&reply);
    tsm_fork_unlock();
    if (code == 0)
        letter->body = reply.body;
    return code;
}

/*
 * The keeper is starting, leaving, dead, or has a full queue. A queue is also full when it holds
 * more of this user's descriptors than `ulimit -n`.
 */
static bool is_passing(int code)
{
    return code == -ENOENT || code == -ECONNREFUSED || code == -ECONNRESET || code == -EPIPE ||
           code == -EAGAIN || code == -ETOOMANYREFS;
}

/* On success the letter's body is the reply's. */
static int ask(const char *ns, struct tsm_letter *letter, struct tsm_clofork_fd *memory)
{
    int64_t started = tsm_now();
    int64_t deadline = started + ANSWER_TIMEOUT;
    int code;
    while (is_passing(code = exchange(ns, letter, deadline, memory))) {
        TSM_TRY(tsm_keeper_ensure(ns));
        if ((code = tsm_back_off(started, deadline)) == -ETIMEDOUT)
            break;
    }
    if (code == -ETIMEDOUT)
        return tsm_fail(ETIMEDOUT, "the process `tenshm-keeper %s` does not answer; resume it", ns);
    errno = -code;
    return code < 0 ? tsm_fail_errno("cannot reach the keeper of the namespace '%s'", ns) : 0;
}

static struct tsm_letter letter_about(enum tsm_request request, const struct tsm_segment *segment)
{
    return (struct tsm_letter){.body = {.request = request, .id = segment ? segment->id : 0},
                               .fd_count = TSM_REPLY_FD + 1};
}

static void enclose(struct tsm_letter *letter, int fd)
{
    letter->fds[letter->fd_count++] = fd;
}

/*
 * Gives the descriptor, to close afterwards. It is a new one with no hold, or a letter that waits
 * in the keeper's queue would keep the object of a dead sender alive.
 */
static int enclose_segment(struct tsm_letter *letter, const struct tsm_segment *segment)
{
    int fd = tsm_file_reopen(segment->fd, O_RDONLY);
    if (fd >= 0)
        enclose(letter, fd);
    return fd;
}

static int fail_refused(const struct tsm_segment *segment, int code)
{
    errno = -code;
    return tsm_fail_errno("the keeper cannot look after '%s'", segment->name.text);
}

void tsm_keeper_tidy(const char *ns)
{
    struct tsm_letter letter = letter_about(TSM_TIDY, NULL);
    /* A keeper that was killed has left its files, which the next one takes over and removes. */
    if (exchange(ns, &letter, tsm_now() + TSM_SECOND, NULL) == -ECONNREFUSED)
        tsm_keeper_ensure(ns);
}

int tsm_keeper_deposit(const struct tsm_segment *segment, int memory, uint64_t *keeper)
{
    struct tsm_letter letter = letter_about(TSM_DEPOSIT, segment);
    TSM_AUTO_CLOSE int enclosed = enclose_segment(&letter, segment);
    TSM_TRY(enclosed);
    enclose(&letter, memory);
    TSM_TRY(ask(segment->name.ns, &letter, NULL));
    if (letter.body.code < 0)
        return fail_refused(segment, letter.body.code);
    *keeper = letter.body.id;
    return 0;
}

int tsm_keeper_withdraw(const struct tsm_segment *segment, struct tsm_clofork_fd *memory,
                        uint64_t *keeper)
{
    struct tsm_letter letter = letter_about(TSM_WITHDRAW, segment);
    TSM_TRY(ask(segment->name.ns, &letter, memory));
    *keeper = letter.body.id;
    int code = letter.body.code;
    return code < 0 && code != -ENODATA ? fail_refused(segment, code) : code;
}

int tsm_keeper_pin(const struct tsm_segment *segment)
{
    struct tsm_letter letter = letter_about(TSM_PIN, segment);
    TSM_AUTO_CLOSE int enclosed = enclose_segment(&letter, segment);
    TSM_TRY(enclosed);
    TSM_TRY(ask(segment->name.ns, &letter, NULL));
    int code = letter.body.code;
    if (code == -ENOMEM || code == -EPERM || code == -EAGAIN)
        return tsm_fail(ENOMEM,
                        "cannot lock the %" PRIu64 " bytes of '%s' in RAM, with a memlock limit of "
                        "%" PRIu64 " bytes for all datasets together; raise `ulimit -l` (Docker: "
                        "--ulimit memlock=-1)",
                        segment->size, segment->name.text, letter.body.detail);
    return code < 0 ? fail_refused(segment, code) : 0;
}

bool tsm_keeper_has_pinned(const struct tsm_segment *segment)
{
    struct tsm_letter letter = letter_about(TSM_IS_PINNED, segment);
    return exchange(segment->name.ns, &letter, tsm_now() + TSM_SECOND, NULL) == 0 &&
           letter.body.code == 0;
}
