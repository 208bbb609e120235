/* The owner's side of a pool. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "core/error.h"
#include "core/reserved.h"
#include "core/util.h"
#include "pool/launch.h"
#include "pool/protocol.h"

struct tenshm_pool {
    struct tsm_clofork_fd socket; /* Closed in forked children, which do not own the pool. */
    pid_t supervisor;
    char program[256];
    bool answered; /* The supervisor has got as far as supervising. */

    int outcome; /* Once no event can follow, what tenshm_pool_next() gives, and why. */
    char reason[TSM_ERROR_SIZE];
    struct tenshm_pool_event first_failure; /* Its status is 0 if no rank has failed. */
};

static int check_options(const struct tenshm_pool_options *options)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_pool_options, options));
    if (options->workers < 1 || options->workers > TENSHM_MAX_WORKERS)
        return tsm_fail(EINVAL, "a pool has 1 to %d workers, not %u", TENSHM_MAX_WORKERS,
                        options->workers);
    if ((unsigned)options->start > TENSHM_START_FORK_SERVER ||
        (unsigned)options->restart > TENSHM_RESTART_ALWAYS)
        return tsm_fail(EINVAL, "a pool's `start` or `restart` is none of its enum's values");
    if (options->start == TENSHM_START_FORK)
        return options->function ? 0 : tsm_fail(EINVAL, "forked workers need a `function`");
    return options->argv && options->argv[0] ? 0 : tsm_fail(EINVAL, "this pool needs an `argv`");
}

int tenshm_pool_start(const struct tenshm_pool_options *options, struct tenshm_pool **out)
{
    TSM_TRY(check_options(options));
    TSM_AUTO_FREE struct tenshm_pool *pool = calloc(1, sizeof(*pool));
    if (!pool)
        return tsm_fail_memory();
    if (options->start != TENSHM_START_FORK)
        snprintf(pool->program, sizeof(pool->program), "%s", options->argv[0]);
    TSM_TRY(tsm_pool_launch(options, &pool->socket, &pool->supervisor));
    *out = TSM_TAKE(pool);
    return 0;
}

static void send_order(struct tenshm_pool *pool, struct tsm_pool_order order)
{
    int saved = errno;
    /* Closing must not hang on a supervisor that has stopped reading; it is killed instead. */
    int flags = MSG_NOSIGNAL | (order.kind == TSM_POOL_CLOSE ? MSG_DONTWAIT : 0);
    while (pool->socket.open && send(pool->socket.fd, &order, sizeof(order), flags) < 0 &&
           errno == EINTR)
        continue;
    errno = saved;
}

void tenshm_pool_signal(struct tenshm_pool *pool, int pid, int number)
{
    send_order(pool, (struct tsm_pool_order){TSM_POOL_SIGNAL, pid, number});
}

void tenshm_pool_wind_down(struct tenshm_pool *pool)
{
    send_order(pool, (struct tsm_pool_order){TSM_POOL_WIND_DOWN});
}

/* 0, -EOWNERDEAD once the supervisor has exited, -ETIMEDOUT or -EINTR. Sets no message. */
static int receive(struct tenshm_pool *pool, int64_t deadline, struct tsm_pool_news *news)
{
    for (;;) {
        ssize_t size = recv(pool->socket.fd, news, sizeof(*news), MSG_DONTWAIT);
        pool->answered |= size > 0;
        if (size >= 0)
            return size == sizeof(*news) ? 0 : -EOWNERDEAD;
        /* It exited with orders unread. That is reported ahead of the news that it sent. */
        if (errno == ECONNRESET)
            continue;
        if (errno != EAGAIN)
            return -EOWNERDEAD;

        int64_t left = deadline - tsm_now();
        if (left <= 0)
            return -ETIMEDOUT;
        struct timespec limit = {left / TSM_SECOND, left % TSM_SECOND};
        if (ppoll(&(struct pollfd){pool->socket.fd, POLLIN}, 1, &limit, NULL) < 0 && errno == EINTR)
            return -EINTR;
    }
}

static int explain_last_news(const struct tenshm_pool *pool, const struct tsm_pool_news *news)
{
    if (news->kind == TSM_POOL_ALL_ENDED)
        return tsm_fail(ECHILD, "all of the pool's workers have ended");
    errno = news->error;
    if (news->kind == TSM_POOL_NO_PROGRAM)
        return tsm_fail_errno("cannot run '%s'", pool->program);
    return tsm_fail_errno("cannot start a worker");
}

static int explain_silence(const struct tenshm_pool *pool)
{
    if (pool->answered)
        return tsm_fail(EOWNERDEAD, "the pool's supervisor (pid %d) died, and its workers with it",
                        pool->supervisor);
    return tsm_fail(EOWNERDEAD, "the pool's supervisor (pid %d) ended before it started a worker",
                    pool->supervisor);
}

static int conclude(struct tenshm_pool *pool, int outcome)
{
    send_order(pool, (struct tsm_pool_order){TSM_POOL_CLOSE});
    snprintf(pool->reason, sizeof(pool->reason), "%s", tenshm_error());
    return pool->outcome = outcome;
}

static int next_event(struct tenshm_pool *pool, int64_t deadline, struct tenshm_pool_event *out)
{
    if (!pool->socket.open)
        return tsm_fail(EINVAL, "only the process that started a pool can wait for it");
    if (pool->outcome)
        return tsm_fail(-pool->outcome, "%s", pool->reason);

    struct tsm_pool_news news;
    int result = receive(pool, deadline, &news);
    if (result == -ETIMEDOUT)
        return tsm_fail(ETIMEDOUT, "timed out waiting for the pool's workers");
    if (result == -EINTR)
        return tsm_fail(EINTR, "interrupted while waiting for the pool's workers");
    if (result < 0)
        return conclude(pool, explain_silence(pool));
    if (news.kind == TSM_POOL_ALL_ENDED)
        pool->first_failure = news.event;
    if (news.kind != TSM_POOL_EVENT)
        return conclude(pool, explain_last_news(pool, &news));
    *out = news.event;
    return 0;
}

int tenshm_pool_next(struct tenshm_pool *pool, double timeout, struct tenshm_pool_event *out)
{
    return next_event(pool, tsm_deadline(timeout), out);
}

int tenshm_pool_join(struct tenshm_pool *pool, double timeout)
{
    int64_t deadline = tsm_deadline(timeout);
    struct tenshm_pool_event event;
    int result;
    while ((result = next_event(pool, deadline, &event)) == 0)
        continue;
    if (result != -ECHILD)
        return result;
    if (pool->first_failure.status == 0)
        return 0;
    return tsm_fail(ECANCELED, "worker %u %s", pool->first_failure.rank,
                    tenshm_pool_status_text(pool->first_failure.status));
}

int tenshm_pool_fd(const struct tenshm_pool *pool)
{
    return pool->socket.open ? pool->socket.fd : -1;
}

/* Whether the supervisor exits by `deadline`. */
static bool await_exit(struct tenshm_pool *pool, int64_t deadline)
{
    struct tsm_pool_news news;
    int result;
    while ((result = receive(pool, deadline, &news)) == 0 || result == -EINTR)
        continue;
    return result == -EOWNERDEAD;
}

static void dismiss_supervisor(struct tenshm_pool *pool)
{
    send_order(pool, (struct tsm_pool_order){TSM_POOL_CLOSE});
    /* A fork server that is still loading has no workers, and is not worth waiting for. */
    bool exited = await_exit(pool, tsm_now() + 50 * TSM_MILLISECOND) ||
                  (pool->answered && await_exit(pool, tsm_now() + 5 * TSM_POOL_GRACE));
    if (!exited) /* Its socket is open, so the pid is still its own. */
        kill(pool->supervisor, SIGKILL);
    while (waitpid(pool->supervisor, NULL, 0) < 0 && errno == EINTR)
        continue;
}

void tenshm_pool_close(struct tenshm_pool *pool)
{
    if (!pool)
        return;
    if (pool->socket.open)
        dismiss_supervisor(pool);
    tsm_clofork_close(&pool->socket);
    free(pool);
}

int tenshm_pool_supervise(int (*fork_worker)(void), unsigned *rank)
{
    TSM_AUTO_CLOSE int socket = -1;
    TSM_TRY(tsm_pool_inherit_socket(&socket));
    return tsm_pool_supervise(socket, fork_worker, rank);
}

int tenshm_pool_rank(void)
{
    const char *text = getenv("TENSHM_RANK");
    if (!text)
        return -1;
    char *end;
    long rank = strtol(text, &end, 10);
    return end != text && !*end && rank >= 0 && rank < TENSHM_MAX_WORKERS ? (int)rank : -1;
}

const char *tenshm_pool_status_text(int status)
{
    static _Thread_local char text[96];
    if (status < 0)
        snprintf(text, sizeof(text), "was killed by signal %d (%s)", -status, strsignal(-status));
    else
        snprintf(text, sizeof(text), "exited with status %d", status);
    return text;
}
