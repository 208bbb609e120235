/* Reading the JSON of mem, top and doctor. */
#pragma once

#include "command.h"

/* Run a command that must exit with `status`, and parse what it printed. */
json_t *json_of(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The value at a path such as "total.parts.heap" or "processes.0", which must be there. */
json_t *at(const json_t *root, const char *path);
double number_at(const json_t *root, const char *path);
const char *text_at(const json_t *root, const char *path);

/* The object in the array `list` whose `key` is `text`, or NULL. */
json_t *entry_with(const json_t *list, const char *key, const char *text);

/* The figure of `tenshm mem` at `path` is within 3 MiB of `mebibytes`. */
#define ASSERT_MIB(root, path, mebibytes)                                                          \
    ck_assert_double_eq_tol(number_at(root, path) / TSM_MIB, mebibytes, SANITIZED ? 12 : 3)

#define FINDING(report, code) entry_with(at(report, "verdict"), "code", code)
#define CHECK_NAMED(report, name) entry_with(at(report, "checks"), "name", name)
