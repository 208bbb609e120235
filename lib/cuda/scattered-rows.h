/* Kernel arguments for engines that read requests and write answers straight over PCIe. */
#pragma once

#include "tenshm.h"

/* Where the rows of one array of a batch are in the clients' memory. */
struct tsm_scattered_rows {
    uint32_t count;
    uint32_t ends[TENSHM_MAX_PIECES]; /* The row after each piece. */
    char *starts[TENSHM_MAX_PIECES];
};

/* In device memory, and zeros between launches. */
struct tsm_block_counts {
    uint32_t started, finished;
};

/* How a batch's last kernel tells the host that the answers have arrived. */
struct tsm_announcement {
    struct tsm_block_counts *blocks;
    uint32_t *flag; /* In host memory. Gets `serial`. NULL in any other kernel. */
    uint32_t serial;
};
