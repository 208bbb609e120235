/* publish SHAPE DEVICE ROUNDS: times publishing and refreshing weights, and prints JSON lines. */
#include <string.h>

#include "bench/harness/harness.h"
#include "bench/harness/perceptron.h"
#include "core/util.h"
#include "tools/common/clock.h"
#include "tools/common/device.h"
#include "tools/common/errors.h"
#include "tools/common/options.h"

enum { MOST_ROUNDS = 10000 };

/* Copy the model to the device that the weights are on, where a trainer would have it. */
static const struct tenshm_array *place(const struct perceptron *model, int device)
{
    struct tenshm_dataset *dataset;
    struct tenshm_dataset_options options = {.device = device};
    BENCH_OK(tenshm_dataset_create(NULL, model->arrays, model->count, &options, &dataset));
    return tenshm_dataset_arrays(dataset, &(size_t){0});
}

static void require_equal(struct tenshm_dataset *seen, const struct perceptron *model)
{
    for (size_t i = 0; i < model->count; i++) {
        const struct tenshm_array *array = tenshm_dataset_array(seen, model->arrays[i].name);
        uint64_t bytes = tenshm_array_bytes(array);
        TSM_AUTO_FREE void *copy = malloc(bytes);
        BENCH_REQUIRE(copy);
        BENCH_OK(tenshm_copy(copy, TENSHM_HOST, array->data, array->device, bytes, NULL));
        errno = EBADMSG;
        BENCH_REQUIRE(memcmp(copy, model->arrays[i].data, bytes) == 0);
    }
}

int main(int argc, char **argv)
{
    static struct perceptron models[2];
    static double publishes[MOST_ROUNDS], refreshes[MOST_ROUNDS];
    if (argc != 4)
        cli_misuse("give a shape, a device and the rounds, such as 1000,1000 cpu 101");
    struct perceptron_shape shape = perceptron_parse_shape(argv[1]);
    struct tenshm_dataset_options options = {.device = cli_parse_device(argv[2])};
    uint64_t rounds = cli_parse_count("the rounds", argv[3], 1, MOST_ROUNDS);
    BENCH_OK(cli_choose_memory(&options.device));

    const struct tenshm_array *sources[2];
    for (unsigned i = 0; i < 2; i++) {
        perceptron_make(&models[i], &shape, i);
        sources[i] = place(&models[i], options.device);
    }
    struct tenshm_weights *writer, *reader;
    struct tenshm_dataset *seen;
    BENCH_OK(tenshm_weights_create(NULL, sources[0], models[0].count, &options, &writer));
    BENCH_OK(tenshm_weights_open(tenshm_weights_name(writer), 0, &reader));
    BENCH_OK(tenshm_weights_map(reader, &seen));

    for (uint64_t i = 0; i < rounds; i++) {
        double started = cli_now();
        BENCH_OK(tenshm_weights_publish(writer, sources[(i + 1) % 2], models[0].count, NULL));
        publishes[i] = cli_now() - started;
        BENCH_OK(tenshm_weights_refresh(reader));
        refreshes[i] = cli_now() - started - publishes[i];
    }
    require_equal(seen, &models[rounds % 2]);
    bench_begin("weights", true);
    bench_report("", "tenshm, C", "publish", 1e3 * bench_percentile(publishes, rounds, 0.5), "ms");
    bench_report("", "tenshm, C", "refresh", 1e3 * bench_percentile(refreshes, rounds, 0.5), "ms");
    return 0;
}
