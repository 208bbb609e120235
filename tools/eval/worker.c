/* A worker of `tenshm eval`: it has the server compute a range of rows, and scores the outputs. */
#include <inttypes.h>
#include <math.h>

#include "core/util.h"
#include "eval.h"
#include "tools/common/errors.h"

struct scorer {
    struct tenshm_dataset *dataset;
    const char *input;
    const struct tenshm_array *labels;
    struct eval_score score;
};

static int prepare(struct worker_context *worker)
{
    struct scorer *scorer = worker->state;
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(worker->plan, &count);
    scorer->labels = count ? arrays : NULL;
    scorer->input = tenshm_dataset_note(worker->plan, EVAL_NOTE_INPUT);
    return tenshm_dataset_open_on_host(tenshm_dataset_note(worker->plan, EVAL_NOTE_DATASET), 0,
                                       &scorer->dataset);
}

static int read_label(const struct tenshm_array *labels, uint64_t row, uint64_t classes,
                      uint64_t *out)
{
    double label;
    const char *from = (const char *)labels->data + row * (tenshm_dtype_bits(labels->dtype) / 8);
    CLI_TRY(tenshm_convert(&label, TENSHM_F64, from, labels->dtype, 1, 1));
    if (!(label >= 0 && label < (double)classes && label == floor(label)))
        return cli_fail(EINVAL,
                        "row %" PRIu64
                        " of '%s' is %.15g, but the model's classes are 0 to %" PRIu64
                        "; check --labels",
                        row, labels->name, label, classes - 1);
    *out = (uint64_t)label;
    return 0;
}

/* The loss is cross-entropy, with the outputs as logits. A row with a NaN is never correct. */
static void score_row(struct eval_score *score, const float *logits, uint64_t label)
{
    uint64_t best = 0;
    for (uint64_t i = 1; i < score->width; i++)
        if (logits[i] > logits[best] || isnan(logits[i]))
            best = i;
    double sum = 0;
    for (uint64_t i = 0; i < score->width; i++)
        sum += exp((double)logits[i] - logits[best]);
    score->loss += log(sum) + ((double)logits[best] - logits[label]);
    score->correct += best == label && !isnan(logits[best]);
}

static int score_rows(struct scorer *scorer, const float *outputs, uint64_t first_row)
{
    struct eval_score *score = &scorer->score;
    for (uint64_t i = 0, label; i < score->rows; i++) {
        CLI_TRY(read_label(scorer->labels, first_row + i, score->width, &label));
        score_row(score, outputs + i * score->width, label);
    }
    return 0;
}

static int work(struct worker_context *worker, struct worker_job job, struct worker_result *out)
{
    struct scorer *scorer = worker->state;
    const struct eval_job_args *job_args = job.args;
    if (tenshm_dataset_id(scorer->dataset) != job_args->dataset_id)
        return cli_fail(ESTALE, "'%s' was replaced during the run; run again",
                        tenshm_dataset_name(scorer->dataset));

    uint64_t first_row = job.index * job_args->job_rows;
    uint64_t rows = tsm_min(job_args->job_rows, job_args->rows - first_row);
    struct tenshm_answer answer;
    CLI_TRY(tenshm_client_send_range(worker->client, scorer->dataset, &scorer->input, 1, first_row,
                                     rows, TENSHM_FOREVER));
    CLI_TRY(tenshm_client_receive(worker->client, TENSHM_FOREVER, &answer));

    const struct tenshm_array *outputs = &answer.arrays[0];
    scorer->score = (struct eval_score){rows, outputs->shape[1]};
    out->parts[0] = (struct tenshm_bytes){&scorer->score, sizeof(scorer->score)};
    if (job_args->send_outputs)
        out->parts[1] = (struct tenshm_bytes){outputs->data, tenshm_array_bytes(outputs)};
    return scorer->labels ? score_rows(scorer, outputs->data, first_row) : 0;
}

const struct worker_callbacks eval_callbacks = {sizeof(struct scorer), prepare, work};
