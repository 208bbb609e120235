/*
 * Asking NVML, the NVIDIA driver's management library, which processes use GPU memory. It is loaded
 * on first use and may be absent. It makes no CUDA context.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* One process's memory on one GPU. */
struct nvml_use {
    unsigned pid;
    uint64_t bytes; /* NVML_UNKNOWN_BYTES where the driver keeps no count, as under WSL. */
    unsigned mig_instances[2];
};
#define NVML_UNKNOWN_BYTES UINT64_MAX

/* Call `visit` for each process that computes on each GPU. */
int nvml_each_use(void (*visit)(void *context, const struct nvml_use *use), void *context);

struct nvml_driver {
    char version[80];
    int cuda_version; /* The newest CUDA that the driver runs: 12020 is 12.2. */
};
int nvml_driver(struct nvml_driver *out);
