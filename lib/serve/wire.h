/*
 * The protocol between a server and its clients. They share one segment, which starts with a slot
 * for each client. Further on in the file, the server allocates two regions for each slot: one for
 * the request and one for the answer. The server keeps a private record of where the regions are,
 * and it copies and checks everything else that a client writes, so that a faulty client cannot
 * harm it.
 *
 * To make a call, the client fills its request region and its slot, increments `request_serial`,
 * and sets its bit in `pending`. The server fills the answer region and the slot, and then sets
 * `answer_serial` to `request_serial`.
 */
#pragma once

#include <stdalign.h>

#include "core/os/wait.h"
#include "core/segment/segment.h"
#include "core/util.h"

#define TSM_SERVER_LAYOUT 1
#define TSM_MAX_ROWS ((uint64_t)1 << 40)

/* The bitmaps `pending` and `sleepers` have one bit for each client slot. */
enum { TSM_SLOTS_PER_WORD = 32, TSM_SLOT_WORDS = TENSHM_MAX_CLIENTS / TSM_SLOTS_PER_WORD };

static inline uint32_t tsm_client_slot_bit(uint32_t slot)
{
    return 1U << slot % TSM_SLOTS_PER_WORD;
}

enum tsm_request_kind {
    TSM_RESIZE = 1, /* The client needs a request region of `rows` bytes. */
    TSM_BY_VALUE,   /* The request region holds the rows. */
    TSM_BY_RANGE,   /* The request region holds a struct tsm_range_request. */
};

/* Where a region lies in the segment's file. */
struct tsm_region_bounds {
    uint64_t offset, size;
};

struct tsm_client_slot {
    /* The client writes these. After it has left, the server resets the slot for the next one. */
    /* A member id, or 0 if the slot is free. */
    alignas(TSM_CACHE_LINE) _Atomic uint64_t owner;
    _Atomic uint32_t has_left, request_serial, kind, input_count;
    _Atomic uint64_t rows;

    /* The server writes these. */
    alignas(TSM_CACHE_LINE) _Atomic uint32_t answer_serial;
    int32_t code; /* If it is negative after a call, the answer region holds the message. */
    uint32_t output_count;
    uint64_t version;
    struct tsm_region_bounds request, answer;
};
_Static_assert(sizeof(struct tsm_client_slot) == 128, "shared layout");

struct tsm_counters {
    _Atomic uint64_t requests, failures, rows, batches, version;
};

struct tsm_server_shared {
    struct tsm_header header;

    /* The server writes these, and seldom, so they stay in the caches of the clients. */
    uint64_t member_id;
    int32_t pid;
    uint32_t on_gpu;
    _Atomic uint32_t closed;
    _Atomic uint32_t spin_ns;    /* How long a waiting client should yield before it sleeps. */
    _Atomic uint32_t slots_used; /* Clients raise this. No later slot has ever been taken. */
    struct tsm_event work;       /* The server sleeps here. */

    alignas(TSM_CACHE_LINE) struct tsm_counters counters; /* The server writes these. */

    /* Clients set their bits, and the server clears them. A bit in `pending` says that the slot has
     * changed, and a bit in `sleepers` that its client may be asleep. Each word of `sleepers` is a
     * futex. */
    alignas(TSM_CACHE_LINE) _Atomic uint32_t pending[TSM_SLOT_WORDS];
    alignas(TSM_CACHE_LINE) _Atomic uint32_t sleepers[TSM_SLOT_WORDS];

    char description[TENSHM_MAX_DESCRIPTION + 1]; /* Written before publication. */
    struct tsm_client_slot slots[TENSHM_MAX_CLIENTS];
};

/*
 * An array's name, dtype and row shape. Unused bytes are zero, so memcmp() can compare two specs.
 */
struct tsm_array_spec {
    char name[TENSHM_MAX_CALL_NAME + 1];
    uint32_t dtype, ndim;
    uint64_t row_shape[TENSHM_MAX_CALL_DIMS - 1];
};
_Static_assert(sizeof(struct tsm_array_spec) == 128, "shared layout");

/*
 * The specs of all the arrays in a request or an answer. A region holds these specs first, and then
 * the rows of each array.
 */
struct tsm_signature {
    size_t count;
    uint64_t row_bytes[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_array_spec specs[TENSHM_MAX_CALL_ARRAYS];
};

/* What the request region holds for TSM_BY_RANGE. */
struct tsm_range_request {
    uint64_t id, first_row;
    char dataset[256];
    char arrays[TENSHM_MAX_CALL_ARRAYS][TENSHM_MAX_CALL_NAME + 1];
};

/* Give the name of the segment that belongs to the server called `text`. */
int tsm_server_name(const char *text, struct tsm_name *out);

/* Hold and map a server's segment, whether or not the server is alive. */
int tsm_server_attach(const struct tsm_name *name, int64_t deadline, struct tsm_segment *segment,
                      struct tsm_server_shared **out);
void tsm_server_detach(struct tsm_segment *segment, struct tsm_server_shared **shared);
bool tsm_server_is_alive(const struct tsm_segment *segment, const struct tsm_server_shared *shared);

int tsm_check_array_count(size_t count);
int tsm_check_array_name(const char *name);

/* Check everything about an array except its number of rows, and append its spec. */
int tsm_signature_add(struct tsm_signature *signature, const struct tenshm_array *array);

/* Check arrays that must each have `rows` rows, and give their signature. */
int tsm_signature_of(struct tsm_signature *out, const struct tenshm_array *arrays, size_t count,
                     uint64_t rows);

/*
 * Copy the specs from the start of a region, and check the copy, because the other process may be
 * changing the original.
 */
int tsm_signature_read(struct tsm_signature *out, const char *region, size_t count);

/*
 * Write the specs to the start of a region. If they are there already, this stores nothing, so that
 * they stay in the reader's cache.
 */
void tsm_signature_write(const struct tsm_signature *signature, char *region);

bool tsm_signature_equal(const struct tsm_signature *a, const struct tsm_signature *b);

/*
 * Work out where each array starts in a region. Returns the size that the region needs, or
 * UINT64_MAX if that is impossibly large.
 */
uint64_t tsm_signature_place(const struct tsm_signature *signature, uint64_t rows,
                             uint64_t offsets[TENSHM_MAX_CALL_ARRAYS]);

/* Set only the name, dtype and shape of `out`. Its name points into the spec. */
void tsm_array_from_spec(const struct tsm_array_spec *spec, uint64_t rows,
                         struct tenshm_array *out);

/* One process's mapping of a region. All zeros means that nothing is mapped. */
struct tsm_region {
    struct tsm_region_bounds bounds;
    char *base;
    unsigned small_uses; /* How many uses in a row needed only a small part of it. */
};

/*
 * Count a use of `need` bytes. Returns false if the region should be replaced, because it is too
 * small or has been much too large for many uses.
 */
bool tsm_region_fits(struct tsm_region *region, uint64_t need);

void tsm_region_unmap(struct tsm_region *region);
