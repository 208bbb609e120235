/* A worker of dense.c: it sends one request again and again, and times and checks the answers. */
#include <math.h>

#include "core/util.h"
#include "dense.h"
#include "tools/common/cleanup.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"

#define TOLERANCE 1e-4F

struct dense_request {
    struct tenshm_array rows;
    uint64_t first_row;
    bool by_range;
};

static struct dense_request request_of(const struct worker_context *worker, uint64_t index)
{
    const struct tenshm_array *inputs = tenshm_dataset_array(worker->plan, "inputs");
    uint64_t rows = strtoull(tenshm_dataset_note(worker->plan, NOTE_ROWS), NULL, 10);
    uint64_t width = inputs->shape[1], first_row = index * rows;
    return (struct dense_request){
        {inputs->name, TENSHM_F32, 2, {rows, width}, (float *)inputs->data + first_row * width},
        first_row,
        *tenshm_dataset_note(worker->plan, NOTE_BY_RANGE) == '1'};
}

static int call(const struct worker_context *worker, const struct dense_request *request,
                struct tenshm_answer *answer)
{
    if (!request->by_range)
        return tenshm_client_call(worker->client, &request->rows, 1, TENSHM_FOREVER, answer);
    CLI_TRY(tenshm_client_send_range(worker->client, worker->plan, &request->rows.name, 1,
                                     request->first_row, request->rows.shape[0], TENSHM_FOREVER));
    return tenshm_client_receive(worker->client, TENSHM_FOREVER, answer);
}

/* A worker counts as running once it has had an answer. */
static int call_once(struct worker_context *worker)
{
    struct dense_request request = request_of(worker, (uint64_t)tenshm_pool_rank());
    return call(worker, &request, &(struct tenshm_answer){0});
}

static bool is_right(const struct tenshm_answer *answer, const float *expected_by_model)
{
    uint64_t width = answer->arrays[0].shape[1];
    const float *expected = expected_by_model + (answer->version - 1) % MODELS * width;
    const float *output = answer->arrays[0].data;
    bool right = true;
    for (uint64_t i = 0; i < width; i++)
        right &= fabsf(output[i] - expected[i]) <= TOLERANCE;
    return right;
}

static int keep_calling(struct worker_context *worker, struct worker_job job,
                        struct worker_result *out)
{
    TSM_CLEANUP(tenshm_dataset_close_pointer) struct tenshm_dataset *dataset = NULL;
    CLI_TRY(tenshm_dataset_open(workers_object_name(worker->name, "expected").text, 0, &dataset));
    const struct tenshm_array *all = tenshm_dataset_array(dataset, "expected");
    const float *expected = (const float *)all->data + job.index * MODELS * all->shape[2];
    const struct dense_job_args *job_args = job.args;
    struct dense_request request = request_of(worker, job.index);
    struct call_stats *stats = worker->state;
    *stats = (struct call_stats){0};

    uint64_t version = 0;
    double sent = cli_now();
    for (bool last = false; !last;) {
        struct tenshm_answer answer;
        CLI_TRY(call(worker, &request, &answer));
        double answered = cli_now();
        if (answered >= job_args->count_from && (answered < job_args->stop_at || job_args->calls)) {
            stats->calls++;
            bench_histogram_add(&stats->round_trips, answered - sent);
        }
        last = answered >= job_args->stop_at && stats->calls >= job_args->calls;
        if (last || job_args->check_every_answer)
            stats->wrong += !is_right(&answer, expected);
        stats->versions += answer.version != version;
        version = answer.version;
        sent = answered;
    }
    out->parts[0] = (struct tenshm_bytes){stats, sizeof(*stats)};
    return 0;
}

const struct worker_callbacks dense_callbacks = {sizeof(struct call_stats), call_once,
                                                 keep_calling};
