/* A kernel argument that says where a batch's rows are, for access to them directly over PCIe. */
#pragma once

#include "tenshm.h"

/* Where the rows of one array of a batch are in the clients' memory. */
struct tsm_scattered_rows {
    uint32_t count;
    uint32_t ends[TENSHM_MAX_PIECES]; /* The number of the row after each piece. */
    char *starts[TENSHM_MAX_PIECES];
};

#ifndef __CUDACC__
#include "core/util.h"

enum tsm_batch_side { TSM_INPUT, TSM_OUTPUT };

/* Fill `out` for one array of a batch. Returns the number of rows in the largest piece. */
static inline uint64_t tsm_list_rows(const struct tenshm_batch *batch, enum tsm_batch_side side,
                                     size_t array, struct tsm_scattered_rows *out)
{
    size_t count;
    const struct tenshm_piece *pieces = tenshm_batch_pieces(batch, &count);
    uint64_t end = 0, largest = 0;
    out->count = (uint32_t)count;
    for (size_t i = 0; i < count; i++) {
        out->ends[i] = (uint32_t)(end += pieces[i].rows);
        out->starts[i] =
            side == TSM_INPUT ? (char *)pieces[i].inputs[array] : pieces[i].outputs[array];
        largest = tsm_max(largest, pieces[i].rows);
    }
    return largest;
}
#endif
