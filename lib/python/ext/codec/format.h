/*
 * How Python objects travel through channels. A message's tag says which of four forms it has:
 *
 * 1. Bytes, text and integers are sent with no framing, so that programs in C can read them.
 * 2. Other plain data (None, numbers, strings, NumPy arrays, and small tuples, lists and dicts of
 *    those) is a sequence of items. Each item is a letter followed by its contents.
 * 3. A dataclass or a named tuple with plain fields is turned into plain data by the channel's
 *    Python method _split(), which is in _channels/fields.py.
 * 4. Anything else is pickled into plain data by the method _pack(), in _channels/pickling.py.
 *
 * This header needs no Python, so that `tenshm tail` can include it too.
 */
#pragma once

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
