#include "formats/input/input.h"

#include <inttypes.h>
#include <stdio.h>

enum { READ_BUFFER_SIZE = 256 << 10, MAX_EMPTY_MIB = 16 };

void *tsm_input_new(size_t bytes, struct tsm_input kind)
{
    struct tsm_input *input = calloc(1, bytes);
    if (!input) {
        (void)tsm_fail_memory();
        return NULL;
    }
    *input = kind;
    input->max_size = kind.size;
    return input;
}

void *tsm_input_wrap(struct tsm_input **input, size_t bytes, uint64_t ratio, struct tsm_input kind)
{
    kind.base = *input;
    kind.size = TSM_UNKNOWN_SIZE;
    struct tsm_input *decoder = tsm_input_new(bytes, kind);
    if (!decoder)
        return NULL;
    if (kind.base->max_size < UINT64_MAX / ratio)
        decoder->max_size = kind.base->max_size * ratio;
    return *input = decoder;
}

void tsm_input_close(struct tsm_input *input)
{
    while (input) {
        struct tsm_input *base = input->base;
        if (input->release)
            input->release(input);
        free(input);
        input = base;
    }
}

int tsm_input_read_head(struct tsm_input *input)
{
    return input->read(input, 0, input->head, sizeof(input->head), &input->head_size);
}

int tsm_input_read_some(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                        size_t *got)
{
    size_t from_head = 0, from_rest = 0;
    if (offset < input->head_size) {
        from_head = tsm_min(size, input->head_size - offset);
        memcpy(buffer, input->head + offset, from_head);
    }
    bool ended_in_head = input->head_size > 0 && input->head_size < sizeof(input->head);
    if (from_head < size && !ended_in_head)
        TSM_TRY(input->read(input, offset + from_head, (char *)buffer + from_head, size - from_head,
                            &from_rest));
    *got = from_head + from_rest;
    return 0;
}

static int fail_truncated(uint64_t has, uint64_t needs)
{
    return tsm_fail(
        EINVAL, "it is truncated: it holds %" PRIu64 " bytes and needs %" PRIu64 TSM_GET_IT_AGAIN,
        has, needs);
}

int tsm_input_read(struct tsm_input *input, uint64_t offset, void *buffer, size_t size)
{
    size_t got;
    TSM_TRY(tsm_input_read_some(input, offset, buffer, size, &got));
    return got == size ? 0 : fail_truncated(offset + got, tsm_max(offset + size, input->end));
}

static int check_can_hold(const struct tsm_input *input, uint64_t end)
{
    if (end > input->size)
        return fail_truncated(input->size, end);
    if (end > input->max_size)
        return tsm_fail(EINVAL,
                        "it is truncated: it is too small to unpack to the %" PRIu64
                        " bytes that it needs" TSM_GET_IT_AGAIN,
                        end);
    return 0;
}

int tsm_input_read_text(struct tsm_input *input, uint64_t offset, size_t size, char **out)
{
    TSM_TRY(check_can_hold(input, offset + size));
    TSM_AUTO_FREE char *text = malloc(size + 1);
    if (!text)
        return tsm_fail_memory();
    TSM_TRY(tsm_input_read(input, offset, text, size));
    text[size] = '\0';
    *out = TSM_TAKE(text);
    return 0;
}

static int fail_trailing_bytes(const struct tsm_input *input)
{
    return tsm_fail(EINVAL,
                    "it goes on past the %" PRIu64 " bytes that its header or shape accounts for; "
                    "if several files were joined, load each by itself",
                    input->end);
}

int tsm_input_expect_data(struct tsm_input *input, uint64_t offset, uint64_t size)
{
    input->end = offset + size;
    TSM_TRY(check_can_hold(input, input->end));
    if (input->size != TSM_UNKNOWN_SIZE && input->size > input->end)
        return fail_trailing_bytes(input);
    return size == 0 ? tsm_input_check_end(input) : 0;
}

int tsm_input_check_end(struct tsm_input *input)
{
    char extra;
    size_t got = 0;
    if (input->access == TSM_IN_ORDER)
        TSM_TRY(tsm_input_read_some(input, input->end, &extra, 1, &got));
    return got ? fail_trailing_bytes(input) : 0;
}

int tsm_prefix_error(const char *label, int code)
{
    if (code >= 0)
        return code;
    char line[TSM_ERROR_SIZE];
    snprintf(line, sizeof(line), "%.400s: %s", label, tenshm_error());
    for (char *c = line; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == '\x7f')
            *c = '?';
    }
    return tsm_fail(-code, "%s", line);
}

int tsm_input_check_yield(const struct tsm_input *input, const struct tsm_read_buffer *compressed,
                          uint64_t produced)
{
    if (!input->base->base || compressed->offset <= MAX_EMPTY_MIB * TSM_MIB + 2 * produced)
        return 0;
    return tsm_fail(EINVAL,
                    "it is compressed twice, and more of the inner layer unpacks to nothing than "
                    "the limit of %d MiB; if you trust it, unpack it first",
                    MAX_EMPTY_MIB);
}

int tsm_read_buffer_fill(struct tsm_read_buffer *reader, struct tsm_input *base, size_t wanted)
{
    if (reader->left >= wanted)
        return 0;
    if (reader->left)
        memmove(reader->buffer, reader->next, reader->left);
    if (reader->capacity < wanted) {
        size_t capacity = tsm_max(wanted, READ_BUFFER_SIZE);
        unsigned char *buffer = realloc(reader->buffer, capacity);
        if (!buffer)
            return tsm_fail_memory();
        reader->buffer = buffer;
        reader->capacity = capacity;
    }
    reader->next = reader->buffer;
    size_t got;
    TSM_TRY(tsm_input_read_some(base, reader->offset, reader->buffer + reader->left,
                                reader->capacity - reader->left, &got));
    reader->offset += got;
    reader->left += got;
    return 0;
}
