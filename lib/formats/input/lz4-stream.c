/*
 * An input that decompresses any LZ4 file in order. liblz4's frame API decodes ordinary and
 * skippable frames. It does not support legacy frames, so those are decoded here block by block.
 */
#include <lz4.h>
#include <lz4frame.h>

#include "formats/input/input.h"
#include "formats/input/lz4-common.h"

enum { LEGACY_BLOCK = 8 << 20 };

struct lz4 {
    struct tsm_input input;
    struct tsm_read_buffer compressed;
    LZ4F_dctx *context;
    enum { BETWEEN_FRAMES, IN_FRAME, IN_LEGACY_FRAME, AT_END } state;
    char *block; /* The current legacy block, decoded. */
    size_t block_size, block_used;
};

static int fail_truncated(void)
{
    return tsm_fail(EINVAL, "it is truncated: its LZ4 frame has no end" TSM_GET_IT_AGAIN);
}

static int decode_frame(struct lz4 *lz4, char *buffer, size_t size, size_t *got)
{
    TSM_TRY(tsm_read_buffer_fill(&lz4->compressed, lz4->input.base, 1));
    size_t decoded = size - *got, used = lz4->compressed.left;
    size_t hint =
        LZ4F_decompress(lz4->context, buffer + *got, &decoded, lz4->compressed.next, &used, NULL);
    if (LZ4F_isError(hint))
        return tsm_lz4_fail(hint);
    tsm_read_buffer_skip(&lz4->compressed, used);
    *got += decoded;
    if (hint == 0)
        lz4->state = BETWEEN_FRAMES;
    return hint && !decoded && !used ? fail_truncated() : 0;
}

static int decode_legacy_block(struct lz4 *lz4, size_t size)
{
    TSM_TRY(tsm_read_buffer_fill(&lz4->compressed, lz4->input.base, size));
    if (lz4->compressed.left < size)
        return fail_truncated();
    if (!lz4->block && !(lz4->block = malloc(LEGACY_BLOCK)))
        return tsm_fail_memory();
    int decoded =
        LZ4_decompress_safe((char *)lz4->compressed.next, lz4->block, (int)size, LEGACY_BLOCK);
    if (decoded < 0)
        return tsm_fail_corrupt("a legacy LZ4 block does not decode");
    tsm_read_buffer_skip(&lz4->compressed, size);
    lz4->block_size = (size_t)decoded;
    lz4->block_used = 0;
    return 0;
}

/* A legacy frame has no end mark: it lasts until a word that is too large to be a block's size. */
static int read_next_word(struct lz4 *lz4)
{
    TSM_TRY(tsm_read_buffer_fill(&lz4->compressed, lz4->input.base, TSM_LZ4_WORD));
    if (lz4->compressed.left < TSM_LZ4_WORD) {
        lz4->state = AT_END;
        return lz4->compressed.left ? fail_truncated() : 0;
    }
    uint64_t word = tsm_read_little_endian(lz4->compressed.next, TSM_LZ4_WORD);
    bool is_block = lz4->state == IN_LEGACY_FRAME && word <= LZ4_COMPRESSBOUND(LEGACY_BLOCK);
    if (!is_block && word != TSM_LZ4_LEGACY_FRAME) {
        lz4->state = IN_FRAME;
        return 0;
    }
    lz4->state = IN_LEGACY_FRAME;
    tsm_read_buffer_skip(&lz4->compressed, TSM_LZ4_WORD);
    return is_block ? decode_legacy_block(lz4, word) : 0;
}

static int read_lz4(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                    size_t *got)
{
    struct lz4 *lz4 = (struct lz4 *)input;
    for (*got = 0; *got < size && lz4->state != AT_END;) {
        size_t ready = tsm_min(lz4->block_size - lz4->block_used, size - *got);
        if (ready) {
            memcpy((char *)buffer + *got, lz4->block + lz4->block_used, ready);
            lz4->block_used += ready;
            *got += ready;
        } else {
            TSM_TRY(tsm_input_check_yield(input, &lz4->compressed, offset + *got));
            TSM_TRY(lz4->state == IN_FRAME ? decode_frame(lz4, buffer, size, got)
                                           : read_next_word(lz4));
        }
    }
    return 0;
}

static void release_lz4(struct tsm_input *input)
{
    struct lz4 *lz4 = (struct lz4 *)input;
    LZ4F_freeDecompressionContext(lz4->context);
    free(lz4->compressed.buffer);
    free(lz4->block);
}

bool tsm_input_is_lz4(const struct tsm_input *input)
{
    uint64_t magic = tsm_read_little_endian(input->head, TSM_LZ4_WORD);
    return magic == TSM_LZ4_FRAME || magic == TSM_LZ4_LEGACY_FRAME || tsm_lz4_is_skippable(magic);
}

int tsm_input_unlz4(struct tsm_input **input)
{
    const struct tsm_input *original = *input;
    TSM_TRY(tsm_input_index_lz4(input));
    if (*input != original)
        return 0;
    struct lz4 *lz4 = tsm_input_wrap(input, sizeof(*lz4), TSM_LZ4_RATIO,
                                     (struct tsm_input){read_lz4, release_lz4});
    if (!lz4 || LZ4F_isError(LZ4F_createDecompressionContext(&lz4->context, LZ4F_VERSION)))
        return tsm_fail_memory();
    return 0;
}
