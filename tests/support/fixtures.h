/* Small objects and helpers for the suites of segments, datasets, weights and servers. */
#pragma once

#include "echo-server.h"
#include "support.h"
#include "tools/common/keeper-pid.h"

#ifdef TENSHM_FAULT_POINTS
#define HAVE_FAULT_POINTS true
#else
#define HAVE_FAULT_POINTS false
#endif

/* These suites are built twice: for the host, and with -DON_GPU. */
#ifdef ON_GPU
enum { DEVICE = TENSHM_CUDA(0) };
#else
enum { DEVICE = TENSHM_HOST };
#endif

/* A dataset of one number. */
struct tenshm_dataset *create_number(const char *name, int number, unsigned flags);
int number_in(const struct tenshm_dataset *dataset);
int open_number(const char *name);

struct tenshm_array vector_of(const char *name, enum tenshm_dtype dtype, uint64_t size, void *data);
struct tenshm_array matrix_of(const char *name, enum tenshm_dtype dtype, uint64_t rows,
                              uint64_t columns, void *data);

/* A host copy of an array's data, wherever that is. Release it with free(). */
void *fetch(const struct tenshm_array *array);

/* The pid of the test's keeper. This waits, since a new process takes a moment to show its name. */
pid_t await_keeper(void);

/* SIGKILL the keeper of the test's own namespace, and wait until it is dead. */
void kill_keeper(void);

/* Run a signal handler, one with SA_RESTART, every few milliseconds from now on. */
void interrupt_repeatedly(void);
