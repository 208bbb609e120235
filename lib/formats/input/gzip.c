/* gzip, of one member or several. */
#include <limits.h>
#include <zlib.h>

#include "formats/input/input.h"

struct gzip {
    struct tsm_input input;
    struct tsm_feed feed;
    z_stream stream;
    bool in_member;
};

/* Writers to tape and to block devices pad with zeros, as gzip(1) allows. */
static void skip_padding(struct tsm_feed *feed)
{
    while (feed->left && *feed->next == 0)
        tsm_feed_skip(feed, 1);
}

static int inflate_some(struct gzip *gzip, unsigned char *buffer, size_t size, size_t *got)
{
    z_stream *stream = &gzip->stream;
    stream->next_in = gzip->feed.next;
    stream->avail_in = (uInt)gzip->feed.left;
    stream->next_out = buffer + *got;
    stream->avail_out = (uInt)tsm_min(size - *got, UINT_MAX);
    int status = inflate(stream, Z_NO_FLUSH);
    tsm_feed_skip(&gzip->feed, gzip->feed.left - stream->avail_in);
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
    (void)offset;
    struct gzip *gzip = (struct gzip *)input;
    for (*got = 0; *got < size;) {
        TSM_TRY(tsm_feed_fill(&gzip->feed, input->base, 1));
        if (!gzip->in_member && gzip->feed.left == 0)
            break;
        if (!gzip->in_member && *gzip->feed.next == 0)
            skip_padding(&gzip->feed);
        else
            TSM_TRY(inflate_some(gzip, buffer, size, got));
    }
    return 0;
}

static void release_gzip(struct tsm_input *input)
{
    struct gzip *gzip = (struct gzip *)input;
    inflateEnd(&gzip->stream);
    free(gzip->feed.buffer);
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
