/*
 * How a Python object travels in a call or an answer: as one row of two arrays, which hold a
 * message's bytes and its tag. A program in C may leave out the tag, and then sends bytes.
 *
 * A request from Python has a third array, the name of the caller's ledger (see _pickled.py). That
 * carries the loans of both the request and the answer, so they last no longer than the caller's
 * process, and do not depend on the server's.
 */
#pragma once

#include "python/ext/codec/codec.h"

/* Declare one with OBJECT_ROW(). */
struct object_row {
    struct tenshm_array arrays[3];
    size_t count;
    char *joined; /* The message, if it has several pieces. */
    struct message message;
};

void object_row_release(struct object_row *row);

#define OBJECT_ROW(name)                                                                           \
    TSM_CLEANUP(object_row_release) struct object_row name;                                        \
    (name).joined = NULL;                                                                          \
    message_init(&(name).message)

/* Encode an object, which must outlive the row. `form` has a channel's hooks. */
bool object_row_encode(struct object_row *row, PyObject *form, PyObject *object);

/* Make the row a request, by adding the name of this process's ledger. */
bool object_row_add_ledger(struct object_row *row);

/* Give the name of the ledger that came with a request, as bytes. It is empty if there was none. */
PyObject *object_row_ledger(const struct tenshm_array *arrays, size_t count);

/* Rebuild the object. */
PyObject *object_row_decode(const struct tenshm_array *arrays, size_t count, PyObject *form);

/* End the row's loans, and tell whether it had any. An exception that is set stays set. */
bool object_row_end_loans(const struct tenshm_array *arrays, size_t count);
