/*
 * An input that decompresses LZ4 in parallel. It needs small frames that state their sizes, such as
 * tenshm saves. One pass over the headers builds an index of the frames. Any thread can then decode
 * any frame and test its checksum. lz4-stream.c reads all other LZ4 files.
 */
#include <lz4frame.h>

#include "core/list.h"
#include "formats/free-list.h"
#include "formats/input/input.h"
#include "formats/input/lz4-common.h"

enum { LARGEST_FRAME = 4 << 20, LARGEST_COMPRESSED = LARGEST_FRAME + (64 << 10) };
#define STORED_BLOCK 0x80000000U

/*
 * Where a frame starts, in the compressed file and in the plain bytes. The index ends with an extra
 * entry that holds the two total sizes.
 */
struct frame {
    uint64_t compressed, plain;
};

struct frame_decoder {
    struct tsm_free_node node;
    LZ4F_dctx *context;
    const struct frame *cached; /* The frame that `plain` holds, or NULL. */
    char compressed[LARGEST_COMPRESSED], plain[LARGEST_FRAME];
};

struct indexed_lz4 {
    struct tsm_input input;
    TSM_LIST(struct frame) frames;
    struct tsm_free_list decoders;
};

TSM_DEFINE_CLEANUP(LZ4F_dctx, LZ4F_freeDecompressionContext)

static struct frame_decoder *take_decoder(struct indexed_lz4 *lz4)
{
    struct frame_decoder *idle = tsm_free_list_pop(&lz4->decoders);
    if (idle)
        return idle;
    TSM_AUTO_FREE struct frame_decoder *decoder = malloc(sizeof(*decoder));
    if (!decoder || LZ4F_isError(LZ4F_createDecompressionContext(&decoder->context, LZ4F_VERSION)))
        return NULL;
    decoder->cached = NULL;
    return TSM_TAKE(decoder);
}

static int decode(struct indexed_lz4 *lz4, struct frame_decoder *decoder, const struct frame *frame,
                  void *to)
{
    size_t compressed = frame[1].compressed - frame->compressed,
           plain = frame[1].plain - frame->plain;
    TSM_TRY(tsm_input_read(lz4->input.base, frame->compressed, decoder->compressed, compressed));
    LZ4F_resetDecompressionContext(decoder->context);
    size_t decoded = plain;
    size_t hint =
        LZ4F_decompress(decoder->context, to, &decoded, decoder->compressed, &compressed, NULL);
    if (LZ4F_isError(hint))
        return tsm_lz4_fail(hint);
    if (hint || decoded != plain)
        return tsm_fail_corrupt("an LZ4 frame is not of the size that it states");
    return 0;
}

static int compare_offset(const void *key, const void *item)
{
    uint64_t offset = *(const uint64_t *)key;
    const struct frame *frame = item;
    return (offset >= frame[1].plain) - (offset < frame->plain);
}

static int copy_range(struct indexed_lz4 *lz4, struct frame_decoder *decoder, uint64_t offset,
                      char *to, size_t size)
{
    const struct frame *frame =
        bsearch(&offset, lz4->frames.items, lz4->frames.count - 1, sizeof(*frame), compare_offset);
    for (uint64_t end = offset + size; offset < end; frame++) {
        size_t length = tsm_min(frame[1].plain, end) - offset;
        if (length == frame[1].plain - frame->plain) {
            TSM_TRY(decode(lz4, decoder, frame, to));
        } else {
            if (TSM_TAKE(decoder->cached) != frame)
                TSM_TRY(decode(lz4, decoder, frame, decoder->plain));
            decoder->cached = frame;
            memcpy(to, decoder->plain + (offset - frame->plain), length);
        }
        to += length;
        offset += length;
    }
    return 0;
}

static int read_frames(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                       size_t *got)
{
    struct indexed_lz4 *lz4 = (struct indexed_lz4 *)input;
    struct frame_decoder *decoder = take_decoder(lz4);
    if (!decoder)
        return tsm_fail_memory();
    *got = offset < input->size ? tsm_min(size, input->size - offset) : 0;
    int code = copy_range(lz4, decoder, offset, buffer, *got);
    tsm_free_list_push(&lz4->decoders, &decoder->node);
    return code;
}

static void release_frames(struct tsm_input *input)
{
    struct indexed_lz4 *lz4 = (struct indexed_lz4 *)input;
    for (struct frame_decoder *decoder; (decoder = tsm_free_list_pop(&lz4->decoders));
         free(decoder))
        LZ4F_freeDecompressionContext(decoder->context);
    free(lz4->frames.items);
}

/*
 * Advance `frame` to the next one. Returns false if this frame cannot be indexed. The file is then
 * read as a stream, which reports any damage.
 */
static bool skip_frame(struct tsm_input *file, LZ4F_dctx *context, struct frame *frame)
{
    unsigned char bytes[LZ4F_HEADER_SIZE_MAX];
    size_t used;
    LZ4F_frameInfo_t info;
    LZ4F_resetDecompressionContext(context);
    if (tsm_input_read_some(file, frame->compressed, bytes, sizeof(bytes), &used) < 0 ||
        LZ4F_isError(LZ4F_getFrameInfo(context, &info, bytes, &used)) ||
        info.frameType != LZ4F_frame || info.contentSize == 0 || info.contentSize > LARGEST_FRAME)
        return false;

    uint64_t size = used;
    for (uint32_t word = 1; word && size <= LARGEST_COMPRESSED;) {
        if (tsm_input_read(file, frame->compressed + size, &word, sizeof(word)) < 0)
            return false;
        bool has_checksum = word ? info.blockChecksumFlag : info.contentChecksumFlag;
        size += sizeof(word) + (word & ~STORED_BLOCK) + (has_checksum ? TSM_LZ4_WORD : 0);
    }
    frame->compressed += size;
    frame->plain += info.contentSize;
    return size <= LARGEST_COMPRESSED && frame->compressed <= file->size &&
           info.contentSize <= size * TSM_LZ4_RATIO;
}

int tsm_input_index_lz4(struct tsm_input **input)
{
    struct tsm_input *file = *input;
    if (file->access != TSM_RANDOM)
        return 0;
    TSM_CLEANUP(LZ4F_freeDecompressionContext_pointer) LZ4F_dctx *context = NULL;
    TSM_CLEANUP(tsm_input_close_pointer)
    struct tsm_input *indexed =
        tsm_input_new(sizeof(struct indexed_lz4),
                      (struct tsm_input){read_frames, release_frames, .access = TSM_BY_BLOCKS});
    if (!indexed || LZ4F_isError(LZ4F_createDecompressionContext(&context, LZ4F_VERSION)))
        return tsm_fail_memory();

    struct indexed_lz4 *lz4 = (struct indexed_lz4 *)indexed;
    struct frame frame = {0};
    TSM_TRY(TSM_APPEND(&lz4->frames, frame));
    while (frame.compressed < file->size) {
        if (!skip_frame(file, context, &frame))
            return 0;
        TSM_TRY(TSM_APPEND(&lz4->frames, frame));
    }
    indexed->size = indexed->max_size = frame.plain;
    indexed->base = file;
    *input = TSM_TAKE(indexed);
    return 0;
}
