#include "timed-workers.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/harness/harness.h"
#include "tools/common/clock.h"

struct timed_workers *timed_workers_new(void)
{
    struct timed_workers *workers = bench_shared_memory(sizeof(*workers));
    BENCH_REQUIRE(pipe(workers->start_pipe) == 0);
    return workers;
}

void timed_workers_add(struct timed_workers *workers,
                       void (*work)(struct timed_worker *worker, void *context), void *context)
{
    BENCH_REQUIRE(workers->count < MOST_TIMED_WORKERS);
    struct timed_worker *worker = &workers->by_index[workers->count];
    worker->index = workers->count++;
    worker->group = workers;
    pid_t pid = fork();
    BENCH_REQUIRE(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(workers->start_pipe[1]);
        work(worker, context);
        _exit(EXIT_FAILURE);
    }
    worker->pid = pid;
}

void timed_worker_wait_for_start(struct timed_worker *worker)
{
    char byte;
    worker->ready = true;
    BENCH_REQUIRE(read(worker->group->start_pipe[0], &byte, 1) == 0);
}

static void require_alive(const struct timed_worker *worker)
{
    siginfo_t ended = {0};
    BENCH_REQUIRE(waitid(P_PID, (id_t)worker->pid, &ended, WEXITED | WNOHANG | WNOWAIT) == 0);
    BENCH_REQUIRE(ended.si_pid == 0 && "a worker has failed");
}

static double add_counts(const struct timed_workers *workers, unsigned split, double sign,
                         double sums[2])
{
    for (unsigned i = 0; i < workers->count; i++)
        sums[i >= split] += sign * (double)workers->by_index[i].operations;
    return cli_now();
}

void timed_workers_measure(struct timed_workers *workers, double warm_up, double seconds,
                           unsigned split, double rates[2])
{
    for (unsigned i = 0; i < workers->count; i++)
        for (; !workers->by_index[i].ready; bench_sleep(0.001))
            require_alive(&workers->by_index[i]);
    close(workers->start_pipe[1]);
    bench_sleep(warm_up);
    rates[0] = rates[1] = 0;
    workers->measuring = true;
    double start = add_counts(workers, split, -1, rates);
    bench_sleep(seconds);
    double elapsed = add_counts(workers, split, 1, rates) - start;
    workers->measuring = false;
    rates[0] /= elapsed;
    rates[1] /= elapsed;
    for (unsigned i = 0; i < workers->count; i++)
        require_alive(&workers->by_index[i]);
}

void timed_workers_kill(struct timed_workers *workers)
{
    /* Stop them all before killing any, so that none has time to complain of a dead peer. */
    for (unsigned i = 0; i < workers->count; i++)
        kill(workers->by_index[i].pid, SIGSTOP);
    for (unsigned i = 0; i < workers->count; i++)
        kill(workers->by_index[i].pid, SIGKILL);
    for (unsigned i = 0; i < workers->count; i++)
        waitid(P_PID, (id_t)workers->by_index[i].pid, &(siginfo_t){0}, WEXITED | WNOWAIT);
}

void timed_workers_free(struct timed_workers *workers)
{
    for (unsigned i = 0; i < workers->count; i++)
        waitpid(workers->by_index[i].pid, NULL, 0);
    close(workers->start_pipe[0]);
    munmap(workers, sizeof(*workers));
}
