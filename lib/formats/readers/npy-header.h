/* NumPy's dtypes, and the Python literal that heads an .npy file. */
#pragma once

#include "tenshm.h"

struct tsm_descr {
    enum tenshm_dtype dtype; /* 0 if safetensors has none like it. */
    uint64_t item_size;
    /* For a big-endian type that has no fields, the size of the units to reverse. Else 0. */
    unsigned swap;
    const char *text; /* Its literal, within what was parsed. */
    size_t text_size;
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

/* NumPy's code for a dtype, such as "f4". NULL if it has none. */
const char *tsm_npy_code(enum tenshm_dtype dtype);
