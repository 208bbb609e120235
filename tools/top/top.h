/* `tenshm top`: one reading of the namespace. */
#pragma once

#include "tools/common/cli.h"

/*
 * Read every object's counters. Gives a JSON array, sorted by name, whose rates are since
 * `earlier`, a reading from `seconds` ago. They are null for an object that `earlier`, or NULL,
 * lacks.
 */
int top_read(const json_t *earlier, double seconds, json_t **out);

/* At most `most_lines` lines. */
void top_print(const json_t *objects, size_t most_lines);
