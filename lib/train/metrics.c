/* Reports a sweep's progress, as JSON events in the metrics ring. */
#include "train/trainer.h"

/*
 * The ring always has room for this many trials' events, so that other processes that watch it have
 * time to see those of a small sweep.
 */
enum { MIN_TRIALS = 128 };

struct tenshm_score tsm_accumulator_score(const struct tenshm_trainer *trainer,
                                          const struct tsm_accumulator *accumulator, size_t trial)
{
    struct tsm_score_sum score_sum = accumulator->score_sums[trial];
    if (accumulator->rows == 0 || !isfinite(score_sum.loss))
        return (struct tenshm_score){NAN, NAN};
    double rows = (double)accumulator->rows;
    /*
     * The loss is rounded to a float, because the last bits of a double would depend on where the
     * ranges happened to end.
     */
    return (struct tenshm_score){(float)(score_sum.loss / rows),
                                 trainer->plan.loss == TENSHM_MSE ? NAN : score_sum.correct / rows};
}

size_t tenshm_train_metrics_bytes(const struct tenshm_train_options *options)
{
    /*
     * One advance sends at most two events for each trial. The size is doubled to allow for the
     * messages' framing, and for the space lost where the ring's lane wraps around.
     */
    size_t trials = tsm_min(tsm_plan_count_trials(options), TENSHM_MAX_TRIALS);
    return tsm_max(trials, MIN_TRIALS) * 4 * TENSHM_METRICS_BYTES;
}

static json_t *number_or_null(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* Takes ownership of `details`. */
static int put_event(const struct tenshm_trainer *trainer, const char *event, size_t trial,
                     uint64_t epoch, json_t *details)
{
    json_auto_t *line = json_pack("{ss sI sI sI}", "event", event, "trial", (json_int_t)trial,
                                  "epoch", (json_int_t)epoch, "step", (json_int_t)trainer->step);
    if (json_object_update_new(line, details) < 0)
        return tsm_fail_memory();
    char text[TENSHM_METRICS_BYTES];
    size_t size = json_dumpb(line, text, sizeof(text), JSON_COMPACT);
    return tenshm_ring_put(trainer->metrics, text, size, trial, TENSHM_FOREVER);
}

int tsm_report_steps(const struct tenshm_trainer *trainer, size_t trial)
{
    if (!trainer->metrics)
        return 0;
    struct tenshm_score score = tsm_accumulator_score(trainer, &trainer->unreported, trial);
    double progress = (double)trainer->trained.rows / (double)trainer->train.examples.rows;
    return put_event(trainer, "step", trial, trainer->epoch + 1,
                     json_pack("{sf so so}", "progress", progress, "loss",
                               number_or_null(score.loss), "accuracy",
                               number_or_null(score.accuracy)));
}

int tsm_report_epoch(const struct tenshm_trainer *trainer, size_t trial)
{
    if (!trainer->metrics)
        return 0;
    const struct tenshm_trial *scores = &trainer->trials[trial];
    return put_event(trainer, "epoch", trial, trainer->epoch,
                     json_pack("{so so so so sf}", "loss", number_or_null(scores->train.loss),
                               "accuracy", number_or_null(scores->train.accuracy), "test_loss",
                               number_or_null(scores->test.loss), "test_accuracy",
                               number_or_null(scores->test.accuracy), "seconds", trainer->seconds));
}

int tsm_report_divergence(const struct tenshm_trainer *trainer, size_t trial)
{
    return trainer->metrics
               ? put_event(trainer, "diverged", trial, trainer->epoch + 1, json_object())
               : 0;
}
