/* The snapshot: an array of states for each team, and a record of how far each trial has got. */
#include <stdio.h>
#include <string.h>

#include "core/os/threads.h"
#include "train/trainer.h"

#define RECORDS "trials"
#define MAX_EPOCHS 1e15

struct record {
    double epochs, diverged;
    struct tenshm_score train, test;
};

struct array_name {
    char text[32];
};

/* The records are last. The names follow the arrays, in the same allocation. */
static struct tenshm_array *describe(const struct tsm_train_plan *plan)
{
    size_t count = plan->network_count + 1;
    struct tenshm_array *arrays = calloc(count, sizeof(*arrays) + sizeof(struct array_name));
    if (!arrays)
        return NULL;
    struct array_name *names = (struct array_name *)(arrays + count);
    for (size_t i = 0; i < plan->network_count; i++) {
        const struct tsm_network *network = &plan->networks[i];
        snprintf(names[i].text, sizeof(names[i].text), "states.%zu", i);
        arrays[i] = (struct tenshm_array){
            names[i].text, TENSHM_F32, 2, {network->trials, tsm_state_floats(plan, network)}};
    }
    arrays[count - 1] = (struct tenshm_array){
        RECORDS, TENSHM_F64, 2, {plan->trials, sizeof(struct record) / sizeof(double)}};
    return arrays;
}

static int find_states(struct tenshm_trainer *trainer, const struct tenshm_array *expected)
{
    const struct tsm_train_plan *plan = &trainer->plan;
    if (!(trainer->kept = calloc(plan->trials, sizeof(*trainer->kept))))
        return tsm_fail_memory();
    for (size_t i = 0; i <= plan->network_count; i++) {
        const struct tenshm_array *array =
            tenshm_dataset_array(trainer->snapshot, expected[i].name);
        if (!array || !tsm_array_is_like(array, &expected[i]))
            return tsm_fail(EINVAL, "its array '%s' is missing or damaged", expected[i].name);
        for (size_t row = 0; i < plan->network_count && row < array->shape[0]; row++)
            trainer->kept[plan->networks[i].first_trial + row] =
                (float *)array->data + row * array->shape[1];
    }
    return 0;
}

static struct record *records_of(const struct tenshm_trainer *trainer)
{
    return tenshm_dataset_array(trainer->snapshot, RECORDS)->data;
}

/* As torch.nn.Linear does: uniformly, within one over the root of the layer's inputs. */
static void draw(float *values, size_t count, uint32_t inputs, uint64_t key)
{
    float bound = 1 / sqrtf((float)inputs);
    for (size_t i = 0; i < count; i++)
        values[i] = ((float)(int32_t)(tsm_splitmix(key, i) >> 40) * 0x1p-23F - 1) * bound;
}

static void draw_layer(float *state, const struct tsm_train_layer *layer, uint64_t key)
{
    for (uint64_t row = 0; row < layer->outputs; row++)
        draw(state + layer->weight + row * tsm_pitch(layer->inputs), layer->inputs, layer->inputs,
             tsm_splitmix(key, row));
    draw(state + layer->bias, layer->outputs, layer->inputs, tsm_splitmix(key, layer->outputs));
}

static int copy_layer(float *state, const struct tsm_train_layer *layer,
                      const struct tsm_layer *source)
{
    const struct tenshm_array *weight = source->weight_array, *bias = source->bias_array;
    for (uint64_t row = 0; row < layer->outputs; row++)
        TSM_TRY(tenshm_convert(state + layer->weight + row * tsm_pitch(layer->inputs), TENSHM_F32,
                               (char *)weight->data + row * tsm_array_row_bytes(weight),
                               weight->dtype, layer->inputs, 1));
    return tenshm_convert(state + layer->bias, TENSHM_F32, bias->data, bias->dtype, layer->outputs,
                          1);
}

struct beginning {
    const struct tenshm_trainer *trainer;
    const struct tsm_model *init;
};

static int initialize(void *context, size_t trial, unsigned thread)
{
    (void)thread;
    const struct beginning *beginning = context;
    const struct tsm_network *network = tsm_sweep_network(beginning->trainer, trial);
    float *state = beginning->trainer->kept[trial];
    /* Epochs take the seed's streams from the first on, so layers take them from the last. */
    uint64_t seed = beginning->trainer->trials[trial].seed;
    for (size_t i = 0; i < network->depth; i++) {
        if (beginning->init->count)
            TSM_TRY(copy_layer(state, &network->layers[i], &beginning->init->layers[i]));
        else
            draw_layer(state, &network->layers[i], tsm_splitmix(seed, UINT64_MAX - 1 - i));
    }
    return 0;
}

int tsm_snapshot_create(struct tenshm_trainer *trainer, const struct tsm_model *init)
{
    TSM_AUTO_FREE struct tenshm_array *arrays = describe(&trainer->plan);
    TSM_AUTO_FREE char *settings = json_dumps(trainer->settings, JSON_COMPACT);
    if (!arrays || !settings)
        return tsm_fail_memory();
    struct tenshm_note note = {TSM_SETTINGS_NOTE, settings};
    struct tenshm_dataset_options options = {TENSHM_WRITABLE, TENSHM_HOST, &note, 1};
    TSM_TRY(tenshm_dataset_create(NULL, arrays, trainer->plan.network_count + 1, &options,
                                  &trainer->snapshot));
    TSM_TRY(find_states(trainer, arrays));
    return tsm_parallel(trainer->plan.trials, tsm_parallel_width(), initialize,
                        &(struct beginning){trainer, init});
}

int tsm_snapshot_adopt(struct tenshm_trainer *trainer)
{
    TSM_AUTO_FREE struct tenshm_array *arrays = describe(&trainer->plan);
    if (!arrays)
        return tsm_fail_memory();
    TSM_TRY(find_states(trainer, arrays));
    const struct record *record = records_of(trainer);
    for (size_t i = 0; i < trainer->plan.trials; i++, record++) {
        if (!(record->epochs >= 0 && record->epochs < MAX_EPOCHS))
            return tsm_fail(EINVAL, "its record of trial %zu is damaged", i);
        struct tenshm_trial *trial = &trainer->trials[i];
        trial->epochs = (uint64_t)record->epochs;
        trial->diverged = record->diverged != 0;
        trial->train = record->train;
        trial->test = record->test;
        trainer->epoch = tsm_max(trainer->epoch, trial->epochs);
    }
    return 0;
}

static int transfer(const struct tenshm_trainer *trainer, bool to_host)
{
    TSM_GPU_SCOPE(gpu);
    if (trainer->device != TENSHM_HOST)
        TSM_TRY(tsm_gpu_enter(&gpu, trainer->device));
    for (size_t i = 0; i < trainer->plan.trials; i++) {
        const struct tsm_network *network = tsm_sweep_network(trainer, i);
        uint64_t floats = tsm_state_floats(&trainer->plan, network);
        float *live = network->state + (i - network->first_trial) * floats,
              *kept = trainer->kept[i];
        float *to = to_host ? kept : live, *from = to_host ? live : kept;
        if (to_host && trainer->trials[i].diverged)
            continue;
        /* Moments serve only to resume. */
        if (to_host && !trainer->out)
            floats = network->plane;
        if (gpu.cuda)
            TSM_TRY(gpu.cuda->copy(to, from, floats * sizeof(float), TSM_THREAD_STREAM));
        else
            memcpy(to, from, floats * sizeof(float));
    }
    return gpu.cuda ? gpu.cuda->wait_for_stream(TSM_THREAD_STREAM) : 0;
}

int tsm_snapshot_restore(const struct tenshm_trainer *trainer)
{
    /* Unpinned, the copies are only slower. */
    if (trainer->device != TENSHM_HOST)
        tenshm_dataset_pin(trainer->snapshot, TENSHM_PIN_CUDA, trainer->device);
    return transfer(trainer, false);
}

int tsm_snapshot_take(struct tenshm_trainer *trainer)
{
    trainer->torn = true;
    TSM_TRY(transfer(trainer, true));
    trainer->torn = false;
    return 0;
}

void tsm_snapshot_record(const struct tenshm_trainer *trainer)
{
    struct record *records = records_of(trainer);
    for (size_t i = 0; i < trainer->plan.trials; i++) {
        const struct tenshm_trial *trial = &trainer->trials[i];
        records[i] =
            (struct record){(double)trial->epochs, trial->diverged, trial->train, trial->test};
    }
}
