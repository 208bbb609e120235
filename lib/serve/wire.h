/*
 * What a server and its clients share: one segment, which starts with a seat for each client. The
 * server gives a seat two regions further on in the file, for the request and for the answer. It
 * keeps its own record of them, and copies and checks whatever else a client writes.
 *
 * A call: the client fills its request region and seat, raises `asked`, and rings its bell. The
 * server fills the answer region and the seat, and sets `answered` to `asked`.
 */
#pragma once

#include <stdalign.h>

#include "core/os/wait.h"
#include "core/segment/segment.h"
#include "core/util.h"

#define TSM_SERVER_LAYOUT 1
#define TSM_MAX_ROWS ((uint64_t)1 << 40)

/* A seat's bit in `bells` and in `sleepers`. */
enum { TSM_SEATS_PER_WORD = 32, TSM_SEAT_WORDS = TENSHM_MAX_CLIENTS / TSM_SEATS_PER_WORD };

static inline uint32_t tsm_seat_bit(uint32_t seat)
{
    return 1U << seat % TSM_SEATS_PER_WORD;
}

enum tsm_verb {
    TSM_RESIZE = 1, /* Give me a request region for `rows` bytes. */
    TSM_BY_VALUE,
    TSM_BY_RANGE,
};

struct tsm_extent {
    uint64_t offset, size;
};

struct tsm_seat {
    /* Written by the client, and cleared by the server once it has left. */
    alignas(TSM_CACHE_LINE) _Atomic uint64_t owner; /* Its ticket, or 0. */
    _Atomic uint32_t left, asked, verb, input_count;
    _Atomic uint64_t rows;

    /* Written by the server. */
    alignas(TSM_CACHE_LINE) _Atomic uint32_t answered;
    int32_t code; /* If it is negative after a call, the answer region holds the message. */
    uint32_t output_count;
    uint64_t version;
    struct tsm_extent request, answer;
};
_Static_assert(sizeof(struct tsm_seat) == 128, "shared layout");

struct tsm_counters {
    _Atomic uint64_t requests, failures, rows, batches, version;
};

struct tsm_server_shared {
    struct tsm_header header;

    /* Written by the server, and seldom. */
    uint64_t ticket;
    int32_t pid;
    uint32_t on_gpu;
    _Atomic uint32_t closed;
    _Atomic uint32_t patience;   /* Nanoseconds for which a waiting client should not sleep. */
    _Atomic uint32_t seats_used; /* Raised by clients. No seat past it has ever been taken. */
    struct tsm_event work;       /* The server sleeps here. */

    alignas(TSM_CACHE_LINE) struct tsm_counters counters; /* Written by the server. */

    /* Set by clients, and cleared by the server. Each word of `sleepers` is a futex. */
    alignas(TSM_CACHE_LINE) _Atomic uint32_t bells[TSM_SEAT_WORDS];
    alignas(TSM_CACHE_LINE) _Atomic uint32_t sleepers[TSM_SEAT_WORDS];

    char description[TENSHM_MAX_DESCRIPTION + 1]; /* Written before publication. */
    struct tsm_seat seats[TENSHM_MAX_CLIENTS];
};

/* An array without its rows. Unused bytes are zero, so like forms are equal to memcmp(). */
struct tsm_form {
    char name[TENSHM_MAX_CALL_NAME + 1];
    uint32_t dtype, ndim;
    uint64_t row_shape[TENSHM_MAX_CALL_DIMS - 1];
};
_Static_assert(sizeof(struct tsm_form) == 128, "shared layout");

/* The arrays of a request or of an answer. A region holds the forms, and then each array's rows. */
struct tsm_signature {
    size_t count;
    uint64_t row_bytes[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_form forms[TENSHM_MAX_CALL_ARRAYS];
};

/* What the request region holds for TSM_BY_RANGE. */
struct tsm_range {
    uint64_t id, first_row;
    char dataset[256];
    char arrays[TENSHM_MAX_CALL_ARRAYS][TENSHM_MAX_CALL_NAME + 1];
};

int tsm_server_name(const char *text, struct tsm_name *out);

/* Hold and map a server's segment, whether or not the server is alive. */
int tsm_server_attach(const struct tsm_name *name, int64_t deadline, struct tsm_segment *segment,
                      struct tsm_server_shared **out);
void tsm_server_detach(struct tsm_segment *segment, struct tsm_server_shared **shared);
bool tsm_server_is_alive(const struct tsm_segment *segment, const struct tsm_server_shared *shared);

int tsm_check_array_count(size_t count);
int tsm_check_array_name(const char *name);

/* Check an array, but for its rows, and append its form. */
int tsm_signature_add(struct tsm_signature *signature, const struct tenshm_array *array);

/* Check arrays that must each have `rows` rows. */
int tsm_signature_of(struct tsm_signature *out, const struct tenshm_array *arrays, size_t count,
                     uint64_t rows);

/* Copy and check the forms at the start of a region, which its writer may be changing. */
int tsm_signature_read(struct tsm_signature *out, const char *region, size_t count);

/* Stores nothing if the forms are there already, so they stay in the reader's cache. */
void tsm_signature_write(const struct tsm_signature *signature, char *region);

bool tsm_signature_equal(const struct tsm_signature *a, const struct tsm_signature *b);

/* Where each array starts in a region. Gives the size that it needs, or UINT64_MAX. */
uint64_t tsm_signature_place(const struct tsm_signature *signature, uint64_t rows,
                             uint64_t offsets[TENSHM_MAX_CALL_ARRAYS]);

/* Sets only the name, dtype and shape. The name points into the form. */
void tsm_form_to_array(const struct tsm_form *form, uint64_t rows, struct tenshm_array *out);

/* One side's mapping of a region. All zeros is none. */
struct tsm_region {
    struct tsm_extent extent;
    char *base;
    unsigned small_uses; /* In a row, for which it was far too large. */
};

/* False if a region is too small, or has long been much too large. */
bool tsm_region_suits(struct tsm_region *region, uint64_t need);

void tsm_region_unmap(struct tsm_region *region);
