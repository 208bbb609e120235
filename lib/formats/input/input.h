/*
 * An input is a sequence of bytes: a file, a pipe, or the output of a decompressor that reads
 * another input. The readers of formats see only inputs, so every format also works when
 * compressed.
 *
 * Error messages at this level call the input "it". tsm_prefix_error() puts the file's name in
 * front.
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
    TSM_IN_ORDER,  /* Apart from the head, each byte can be read once, in order, by one thread. */
    TSM_BY_BLOCKS, /* Any thread can read anywhere, but small reads are fast only in order. */
    TSM_RANDOM,
};

/* This is the first field of the struct of each kind of input. */
struct tsm_input {
    /* `*got` is less than `size` only at the end of the input. */
    int (*read)(struct tsm_input *input, uint64_t offset, void *buffer, size_t size, size_t *got);
    /* Optional. Frees the fields of this kind of input. */
    void (*release)(struct tsm_input *input);
    /* Optional. Fails if the input changed while it was read. */
    int (*verify)(struct tsm_input *input);
    struct tsm_input *base; /* The input that this one decodes, and owns. */
    enum tsm_access access;
    uint64_t size;     /* It may be TSM_UNKNOWN_SIZE only if the input is read in order. */
    uint64_t max_size; /* An upper bound on the size, for checking what a header claims. */
    uint64_t end;      /* Where the input should end, according to its header. */
    const char *label;
    unsigned char head[TSM_HEAD_SIZE]; /* The input's first bytes, padded with zeros. */
    size_t head_size;
};

/*
 * Allocate a zeroed struct of `bytes` whose first field is a copy of `kind`. Returns NULL, with the
 * message set, on failure.
 */
void *tsm_input_new(size_t bytes, struct tsm_input kind);

/* Close an input and all the inputs that it decodes. Accepts NULL. */
void tsm_input_close(struct tsm_input *input);
TSM_DEFINE_CLEANUP(struct tsm_input, tsm_input_close)

/* Fill in `head`. This must come before any other read. */
int tsm_input_read_head(struct tsm_input *input);

int tsm_input_read_some(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                        size_t *got);

/* Read all of `size`, or fail because the input is truncated. */
int tsm_input_read(struct tsm_input *input, uint64_t offset, void *buffer, size_t size);

/* Like tsm_input_read(), but into new memory that ends with a NUL. The caller frees it. */
int tsm_input_read_text(struct tsm_input *input, uint64_t offset, size_t size, char **out);

/*
 * Declare that the input ends with `size` bytes of data at `offset`, and fail if its size rules
 * that out. The caller has read everything before `offset`.
 */
int tsm_input_expect_data(struct tsm_input *input, uint64_t offset, uint64_t size);

/*
 * Check that nothing follows the data, once all of it has been read. Reading up to the end also
 * makes a decompressor test its checksum.
 */
int tsm_input_check_end(struct tsm_input *input);

/*
 * Returns `code`. If that is a failure, this puts `label` in front of the error message, and
 * replaces control characters so that the message is one line.
 */
int tsm_prefix_error(const char *label, int code);

static inline bool tsm_input_starts_with(const struct tsm_input *input, const char *magic)
{
    return strncmp((const char *)input->head, magic, strlen(magic)) == 0;
}

/* A plain copy suffices, because the library builds only for little-endian machines. */
static inline uint64_t tsm_read_little_endian(const void *bytes, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

/*
 * The bytes that a decompressor has read from its base input. `left` of them, from `next` on, are
 * not consumed yet. `offset` is where the next read from the base starts.
 */
struct tsm_read_buffer {
    unsigned char *buffer, *next;
    size_t capacity, left;
    uint64_t offset;
};

/*
 * Make at least `wanted` bytes available at `next`, unless `base` ends first. The caller releases
 * `buffer` with free().
 */
int tsm_read_buffer_fill(struct tsm_read_buffer *reader, struct tsm_input *base, size_t wanted);

static inline void tsm_read_buffer_skip(struct tsm_read_buffer *reader, size_t size)
{
    reader->next += size;
    reader->left -= size;
}

/*
 * Fail if a decompressor inside another has read far more than the `produced` bytes account for. A
 * small file could otherwise unpack to gigabytes of empty frames, and take minutes to get through.
 */
int tsm_input_check_yield(const struct tsm_input *input, const struct tsm_read_buffer *compressed,
                          uint64_t produced);

/*
 * The kinds of input. A function that takes `**input` replaces it with an input that wraps it. The
 * caller closes `*input` afterwards, whether or not the call succeeded.
 */

/* The input does not copy `bytes`, so they must outlive it. */
int tsm_input_open_memory(const void *bytes, size_t size, struct tsm_input **out);

/* Takes ownership of `fd`, which is a file or a pipe that `status` describes. */
int tsm_input_open_fd(int fd, const struct stat *status, struct tsm_progress_counter *counter,
                      struct tsm_input **out);

/* Have an input from tsm_input_open_fd() open `path` again for each read, unless it is a pipe. */
int tsm_input_close_between_reads(struct tsm_input *input, const char *path);

/* Copy an input that is read in order to a temporary file, to learn its size or to seek in it. */
int tsm_input_spool(struct tsm_input **input, struct tsm_progress_counter *counter);

int tsm_input_gunzip(struct tsm_input **input);

bool tsm_input_is_zstd(const struct tsm_input *input);
int tsm_input_unzstd(struct tsm_input **input);

bool tsm_input_is_lz4(const struct tsm_input *input);
int tsm_input_unlz4(struct tsm_input **input);

/*
 * If all LZ4 frames of the input are small and state their sizes, wrap it in a decompressor that
 * allows parallel reads (TSM_BY_BLOCKS). Otherwise leave it as it is.
 */
int tsm_input_index_lz4(struct tsm_input **input);

/*
 * Like tsm_input_new(), for a decompressor that wraps `*input` and produces at most `ratio` bytes
 * from each compressed byte.
 */
void *tsm_input_wrap(struct tsm_input **input, size_t bytes, uint64_t ratio, struct tsm_input kind);

/* The highest compression ratios that these formats can reach. */
#define TSM_DEFLATE_RATIO 1032
#define TSM_LZ4_RATIO 255
#define TSM_ZSTD_RATIO 32768
