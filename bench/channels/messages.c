/* The ring and the queue beside their peers: throughput, latency and round trips. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "core/util.h"
#include "plan.h"
#include "timed-workers.h"
#include "tools/common/clock.h"
#include "transport.h"

enum measure { THROUGHPUT, LATENCY, ROUND_TRIP };

struct message_scenario {
    const char *title;
    const struct transport *const *transports;
    enum measure measure;
    size_t size;
    unsigned senders, receivers;
    /* For latency: the seconds between messages, a load that every transport can bear. */
    double period;
};

static const struct transport *const rings[] = {&ring_transport,
#ifdef HAVE_CK
                                                &ck_single_transport, &ck_multi_transport,
#endif
#ifdef HAVE_BOOST
                                                &boost_transport,
#endif
#ifdef HAVE_ICEORYX
                                                &iceoryx_transport,
#endif
#ifdef HAVE_ZMQ
                                                &zmq_transport,
#endif
                                                &pipe_transport,      NULL};

/* A thousand senders are too many for iceoryx, and of the rest a pipe copes best. */
static const struct transport *const for_many_senders[] = {&ring_transport, &pipe_transport, NULL};

static const struct transport *const in_place[] = {&ring_in_place_transport,
#ifdef HAVE_ICEORYX
                                                   &iceoryx_in_place_transport,
#endif
                                                   NULL};

static const struct transport *const queues[] = {&queue_transport, &redelivering_transport,
#ifdef HAVE_BOOST
                                                 &boost_transport,
#endif
                                                 NULL};

#define KB ((size_t)1 << 10)
#define MB ((size_t)1 << 20)

static const struct message_scenario scenarios[] = {
    {"ring", rings, THROUGHPUT, 16, 1, 1},
    {"ring", rings, THROUGHPUT, 64, 1, 1},
    {"ring", rings, THROUGHPUT, 64, 100, 1},
    {"ring", for_many_senders, THROUGHPUT, 64, 1000, 1},
    {"ring", rings, THROUGHPUT, 500, 1, 1},
    {"ring", rings, THROUGHPUT, 4 * KB, 1, 1},
    {"ring", rings, THROUGHPUT, 4 * KB, 16, 1},
    {"ring", rings, THROUGHPUT, MB, 1, 1},
    {"ring", rings, THROUGHPUT, MB, 100, 1},
    {"in place", in_place, THROUGHPUT, 64, 1, 1},
    {"in place", in_place, THROUGHPUT, MB, 16, 1},
    {"queue", queues, THROUGHPUT, 64, 1, 1},
    {"queue", queues, THROUGHPUT, 64, 16, 16},
    {"queue", queues, THROUGHPUT, 4 * KB, 16, 1},
    {"queue", queues, THROUGHPUT, MB, 1, 1},
    {"queue", queues, THROUGHPUT, MB, 4, 4},
    {"round trip", rings, ROUND_TRIP, 64, 1, 1},
    {"latency", rings, LATENCY, 64, 1, 1, 1e-4},
    {"latency", rings, LATENCY, 64, 16, 1, 1e-4},
    {"latency", rings, LATENCY, MB, 1, 1, 1e-3},
    {"wake-up", rings, LATENCY, 64, 1, 1, 1e-3},
};

struct message_trial {
    const struct message_scenario *scenario;
    const struct transport *transport;
    struct route there, back;
    struct bench_histogram *times; /* Written by one worker. */
};

static void attach(struct message_trial *trial, struct route *route, bool to_send)
{
    if (trial->transport->attach)
        trial->transport->attach(route, to_send);
}

/* A message starts with a time or a count, which is never 0. */
static double *new_message(const struct message_trial *trial)
{
    size_t size = tsm_round_up(trial->scenario->size, 4096);
    double *message = aligned_alloc(4096, size);
    BENCH_REQUIRE(message);
    return memset(message, 1, size);
}

static void send_for_ever(struct timed_worker *worker, void *context)
{
    struct message_trial *trial = context;
    const struct message_scenario *scenario = trial->scenario;
    double *message = new_message(trial), pause = scenario->period * scenario->senders;
    trial->there.sender = worker->index - scenario->receivers;
    attach(trial, &trial->there, true);
    timed_worker_wait_for_start(worker);
    while (scenario->measure == THROUGHPUT)
        trial->transport->send(&trial->there, message);
    for (bench_sleep(pause * trial->there.sender / scenario->senders);; bench_sleep(pause)) {
        *message = cli_now();
        trial->transport->send(&trial->there, message);
    }
}

static void receive_for_ever(struct timed_worker *worker, void *context)
{
    struct message_trial *trial = context;
    enum measure measure = trial->scenario->measure;
    double *message = new_message(trial);
    attach(trial, &trial->there, false);
    if (measure == ROUND_TRIP)
        attach(trial, &trial->back, true);
    timed_worker_wait_for_start(worker);
    for (uint64_t count = 1;; count++) {
        *message = 0;
        trial->transport->receive(&trial->there, message);
        BENCH_REQUIRE(*message != 0);
        if (measure == ROUND_TRIP)
            trial->transport->send(&trial->back, message);
        else if (measure == LATENCY && worker->group->measuring)
            bench_histogram_add(trial->times, cli_now() - *message);
        timed_worker_set_count(worker, count);
    }
}

static void ask_for_ever(struct timed_worker *worker, void *context)
{
    struct message_trial *trial = context;
    double *message = new_message(trial);
    attach(trial, &trial->back, false);
    attach(trial, &trial->there, true);
    timed_worker_wait_for_start(worker);
    for (;;) {
        double start = cli_now();
        trial->transport->send(&trial->there, message);
        trial->transport->receive(&trial->back, message);
        if (worker->group->measuring)
            bench_histogram_add(trial->times, cli_now() - start);
    }
}

static bool open_route(const struct message_trial *trial, unsigned depth, struct route *route)
{
    static unsigned made;
    *route = (struct route){
        .size = trial->scenario->size, .depth = depth, .senders = trial->scenario->senders};
    snprintf(route->name, sizeof(route->name), "tenshm-bench-%d-%u", getpid(), made++);
    return trial->transport->create(route);
}

/*
 * Senders that share cores get a longer run. They must be preempted many times, because that is
 * where some transports do badly.
 */
static double seconds_for(const struct bench_plan *plan, const struct message_scenario *scenario)
{
    return plan->seconds * (scenario->measure == LATENCY ? 2 : scenario->senders > 1 ? 4 : 1);
}

enum { RATE, P50, P99, FIGURES };

static void run_trial(const struct bench_plan *plan, const struct message_scenario *scenario,
                      const struct transport *transport, unsigned depth, double figures[FIGURES])
{
    struct message_trial trial = {scenario, transport};
    bool both_ways = scenario->measure == ROUND_TRIP;
    figures[RATE] = figures[P50] = figures[P99] = NAN;
    if (!open_route(&trial, depth, &trial.there))
        return;
    BENCH_REQUIRE(!both_ways || open_route(&trial, depth, &trial.back));
    trial.times = bench_shared_memory(sizeof(*trial.times));
    struct timed_workers *workers = timed_workers_new();
    for (unsigned i = 0; i < scenario->receivers; i++)
        timed_workers_add(workers, receive_for_ever, &trial);
    for (unsigned i = 0; i < scenario->senders; i++)
        timed_workers_add(workers, both_ways ? ask_for_ever : send_for_ever, &trial);

    double rates[2], per_sender = scenario->size > 100000 ? 0.003 : 0.0006;
    timed_workers_measure(workers, 0.02 + per_sender * scenario->senders,
                          seconds_for(plan, scenario), scenario->receivers, rates);
    timed_workers_kill(workers);
    figures[RATE] = rates[0];
    figures[P50] = bench_histogram_percentile(trial.times, 0.5) * 1e6;
    figures[P99] = bench_histogram_percentile(trial.times, 0.99) * 1e6;
    transport->destroy(&trial.there);
    if (both_ways)
        transport->destroy(&trial.back);
    timed_workers_free(workers);
    munmap(trial.times, sizeof(*trial.times));
}

/* Throughput is tried with a buffer that fits the caches and with a deep one; the better counts. */
enum { DEPTHS = 2, MOST_TRANSPORTS = 8 };

static unsigned depth_for(size_t size, unsigned choice)
{
    size_t bytes = choice ? 4 << 20 : 256 << 10, depth = choice ? 16 : 4;
    while (depth * size < bytes)
        depth *= 2;
    return (unsigned)depth;
}

static bool takes_part(const struct bench_plan *plan, const struct message_scenario *scenario,
                       const struct transport *transport, unsigned choice)
{
    return plan_has_subject(plan, transport->name) &&
           !(transport->has_one_sender && scenario->senders > 1) &&
           (choice == 0 || (scenario->measure == THROUGHPUT && !transport->ignores_depth));
}

struct results {
    double rounds[DEPTHS][FIGURES][PLAN_MOST_ROUNDS];
};

/* A figure for each round, at the depth that suits the transport. */
static const double *best_rounds(const struct bench_plan *plan, const struct results *results,
                                 int figure)
{
    const double *shallow = results->rounds[0][figure], *deep = results->rounds[1][figure];
    return figure == RATE && plan_median(plan, deep) > plan_median(plan, shallow) ? deep : shallow;
}

static void report(const struct bench_plan *plan, const struct message_scenario *scenario,
                   const char *name, const struct results *results)
{
    static const char *const measures[FIGURES] = {"throughput", "p50", "p99"};
    bool is_rate = scenario->measure == THROUGHPUT;
    for (size_t c = 0; scenario->transports[c]; c++)
        for (int f = is_rate ? RATE : P50; f <= (is_rate ? RATE : P99); f++)
            if (takes_part(plan, scenario, scenario->transports[c], 0))
                plan_report(plan, name, scenario->transports[c]->name, measures[f],
                            is_rate ? "messages/s" : "us", best_rounds(plan, &results[c], f),
                            strncmp(scenario->transports[c]->name, "tenshm", 6) != 0
                                ? best_rounds(plan, &results[0], f)
                                : NULL);
}

static void run(const struct bench_plan *plan, struct message_scenario scenario)
{
    char name[96];
    unsigned shift = scenario.size >= 1 << 20 ? 2 : scenario.size >= 1 << 10;
    snprintf(name, sizeof(name), "%s, %zu %s, %u to %u", scenario.title,
             scenario.size >> 10 * shift, (const char *[]){"B", "KB", "MB"}[shift],
             scenario.senders, scenario.receivers);
    if (!plan_has_scenario(plan, name))
        return;
    struct results results[MOST_TRANSPORTS] = {0};
    const struct transport *transport;
    for (unsigned round = 0; round < plan->rounds; round++)
        for (size_t c = 0; (transport = scenario.transports[c]); c++)
            for (unsigned d = 0; d < DEPTHS && takes_part(plan, &scenario, transport, d); d++) {
                double figures[FIGURES];
                run_trial(plan, &scenario, transport, depth_for(scenario.size, d), figures);
                for (int i = 0; i < FIGURES; i++)
                    results[c].rounds[d][i][round] = figures[i];
            }
    report(plan, &scenario, name, results);
}

/*
 * Measure the CPU time that takers use while they wait. They wake at a fixed rate, so one round is
 * enough.
 */
static void run_idle(const struct bench_plan *plan)
{
    const char *name = "idle queue, 64 takers";
    const double seconds = 3;
    struct message_trial trial = {&(struct message_scenario){.size = 64}, &redelivering_transport};
    if (!plan_has_scenario(plan, name) || !open_route(&trial, 0, &trial.there))
        return;
    struct timed_workers *workers = timed_workers_new();
    for (int i = 0; i < 64; i++)
        timed_workers_add(workers, receive_for_ever, &trial);
    double rates[2], used = 0;
    timed_workers_measure(workers, 0.1, 0.1, 0, rates);
    for (unsigned i = 0; i < workers->count; i++)
        used -= bench_cpu_seconds(workers->by_index[i].pid);
    bench_sleep(seconds);
    for (unsigned i = 0; i < workers->count; i++)
        used += bench_cpu_seconds(workers->by_index[i].pid);
    bench_report(name, "tenshm", "CPU", 100 * used / seconds, "% of a core");
    timed_workers_kill(workers);
    timed_workers_free(workers);
    trial.transport->destroy(&trial.there);
}

int main(int argc, char **argv)
{
    struct bench_plan plan = plan_parse("channel",
                                        "Time the ring and the queue beside their peers.\v"
                                        "Example:\n  bench/channels/messages --only '^ring, 64 B'",
                                        argc, argv);
    for (size_t i = 0; i < TSM_COUNT(scenarios); i++)
        run(&plan, scenarios[i]);
    run_idle(&plan);
    return 0;
}
