/*
 * The device memory of a segment. Its descriptor is deposited with the keeper, where other
 * processes get it, and every process that has a copy deposits it again if the keeper is replaced.
 */
#pragma once

#include "core/segment/segment.h"
#include "data/gpu/gpu.h"

/* All zeros, but for the UUID and size, is memory that this process has not touched yet. */
struct tsm_vram {
    struct tsm_uuid uuid;
    uint64_t size;
    int device;
    void *address;
    uint64_t handle; /* Valid while `address` is set. */
    struct tsm_deposit *deposit;
};

/* Allocate at least `size` bytes, map them writable, and deposit them for `segment`. */
int tsm_vram_create(struct tsm_vram *vram, const struct tsm_segment *segment, int device,
                    uint64_t size);

int tsm_vram_map(struct tsm_vram *vram, const struct tsm_segment *segment, bool writable);
int tsm_vram_make_read_only(struct tsm_vram *vram, const struct tsm_gpu_work *pending);

/*
 * Put the memory of `next`, which is unmapped and belongs to `next_segment`, in the place of that
 * of `vram`, read-only. `next` is left with the old memory, to be closed.
 */
int tsm_vram_replace(struct tsm_vram *vram, struct tsm_vram *next,
                     const struct tsm_segment *next_segment, const struct tsm_gpu_work *pending);

/* Unmap, but keep the descriptor. */
void tsm_vram_unmap(struct tsm_vram *vram, const struct tsm_gpu_work *pending);

/* Call it before closing the segment. */
void tsm_vram_close(struct tsm_vram *vram, const struct tsm_gpu_work *pending);
