/*
 * Loading the kernels that are embedded in a module. They are loaded as a CUDA library, which
 * belongs to no context, so one load serves every GPU. With CUDA's lazy loading, a kernel takes
 * memory on a GPU only once it is launched there, or passed to tsm_kernels_get_function().
 */
#pragma once

#include <stdatomic.h>

#include "cuda/driver.h"

/* Define `symbol` as the bytes of a fatbin that nvcc has built. */
#define TSM_EMBED_KERNELS(symbol, path)                                                            \
    __asm__(".pushsection .rodata\n.balign 16\n.hidden " #symbol "\n" #symbol ":\n"                \
            ".incbin \"" path "\"\n.popsection");                                                  \
    extern const char(symbol)[]

#define TSM_MAX_KERNELS 16

/* The kernels of one fatbin. All zeros means that they are not loaded. */
struct tsm_kernels {
    atomic_bool loaded;
    CUlibrary library;
    /* These are in the order of their names. To launch one on any GPU, cast it to CUfunction. */
    CUkernel handles[TSM_MAX_KERNELS];
};

/*
 * Load a fatbin and look up `count` kernels by name, unless `kernels` is loaded already, in which
 * case this costs only an atomic load. Several threads may call it at once. A failure leaves
 * nothing loaded.
 */
int tsm_kernels_load(struct tsm_kernels *kernels, const void *fatbin, const char *const *names,
                     size_t count);

/*
 * Load one kernel into the current context, so that its first launch does not have to, and give
 * its function there. The function is valid until the kernels are unloaded.
 */
int tsm_kernels_get_function(const struct tsm_kernels *kernels, size_t index, CUfunction *out);

/* Unload the kernels, if they are loaded. None may be running, or in use by another thread. */
void tsm_kernels_unload(struct tsm_kernels *kernels);
