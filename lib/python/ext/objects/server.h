/* What server.c shares with client.c and torch/graph-engine.c. */
#pragma once

#include "python/ext/common/arrays.h"

/* Allocate an array like each of `arrays`. Gives the tuple (names, arrays), and addresses in
 * `data`. */
PyObject *allocate_all(const struct tenshm_array *arrays, size_t count, void **data);

/*
 * Call an engine's Python function, which returns entries or the text of an exception. `*result`
 * owns what `out` points into. `args` may be NULL if an exception is set, and the call then fails.
 */
int call_for_entries(PyObject *function, PyObject *args, PyObject **result, struct borrowed *out);

/*
 * Turn the callback engine of `function` into a graph engine, or destroy it. `settings` is the
 * tuple (device, graphs, mirrors, seed).
 */
bool graph_engine_init(struct tenshm_engine *engine, PyObject *function, PyObject *settings);
