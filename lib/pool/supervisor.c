/*
 * The supervisor is the process between a pool's owner and its workers. It starts the workers,
 * replaces them, and kills them if the owner dies. It never blocks on the owner.
 *
 * PR_SET_PDEATHSIG fires when the thread that forked a process ends. The supervisor therefore forks
 * all workers from one thread, which lasts as long as the supervisor does.
 */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "pool/backlog.h"

/* A worker that fails sooner than this after its start counts towards `max_failures`. */
#define SHORT_LIFE (10 * TSM_SECOND)
/*
 * This is the least time between two starts of a rank. After a failure, the rank also waits this
 * long for each failure in a row, up to MAX_RESTART_DELAYS of them.
 */
#define RESTART_DELAY (10 * TSM_MILLISECOND)
enum { MAX_RESTART_DELAYS = 10 };
/* While this many retired workers are running, a worker is replaced only once it has ended. */
enum { MAX_RETIRED = TENSHM_MAX_WORKERS };

struct rank {
    /*
     * The worker's pid, or 0 if there is none. No other process or process group can get this
     * number until the worker is reaped.
     */
    pid_t pid;
    int64_t start_at;   /* When to start its next worker, or TSM_NEVER. */
    int64_t changed_at; /* When its worker last started or ended. */
    unsigned failures;
    /* tenshm sent the worker a signal to end it, so its death does not count as a failure. */
    bool signalled;
    int kill_pipe; /* Open while there is a worker; see arm_kill_pipe(). */
    int status;    /* The status of its last worker, once that has ended. */
    unsigned number;
};

struct supervisor {
    int socket;
    pid_t pid;
    struct tsm_pool_config config;
    /* One entry for each rank, followed by entries for retired workers, of which some are free. */
    struct rank *ranks;
    size_t capacity;
    unsigned entries;
    unsigned running;
    bool closing;    /* The owner wants no more reports. */
    int64_t kill_at; /* The end of the grace period, or TSM_NEVER. */
    struct tsm_backlog backlog;

    /* The supervisor changes these settings for itself, and each worker gets them back. */
    sigset_t worker_mask;
    struct sigaction worker_sigchld;
    struct rlimit worker_files;
};

/*
 * The SIGCHLD handler writes to this eventfd to wake the main loop. An interrupted poll() would not
 * be enough, because in a fork server any thread may receive the signal.
 */
static int child_ended = -1;

static void on_sigchld(int number)
{
    (void)number;
    int saved = errno;
    eventfd_write(child_ended, 1);
    errno = saved;
}

static void signal_workers(struct supervisor *self, pid_t pid, int number)
{
    for (struct rank *rank = self->ranks; rank < self->ranks + self->entries; rank++) {
        if (rank->pid == 0 || (pid != 0 && pid != rank->pid))
            continue;
        rank->signalled |= number == SIGKILL || number == SIGTERM || number == SIGINT;
        kill(-rank->pid, number);
        if (getpgid(rank->pid) != rank->pid)
            kill(rank->pid, number);
    }
}

static void wind_down(struct supervisor *self)
{
    self->config.restart = TENSHM_RESTART_NEVER;
    for (unsigned i = 0; i < self->config.workers; i++)
        self->ranks[i].start_at = TSM_NEVER;
}

static void end_workers(struct supervisor *self, int number)
{
    wind_down(self);
    signal_workers(self, 0, number);
    if (self->kill_at == TSM_NEVER)
        self->kill_at = tsm_now() + TSM_POOL_GRACE;
}

/* Move a worker to a free entry, so that its rank can start another. */
static void retire(struct supervisor *self, pid_t pid)
{
    unsigned from = 0, to = self->config.workers;
    while (from < self->config.workers && self->ranks[from].pid != pid)
        from++;
    while (to < self->entries && self->ranks[to].pid != 0)
        to++;
    if (pid <= 0 || from == self->config.workers || to == self->config.workers + MAX_RETIRED)
        return;
    if (!tsm_list_reserve(&self->ranks, &self->capacity, to + 1, sizeof(*self->ranks)))
        return;
    self->entries = tsm_max(self->entries, to + 1);
    self->ranks[to] = self->ranks[from];
    self->ranks[from].pid = 0;
    if (self->config.restart != TENSHM_RESTART_NEVER)
        self->ranks[from].start_at = self->ranks[from].changed_at + RESTART_DELAY;
}

/* Tell the owner why there will be no workers. This needs no memory, which may be what ran out. */
static void report_failure(int socket, int error)
{
    struct tsm_pool_report report = {.kind = TSM_POOL_FORK_FAILED, .error = error};
    send(socket, &report, sizeof(report), MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void queue_report(struct supervisor *self, struct tsm_pool_report report)
{
    if (!tsm_backlog_add(&self->backlog, report)) {
        report_failure(self->socket, ENOMEM);
        _exit(1);
    }
}

/* Returns when to replace the worker that has just ended with `status`, or TSM_NEVER. */
static int64_t schedule_replacement(const struct supervisor *self, struct rank *rank, int status)
{
    int64_t now = tsm_now();
    if (status == 0 || now - rank->changed_at >= SHORT_LIFE)
        rank->failures = 0;
    else if (!rank->signalled)
        rank->failures++;

    bool wanted = self->config.restart == TENSHM_RESTART_ALWAYS ||
                  (self->config.restart == TENSHM_RESTART_FAILED && status != 0);
    if (!wanted || rank->failures >= self->config.max_failures)
        return TSM_NEVER;
    return (int64_t)tsm_max(rank->changed_at + RESTART_DELAY,
                            now + tsm_min(rank->failures, MAX_RESTART_DELAYS) * RESTART_DELAY);
}

static void record_exit(struct supervisor *self, unsigned index, int status)
{
    struct rank *rank = &self->ranks[index];
    kill(-rank->pid, SIGKILL); /* Kill any processes that the worker left running. */
    if (index < self->config.workers)
        rank->start_at = schedule_replacement(self, rank, status);
    struct tenshm_pool_event event = {rank->number, rank->pid, true, rank->start_at != TSM_NEVER,
                                      status};
    queue_report(self, (struct tsm_pool_report){.kind = TSM_POOL_EVENT, .event = event});
    close(rank->kill_pipe);
    rank->pid = 0;
    rank->status = status;
    rank->changed_at = tsm_now();
    self->running--;
}

/*
 * Find the rank that failed first and was not replaced. This is decided only at the end, because
 * winding down can cancel a replacement that was already reported.
 */
static struct tenshm_pool_event first_failure(const struct supervisor *self)
{
    struct tenshm_pool_event first = {0};
    for (unsigned i = 0; i < self->config.workers; i++) {
        const struct rank *rank = &self->ranks[i];
        if (rank->status != 0 &&
            (!first.ended || rank->changed_at < self->ranks[first.rank].changed_at))
            first = (struct tenshm_pool_event){.rank = i, .ended = true, .status = rank->status};
    }
    return first;
}

static void reap_workers(struct supervisor *self)
{
    eventfd_t count;
    if (eventfd_read(child_ended, &count) < 0)
        return;
    for (;;) {
        siginfo_t child = {0};
        if (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || child.si_pid == 0)
            return;
        for (unsigned i = 0; i < self->entries; i++)
            if (self->ranks[i].pid == child.si_pid)
                record_exit(self, i,
                            child.si_code == CLD_EXITED ? child.si_status : -child.si_status);
        waitpid(child.si_pid, NULL, 0);
    }
}

static void handle_commands(struct supervisor *self)
{
    struct tsm_pool_command command;
    ssize_t size;
    while ((size = recv(self->socket, &command, sizeof(command), MSG_DONTWAIT)) ==
           sizeof(command)) {
        if (command.kind == TSM_POOL_SIGNAL) {
            signal_workers(self, command.pid, command.signal);
        } else if (command.kind == TSM_POOL_WIND_DOWN) {
            wind_down(self);
        } else if (command.kind == TSM_POOL_RETIRE) {
            retire(self, command.pid);
        } else {
            self->closing = true;
            end_workers(self, SIGTERM);
        }
    }
    if (size >= 0 || errno != EAGAIN) { /* The owner is dead. */
        self->closing = true;
        end_workers(self, SIGKILL);
        close(tsm_take_fd(&self->socket));
    }
}

static void export_number(const struct supervisor *self, const char *name, unsigned value)
{
    char text[16];
    snprintf(text, sizeof(text), "%u", value);
    if (setenv(name, text, 1) < 0) {
        report_failure(self->socket, errno);
        _exit(1);
    }
}

/*
 * PR_SET_PDEATHSIG kills a worker when the supervisor dies, but not the processes that the worker
 * has started. So each worker also keeps a pipe whose other end only the supervisor has, and asks
 * the kernel to send SIGKILL to its whole process group when that end closes.
 */
static void arm_kill_pipe(const struct supervisor *self, const int ends[2])
{
    for (unsigned i = 0; i < self->entries; i++)
        if (self->ranks[i].pid != 0)
            close(self->ranks[i].kill_pipe);
    close(ends[1]);
    fcntl(ends[0], F_SETOWN, -getpid());
    fcntl(ends[0], F_SETSIG, SIGKILL);
    fcntl(ends[0], F_SETFL, O_ASYNC);
    fcntl(ends[0], F_SETFD, 0);
    setrlimit(RLIMIT_NOFILE, &self->worker_files);
}

static void become_worker(struct supervisor *self, unsigned index, const int kill_pipe[2])
{
    setpgid(0, 0);
    arm_kill_pipe(self, kill_pipe);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != self->pid)
        _exit(1);
    export_number(self, "TENSHM_RANK", index);
    export_number(self, "TENSHM_WORKERS", self->config.workers);
    sigaction(SIGCHLD, &self->worker_sigchld, NULL);
    close(tsm_take_fd(&child_ended));
    free(self->backlog.reports);
    pthread_sigmask(SIG_SETMASK, &self->worker_mask, NULL);
}

/* Returns true in the new worker, and false in the supervisor. */
static bool start_worker(struct supervisor *self, unsigned index, int (*fork_worker)(void))
{
    int kill_pipe[2] = {-1, -1};
    pid_t pid = pipe2(kill_pipe, O_CLOEXEC) < 0 ? -1 : fork_worker();
    if (pid == 0) {
        become_worker(self, index, kill_pipe);
        return true;
    }
    tsm_close_fd(&kill_pipe[0]);
    if (pid < 0) {
        queue_report(self, (struct tsm_pool_report){.kind = TSM_POOL_FORK_FAILED, .error = errno});
        tsm_close_fd(&kill_pipe[1]);
        end_workers(self, SIGTERM);
        return false;
    }
    /* The worker does this too, so that the group exists whichever runs first. */
    setpgid(pid, pid);
    struct rank *rank = &self->ranks[index];
    *rank = (struct rank){
        pid, TSM_NEVER, tsm_now(), rank->failures, .kill_pipe = kill_pipe[1], .number = index};
    self->running++;
    queue_report(self, (struct tsm_pool_report){.kind = TSM_POOL_EVENT, .event = {index, pid}});
    return false;
}

static unsigned next_rank_to_start(const struct supervisor *self)
{
    unsigned first = 0;
    for (unsigned i = 1; i < self->config.workers; i++)
        if (self->ranks[i].start_at < self->ranks[first].start_at)
            first = i;
    return first;
}

static void sleep_until(const struct supervisor *self, int64_t until)
{
    struct pollfd sources[] = {{child_ended, POLLIN},
                               {self->socket, POLLIN | (self->backlog.count ? POLLOUT : 0)}};
    int milliseconds = until == TSM_NEVER ? -1 : (int)(tsm_timeout(until) * 1000 + 0.999);
    poll(sources, TSM_COUNT(sources), milliseconds);
}

/* The supervisor's main loop. It returns only in a new worker, and gives that worker's rank. */
static unsigned supervise(struct supervisor *self, int (*fork_worker)(void))
{
    for (bool all_ended = false;;) {
        if (self->socket >= 0)
            handle_commands(self);
        reap_workers(self);
        if (tsm_now() >= self->kill_at) {
            signal_workers(self, 0, SIGKILL);
            self->kill_at = TSM_NEVER;
        }

        unsigned next = next_rank_to_start(self);
        int64_t start_at = self->ranks[next].start_at;
        if (start_at <= tsm_now() && start_worker(self, next, fork_worker))
            return next;
        if (start_at == TSM_NEVER && self->running == 0 && !all_ended) {
            all_ended = true;
            queue_report(
                self, (struct tsm_pool_report){TSM_POOL_ALL_ENDED, .event = first_failure(self)});
        }
        tsm_backlog_send(&self->backlog, self->socket);
        if (self->closing)
            tsm_backlog_clear(&self->backlog);
        if (all_ended && self->backlog.count == 0)
            _exit(0);
        sleep_until(self, start_at < self->kill_at ? start_at : self->kill_at);
    }
}

/*
 * Block every signal but SIGCHLD. A signal must not end the supervisor, because it has to stay to
 * end the workers when the owner closes the pool or dies.
 */
static void set_up_signals(struct supervisor *self)
{
    sigset_t all_but_children;
    sigfillset(&all_but_children);
    sigdelset(&all_but_children, SIGCHLD);
    pthread_sigmask(SIG_SETMASK, &all_but_children, &self->worker_mask);
    struct sigaction action = {.sa_handler = on_sigchld, .sa_flags = SA_RESTART | SA_NOCLDSTOP};
    sigaction(SIGCHLD, &action, &self->worker_sigchld);
}

/*
 * Make /dev/null the standard input. Workers are outside the terminal's foreground process group,
 * so reading from the terminal would stop them.
 */
static int redirect_stdin(void)
{
    int null;
    do /* This also fills a closed stdout or stderr, so that no kill pipe takes its number. */
        null = open("/dev/null", O_RDWR);
    while (null >= 0 && null <= STDERR_FILENO);
    if (null < 0 || dup2(null, STDIN_FILENO) < 0)
        return tsm_fail_errno("cannot open /dev/null");
    close(null);
    return 0;
}

static int set_up(struct supervisor *self)
{
    self->capacity = self->entries = self->config.workers;
    self->ranks = calloc(self->capacity, sizeof(*self->ranks));
    if (!self->ranks)
        return tsm_fail_memory();
    TSM_TRY(redirect_stdin());
    child_ended = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (child_ended < 0)
        return tsm_fail_errno("cannot watch workers");

    /* Raise the limit on open files, because the supervisor needs one for each worker. */
    getrlimit(RLIMIT_NOFILE, &self->worker_files);
    rlim_t max_files = self->worker_files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){max_files, max_files});
    set_up_signals(self);
    return 0;
}

int tsm_pool_supervise(int socket, int (*fork_worker)(void), unsigned *rank)
{
    struct supervisor self = {.socket = socket, .pid = getpid(), .kill_at = TSM_NEVER};
    if (recv(socket, &self.config, sizeof(self.config), MSG_DONTWAIT) != sizeof(self.config) ||
        self.config.protocol != TSM_POOL_PROTOCOL)
        return tsm_fail(EPROTO, "the pool's owner is gone, or uses another version of tenshm");
    int result = set_up(&self);
    if (result < 0)
        report_failure(socket, -result);
    else
        *rank = supervise(&self, fork_worker ? fork_worker : fork);
    free(self.ranks);
    return result;
}

int tsm_pool_inherit_socket(int *out)
{
    const char *number = getenv(TSM_POOL_SOCKET);
    int socket = number ? (int)strtol(number, NULL, 10) : -1;
    if (socket <= STDERR_FILENO || fcntl(socket, F_SETFD, FD_CLOEXEC) < 0)
        return tsm_fail(EINVAL, "no pool started this process; see TENSHM_START_FORK_SERVER");
    unsetenv(TSM_POOL_SOCKET);
    *out = socket;
    return 0;
}
