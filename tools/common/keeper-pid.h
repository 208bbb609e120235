/*
 * How tests and benchmarks find the keeper's process: its command line is its own name, followed by
 * its namespace.
 */
#pragma once

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>

#include "core/util.h"

/* The pid of the keeper of $TENSHM_NAMESPACE, or 0 if none is running. */
static inline pid_t keeper_pid(void)
{
    char wanted[128], found[sizeof(wanted)];
    const char *space = getenv("TENSHM_NAMESPACE");
    size_t size = 1 + (size_t)snprintf(wanted, sizeof(wanted), "tenshm-keeper%c%s", 0, space);
    TSM_CLEANUP(globfree) glob_t files = {0};
    glob("/proc/[0-9]*/cmdline", GLOB_NOSORT, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        TSM_AUTO_CLOSE int file = open(files.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        if (file >= 0 && read(file, found, sizeof(found)) == (ssize_t)size &&
            memcmp(found, wanted, size) == 0)
            return (pid_t)strtol(files.gl_pathv[i] + strlen("/proc/"), NULL, 10);
    }
    return 0;
}
