/* The lines of JSON that go into the ring. */
#include "train/trainer.h"

/* Room for this many gives those who watch the ring time to see a small sweep's messages. */
enum { LEAST_TRIALS = 128 };

struct tenshm_score tsm_accumulator_score(const struct tenshm_trainer *trainer,
                                          const struct tsm_accumulator *accumulator, size_t trial)
{
    struct tsm_score_sum score_sum = accumulator->score_sums[trial];
    if (accumulator->rows == 0 || !isfinite(score_sum.loss))
        return (struct tenshm_score){NAN, NAN};
    double rows = (double)accumulator->rows;
    /* The last bits of a double would depend on where the stretches happened to end. */
    return (struct tenshm_score){(float)(score_sum.loss / rows),
                                 trainer->plan.loss == TENSHM_MSE ? NAN : score_sum.correct / rows};
}

size_t tenshm_train_metrics_bytes(const struct tenshm_train_options *options)
{
    /* Two messages a trial, and as much again for their framing and the lane's wrapping. */
    size_t trials = tsm_min(tsm_sweep_size(options), TENSHM_MAX_TRIALS);
    return tsm_max(trials, LEAST_TRIALS) * 4 * TENSHM_METRICS_BYTES;
}

static json_t *number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* Takes over `details`. */
static int put(const struct tenshm_trainer *trainer, const char *event, size_t trial,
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
    return put(trainer, "step", trial, trainer->epoch + 1,
               json_pack("{sf so so}", "progress", progress, "loss", number(score.loss), "accuracy",
                         number(score.accuracy)));
}

int tsm_report_epoch(const struct tenshm_trainer *trainer, size_t trial)
{
    if (!trainer->metrics)
        return 0;
    const struct tenshm_trial *scores = &trainer->trials[trial];
    return put(trainer, "epoch", trial, trainer->epoch,
               json_pack("{so so so so sf}", "loss", number(scores->train.loss), "accuracy",
                         number(scores->train.accuracy), "test_loss", number(scores->test.loss),
                         "test_accuracy", number(scores->test.accuracy), "seconds",
                         trainer->seconds));
}

int tsm_report_divergence(const struct tenshm_trainer *trainer, size_t trial)
{
    return trainer->metrics ? put(trainer, "diverged", trial, trainer->epoch + 1, json_object())
                            : 0;
}
