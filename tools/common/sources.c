#include "sources.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "core/util.h"
#include "errors.h"
#include "python.h"

enum { WHAT_SIZE = 400 };

static bool exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

int sources_parse(char **operands, size_t count, struct sources *out)
{
    struct tenshm_source *sources = calloc(count, sizeof(*sources));
    if (!sources)
        return cli_fail_memory();
    size_t from_stdin = 0;
    for (size_t i = 0; i < count; i++) {
        sources[i] = (struct tenshm_source){
            .path = operands[i], .raw = out->raw, .as_files = out->folder != NULL};
        char *equals = strchr(operands[i], '=');
        /*
         * A path may contain '=' too. The operand is a path if a file of that whole name exists, or
         * if no file follows the '=' and a slash comes before it.
         */
        if (equals && equals != operands[i] && !exists(operands[i]) &&
            (exists(equals + 1) || strcmp(equals + 1, "-") == 0 ||
             !memchr(operands[i], '/', (size_t)(equals - operands[i])))) {
            *equals = '\0';
            sources[i].array = operands[i];
            sources[i].path = equals + 1;
        }
        from_stdin += strcmp(sources[i].path, "-") == 0;
    }
    out->items = sources;
    out->count = count;
    if (from_stdin > 1)
        cli_misuse("standard input can be read only once");
    return 0;
}

void sources_free(struct sources *sources)
{
    free(sources->items);
}

static int note_python_file(void *what, const struct tenshm_file *file)
{
    if (file->python_format)
        snprintf(what, WHAT_SIZE, "reading %s", file->path);
    return 0;
}

/* The words are the arguments of load() and publish() in tenshm/_verbs.py. */
static int run_python(const char *what, const char *verb, const char *name,
                      const struct sources *sources, const struct tenshm_load_options *options)
{
    const struct tenshm_dataset_options *dataset = &options->dataset;
    char numbers[64];
    snprintf(numbers, sizeof(numbers), "%u %d %d %zu", dataset->flags, dataset->device,
             options->must_lock, dataset->metadata_count);
    const char *start[] = {verb, name, numbers, sources->folder ? sources->folder : ""};
    size_t count = TSM_COUNT(start) + 2 * (dataset->metadata_count + sources->count);
    TSM_AUTO_FREE const char **words = calloc(count + 1, sizeof(*words));
    if (!words)
        return cli_fail_memory();
    const char **next = mempcpy(words, start, sizeof(start));
    for (size_t i = 0; i < dataset->metadata_count; i++) {
        *next++ = dataset->metadata[i].key;
        *next++ = dataset->metadata[i].value;
    }
    for (size_t i = 0; i < sources->count; i++) {
        *next++ = sources->items[i].array ? sources->items[i].array : "";
        *next++ = sources->items[i].path;
    }
    return python_run(what, words);
}

int sources_hand_over(const char *verb, const char *name, const struct sources *sources,
                      const struct tenshm_load_options *options, bool *done)
{
    char what[WHAT_SIZE] = "";
    if (sources->folder && strcmp(sources->folder, "images") == 0)
        snprintf(what, sizeof(what), "decoding images");
    for (size_t i = 0; !*what && !sources->raw && i < sources->count; i++)
        CLI_TRY(tenshm_source_files(&sources->items[i], note_python_file, what));
    *done = *what;
    return *done ? run_python(what, verb, name, sources, options) : 0;
}

void sources_report_left_out(const struct tenshm_dataset *loaded)
{
    const char *note = tenshm_dataset_note(loaded, TENSHM_LEFT_OUT);
    if (note)
        cli_say("%s", note);
}
