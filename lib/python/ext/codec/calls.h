/*
 * How a Python object travels in a call or an answer: as one row of two arrays, which hold a
 * message's bytes and its tag. A program in C may leave out the tag, and then sends bytes.
 */
#pragma once

#include "python/ext/codec/codec.h"

/* Declare one with OBJECT_ROW(). */
struct object_row {
    struct tenshm_array arrays[2];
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

/* Rebuild the object. A caller ends the loans of both its request and the answer. */
PyObject *object_row_decode(const struct tenshm_array *arrays, size_t count, PyObject *form,
                            bool is_answer);
