/* train DATASET DEVICE WIDTH BATCH RATE...: trains until it is killed, and prints the metrics. */
#include <stdio.h>

#include "bench/harness/harness.h"
#include "tools/common/device.h"
#include "tools/common/errors.h"
#include "tools/common/options.h"

enum { FIRST_RATE = 5, MOST_TRIALS = 1000 };

static void print_metrics(struct tenshm_ring *ring)
{
    char text[TENSHM_METRICS_BYTES];
    struct tenshm_message message;
    while (tenshm_ring_get(ring, text, sizeof(text), 0, &message) == 0)
        printf("%.*s\n", (int)message.size, text);
    BENCH_REQUIRE(fflush(stdout) == 0);
}

int main(int argc, char **argv)
{
    static double rates[MOST_TRIALS];
    if (argc <= FIRST_RATE || argc > FIRST_RATE + MOST_TRIALS)
        cli_misuse("give a dataset, a device, the hidden layers' width, the batch and the rates");
    for (int i = FIRST_RATE; i < argc; i++)
        rates[i - FIRST_RATE] = cli_parse_number("a rate", argv[i]);
    uint64_t width = cli_parse_count("the width", argv[3], 1, UINT32_MAX);
    struct tenshm_train_options options = {
        .device = cli_parse_device(argv[2]),
        .input = "x",
        .labels = "y",
        .input_scale = 1.0 / 255,
        .hidden = &(struct tenshm_hidden){(uint64_t[]){width, width}, 2},
        .hidden_count = 1,
        .learning_rates = rates,
        .learning_rate_count = (size_t)(argc - FIRST_RATE),
        .batch = cli_parse_count("the batch", argv[4], 1, UINT32_MAX),
        .epochs = 1000000,
    };
    struct tenshm_ring_options ring = {.lane_bytes = tenshm_train_metrics_bytes(&options)};
    struct tenshm_trainer *trainer;
    BENCH_OK(cli_choose_device(&options.device));
    BENCH_OK(tenshm_dataset_open(argv[1], 0, &options.dataset));
    BENCH_OK(tenshm_ring_create(NULL, &ring, &options.metrics));
    BENCH_OK(tenshm_trainer_create(&options, &trainer));
    int more;
    while ((more = tenshm_trainer_advance(trainer)) > 0)
        print_metrics(options.metrics);
    return cli_finish(more);
}
