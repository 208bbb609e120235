/* `tenshm train`: open the data, run the trainer to its end or to Ctrl-C, and save its results. */
#include "train.h"

#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "core/util.h"
#include "tools/common/device.h"
#include "tools/common/errors.h"
#include "tools/common/interrupts.h"
#include "tools/common/output.h"
#include "tools/verbs/verbs.h"

struct train_run {
    struct train_request request;
    struct tenshm_dataset *init;
    struct tenshm_trainer *trainer;
    struct train_report report;
};

static void close_sweep(struct train_run *sweep)
{
    const struct tenshm_train_options *options = &sweep->request.options;
    train_report_free(&sweep->report);
    tenshm_trainer_close(sweep->trainer);
    tenshm_ring_close(options->metrics);
    tenshm_dataset_close(sweep->init);
    tenshm_dataset_close(options->test);
    tenshm_dataset_close(options->dataset);
    train_request_free(&sweep->request);
}

/* If the dataset is on a GPU, TENSHM_AUTO means that GPU and not the first one. */
static int choose_device(struct tenshm_train_options *options)
{
    int held_on = tenshm_dataset_device(options->dataset);
    if (options->device != TENSHM_AUTO || held_on == TENSHM_HOST)
        return cli_choose_device(&options->device);
    options->device = held_on;
    cli_say("using %s (the dataset is there)", cli_device_name(held_on).text);
    return 0;
}

static int start(struct train_run *sweep)
{
    const struct train_request *request = &sweep->request;
    struct tenshm_train_options *options = &sweep->request.options;
    CLI_TRY(tenshm_dataset_open(request->dataset, 0, &options->dataset));
    if (request->test)
        CLI_TRY(tenshm_dataset_open(request->test, 0, &options->test));
    if (request->init)
        CLI_TRY(tenshm_dataset_load(NULL, &(struct tenshm_source){request->init}, 1, NULL, 0,
                                    &sweep->init));
    options->init = sweep->init;
    struct tenshm_ring_options ring = {.lane_bytes = tenshm_train_metrics_bytes(options)};
    CLI_TRY(tenshm_ring_create(request->metrics, &ring, &options->metrics));
    CLI_TRY(choose_device(options));
    CLI_TRY(tenshm_device_shrink_context(options->device));
    CLI_TRY(tenshm_trainer_create(options, &sweep->trainer));
    if (!options->out && !options->publish && !request->json)
        cli_say("there is no --out or --publish, so the weights will not be kept");
    return train_report_start(&sweep->report, request, sweep->trainer);
}

static int train(struct train_run *sweep)
{
    for (int more = 1; more && !cli_interrupted();) {
        CLI_TRY(more = tenshm_trainer_advance(sweep->trainer));
        CLI_TRY(train_report_update(&sweep->report));
    }
    return 0;
}

static void say_what_is_kept(const struct train_run *sweep)
{
    uint64_t epochs = 0;
    for (size_t i = 0; i < sweep->report.count; i++)
        epochs = tsm_max(epochs, sweep->report.trials[i].epochs);
    if (sweep->request.options.out && epochs > 0)
        cli_say("stopped; epoch %" PRIu64 " is in '%s', and --resume goes on from it", epochs,
                sweep->request.options.out);
}

static int fail_if_all_diverged(const struct train_report *report)
{
    for (size_t i = 0; i < report->count; i++)
        if (!report->trials[i].diverged)
            return 0;
    return cli_fail(ERANGE, "every trial diverged; lower --lr, give an --input-scale, or look for "
                            "NaN in the data");
}

int verb_train(int argc, char **argv)
{
    TSM_CLEANUP(close_sweep) struct train_run sweep = {0};
    train_parse(argc, argv, &sweep.request);
    cli_catch_interrupts(NULL);
    /* If the reader of the output goes away, the work must still be saved. */
    signal(SIGPIPE, SIG_IGN);
    CLI_TRY(start(&sweep));
    int code = train(&sweep);
    TSM_AUTO_FREE char *cause = strdup(tenshm_error());
    int saved = tenshm_trainer_save(sweep.trainer);
    if (code < 0 && !cli_interrupted())
        return cli_fail(-code, "%s", cause ? cause : "out of memory");
    /* Print this error here, because after Ctrl-C cli_finish() prints nothing. */
    if (saved < 0) {
        cli_say("%s", tenshm_error());
        return CLI_FAILURE;
    }
    CLI_TRY(train_report_end(&sweep.report));
    if (!cli_interrupted())
        return fail_if_all_diverged(&sweep.report);
    fflush(stdout);
    say_what_is_kept(&sweep);
    return -EINTR;
}
