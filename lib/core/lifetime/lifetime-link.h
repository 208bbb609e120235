/*
 * An anchor is a second link to an object, which outlasts its name. Parts and loans carry the
 * anchor's number, and live for as long as it does.
 *
 * The number is the object's id. If another user has taken that name, it is a random one, and a
 * mode bit says that the file's anchors must be looked for. Only then can it have several.
 */
#pragma once

#include "core/os/shm-file.h"

struct tsm_anchors {
    unsigned count;
    uint64_t number; /* One of theirs, or the file's id if there are none. */
};

/* The anchors of `file`, which is in the namespace of `sibling`. */
struct tsm_anchors tsm_anchors_of(const struct tsm_name *sibling, const struct tsm_file *file);

/* Give the file behind `fd` an anchor, unless it has one. */
int tsm_anchor(const struct tsm_name *sibling, int fd, uint64_t *number);

/* The links of `file` that are not anchors: its name, and its loans. */
static inline unsigned tsm_other_links(const struct tsm_name *sibling, const struct tsm_file *file)
{
    unsigned anchors = tsm_anchors_of(sibling, file).count;
    return file->links > anchors ? file->links - anchors : 0;
}
