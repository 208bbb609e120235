/* An input that decompresses gzip. The file may be several gzip members joined together. */
#include <limits.h>
#include <zlib.h>

#include "formats/input/input.h"

struct gzip {
    struct tsm_input input;
    struct tsm_read_buffer compressed;
    z_stream stream;
    bool in_member;
};

/* Writers to tape and to block devices pad with zeros, as gzip(1) allows. */
static void skip_padding(struct tsm_read_buffer *compressed)
{
    while (compressed->left && *compressed->next == 0)
        tsm_read_buffer_skip(compressed, 1);
}

static int inflate_some(struct gzip *gzip, unsigned char *buffer, size_t size, size_t *got)
{
    z_stream *stream = &gzip->stream;
    stream->next_in = gzip->compressed.next;
    stream->avail_in = (uInt)gzip->compressed.left;
    stream->next_out = buffer + *got;
    stream->avail_out = (uInt)tsm_min(size - *got, UINT_MAX);
    int status = inflate(stream, Z_NO_FLUSH);
    tsm_read_buffer_skip(&gzip->compressed, gzip->compressed.left - stream->avail_in);
    *got = (size_t)(stream->next_out - buffer);
    gzip->in_member = status != Z_STREAM_END;
    switch (status) {
    case Z_STREAM_END:
        inflateReset(stream);
        return 0;
    case Z_OK:
        return 0;
    case Z_BUF_ERROR:
        return tsm_fail(EINVAL, "it is truncated: its gzip stream has no end" TSM_GET_IT_AGAIN);
    case Z_MEM_ERROR:
        return tsm_fail_memory();
    default:
        return tsm_fail_corrupt("gzip reports \"%s\"", stream->msg ? stream->msg : "bad data");
    }
}

static int read_gzip(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                     size_t *got)
{
    struct gzip *gzip = (struct gzip *)input;
    for (*got = 0; *got < size;) {
        TSM_TRY(tsm_input_check_yield(input, &gzip->compressed, offset + *got));
        TSM_TRY(tsm_read_buffer_fill(&gzip->compressed, input->base, 1));
        if (!gzip->in_member && gzip->compressed.left == 0)
            break;
        if (!gzip->in_member && *gzip->compressed.next == 0)
            skip_padding(&gzip->compressed);
        else
            TSM_TRY(inflate_some(gzip, buffer, size, got));
    }
    return 0;
}

static void release_gzip(struct tsm_input *input)
{
    struct gzip *gzip = (struct gzip *)input;
    inflateEnd(&gzip->stream);
    free(gzip->compressed.buffer);
}

int tsm_input_gunzip(struct tsm_input **input)
{
    enum { GZIP_ONLY = 16 };
    struct gzip *gzip = tsm_input_wrap(input, sizeof(*gzip), TSM_DEFLATE_RATIO,
                                       (struct tsm_input){read_gzip, release_gzip});
    if (!gzip || inflateInit2(&gzip->stream, GZIP_ONLY + MAX_WBITS) != Z_OK)
        return tsm_fail_memory();
    return 0;
}
