/* Reading what /proc says of a process. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#include "core/util.h"

TSM_DEFINE_CLEANUP(FILE, fclose)

/* /proc/PID/FILE, or NULL with errno. */
FILE *proc_open(pid_t pid, const char *file);

/* The bytes on the line "FIELD 12 kB" of /proc/PID/FILE, or 0. */
int64_t proc_read_field(pid_t pid, const char *file, const char *field);

/* If `line` is "FIELD 12 kB", add its bytes to `sum`. */
bool proc_add_field(const char *line, const char *field, int64_t *sum);
