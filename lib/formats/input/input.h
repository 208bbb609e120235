/*
 * An input is a run of bytes: a file, a pipe, or what a decoder makes of another input. The readers
 * of formats see nothing else, so every format works inside every wrapping.
 *
 * Messages at this level say what is wrong with "it"; tsm_blame() puts the file's name in front.
 */
#pragma once

#include <string.h>
#include <sys/stat.h>

#include "core/error.h"
#include "core/util.h"
#include "formats/progress.h"

#define TSM_UNKNOWN_SIZE UINT64_MAX
#define TSM_HEAD_SIZE 64
#define TSM_GET_IT_AGAIN "; download or write it again"

#define tsm_fail_corrupt(format, ...)                                                              \
    tsm_fail(EINVAL, "it is corrupt: " format TSM_GET_IT_AGAIN, ##__VA_ARGS__)

enum tsm_access {
    TSM_IN_ORDER,  /* Each byte once, from one thread, apart from the head. */
    TSM_BY_BLOCKS, /* Anywhere, from any thread, but small reads had better come in order. */
    TSM_RANDOM,
};

/* Each kind of input starts with this. */
struct tsm_input {
    /* Gives fewer than `size` bytes only at the end. */
    int (*read)(struct tsm_input *input, uint64_t offset, void *buffer, size_t size, size_t *got);
    void (*release)(struct tsm_input *input); /* Optional: frees what the kind has added. */
    int (*verify)(struct tsm_input *input);   /* Optional: fails if it changed while it was read. */
    struct tsm_input *base;                   /* What it decodes, and owns. */
    enum tsm_access access;
    uint64_t size;  /* Always known, unless it is read in order. */
    uint64_t bound; /* The most that it could hold. */
    uint64_t end;   /* Where its header says that it ends. */
    const char *label;
    unsigned char head[TSM_HEAD_SIZE]; /* Its first bytes, and then zeros. */
    size_t head_size;
};

/* A zeroed struct of `bytes` that starts as `kind`. NULL, with the message set, on failure. */
void *tsm_input_new(size_t bytes, struct tsm_input kind);

/* Accepts NULL. */
void tsm_input_close(struct tsm_input *input);
TSM_DEFINE_CLEANUP(struct tsm_input, tsm_input_close)

/* Fill in `head`. Comes before any other read. */
int tsm_input_peek(struct tsm_input *input);

int tsm_input_read_some(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                        size_t *got);

/* Read all of `size`, or fail because the input is truncated. */
int tsm_input_read(struct tsm_input *input, uint64_t offset, void *buffer, size_t size);

/* As that, into new memory that has a NUL after it. */
int tsm_input_read_text(struct tsm_input *input, uint64_t offset, size_t size, char **out);

/* Say that `size` bytes of data follow `offset`, which has been reached, and then nothing. */
int tsm_input_expect(struct tsm_input *input, uint64_t offset, uint64_t size);

/* Once its data is read: see that nothing follows, which also makes decoders test their checksums.
 */
int tsm_input_finish(struct tsm_input *input);

/* Pass `code` on. If it is a failure, the message now starts with `label` and is one line. */
int tsm_blame(const char *label, int code);

static inline bool tsm_input_starts_with(const struct tsm_input *input, const char *magic)
{
    return strncmp((const char *)input->head, magic, strlen(magic)) == 0;
}

/* The library builds for little-endian machines alone. */
static inline uint64_t tsm_little_endian(const void *bytes, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

/* A decoder's buffer of bytes from its base. */
struct tsm_feed {
    unsigned char *buffer, *next;
    size_t capacity, left;
    uint64_t offset;
};

/* Have at least `wanted` bytes at `next`, unless the base ends first. Release `buffer` with free().
 */
int tsm_feed_fill(struct tsm_feed *feed, struct tsm_input *base, size_t wanted);

static inline void tsm_feed_skip(struct tsm_feed *feed, size_t size)
{
    feed->next += size;
    feed->left -= size;
}

/* ---- The kinds. Those that take `**input` replace it, and the caller closes it in any case. ----
 */

/* Borrows `bytes`. */
int tsm_input_open_memory(const void *bytes, size_t size, struct tsm_input **out);

/* Takes `fd`, a file or a pipe, which `status` describes. */
int tsm_input_open_fd(int fd, const struct stat *status, struct tsm_progress_counter *counter,
                      struct tsm_input **out);

/* Copy an input that is read in order to a temporary file, to learn its size or to seek in it. */
int tsm_input_spool(struct tsm_input **input, struct tsm_progress_counter *counter);

int tsm_input_gunzip(struct tsm_input **input);

bool tsm_input_is_lz4(const struct tsm_input *input);
int tsm_input_unlz4(struct tsm_input **input);

/* If all of its LZ4 frames are small and state their sizes, decode it by blocks. Else do nothing.
 */
int tsm_input_index_lz4(struct tsm_input **input);

/* A decoder over `*input` that makes at most `ratio` bytes of each, as tsm_input_new() gives. */
void *tsm_input_wrap(struct tsm_input **input, size_t bytes, uint64_t ratio, struct tsm_input kind);

#define TSM_DEFLATE_RATIO 1032
#define TSM_LZ4_RATIO 255
