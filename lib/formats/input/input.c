#include "formats/input/input.h"

#include <inttypes.h>
#include <stdio.h>

enum { FEED_SIZE = 256 << 10 };

void *tsm_input_new(size_t bytes, struct tsm_input kind)
{
    struct tsm_input *input = calloc(1, bytes);
    if (!input) {
        (void)tsm_fail_memory();
        return NULL;
    }
    *input = kind;
    input->bound = kind.size;
    return input;
}

void *tsm_input_wrap(struct tsm_input **input, size_t bytes, uint64_t ratio, struct tsm_input kind)
{
    kind.base = *input;
    kind.size = TSM_UNKNOWN_SIZE;
    struct tsm_input *decoder = tsm_input_new(bytes, kind);
    if (!decoder)
        return NULL;
    if (kind.base->bound < UINT64_MAX / ratio)
        decoder->bound = kind.base->bound * ratio;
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

int tsm_input_peek(struct tsm_input *input)
{
    return input->read(input, 0, input->head, sizeof(input->head), &input->head_size);
}

int tsm_input_read_some(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                        size_t *got)
{
    size_t early = 0, late = 0;
    if (offset < input->head_size) {
        early = tsm_min(size, input->head_size - offset);
        memcpy(buffer, input->head + offset, early);
    }
    bool ended_in_head = input->head_size > 0 && input->head_size < sizeof(input->head);
    if (early < size && !ended_in_head)
        TSM_TRY(input->read(input, offset + early, (char *)buffer + early, size - early, &late));
    *got = early + late;
    return 0;
}

static int truncated(uint64_t has, uint64_t needs)
{
    return tsm_fail(
        EINVAL, "it is truncated: it holds %" PRIu64 " bytes and needs %" PRIu64 TSM_GET_IT_AGAIN,
        has, needs);
}

int tsm_input_read(struct tsm_input *input, uint64_t offset, void *buffer, size_t size)
{
    size_t got;
    TSM_TRY(tsm_input_read_some(input, offset, buffer, size, &got));
    return got == size ? 0 : truncated(offset + got, tsm_max(offset + size, input->end));
}

static int check_room(const struct tsm_input *input, uint64_t end)
{
    if (end > input->size)
        return truncated(input->size, end);
    if (end > input->bound)
        return tsm_fail(EINVAL,
                        "it is truncated: it is too small to unpack to the %" PRIu64
                        " bytes that it needs" TSM_GET_IT_AGAIN,
                        end);
    return 0;
}

int tsm_input_read_text(struct tsm_input *input, uint64_t offset, size_t size, char **out)
{
    TSM_TRY(check_room(input, offset + size));
    TSM_AUTO_FREE char *text = malloc(size + 1);
    if (!text)
        return tsm_fail_memory();
    TSM_TRY(tsm_input_read(input, offset, text, size));
    text[size] = '\0';
    *out = TSM_TAKE(text);
    return 0;
}

static int overlong(const struct tsm_input *input)
{
    return tsm_fail(EINVAL,
                    "it goes on past the %" PRIu64 " bytes that its header or shape accounts for; "
                    "if several files were joined, load each by itself",
                    input->end);
}

int tsm_input_expect(struct tsm_input *input, uint64_t offset, uint64_t size)
{
    input->end = offset + size;
    TSM_TRY(check_room(input, input->end));
    if (input->size != TSM_UNKNOWN_SIZE && input->size > input->end)
        return overlong(input);
    return size == 0 ? tsm_input_finish(input) : 0;
}

int tsm_input_finish(struct tsm_input *input)
{
    char extra;
    size_t got = 0;
    if (input->access == TSM_IN_ORDER)
        TSM_TRY(tsm_input_read_some(input, input->end, &extra, 1, &got));
    return got ? overlong(input) : 0;
}

int tsm_blame(const char *label, int code)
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

int tsm_feed_fill(struct tsm_feed *feed, struct tsm_input *base, size_t wanted)
{
    if (feed->left >= wanted)
        return 0;
    if (feed->left)
        memmove(feed->buffer, feed->next, feed->left);
    if (feed->capacity < wanted) {
        size_t capacity = tsm_max(wanted, FEED_SIZE);
        unsigned char *buffer = realloc(feed->buffer, capacity);
        if (!buffer)
            return tsm_fail_memory();
        feed->buffer = buffer;
        feed->capacity = capacity;
    }
    feed->next = feed->buffer;
    size_t got;
    TSM_TRY(tsm_input_read_some(base, feed->offset, feed->buffer + feed->left,
                                feed->capacity - feed->left, &got));
    feed->offset += got;
    feed->left += got;
    return 0;
}

struct memory {
    struct tsm_input input;
    const char *bytes;
};

static int read_memory(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                       size_t *got)
{
    *got = tsm_min(size, input->size - offset);
    memcpy(buffer, ((struct memory *)input)->bytes + offset, *got);
    return 0;
}

int tsm_input_open_memory(const void *bytes, size_t size, struct tsm_input **out)
{
    struct memory *memory = tsm_input_new(
        sizeof(*memory), (struct tsm_input){read_memory, .access = TSM_RANDOM, .size = size});
    if (!memory)
        return -ENOMEM;
    memory->bytes = bytes;
    *out = &memory->input;
    return 0;
}
