/*
 * How Python objects travel through channels. A message's tag says which of four forms it has:
 *
 * 1. Bytes, text and integers are sent with no framing, so that programs in C can read them.
 * 2. Other plain data (None, numbers, strings, NumPy arrays, and small tuples, lists and dicts of
 *    those) is a sequence of items. Each item is a letter followed by its contents.
 * 3. A dataclass or a named tuple with plain fields is turned into plain data by the channel's
 *    Python method _split(), which is in _channels/fields.py.
 * 4. Anything else is pickled into plain data by the method _pack(), in _channels/pickling.py.
 */
#pragma once

#include "python/ext/extension.h"

#define TAG_BYTES 0 /* A message with an unknown tag is read as bytes too. */
#define TAG_TEXT 0x70790001
#define TAG_PLAIN 0x70790002
#define TAG_PACKED 0x70790003
#define TAG_LENDING 0x70790004 /* Packed, with loans that keep the handles in it alive. */
#define TAG_SPLIT 0x70790005

enum item {
    ITEM_NONE = 'N',
    ITEM_FALSE = 'F',
    ITEM_TRUE = 'T',
    ITEM_INTEGER = 'i', /* 8 bytes. */
    ITEM_FLOAT = 'd',   /* 8 bytes. */
    ITEM_TEXT = 's',    /* A count, then that many bytes. */
    ITEM_BYTES = 'b',
    ITEM_TUPLE = 't', /* A count, then that many items. */
    ITEM_LIST = 'l',
    ITEM_DICT = 'm',   /* A count, then that many pairs of items. */
    ITEM_ARRAY = 'a',  /* A dtype, a rank, counts for the shape, padding if large, the elements. */
    ITEM_SCALAR = 'n', /* A NumPy scalar, laid out as an array. */
};

/* A count is one byte, or this byte and then eight more. */
#define LONG_COUNT 0xff
/* The first byte of a dict key that is not text. No UTF-8 text starts with it. */
#define KEY_MARK 0xff
#define MAX_DEPTH 32
/* Contents of this size or more are not copied until they are sent. Such arrays are aligned. */
#define LARGE_ITEM 1024
#define ITEM_ALIGNMENT 16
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
