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
#include "cuda/driver.h"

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

/*
 * Pieces of 128 KiB or more, on average, are worth a call to the GPU's copy engines. Those can copy
 * in both directions while the GPU computes, which a kernel that waits for PCIe cannot.
 */
static inline bool tsm_has_large_pieces(const struct tsm_scattered_rows *rows, uint64_t row_bytes)
{
    return rows->count > 0 &&
           rows->ends[rows->count - 1] * row_bytes >= (uint64_t)rows->count * 128 * 1024;
}

/* Copy between the pieces in the clients' memory and the joined rows in device memory. */
static inline int tsm_copy_pieces(CUstream stream, const struct tsm_scattered_rows *rows,
                                  uint64_t row_bytes, const void *joined, enum tsm_batch_side side)
{
    for (uint32_t i = 0, first = 0; i < rows->count; first = rows->ends[i++]) {
        CUdeviceptr in_client = (CUdeviceptr)rows->starts[i],
                    on_device = (CUdeviceptr)joined + first * row_bytes;
        if (rows->ends[i] == first)
            continue;
        TSM_TRY(TSM_CUDA(cuMemcpyAsync, side == TSM_INPUT ? on_device : in_client,
                         side == TSM_INPUT ? in_client : on_device,
                         (rows->ends[i] - first) * row_bytes, stream));
    }
    return 0;
}
#endif
