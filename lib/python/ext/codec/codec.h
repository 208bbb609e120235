/*
 * How objects travel through channels. A message's tag says what it is: bytes, text and integers
 * are sent bare, which programs in C can read. Other plain data (None, numbers, strings, NumPy
 * arrays, and small tuples, lists and dicts of those) is a sequence of items, each a letter and its
 * contents. A dataclass or a named tuple with plain fields is taken apart by the channel's Python
 * method _split(). Anything else is first pickled into plain data by its method _pack().
 */
#pragma once

#include "python/ext/extension.h"

#define TAG_BYTES 0 /* And any tag that is not below. */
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
    ITEM_SCALAR = 'n', /* One of NumPy's, laid out as an array. */
};

/* A count is one byte, or this byte and then eight more. */
#define LONG_COUNT 0xff
/* Starts a key that is not text, since UTF-8 never does. */
#define KEY_MARK 0xff
#define MAX_DEPTH 32
/* Contents of this size are not copied until they are sent, and are aligned. */
#define LARGE_ITEM 1024
#define ITEM_ALIGNMENT 16
/* Copies of this size are made without the GIL. Getting it back can take 5 ms. */
#define HUGE_COPY (8 * TSM_MIB)

struct large_item {
    size_t position; /* In `bytes`. */
    struct tenshm_bytes contents;
    PyObject *owner;
};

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
enum hook { HOOK_SPLIT, HOOK_JOIN, HOOK_PACK, HOOK_UNPACK, HOOK_STAND_IN, HOOK_LABEL };

/* Calls nothing if an exception is set. */
PyObject *call_hook(PyObject *channel, enum hook hook, PyObject *argument);

void message_init(struct message *message);
void message_release(struct message *message);

#define MESSAGE(name)                                                                              \
    TSM_CLEANUP(message_release) struct message name;                                              \
    message_init(&(name))

/* False with no exception set if the object is not plain data. It must outlive the message. */
bool encode_plain(struct message *message, PyObject *object);

bool encode_object(struct message *message, PyObject *channel, PyObject *object);

/*
 * One piece, which is the same for keys that are equal. If it needs a label, `packed` is what the
 * dict's _stand_in() gave.
 */
bool encode_key(struct message *message, PyObject *dict, PyObject *key);

/*
 * A copy of a message's plain data. Give it to unpack() once the message has been released.
 * @param backing NULL, or an array that starts at `data`, and that large arrays may be views of.
 */
PyObject *decode_plain(const void *data, size_t size, uint64_t tag, PyObject *backing);

PyObject *unpack(PyObject *channel, PyObject *plain, uint64_t tag);

PyObject *decode_key(PyObject *dict, const struct tenshm_entry *entry);

/* End the loans of packed data, if it has any. Keeps an exception that is set. */
void settle(PyObject *packed, uint64_t tag);
