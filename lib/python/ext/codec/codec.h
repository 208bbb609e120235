/* Turns Python objects into messages of the forms in format.h, and back. */
#pragma once

#include "python/ext/codec/format.h"
#include "python/ext/extension.h"

/* Only copies of this size or more release the GIL, because getting it back can take 5 ms. */
#define HUGE_COPY (8 * TSM_MIB)

struct large_item {
    size_t position; /* Where in the message's `bytes` it belongs. */
    struct tenshm_bytes contents;
    PyObject *owner;
};

/* An encoded object. Declare one with MESSAGE(), and send its `pieces` with its `tag`. */
struct message {
    uint64_t tag;
    const struct tenshm_bytes *pieces;
    size_t count, size;
    PyObject *packed; /* What a Python method gave in place of the object. */

    char *bytes; /* Everything but the large items. */
    size_t length, capacity;
    struct large_item *large;
    size_t large_count;
    struct tenshm_bytes only_piece;
    char first_bytes[2 * LARGE_ITEM];
};

/* The Python methods of a channel that the extension calls. */
enum hook { HOOK_SPLIT, HOOK_JOIN, HOOK_PACK, HOOK_UNPACK, HOOK_CANONICAL_KEY, HOOK_LABEL };

/* Call one of those methods. If an exception is already set, this only returns NULL. */
PyObject *call_hook(PyObject *channel, enum hook hook, PyObject *argument);

void message_init(struct message *message);
void message_release(struct message *message);

#define MESSAGE(name)                                                                              \
    TSM_CLEANUP(message_release) struct message name;                                              \
    message_init(&(name))

/*
 * Encode an object, which must outlive the message. If it is not plain data, this returns false
 * with no exception set.
 */
bool encode_plain(struct message *message, PyObject *object);

/* Encode any picklable object, in the quickest form that fits it. */
bool encode_object(struct message *message, PyObject *channel, PyObject *object);

/*
 * Encode a dict key as one piece, whose bytes are the same for keys that are equal in Python. If
 * the key cannot be rebuilt from those bytes, `packed` holds what the dict's _canonical_key()
 * returned, and the caller must store a label with the key.
 */
bool encode_key(struct message *message, PyObject *dict, PyObject *key);

/*
 * Copy a message's plain data into Python objects. Release the message before passing the result to
 * unpack(), which may run any Python code.
 * @param backing NULL, or an array that starts at `data`, and that large arrays may be views of.
 */
PyObject *decode_plain(const void *data, size_t size, uint64_t tag, PyObject *backing);

/* Rebuild the object that was sent from what decode_plain() gave, which may be NULL. */
PyObject *unpack(PyObject *channel, PyObject *plain, uint64_t tag);

/* Rebuild a key from its label if it has one, and otherwise from its bytes. */
PyObject *decode_key(PyObject *dict, const struct tenshm_entry *entry);

/* End the loans of packed data, if it has any. An exception that is set stays set. */
void end_loans(PyObject *packed, uint64_t tag);
