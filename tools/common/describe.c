#include "describe.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

static bool exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

int data_parse_sources(char **operands, size_t count, const char *raw, struct tenshm_source **out)
{
    struct tenshm_source *sources = calloc(count, sizeof(*sources));
    if (!sources)
        return cli_fail_memory();
    size_t from_stdin = 0;
    for (size_t i = 0; i < count; i++) {
        sources[i] = (struct tenshm_source){.path = operands[i], .raw = raw};
        char *equals = strchr(operands[i], '=');
        /* If neither file exists, a slash before the '=' shows that a path was meant. */
        if (equals && equals != operands[i] && !exists(operands[i]) &&
            (exists(equals + 1) || strcmp(equals + 1, "-") == 0 ||
             !memchr(operands[i], '/', (size_t)(equals - operands[i])))) {
            *equals = '\0';
            sources[i].array = operands[i];
            sources[i].path = equals + 1;
        }
        from_stdin += strcmp(sources[i].path, "-") == 0;
    }
    *out = sources;
    if (from_stdin > 1)
        cli_misuse("standard input can be read only once");
    return 0;
}

static struct {
    const char *action;
    unsigned reports;
    bool shown;
} progress;

static int show_progress(void *context, uint64_t done, uint64_t total)
{
    (void)context;
    enum { QUIET_REPORTS = 3 }; /* Work that is over in a blink shows nothing. */
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    if (++progress.reports <= QUIET_REPORTS || (foreground > 0 && foreground != getpgrp()))
        return 0;
    progress.shown = true;
    if (total)
        fprintf(stderr, "\r%s: %3.0f%%, %s of %s\033[K", progress.action,
                100.0 * (double)done / (double)total, cli_size(done).text, cli_size(total).text);
    else
        fprintf(stderr, "\r%s: %s\033[K", progress.action, done ? cli_size(done).text : "...");
    return 0;
}

struct tenshm_progress data_progress_start(const char *action)
{
    progress.action = action;
    return (struct tenshm_progress){isatty(STDERR_FILENO) ? show_progress : NULL};
}

void data_progress_end(void)
{
    if (progress.shown)
        fputs("\r\033[K", stderr);
}

int data_open(const char *name, bool with_data, struct data_object *object)
{
    struct tenshm_object found;
    CLI_TRY(tenshm_inspect(name, &found));
    if (found.kind == TENSHM_WEIGHTS) {
        struct tenshm_dataset *mapped;
        CLI_TRY(tenshm_weights_open(name, 0, &object->weights));
        object->contents = tenshm_weights_describe(object->weights);
        return with_data ? tenshm_weights_map(object->weights, &mapped) : 0;
    }
    CLI_TRY(
        (with_data ? tenshm_dataset_open : tenshm_dataset_open_on_host)(name, 0, &object->dataset));
    object->contents = object->dataset;
    return 0;
}

void data_close(struct data_object *object)
{
    tenshm_dataset_close(object->dataset);
    tenshm_weights_close(object->weights);
}

static uint64_t array_bytes(const struct tenshm_array *array)
{
    return tenshm_array_bytes(array) + (array->ragged ? (array->records + 1) * sizeof(int64_t) : 0);
}

uint64_t data_bytes(const struct tenshm_dataset *dataset)
{
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(dataset, &count);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += array_bytes(&arrays[i]);
    return bytes;
}

void data_print_summary(const struct tenshm_dataset *dataset)
{
    size_t count;
    tenshm_dataset_arrays(dataset, &count);
    printf("%s array%s, %s on %s", cli_grouped(count).text, count == 1 ? "" : "s",
           cli_size(data_bytes(dataset)).text,
           cli_device_name(tenshm_dataset_device(dataset)).text);
}

static const char *const ragged_names[] = {NULL, "text", "bytes", "arrays"};

void data_print_type(const struct tenshm_array *array)
{
    if (array->ragged && array->ragged != TENSHM_RAGGED_ARRAYS) {
        printf("%s [%" PRIu64 "]", ragged_names[array->ragged], array->records);
        return;
    }
    cli_put_text(stdout, array->numpy_dtype ? array->numpy_dtype : tenshm_dtype_name(array->dtype));
    fputs(" [", stdout);
    for (unsigned axis = 0; axis < array->ndim - (array->numpy_dtype != NULL); axis++) {
        if (axis == 0 && array->ragged)
            printf("%" PRIu64 ", *", array->records);
        else
            printf("%s%" PRIu64, axis ? ", " : "", array->shape[axis]);
    }
    putchar(']');
}

static json_t *text_json(const char *text)
{
    return cli_json_bytes(text, strlen(text));
}

json_t *data_object_json(const struct tenshm_object *object)
{
    return json_pack("{so ss so sI sI sb sb}", "name", text_json(object->name), "kind",
                     tenshm_kind_name(object->kind), "path", text_json(object->path), "host_bytes",
                     (json_int_t)object->host_bytes, "device_bytes",
                     (json_int_t)object->device_bytes, "kept", object->kept, "held", object->held);
}

static json_t *array_json(const struct tenshm_array *array)
{
    json_t *shape = json_array();
    for (unsigned axis = 0; axis < array->ndim; axis++)
        json_array_append_new(shape, json_integer((json_int_t)array->shape[axis]));
    return json_pack("{ss ss so sI ss* so* ss*}", "name", array->name, "dtype",
                     tenshm_dtype_name(array->dtype), "shape", shape, "bytes",
                     (json_int_t)array_bytes(array), "ragged", ragged_names[array->ragged],
                     "records", array->ragged ? json_integer((json_int_t)array->records) : NULL,
                     "numpy_dtype", array->numpy_dtype);
}

static json_t *contents_json(const struct data_object *opened)
{
    const struct tenshm_dataset *dataset = opened->contents;
    json_auto_t *arrays = json_array(), *metadata = json_object();
    size_t count;
    const struct tenshm_array *array = tenshm_dataset_arrays(dataset, &count);
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(arrays, array_json(&array[i])) < 0)
            return NULL;
    }
    const struct tenshm_note *notes = tenshm_dataset_metadata(dataset, &count);
    for (size_t i = 0; i < count; i++) {
        if (json_object_set_new(metadata, notes[i].key, json_string(notes[i].value)) < 0)
            return NULL;
    }
    json_t *version =
        opened->weights ? json_integer((json_int_t)tenshm_weights_version(opened->weights)) : NULL;
    return json_pack("{so* ss sb sb sO sO}", "version", version, "device",
                     cli_device_name(tenshm_dataset_device(dataset)).text, "writable",
                     tenshm_dataset_writable(dataset), "locked",
                     tenshm_dataset_pinned(dataset) & TENSHM_PIN_RAM, "arrays", arrays, "metadata",
                     metadata);
}

json_t *data_describe_json(const struct tenshm_object *object, const struct data_object *opened)
{
    json_auto_t *description = data_object_json(object);
    if (opened->contents && json_object_update_new(description, contents_json(opened)) < 0)
        return NULL;
    return json_incref(description);
}

int data_print_json(const char *name, const struct data_object *opened)
{
    struct tenshm_object object;
    CLI_TRY(tenshm_inspect(name, &object));
    return cli_print_json(data_describe_json(&object, opened));
}

const char *data_state(const struct tenshm_object *object)
{
    if (!object->kept)
        return "held";
    return object->held ? "kept, held" : "kept";
}
