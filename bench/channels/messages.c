/* The ring and the queue beside their peers: throughput, latency and round trips. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "transport.h"
#include "core/util.h"
#include "timed-workers.h"

enum measure { THROUGHPUT, LATENCY, ROUND_TRIP };

struct scenario {
    const char *title;
    const struct carrier *const *carriers;
    enum measure measure;
    size_t size;
    unsigned senders, receivers;
    double period; /* For latency: seconds between messages, a load that every carrier can bear. */
};

static const struct carrier *const rings[] = {&ring_carrier,
#ifdef HAVE_CK
                                              &ck_single_carrier, &ck_multi_carrier,
#endif
#ifdef HAVE_BOOST
                                              &boost_carrier,
#endif
#ifdef HAVE_ICEORYX
                                              &iceoryx_carrier,
#endif
#ifdef HAVE_ZMQ
                                              &zmq_carrier,
#endif
                                              &pipe_carrier,      NULL};

/* A thousand senders are too many for iceoryx, and of the rest a pipe copes best. */
static const struct carrier *const crowds[] = {&ring_carrier, &pipe_carrier, NULL};

static const struct carrier *const in_place[] = {&ring_in_place_carrier,
#ifdef HAVE_ICEORYX
                                                 &iceoryx_in_place_carrier,
#endif
                                                 NULL};

static const struct carrier *const queues[] = {&queue_carrier, &redelivering_carrier,
#ifdef HAVE_BOOST
                                               &boost_carrier,
#endif
                                               NULL};

#define KB ((size_t)1 << 10)
#define MB ((size_t)1 << 20)

static const struct scenario scenarios[] = {
    {"ring", rings, THROUGHPUT, 16, 1, 1},         {"ring", rings, THROUGHPUT, 64, 1, 1},
    {"ring", rings, THROUGHPUT, 64, 100, 1},       {"ring", crowds, THROUGHPUT, 64, 1000, 1},
    {"ring", rings, THROUGHPUT, 500, 1, 1},        {"ring", rings, THROUGHPUT, 4 * KB, 1, 1},
    {"ring", rings, THROUGHPUT, 4 * KB, 16, 1},    {"ring", rings, THROUGHPUT, MB, 1, 1},
    {"ring", rings, THROUGHPUT, MB, 100, 1},       {"in place", in_place, THROUGHPUT, 64, 1, 1},
    {"in place", in_place, THROUGHPUT, MB, 16, 1}, {"queue", queues, THROUGHPUT, 64, 1, 1},
    {"queue", queues, THROUGHPUT, 64, 16, 16},     {"queue", queues, THROUGHPUT, 4 * KB, 16, 1},
    {"queue", queues, THROUGHPUT, MB, 1, 1},       {"queue", queues, THROUGHPUT, MB, 4, 4},
    {"round trip", rings, ROUND_TRIP, 64, 1, 1},   {"latency", rings, LATENCY, 64, 1, 1, 1e-4},
    {"latency", rings, LATENCY, 64, 16, 1, 1e-4},  {"latency", rings, LATENCY, MB, 1, 1, 1e-3},
    {"wake-up", rings, LATENCY, 64, 1, 1, 1e-3},
};

struct trial {
    const struct scenario *scenario;
    const struct carrier *carrier;
    struct route there, back;
    struct bench_histogram *times; /* Written by one worker. */
};

static void attach(struct trial *trial, struct route *route, bool to_send)
{
    if (trial->carrier->attach)
        trial->carrier->attach(route, to_send);
}

/* A message starts with a time or a count, which is never 0. */
static double *new_message(const struct trial *trial)
{
    size_t size = tsm_round_up(trial->scenario->size, 4096);
    double *message = aligned_alloc(4096, size);
    BENCH_REQUIRE(message);
    return memset(message, 1, size);
}

static void send_for_ever(struct hand *hand, void *context)
{
    struct trial *trial = context;
    const struct scenario *scenario = trial->scenario;
    double *message = new_message(trial), pause = scenario->period * scenario->senders;
    trial->there.sender = hand->index - scenario->receivers;
    attach(trial, &trial->there, true);
    crew_ready(hand);
    while (scenario->measure == THROUGHPUT)
        trial->carrier->send(&trial->there, message);
    for (bench_sleep(pause * trial->there.sender / scenario->senders);; bench_sleep(pause)) {
        *message = bench_now();
        trial->carrier->send(&trial->there, message);
    }
}

static void receive_for_ever(struct hand *hand, void *context)
{
    struct trial *trial = context;
    enum measure measure = trial->scenario->measure;
    double *message = new_message(trial);
    attach(trial, &trial->there, false);
    if (measure == ROUND_TRIP)
        attach(trial, &trial->back, true);
    crew_ready(hand);
    for (uint64_t count = 1;; count++) {
        *message = 0;
        trial->carrier->receive(&trial->there, message);
        BENCH_REQUIRE(*message != 0);
        if (measure == ROUND_TRIP)
            trial->carrier->send(&trial->back, message);
        else if (measure == LATENCY && hand->crew->measuring)
            bench_histogram_add(trial->times, bench_now() - *message);
        crew_count(hand, count);
    }
}

static void ask_for_ever(struct hand *hand, void *context)
{
    struct trial *trial = context;
    double *message = new_message(trial);
    attach(trial, &trial->back, false);
    attach(trial, &trial->there, true);
    crew_ready(hand);
    for (;;) {
        double start = bench_now();
        trial->carrier->send(&trial->there, message);
        trial->carrier->receive(&trial->back, message);
        if (hand->crew->measuring)
            bench_histogram_add(trial->times, bench_now() - start);
    }
}

static bool open_route(const struct trial *trial, unsigned depth, struct route *route)
{
    static unsigned made;
    *route = (struct route){
        .size = trial->scenario->size, .depth = depth, .senders = trial->scenario->senders};
    snprintf(route->name, sizeof(route->name), "tenshm-bench-%d-%u", getpid(), made++);
    return trial->carrier->create(route);
}

/* Senders who share cores must be preempted many times, since that is what some carriers fail at.
 */
static double seconds_for(const struct plan *plan, const struct scenario *scenario)
{
    return plan->seconds * (scenario->measure == LATENCY ? 2 : scenario->senders > 1 ? 4 : 1);
}

enum { RATE, P50, P99, FIGURES };

static void run_trial(const struct plan *plan, const struct scenario *scenario,
                      const struct carrier *carrier, unsigned depth, double figures[FIGURES])
{
    struct trial trial = {scenario, carrier};
    bool both_ways = scenario->measure == ROUND_TRIP;
    figures[RATE] = figures[P50] = figures[P99] = NAN;
    if (!open_route(&trial, depth, &trial.there))
        return;
    BENCH_REQUIRE(!both_ways || open_route(&trial, depth, &trial.back));
    trial.times = crew_share(sizeof(*trial.times));
    struct crew *crew = crew_new();
    for (unsigned i = 0; i < scenario->receivers; i++)
        crew_hire(crew, receive_for_ever, &trial);
    for (unsigned i = 0; i < scenario->senders; i++)
        crew_hire(crew, both_ways ? ask_for_ever : send_for_ever, &trial);

    double rates[2], per_sender = scenario->size > 100000 ? 0.003 : 0.0006;
    crew_measure(crew, 0.02 + per_sender * scenario->senders, seconds_for(plan, scenario),
                 scenario->receivers, rates);
    crew_halt(crew);
    figures[RATE] = rates[0];
    figures[P50] = bench_histogram_percentile(trial.times, 0.5) * 1e6;
    figures[P99] = bench_histogram_percentile(trial.times, 0.99) * 1e6;
    carrier->destroy(&trial.there);
    if (both_ways)
        carrier->destroy(&trial.back);
    crew_free(crew);
    munmap(trial.times, sizeof(*trial.times));
}

/* Throughput is tried with a buffer that fits the caches and with a deep one; the better counts. */
enum { DEPTHS = 2, MOST_CARRIERS = 8 };

static unsigned depth_for(size_t size, unsigned choice)
{
    size_t bytes = choice ? 4 << 20 : 256 << 10, depth = choice ? 16 : 4;
    while (depth * size < bytes)
        depth *= 2;
    return (unsigned)depth;
}

static bool takes_part(const struct plan *plan, const struct scenario *scenario,
                       const struct carrier *carrier, unsigned choice)
{
    return plan_has_subject(plan, carrier->name) &&
           !(carrier->has_one_sender && scenario->senders > 1) &&
           (choice == 0 || (scenario->measure == THROUGHPUT && !carrier->ignores_depth));
}

struct results {
    double rounds[DEPTHS][FIGURES][PLAN_MOST_ROUNDS];
};

/* A figure for each round, at the depth that suits the carrier. */
static const double *best_rounds(const struct plan *plan, const struct results *results, int figure)
{
    const double *shallow = results->rounds[0][figure], *deep = results->rounds[1][figure];
    return figure == RATE && plan_median(plan, deep) > plan_median(plan, shallow) ? deep : shallow;
}

static void report(const struct plan *plan, const struct scenario *scenario, const char *name,
                   const struct results *results)
{
    static const char *const measures[FIGURES] = {"throughput", "p50", "p99"};
    bool is_rate = scenario->measure == THROUGHPUT;
    for (size_t c = 0; scenario->carriers[c]; c++)
        for (int f = is_rate ? RATE : P50; f <= (is_rate ? RATE : P99); f++)
            if (takes_part(plan, scenario, scenario->carriers[c], 0))
                plan_report(plan, name, scenario->carriers[c]->name, measures[f],
                            is_rate ? "messages/s" : "us", best_rounds(plan, &results[c], f),
                            strncmp(scenario->carriers[c]->name, "tenshm", 6) != 0
                                ? best_rounds(plan, &results[0], f)
                                : NULL);
}

static void run(const struct plan *plan, struct scenario scenario)
{
    char name[96];
    unsigned shift = scenario.size >= 1 << 20 ? 2 : scenario.size >= 1 << 10;
    snprintf(name, sizeof(name), "%s, %zu %s, %u to %u", scenario.title,
             scenario.size >> 10 * shift, (const char *[]){"B", "KB", "MB"}[shift],
             scenario.senders, scenario.receivers);
    if (!plan_has_scenario(plan, name))
        return;
    struct results results[MOST_CARRIERS] = {0};
    const struct carrier *carrier;
    for (unsigned round = 0; round < plan->rounds; round++)
        for (size_t c = 0; (carrier = scenario.carriers[c]); c++)
            for (unsigned d = 0; d < DEPTHS && takes_part(plan, &scenario, carrier, d); d++) {
                double figures[FIGURES];
                run_trial(plan, &scenario, carrier, depth_for(scenario.size, d), figures);
                for (int i = 0; i < FIGURES; i++)
                    results[c].rounds[d][i][round] = figures[i];
            }
    report(plan, &scenario, name, results);
}

/* What takers cost while they wait. The rate at which they wake is fixed, so one run tells it. */
static void run_idle(const struct plan *plan)
{
    const char *name = "idle queue, 64 takers";
    const double seconds = 3;
    struct trial trial = {&(struct scenario){.size = 64}, &redelivering_carrier};
    if (!plan_has_scenario(plan, name) || !open_route(&trial, 0, &trial.there))
        return;
    struct crew *crew = crew_new();
    for (int i = 0; i < 64; i++)
        crew_hire(crew, receive_for_ever, &trial);
    double rates[2], used = 0;
    crew_measure(crew, 0.1, 0.1, 0, rates);
    for (unsigned i = 0; i < crew->size; i++)
        used -= bench_cpu_seconds(crew->hands[i].pid);
    bench_sleep(seconds);
    for (unsigned i = 0; i < crew->size; i++)
        used += bench_cpu_seconds(crew->hands[i].pid);
    bench_report(name, "tenshm", "CPU", 100 * used / seconds, "% of a core");
    crew_halt(crew);
    crew_free(crew);
    trial.carrier->destroy(&trial.there);
}

int main(int argc, char **argv)
{
    struct plan plan = plan_parse("channel",
                                  "Time the ring and the queue beside their peers.\v"
                                  "Example:\n  bench/channels/messages --only '^ring, 64 B'",
                                  argc, argv);
    for (size_t i = 0; i < TSM_COUNT(scenarios); i++)
        run(&plan, scenarios[i]);
    run_idle(&plan);
    return 0;
}
