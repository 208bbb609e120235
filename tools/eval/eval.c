/* `tenshm eval`: check the inputs, give ranges of rows to workers, and add up their scores. */
#include "eval.h"

#include <inttypes.h>
#include <libgen.h>
#include <string.h>

#include "core/util.h"
#include "tools/common/cleanup.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"
#include "tools/common/model-options.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "tools/verbs/verbs.h"

enum { KEY_INPUT = 0x100, KEY_LABELS, KEY_NO_LABELS, KEY_START, KEY_BATCH, KEY_OUT };
enum { DEFAULT_WORKERS = 4, MOST_DEFAULT_JOB_ROWS = 256, JOBS_PER_WORKER = 4 };

struct evaluation {
    const char *input_name, *labels_name, *out_path;
    bool json, no_labels;
    struct tenshm_dense_options model;
    struct workers workers;
    struct eval_job_args job_args;

    struct tenshm_weights *weights;
    struct tenshm_dataset *dataset;
    const struct tenshm_array *input, *labels;

    struct eval_score total;
    float *outputs;
    double seconds;
};

static const struct argp_option options[] = {
    {"input", KEY_INPUT, "ARRAY", 0,
     "The model's input (default: as in training, or the one array besides the labels)"},
    {"labels", KEY_LABELS, "ARRAY", 0,
     "Each row's class, from 0, to score the outputs against (default: as in training)"},
    {"no-labels", KEY_NO_LABELS, NULL, 0, "Score nothing, even if training named the labels"},
    {"workers", 'n', "N", 0, "Worker processes (default 4)"},
    {"start", KEY_START, "HOW", 0, "spawn (the default) or fork"},
    {"batch", KEY_BATCH, "ROWS", 0,
     "Rows in a job (default: up to 256, so that every worker has some)"},
    {"out", KEY_OUT, "FILE", 0, "Write the outputs to this .npy file"},
    CLI_OPTION_JSON,
    {0},
};

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    static const char *const starts[] = {
        [TENSHM_START_SPAWN] = "spawn", [TENSHM_START_FORK] = "fork", NULL};
    struct evaluation *run = state->input;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &run->model;
    else if (key == KEY_INPUT)
        run->input_name = value;
    else if (key == KEY_LABELS)
        run->labels_name = value;
    else if (key == KEY_NO_LABELS)
        run->no_labels = true;
    else if (key == 'n')
        run->workers.count = cli_parse_count("--workers", value, 1, TENSHM_MAX_WORKERS);
    else if (key == KEY_START)
        run->workers.start = cli_parse_choice("--start", value, starts);
    else if (key == KEY_BATCH)
        run->job_args.job_rows = cli_parse_count("--batch", value, 1, UINT32_MAX);
    else if (key == KEY_OUT)
        run->out_path = value;
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp argp = {
    options, parse_option, "WEIGHTS DATASET",
    "Run a multilayer perceptron over a dataset, with many workers and one server, which keeps one "
    "version of the weights throughout. A worker that is killed changes nothing in the result.\v"
    "Example:\n"
    "  tenshm eval mlp test --input x --labels y --input-scale 1/255 \\\n"
    "      --activation relu --workers 100 --out logits.npy",
    model_options};

static int find_array(const struct evaluation *run, const char *name,
                      const struct tenshm_array **out)
{
    const struct tenshm_array *array = tenshm_dataset_array(run->dataset, name);
    if (!array)
        return -ENOENT;
    if (array->ragged || array->numpy_dtype || array->dtype > TENSHM_F64)
        return cli_fail(EINVAL, "'%s' is not an array of real numbers; choose another", name);
    if (array->ndim == 0 || array->shape[0] == 0)
        return cli_fail(EINVAL, "'%s' has no rows; choose another array", name);
    *out = array;
    return 0;
}

static int find_input(struct evaluation *run)
{
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(run->dataset, &count);
    if (!run->input_name && count != (run->labels ? 2 : 1))
        return cli_fail(EINVAL, "say with --input which array of '%s' is the model's input",
                        tenshm_dataset_name(run->dataset));
    size_t other = run->labels && run->labels == arrays;
    return find_array(run, run->input_name ? run->input_name : arrays[other].name, &run->input);
}

static int check_labels(const struct tenshm_array *labels, const struct tenshm_array *input)
{
    if (labels->shape[0] != input->shape[0])
        return cli_fail(EINVAL,
                        "'%s' has %" PRIu64 " rows, but '%s' has %" PRIu64 "; check --labels",
                        labels->name, labels->shape[0], input->name, input->shape[0]);
    for (unsigned axis = 1; axis < labels->ndim; axis++)
        if (labels->shape[axis] != 1)
            return cli_fail(EINVAL, "'%s' must have one number a row, the class; check --labels",
                            labels->name);
    return 0;
}

/* This runs before the evaluation, so that a mistake in the path does not waste the work. */
static int check_out_path(const char *path)
{
    if (strcmp(path, "-") == 0)
        cli_misuse("--out takes a file, as the report goes to standard output");
    TSM_AUTO_FREE char *copy = strdup(path);
    if ((copy && access(dirname(copy), W_OK) < 0) || (access(path, W_OK) < 0 && errno != ENOENT))
        return cli_fail(EINVAL, "cannot write '%s': %s; check --out", path, strerror(errno));
    return 0;
}

/* The array that the weights' metadata names under `key`, if the dataset has it. */
static const char *noted_array(const struct evaluation *run, const char *key)
{
    const char *name = tenshm_dataset_note(tenshm_weights_describe(run->weights), key);
    return name && tenshm_dataset_array(run->dataset, name) ? name : NULL;
}

static void default_to_training_arrays(struct evaluation *run)
{
    const char *loss = tenshm_dataset_note(tenshm_weights_describe(run->weights), "loss");
    if (!run->labels_name && !run->no_labels && loss && strcmp(loss, "cross-entropy") == 0)
        run->labels_name = noted_array(run, "labels");
    if (!run->input_name)
        run->input_name = noted_array(run, "input");
}

static int open_inputs(struct evaluation *run, const char *weights, const char *dataset)
{
    CLI_TRY(tenshm_weights_open(weights, 0, &run->weights));
    CLI_TRY(tenshm_dataset_open_on_host(dataset, 0, &run->dataset));
    default_to_training_arrays(run);
    if (run->labels_name)
        CLI_TRY(find_array(run, run->labels_name, &run->labels));
    CLI_TRY(find_input(run));
    return run->labels ? check_labels(run->labels, run->input) : 0;
}

/* The plan gets a copy of the labels, since workers could not read them on a GPU. */
static int share_plan(struct evaluation *run, const char *dataset)
{
    TSM_CLEANUP(tenshm_dataset_close_pointer) struct tenshm_dataset *mapped = NULL;
    const struct tenshm_array *labels = run->labels;
    if (labels && !labels->data) {
        CLI_TRY(tenshm_dataset_open(dataset, 0, &mapped));
        labels = tenshm_dataset_array(mapped, labels->name);
        if (!labels || tenshm_dataset_id(mapped) != tenshm_dataset_id(run->dataset))
            return cli_fail(ESTALE, "'%s' was replaced during the run; run again", dataset);
    }
    struct tenshm_note notes[] = {{EVAL_NOTE_DATASET, dataset},
                                  {EVAL_NOTE_INPUT, run->input->name}};
    return workers_share_plan(&run->workers, labels, labels != NULL, notes, TSM_COUNT(notes));
}

static int accept_score(void *context, uint64_t index, const void *result, size_t size)
{
    struct evaluation *run = context;
    const struct eval_score *score = result;
    run->total.rows += score->rows;
    run->total.width = score->width;
    run->total.correct += score->correct;
    run->total.loss += score->loss;
    if (!run->out_path)
        return 0;
    if (!run->outputs && !(run->outputs = calloc(run->job_args.rows, score->width * sizeof(float))))
        return cli_fail(ENOMEM, "the outputs do not fit in memory; leave out --out");
    memcpy(run->outputs + index * run->job_args.job_rows * score->width, score + 1,
           size - sizeof(*score));
    return 0;
}

static int run_jobs(struct evaluation *run)
{
    struct eval_job_args *job_args = &run->job_args;
    job_args->dataset_id = tenshm_dataset_id(run->dataset);
    job_args->rows = run->input->shape[0];
    job_args->send_outputs = run->out_path != NULL;
    if (job_args->job_rows == 0)
        job_args->job_rows = tsm_min(
            1 + (job_args->rows - 1) / run->workers.count / JOBS_PER_WORKER, MOST_DEFAULT_JOB_ROWS);

    double started = cli_now();
    CLI_TRY(workers_run(&run->workers, 1 + (job_args->rows - 1) / job_args->job_rows,
                        (struct tenshm_bytes){job_args, sizeof(*job_args)}, accept_score, run));
    run->seconds = cli_now() - started;
    return 0;
}

static int save_outputs(const struct evaluation *run)
{
    struct tenshm_array outputs = {
        "output", TENSHM_F32, 2, {run->total.rows, run->total.width}, run->outputs};
    return tenshm_array_save(&outputs, run->out_path);
}

static int print_json(const struct evaluation *run)
{
    double rows = (double)run->total.rows;
    return cli_print_json(json_pack(
        "{sI so so so sf sf sI ss si sI}", "rows", (json_int_t)run->total.rows, "correct",
        run->labels ? json_integer((json_int_t)run->total.correct) : json_null(), "accuracy",
        run->labels ? json_real((double)run->total.correct / rows) : json_null(), "loss",
        run->labels ? cli_json_number(run->total.loss / rows) : json_null(), "rows_per_second",
        rows / run->seconds, "seconds", run->seconds, "version",
        (json_int_t)tenshm_weights_version(run->weights), "device",
        cli_device_name(run->model.device).text, "workers", run->workers.count, "workers_replaced",
        (json_int_t)run->workers.deaths));
}

static void print_summary(const struct evaluation *run)
{
    double rows = (double)run->total.rows;
    printf("rows     %s\n", cli_grouped(run->total.rows).text);
    if (run->labels)
        printf("correct  %s (%.2f%%)\nloss     %.6f\n", cli_grouped(run->total.correct).text,
               100 * (double)run->total.correct / rows, run->total.loss / rows);
    printf("rows/s   %s\nversion  %" PRIu64 "\n", cli_grouped((uint64_t)(rows / run->seconds)).text,
           tenshm_weights_version(run->weights));
    if (run->workers.deaths)
        printf("workers  %" PRIu64 " died and were replaced\n", run->workers.deaths);
}

static int evaluate(struct evaluation *run, const char *weights, const char *dataset)
{
    struct tenshm_engine engine;
    if (run->out_path)
        CLI_TRY(check_out_path(run->out_path));
    CLI_TRY(open_inputs(run, weights, dataset));
    CLI_TRY(workers_start(&run->workers));
    CLI_TRY(share_plan(run, dataset));
    CLI_TRY(model_build_engine(run->weights, &run->model, &engine));
    CLI_TRY(workers_serve(&run->workers, &engine, true));
    CLI_TRY(run_jobs(run));
    workers_close(&run->workers);

    if (run->json)
        CLI_TRY(print_json(run));
    else
        print_summary(run);
    return run->out_path ? save_outputs(run) : 0;
}

static void close_evaluation(struct evaluation *run)
{
    workers_close(&run->workers);
    tenshm_dataset_close(run->dataset);
    tenshm_weights_close(run->weights);
    free(run->outputs);
}

int verb_eval(int argc, char **argv)
{
    worker_main_if_spawned(argc, argv, &eval_callbacks);
    TSM_CLEANUP(close_evaluation)
    struct evaluation run = {
        .workers = {DEFAULT_WORKERS, TENSHM_START_SPAWN, &eval_callbacks, "eval"}};
    struct cli_operands operands = cli_parse(&argp, argc, argv, &run, 2, 2);
    run.json = operands.json;
    if (run.no_labels && run.labels_name)
        cli_misuse("give --labels or --no-labels, not both");
    return evaluate(&run, operands.items[0], operands.items[1]);
}
