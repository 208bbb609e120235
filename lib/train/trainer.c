/* Setting a sweep up, and taking it through its epochs a stretch at a time. */
#include "train/trainer.h"

#include <string.h>

#include "core/os/wait.h"
#include "core/reserved.h"
#include "engines/dense/backend.h"

/* How long the caller goes without control. A GPU idles briefly between stretches. */
#define RANGE_TIME (200 * TSM_MILLISECOND)

enum { SCORE_SUM_ARRAYS = 4 };

void tenshm_trainer_close(struct tenshm_trainer *trainer)
{
    if (!trainer)
        return;
    TSM_GPU_SCOPE(gpu);
    if (trainer->backend_state &&
        (trainer->device == TENSHM_HOST || tsm_gpu_reenter(&gpu, trainer->device)))
        trainer->backend->destroy(trainer->backend_state);
    for (size_t i = 0; trainer->published && i < trainer->plan.trials; i++)
        tenshm_weights_close(trainer->published[i]);
    tenshm_dataset_close(trainer->train.copy);
    tenshm_dataset_close(trainer->test.copy);
    tenshm_dataset_close(trainer->snapshot);
    tsm_folder_close(trainer);
    tsm_sweep_free(trainer);
    json_decref(trainer->settings);
    free(trainer->published);
    free(trainer->kept);
    free(trainer->range_sums);
    free(trainer);
}

TSM_DEFINE_CLEANUP(struct tenshm_trainer, tenshm_trainer_close)

static uint64_t batches_in(const struct tenshm_trainer *trainer, uint64_t rows)
{
    return (rows + trainer->plan.batch - 1) / trainer->plan.batch;
}

static int check_request(const struct tenshm_train_options *options)
{
    TSM_TRY(TSM_CHECK_RESERVED(tenshm_train_options, options));
    if (!options || !options->dataset || !options->input || !options->labels)
        return tsm_fail(EINVAL, "give a dataset, and the names of its inputs and its labels");
    if (options->resume && (!options->out || options->replace))
        return tsm_fail(EINVAL, "--resume needs the sweep's folder as --out, and no --replace");
    if (options->layers && !options->init)
        return tsm_fail(EINVAL, "--layers orders the layers of --init; give both, or neither");
    if (options->init && tenshm_dataset_device(options->init) != TENSHM_HOST)
        return tsm_fail(EINVAL, "the initial weights are on a GPU; load them on the host");
    return 0;
}

static int read_init(const struct tenshm_train_options *options, struct tsm_model *out)
{
    struct tenshm_dense_options model = {TENSHM_HOST, options->activation,
                                         options->output_activation, options->layers,
                                         options->input_scale};
    int code = tsm_model_read(options->init, &model, out);
    return code < 0 ? tsm_fail(-code, "the initial weights: %s", tenshm_error()) : 0;
}

static void free_model(struct tsm_model *model)
{
    free(model->layers);
}

static int prepare_on_host(struct tenshm_trainer *trainer,
                           const struct tenshm_train_options *options)
{
    TSM_CLEANUP(free_model) struct tsm_model init = {0};
    if (options->init)
        TSM_TRY(read_init(options, &init));
    TSM_TRY(tsm_split_read(&trainer->train, options->dataset, options));
    if (options->test)
        TSM_TRY(tsm_split_read(&trainer->test, options->test, options));
    TSM_TRY(tsm_sweep_plan(trainer, options, &init));
    TSM_TRY(tsm_settings_make(trainer, options, &init));
    if (options->out)
        TSM_TRY(tsm_folder_open(trainer, options));
    if (!trainer->snapshot)
        TSM_TRY(tsm_snapshot_create(trainer, &init));
    trainer->step = trainer->epoch * batches_in(trainer, trainer->train.examples.rows);

    size_t trials = trainer->plan.trials;
    struct tsm_score_sum *score_sums = calloc(SCORE_SUM_ARRAYS * trials, sizeof(*score_sums));
    if (!score_sums)
        return tsm_fail_memory();
    trainer->range_sums = score_sums;
    trainer->trained.score_sums = score_sums + trials;
    trainer->tested.score_sums = score_sums + 2 * trials;
    trainer->unreported.score_sums = score_sums + 3 * trials;
    return 0;
}

static int prepare_device(struct tenshm_trainer *trainer, bool stream)
{
    bool on_gpu = trainer->device != TENSHM_HOST;
    TSM_TRY(tsm_dense_module_load(on_gpu ? "train-cublas" : "train-openblas", on_gpu,
                                  (const void **)&trainer->backend));
    TSM_GPU_SCOPE(gpu);
    if (on_gpu)
        TSM_TRY(tsm_gpu_enter(&gpu, trainer->device));
    TSM_TRY(trainer->backend->create(&trainer->plan, &trainer->backend_state));
    TSM_TRY(tsm_snapshot_restore(trainer));
    double scale = trainer->frame.input_scale;
    TSM_TRY(tsm_split_place(&trainer->train, trainer->device, stream, scale));
    return trainer->test.dataset ? tsm_split_place(&trainer->test, trainer->device, stream, scale)
                                 : 0;
}

int tenshm_trainer_create(const struct tenshm_train_options *options, struct tenshm_trainer **out)
{
    TSM_TRY(check_request(options));
    struct tenshm_device_info info;
    int held_on = tenshm_dataset_device(options->dataset);
    bool follow_data = options->device == TENSHM_AUTO && held_on != TENSHM_HOST;
    TSM_TRY(tenshm_device_inspect(follow_data ? held_on : options->device, &info));
    TSM_CLEANUP(tenshm_trainer_close_pointer)
    struct tenshm_trainer *trainer = malloc(sizeof(*trainer));
    if (!trainer)
        return tsm_fail_memory();
    *trainer = (struct tenshm_trainer){
        .device = info.device,
        .epochs = tsm_max(options->epochs, 1),
        .report_steps = options->report_steps,
        .metrics = options->metrics,
        .out_fd = -1,
        .pace = 1,
    };
    TSM_TRY(prepare_on_host(trainer, options));
    TSM_TRY(prepare_device(trainer, options->stream));
    if (options->publish)
        TSM_TRY(tsm_results_open(trainer, options));
    trainer->saved_at = tsm_now();
    *out = TSM_TAKE(trainer);
    return 0;
}

static void widen(const struct tenshm_trainer *trainer, struct tsm_accumulator *accumulator,
                  uint64_t rows)
{
    for (size_t i = 0; i < trainer->plan.trials; i++)
        tsm_score_sum_add(&accumulator->score_sums[i], trainer->range_sums[i]);
    accumulator->rows += rows;
}

static void empty(const struct tenshm_trainer *trainer, struct tsm_accumulator *accumulator)
{
    memset(accumulator->score_sums, 0, trainer->plan.trials * sizeof(*accumulator->score_sums));
    accumulator->rows = 0;
}

/* Take up to `steps` batches from where `window` ends. Gives how many rows that was. */
static int run_range(struct tenshm_trainer *trainer, struct tsm_accumulator *accumulator,
                     uint64_t steps, uint64_t *rows)
{
    bool learning = accumulator == &trainer->trained;
    struct tsm_step_range range = {
        .examples = learning ? trainer->train.examples : trainer->test.examples,
        .epoch = trainer->epoch,
        .first_row = accumulator->rows,
        .first_step = learning ? trainer->step + 1 : 0,
    };
    range.rows = *rows =
        tsm_min(steps * trainer->plan.batch, range.examples.rows - accumulator->rows);
    for (size_t i = 0; i < trainer->plan.trials; i++)
        trainer->range_sums[i] = (struct tsm_score_sum){trainer->trials[i].diverged ? NAN : 0};
    TSM_GPU_SCOPE(gpu);
    if (trainer->device != TENSHM_HOST)
        TSM_TRY(tsm_gpu_enter(&gpu, trainer->device));
    TSM_TRY(trainer->backend->run(trainer->backend_state, &range, trainer->range_sums));
    widen(trainer, accumulator, range.rows);
    return 0;
}

static uint64_t choose_pace(uint64_t steps, int64_t took)
{
    uint64_t pace = tsm_max(steps * RANGE_TIME / tsm_max(took, 1), 1);
    return pace < TSM_ROUND_STEPS ? pace : pace / TSM_ROUND_STEPS * TSM_ROUND_STEPS;
}

static int report_range(struct tenshm_trainer *trainer)
{
    bool due = trainer->report_steps == 0 || trainer->step % trainer->report_steps == 0;
    for (size_t i = 0; i < trainer->plan.trials; i++) {
        struct tenshm_trial *trial = &trainer->trials[i];
        if (!trial->diverged && !isfinite(trainer->range_sums[i].loss)) {
            trial->diverged = true;
            TSM_TRY(tsm_report_divergence(trainer, i));
        }
        if (!trial->diverged && due)
            TSM_TRY(tsm_report_steps(trainer, i));
    }
    if (due)
        empty(trainer, &trainer->unreported);
    return 0;
}

static int train_range(struct tenshm_trainer *trainer)
{
    uint64_t steps = trainer->pace, period = trainer->report_steps, rows;
    if (period)
        steps = tsm_min(steps, period - trainer->step % period);
    int64_t started = tsm_now();
    TSM_TRY(run_range(trainer, &trainer->trained, steps, &rows));
    int64_t took = tsm_now() - started;
    steps = batches_in(trainer, rows);
    trainer->step += steps;
    trainer->seconds += (double)took / TSM_SECOND;
    /* A stretch that was cut short is mostly overhead, and says little of a step's time. */
    uint64_t pace = choose_pace(steps, took);
    trainer->pace = steps < trainer->pace ? tsm_max(pace, trainer->pace) : pace;
    widen(trainer, &trainer->unreported, rows);
    return report_range(trainer);
}

static int end_epoch(struct tenshm_trainer *trainer)
{
    TSM_TRY(tsm_snapshot_take(trainer));
    trainer->epoch++;
    trainer->unsaved = true;
    for (size_t i = 0; i < trainer->plan.trials; i++) {
        struct tenshm_trial *trial = &trainer->trials[i];
        if (trial->diverged)
            continue;
        trial->epochs = trainer->epoch;
        trial->train = tsm_accumulator_score(trainer, &trainer->trained, i);
        trial->test = tsm_accumulator_score(trainer, &trainer->tested, i);
    }
    for (size_t i = 0; i < trainer->plan.trials; i++) {
        if (trainer->trials[i].diverged)
            continue;
        if (trainer->published)
            TSM_TRY(tsm_results_publish(trainer, i));
        TSM_TRY(tsm_report_epoch(trainer, i));
    }
    empty(trainer, &trainer->trained);
    empty(trainer, &trainer->tested);
    trainer->seconds = 0;
    return tsm_folder_save_if_due(trainer);
}

static bool is_finished(const struct tenshm_trainer *trainer)
{
    for (size_t i = 0; i < trainer->plan.trials; i++)
        if (!trainer->trials[i].diverged)
            return trainer->epoch >= trainer->epochs;
    return true;
}

static int advance(struct tenshm_trainer *trainer)
{
    uint64_t rows;
    if (trainer->trained.rows < trainer->train.examples.rows)
        TSM_TRY(train_range(trainer));
    else
        TSM_TRY(run_range(trainer, &trainer->tested, trainer->pace, &rows));
    bool whole = trainer->trained.rows == trainer->train.examples.rows &&
                 trainer->tested.rows == trainer->test.examples.rows;
    return whole ? end_epoch(trainer) : 0;
}

int tenshm_trainer_advance(struct tenshm_trainer *trainer)
{
    if (trainer->failure)
        return tsm_fail(-trainer->failure, "the sweep has failed before; save it, and resume it");
    if (!is_finished(trainer))
        TSM_TRY(trainer->failure = advance(trainer));
    return is_finished(trainer) ? tenshm_trainer_save(trainer) : 1;
}

const struct tenshm_trial *tenshm_trainer_trials(const struct tenshm_trainer *trainer,
                                                 size_t *count)
{
    *count = trainer->plan.trials;
    return trainer->trials;
}
