/* What the verbs on datasets and weights share. */
#pragma once

#include "cli.h"

/* Turn [ARRAY=]FILE operands into sources, cutting them in place. Release `*out` with free(). */
int data_parse_sources(char **operands, size_t count, const char *raw, struct tenshm_source **out);

/* A line of progress on stderr if that is a terminal, until data_progress_end() wipes it. */
struct tenshm_progress data_progress_start(const char *action);
void data_progress_end(void);

/* The arrays of a dataset, or of the current version of weights. All zeros is a closed one. */
struct data_object {
    const struct tenshm_dataset *contents;
    struct tenshm_dataset *dataset;
    struct tenshm_weights *weights;
};

/* Without `with_data` this loads no CUDA, and arrays on a GPU have no data. */
int data_open(const char *name, bool with_data, struct data_object *object);
void data_close(struct data_object *object);

/* The bytes of all of the arrays, offsets included. */
uint64_t data_bytes(const struct tenshm_dataset *dataset);

/* "2 arrays, 45 MiB on cpu" */
void data_print_summary(const struct tenshm_dataset *dataset);

/* "F32 [10, 784]", "text [100]" or "F32 [100, *, 3]" */
void data_print_type(const struct tenshm_array *array);

/* Why an object lives: "kept", "held" or both. */
const char *data_state(const struct tenshm_object *object);

/* What `ls --json` gives for an object. */
json_t *data_object_json(const struct tenshm_object *object);

/* What `info --json` gives: the same, and what `opened` holds, unless it is closed. */
json_t *data_describe_json(const struct tenshm_object *object, const struct data_object *opened);

/* Print that for the object `name`, which `opened` holds. */
int data_print_json(const char *name, const struct data_object *opened);
