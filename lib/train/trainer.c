/*
 * Sets a sweep up, and runs its epochs. Each tenshm_trainer_advance() runs one range of steps,
 * whose length adapts so that it takes about RANGE_TIME.
 */
#include "train/trainer.h"

#include <string.h>

#include "core/os/wait.h"
#include "core/reserved.h"
#include "engines/dense/backend.h"

/*
 * The caller regains control about this often. Shorter ranges would be slower, because a GPU idles
 * briefly between two of them.
 */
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
    tsm_plan_free(trainer);
    json_decref(trainer->settings);
    free(trainer->published);
    free(trainer->snapshot_states);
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
    TSM_TRY(tsm_plan_create(trainer, options, &init));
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
    double scale = trainer->common.input_scale;
    TSM_TRY(tsm_split_place(&trainer->train, trainer->device, stream, scale));
    return trainer->test.dataset ? tsm_split_place(&trainer->test, trainer->device, stream, scale)
                                 : 0;
}

int tenshm_trainer_create(const struct tenshm_train_options *options, struct tenshm_trainer **out)
{
    TSM_TRY(check_request(options));
    struct tenshm_device_info info;
    int data_device = tenshm_dataset_device(options->dataset);
    bool follow_data = options->device == TENSHM_AUTO && data_device != TENSHM_HOST;
    TSM_TRY(tenshm_device_inspect(follow_data ? data_device : options->device, &info));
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
        .range_steps = 1,
    };
    TSM_TRY(prepare_on_host(trainer, options));
    TSM_TRY(prepare_device(trainer, options->stream));
    if (options->publish)
        TSM_TRY(tsm_trial_weights_open(trainer, options));
    trainer->saved_at = tsm_now();
    *out = TSM_TAKE(trainer);
    return 0;
}

static void accumulate_range(const struct tenshm_trainer *trainer,
                             struct tsm_accumulator *accumulator, uint64_t rows)
{
    for (size_t i = 0; i < trainer->plan.trials; i++)
        tsm_score_sum_add(&accumulator->score_sums[i], trainer->range_sums[i]);
    accumulator->rows += rows;
}

static void reset_accumulator(const struct tenshm_trainer *trainer,
                              struct tsm_accumulator *accumulator)
{
    memset(accumulator->score_sums, 0, trainer->plan.trials * sizeof(*accumulator->score_sums));
    accumulator->rows = 0;
}

/*
 * Run up to `steps` batches, starting after the rows that `accumulator` already covers. That is
 * `trained` for training, or `tested` for scoring the test set. `*rows` gets the number of rows
 * run.
 */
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
    accumulate_range(trainer, accumulator, range.rows);
    return 0;
}

static uint64_t choose_range_steps(uint64_t steps, int64_t took)
{
    uint64_t range_steps = tsm_max(steps * RANGE_TIME / tsm_max(took, 1), 1);
    return range_steps < TSM_ROUND_STEPS ? range_steps
                                         : range_steps / TSM_ROUND_STEPS * TSM_ROUND_STEPS;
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
        reset_accumulator(trainer, &trainer->unreported);
    return 0;
}

static int train_range(struct tenshm_trainer *trainer)
{
    uint64_t steps = trainer->range_steps, period = trainer->report_steps, rows;
    if (period)
        steps = tsm_min(steps, period - trainer->step % period);
    int64_t started = tsm_now();
    TSM_TRY(run_range(trainer, &trainer->trained, steps, &rows));
    int64_t took = tsm_now() - started;
    steps = batches_in(trainer, rows);
    trainer->step += steps;
    trainer->seconds += (double)took / TSM_SECOND;
    /*
     * A range that ended early, at a report or at the end of an epoch, is mostly overhead and
     * overstates a step's time. So it may lengthen the next range, but not shorten it.
     */
    uint64_t range_steps = choose_range_steps(steps, took);
    trainer->range_steps =
        steps < trainer->range_steps ? tsm_max(range_steps, trainer->range_steps) : range_steps;
    accumulate_range(trainer, &trainer->unreported, rows);
    return report_range(trainer);
}

static int end_epoch(struct tenshm_trainer *trainer)
{
    TSM_TRY(tsm_snapshot_update(trainer));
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
            TSM_TRY(tsm_trial_weights_publish(trainer, i));
        TSM_TRY(tsm_report_epoch(trainer, i));
    }
    reset_accumulator(trainer, &trainer->trained);
    reset_accumulator(trainer, &trainer->tested);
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
        TSM_TRY(run_range(trainer, &trainer->tested, trainer->range_steps, &rows));
    bool epoch_done = trainer->trained.rows == trainer->train.examples.rows &&
                      trainer->tested.rows == trainer->test.examples.rows;
    return epoch_done ? end_epoch(trainer) : 0;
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
