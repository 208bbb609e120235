/* `tenshm top` takes a reading of the namespace (read.c), and prints it as a table (print.c). */
#pragma once

#include <jansson.h>

/*
 * Read every object's counters into a JSON array, sorted by name. Rates cover the time since
 * `earlier`, which is a reading from `seconds` ago, or NULL. An object that is not in `earlier` has
 * null for its rates.
 */
int top_read(const json_t *earlier, double seconds, json_t **out);

/* Print a reading as a table of at most `most_lines` lines. */
void top_print(const json_t *objects, size_t most_lines);
