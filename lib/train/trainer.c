/* Setting a sweep up, and taking it through its epochs a stretch at a time. */
#include "train/trainer.h"

#include <string.h>

#include "core/os/wait.h"
#include "core/reserved.h"
#include "engines/dense/backend.h"

/* How long the caller goes without control. A GPU idles briefly between stretches. */
#define STRETCH_TIME (200 * TSM_MILLISECOND)

enum { TALLY_SETS = 4 };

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
    free(trainer->stretch_tallies);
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
    struct tsm_tally *tallies = calloc(TALLY_SETS * trials, sizeof(*tallies));
    if (!tallies)
        return tsm_fail_memory();
    trainer->stretch_tallies = tallies;
    trainer->trained.tallies = tallies + trials;
    trainer->tested.tallies = tallies + 2 * trials;
    trainer->unreported.tallies = tallies + 3 * trials;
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

static void widen(const struct tenshm_trainer *trainer, struct tsm_window *window, uint64_t rows)
{
    for (size_t i = 0; i < trainer->plan.trials; i++)
        tsm_tally_add(&window->tallies[i], trainer->stretch_tallies[i]);
    window->rows += rows;
}

static void empty(const struct tenshm_trainer *trainer, struct tsm_window *window)
{
    memset(window->tallies, 0, trainer->plan.trials * sizeof(*window->tallies));
    window->rows = 0;
}

/* Take up to `steps` batches from where `window` ends. Gives how many rows that was. */
static int run_stretch(struct tenshm_trainer *trainer, struct tsm_window *window, uint64_t steps,
                       uint64_t *rows)
{
    bool learning = window == &trainer->trained;
    struct tsm_stretch stretch = {
        .examples = learning ? trainer->train.examples : trainer->test.examples,
        .epoch = trainer->epoch,
        .first_row = window->rows,
        .first_step = learning ? trainer->step + 1 : 0,
    };
    stretch.rows = *rows =
        tsm_min(steps * trainer->plan.batch, stretch.examples.rows - window->rows);
    for (size_t i = 0; i < trainer->plan.trials; i++)
        trainer->stretch_tallies[i] = (struct tsm_tally){trainer->trials[i].diverged ? NAN : 0};
    TSM_GPU_SCOPE(gpu);
    if (trainer->device != TENSHM_HOST)
        TSM_TRY(tsm_gpu_enter(&gpu, trainer->device));
    TSM_TRY(trainer->backend->run(trainer->backend_state, &stretch, trainer->stretch_tallies));
    widen(trainer, window, stretch.rows);
    return 0;
}

static uint64_t choose_pace(uint64_t steps, int64_t took)
{
    uint64_t pace = tsm_max(steps * STRETCH_TIME / tsm_max(took, 1), 1);
    return pace < TSM_ROUND_STEPS ? pace : pace / TSM_ROUND_STEPS * TSM_ROUND_STEPS;
}

static int report_stretch(struct tenshm_trainer *trainer)
{
    bool due = trainer->report_steps == 0 || trainer->step % trainer->report_steps == 0;
    for (size_t i = 0; i < trainer->plan.trials; i++) {
        struct tenshm_trial *trial = &trainer->trials[i];
        if (!trial->diverged && !isfinite(trainer->stretch_tallies[i].loss)) {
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

static int train_stretch(struct tenshm_trainer *trainer)
{
    uint64_t steps = trainer->pace, period = trainer->report_steps, rows;
    if (period)
        steps = tsm_min(steps, period - trainer->step % period);
    int64_t started = tsm_now();
    TSM_TRY(run_stretch(trainer, &trainer->trained, steps, &rows));
    int64_t took = tsm_now() - started;
    steps = batches_in(trainer, rows);
    trainer->step += steps;
    trainer->seconds += (double)took / TSM_SECOND;
    /* A stretch that was cut short is mostly overhead, and says little of a step's time. */
    uint64_t pace = choose_pace(steps, took);
    trainer->pace = steps < trainer->pace ? tsm_max(pace, trainer->pace) : pace;
    widen(trainer, &trainer->unreported, rows);
    return report_stretch(trainer);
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
        trial->train = tsm_window_score(trainer, &trainer->trained, i);
        trial->test = tsm_window_score(trainer, &trainer->tested, i);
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
        TSM_TRY(train_stretch(trainer));
    else
        TSM_TRY(run_stretch(trainer, &trainer->tested, trainer->pace, &rows));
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
