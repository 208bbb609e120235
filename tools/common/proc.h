/* Reading what /proc says of a process. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#include "core/util.h"

TSM_DEFINE_CLEANUP(FILE, fclose)

/* Open /proc/PID/FILE for reading. On failure, gives NULL and sets errno. */
FILE *proc_open(pid_t pid, const char *file);

/* Find the line "FIELD 12 kB" in /proc/PID/FILE, and give its value in bytes, or else 0. */
int64_t proc_read_field(pid_t pid, const char *file, const char *field);

/* If `line` is "FIELD 12 kB", add its bytes to `sum`. */
bool proc_add_field(const char *line, const char *field, int64_t *sum);
