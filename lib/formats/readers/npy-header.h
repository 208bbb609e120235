/* Parses the Python literal that is an .npy file's header, and NumPy's dtype descriptions. */
#pragma once

#include "tenshm.h"

#define TSM_NPY_MAGIC "\x93NUMPY"

/* A parsed `descr`, which is NumPy's name for the description of a dtype. */
struct tsm_descr {
    enum tenshm_dtype dtype; /* It is 0 if safetensors has no equivalent. */
    uint64_t item_size;
    /* For a big-endian type without fields, the size of the units to reverse. Otherwise 0. */
    unsigned swap;
    const char *text; /* The literal itself. This points into the text that was parsed. */
    size_t text_size;
    bool has_objects; /* The parse failed at a type that is pickled. */
};

struct tsm_npy_header {
    struct tsm_descr descr;
    bool fortran;
    unsigned ndim;
    uint64_t shape[TENSHM_MAX_DIMS];
};

int tsm_npy_parse_header(const char *text, struct tsm_npy_header *out);

/* Parse the value of `descr` alone. */
int tsm_npy_parse_descr(const char *text, struct tsm_descr *out);

/* Returns NumPy's code for a dtype, such as "f4", or NULL if NumPy has none. */
const char *tsm_npy_code(enum tenshm_dtype dtype);
