/*
 * Modules: shared objects that are loaded on first use, from the folder "tenshm" beside the
 * library. They keep CUDA, BLAS and the decompressors out of the processes that do not need them.
 */
#pragma once

#include <limits.h>

/* A module exports this one table, whose first member is the PACKAGE_VERSION that built it. */
#define TSM_MODULE(type) __attribute__((visibility("default"))) const type tenshm_module

/* Load tenshm-NAME.so for good, and give its table. -ENOPKG, with the reason, if that fails. */
int tsm_module_load(const char *name, const void **table);

/* Give the path of a file in that folder: a module, or a program such as the keeper. */
void tsm_module_path(const char *file, char path[PATH_MAX]);
