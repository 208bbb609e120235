/* The cost of observing: how long `tenshm mem` takes, and how much `tenshm top` slows a ring. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/harness/harness.h"
#include "tenshm.h"
#include "tools/common/clock.h"
#include "tools/common/options.h"

enum { PROCESSES = 100, MEM_ROUNDS = 9, TOP_ROUNDS = 61, MESSAGE_BYTES = 64, BURST = 1000 };
#define WINDOW_SECONDS 0.1
#define TOP_INTERVAL "0.1"

static pid_t start_silently(char *const *argv)
{
    pid_t pid = fork();
    BENCH_REQUIRE(pid >= 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
        BENCH_REQUIRE(execvp(argv[0], argv) == 0);
    }
    return pid;
}

static struct tenshm_pool *start_pool(struct tenshm_pool_options options)
{
    struct tenshm_pool *pool;
    struct tenshm_pool_event event;
    BENCH_OK(tenshm_pool_start(&options, &pool));
    for (unsigned i = 0; i < options.workers; i++)
        BENCH_OK(tenshm_pool_next(pool, TENSHM_FOREVER, &event));
    bench_sleep(WINDOW_SECONDS);
    return pool;
}

static int idle(void *context, unsigned rank)
{
    (void)context, (void)rank;
    return pause();
}

static void time_mem(const char *scenario, enum tenshm_start start)
{
    struct tenshm_pool *pool = start_pool((struct tenshm_pool_options){
        PROCESSES, start, (char *[]){"sleep", "1000", NULL}, .function = idle});
    char self[16];
    snprintf(self, sizeof(self), "%d", getpid());
    double seconds[MEM_ROUNDS];
    for (int i = 0; i < MEM_ROUNDS; i++) {
        int status;
        double began = cli_now();
        pid_t mem = start_silently((char *[]){"tools/tenshm", "mem", self, NULL});
        BENCH_REQUIRE(waitpid(mem, &status, 0) == mem && status == 0);
        seconds[i] = cli_now() - began;
    }
    bench_report(scenario, "tenshm mem", "time", 1e3 * bench_percentile(seconds, MEM_ROUNDS, 0.5),
                 "ms");
    tenshm_pool_close(pool);
}

static int produce(void *ring, unsigned rank)
{
    for (char message[MESSAGE_BYTES] = {0};;)
        BENCH_OK(tenshm_ring_put(ring, message, sizeof(message), rank, TENSHM_FOREVER));
}

static double consume(struct tenshm_ring *ring)
{
    char buffer[MESSAGE_BYTES];
    struct tenshm_message message;
    double began = cli_now(), count = 0;
    for (; cli_now() - began < WINDOW_SECONDS; count += BURST)
        for (int i = 0; i < BURST; i++)
            BENCH_OK(tenshm_ring_get(ring, buffer, sizeof(buffer), TENSHM_FOREVER, &message));
    return count / (cli_now() - began);
}

/* Windows alternate, with top stopped in every other one. */
static void time_ring_under_top(void)
{
    static const char scenario[] = "64 B ring, top every " TOP_INTERVAL " s";
    struct tenshm_ring *ring;
    BENCH_OK(tenshm_ring_create(NULL, NULL, &ring));
    pid_t top = start_silently((char *[]){"tools/tenshm", "top", "-d", TOP_INTERVAL, NULL});
    struct tenshm_pool *pool = start_pool(
        (struct tenshm_pool_options){1, TENSHM_START_FORK, .function = produce, .context = ring});
    double alone[TOP_ROUNDS], watched[TOP_ROUNDS], ratios[TOP_ROUNDS];
    double cpu = bench_cpu_seconds(top);
    for (int i = 0; i < TOP_ROUNDS; i++) {
        BENCH_REQUIRE(kill(top, SIGSTOP) == 0);
        alone[i] = consume(ring);
        BENCH_REQUIRE(kill(top, SIGCONT) == 0);
        watched[i] = consume(ring);
        ratios[i] = watched[i] / alone[i];
    }
    double share = (bench_cpu_seconds(top) - cpu) / (TOP_ROUNDS * WINDOW_SECONDS);
    bench_report(scenario, "watched", "top's CPU", 100 * share, "% of a core");
    BENCH_REQUIRE(waitpid(top, NULL, WNOHANG) == 0 && kill(top, SIGKILL) == 0);
    bench_report(scenario, "alone", "throughput", bench_percentile(alone, TOP_ROUNDS, 0.5),
                 "messages/s");
    bench_report(scenario, "watched", "throughput", bench_percentile(watched, TOP_ROUNDS, 0.5),
                 "messages/s");
    bench_report(scenario, "watched", "median of paired ratios",
                 bench_percentile(ratios, TOP_ROUNDS, 0.5), "x");
    waitpid(top, NULL, 0);
    tenshm_pool_close(pool);
    tenshm_ring_close(ring);
}

int main(int argc, char **argv)
{
    static const struct argp argp = {cli_json_options, NULL, NULL,
                                     "Time mem and top. Run it from the build folder."};
    bench_begin("observe", cli_parse(&argp, argc, argv, NULL, 0, 0).json);
    time_mem("100 spawned processes", TENSHM_START_SPAWN);
    time_mem("100 forked processes", TENSHM_START_FORK);
    time_ring_under_top();
    return 0;
}
