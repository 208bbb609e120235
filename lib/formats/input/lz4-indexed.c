/*
 * An LZ4 file of small frames that state their sizes, as tenshm saves. One walk over the headers
 * finds every frame, and any thread can then decode any of them, checksum and all.
 */
#include <lz4frame.h>

#include "core/list.h"
#include "formats/free-list.h"
#include "formats/input/input.h"
#include "formats/input/lz4-common.h"

enum { LARGEST_FRAME = 4 << 20, LARGEST_PACKED = LARGEST_FRAME + (64 << 10) };
#define STORED_BLOCK 0x80000000U

/* Where a frame starts. A last one marks the ends. */
struct frame {
    uint64_t packed, plain;
};

struct decoder {
    struct tsm_spare spare;
    LZ4F_dctx *context;
    const struct frame *cached; /* What `plain` holds. */
    char packed[LARGEST_PACKED], plain[LARGEST_FRAME];
};

struct frames {
    struct tsm_input input;
    TSM_LIST(struct frame) list;
    struct tsm_spares decoders;
};

TSM_DEFINE_CLEANUP(LZ4F_dctx, LZ4F_freeDecompressionContext)

static struct decoder *take_decoder(struct frames *frames)
{
    struct decoder *spare = tsm_spares_take(&frames->decoders);
    if (spare)
        return spare;
    TSM_AUTO_FREE struct decoder *decoder = malloc(sizeof(*decoder));
    if (!decoder || LZ4F_isError(LZ4F_createDecompressionContext(&decoder->context, LZ4F_VERSION)))
        return NULL;
    decoder->cached = NULL;
    return TSM_TAKE(decoder);
}

static int decode(struct frames *frames, struct decoder *decoder, const struct frame *frame,
                  void *to)
{
    size_t packed = frame[1].packed - frame->packed, plain = frame[1].plain - frame->plain;
    TSM_TRY(tsm_input_read(frames->input.base, frame->packed, decoder->packed, packed));
    LZ4F_resetDecompressionContext(decoder->context);
    size_t made = plain;
    size_t hint = LZ4F_decompress(decoder->context, to, &made, decoder->packed, &packed, NULL);
    if (LZ4F_isError(hint))
        return tsm_lz4_fail(hint);
    if (hint || made != plain)
        return tsm_fail_corrupt("an LZ4 frame is not of the size that it states");
    return 0;
}

static int compare_offset(const void *key, const void *item)
{
    uint64_t offset = *(const uint64_t *)key;
    const struct frame *frame = item;
    return (offset >= frame[1].plain) - (offset < frame->plain);
}

static int copy_range(struct frames *frames, struct decoder *decoder, uint64_t offset, char *to,
                      size_t size)
{
    const struct frame *frame = bsearch(&offset, frames->list.items, frames->list.count - 1,
                                        sizeof(*frame), compare_offset);
    for (uint64_t end = offset + size; offset < end; frame++) {
        size_t share = tsm_min(frame[1].plain, end) - offset;
        if (share == frame[1].plain - frame->plain) {
            TSM_TRY(decode(frames, decoder, frame, to));
        } else {
            if (TSM_TAKE(decoder->cached) != frame)
                TSM_TRY(decode(frames, decoder, frame, decoder->plain));
            decoder->cached = frame;
            memcpy(to, decoder->plain + (offset - frame->plain), share);
        }
        to += share;
        offset += share;
    }
    return 0;
}

static int read_frames(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                       size_t *got)
{
    struct frames *frames = (struct frames *)input;
    struct decoder *decoder = take_decoder(frames);
    if (!decoder)
        return tsm_fail_memory();
    *got = offset < input->size ? tsm_min(size, input->size - offset) : 0;
    int code = copy_range(frames, decoder, offset, buffer, *got);
    tsm_spares_put(&frames->decoders, &decoder->spare);
    return code;
}

static void release_frames(struct tsm_input *input)
{
    struct frames *frames = (struct frames *)input;
    for (struct decoder *decoder; (decoder = tsm_spares_take(&frames->decoders)); free(decoder))
        LZ4F_freeDecompressionContext(decoder->context);
    free(frames->list.items);
}

/* Move `frame` on to the next. False if this one does not suit; reading in order will say why. */
static bool step_over(struct tsm_input *file, LZ4F_dctx *context, struct frame *frame)
{
    unsigned char bytes[LZ4F_HEADER_SIZE_MAX];
    size_t used;
    LZ4F_frameInfo_t info;
    LZ4F_resetDecompressionContext(context);
    if (tsm_input_read_some(file, frame->packed, bytes, sizeof(bytes), &used) < 0 ||
        LZ4F_isError(LZ4F_getFrameInfo(context, &info, bytes, &used)) ||
        info.frameType != LZ4F_frame || info.contentSize == 0 || info.contentSize > LARGEST_FRAME)
        return false;

    uint64_t size = used;
    for (uint32_t word = 1; word && size <= LARGEST_PACKED;) {
        if (tsm_input_read(file, frame->packed + size, &word, sizeof(word)) < 0)
            return false;
        bool has_checksum = word ? info.blockChecksumFlag : info.contentChecksumFlag;
        size += sizeof(word) + (word & ~STORED_BLOCK) + (has_checksum ? TSM_LZ4_WORD : 0);
    }
    frame->packed += size;
    frame->plain += info.contentSize;
    return size <= LARGEST_PACKED && frame->packed <= file->size &&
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
        tsm_input_new(sizeof(struct frames),
                      (struct tsm_input){read_frames, release_frames, .access = TSM_BY_BLOCKS});
    if (!indexed || LZ4F_isError(LZ4F_createDecompressionContext(&context, LZ4F_VERSION)))
        return tsm_fail_memory();

    struct frames *frames = (struct frames *)indexed;
    struct frame frame = {0};
    TSM_TRY(TSM_APPEND(&frames->list, frame));
    while (frame.packed < file->size) {
        if (!step_over(file, context, &frame))
            return 0;
        TSM_TRY(TSM_APPEND(&frames->list, frame));
    }
    indexed->size = indexed->bound = frame.plain;
    indexed->base = file;
    *input = TSM_TAKE(indexed);
    return 0;
}
