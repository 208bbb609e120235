/* An input that decompresses Zstandard. The file may be several frames joined together. */
#include <zstd.h>

#include "formats/input/input.h"
#include "formats/input/lz4-common.h"

struct zstd {
    struct tsm_input input;
    struct tsm_read_buffer compressed;
    ZSTD_DCtx *context;
    bool in_frame;
};

static int read_zstd(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                     size_t *got)
{
    struct zstd *zstd = (struct zstd *)input;
    ZSTD_outBuffer out = {buffer, size};
    for (*got = 0; *got < size; *got = out.pos) {
        TSM_TRY(tsm_input_check_yield(input, &zstd->compressed, offset + *got));
        TSM_TRY(tsm_read_buffer_fill(&zstd->compressed, input->base, 1));
        if (!zstd->in_frame && zstd->compressed.left == 0)
            break;
        ZSTD_inBuffer in = {zstd->compressed.next, zstd->compressed.left};
        size_t hint = ZSTD_decompressStream(zstd->context, &out, &in);
        if (ZSTD_isError(hint))
            return tsm_fail_corrupt("zstd reports \"%s\"", ZSTD_getErrorName(hint));
        if (hint && in.size == 0 && out.pos == *got)
            return tsm_fail(EINVAL, "it is truncated: its zstd frame has no end" TSM_GET_IT_AGAIN);
        tsm_read_buffer_skip(&zstd->compressed, in.pos);
        zstd->in_frame = hint != 0;
    }
    return 0;
}

static void release_zstd(struct tsm_input *input)
{
    struct zstd *zstd = (struct zstd *)input;
    ZSTD_freeDCtx(zstd->context);
    free(zstd->compressed.buffer);
}

/* pzstd starts with a short skippable frame, which looks the same as one of LZ4's. */
bool tsm_input_is_zstd(const struct tsm_input *input)
{
    enum { WORD = 4 };
    uint64_t at = 0;
    if (tsm_lz4_is_skippable(tsm_read_little_endian(input->head, WORD)))
        at = WORD + WORD + tsm_read_little_endian(input->head + WORD, WORD);
    return at + WORD <= input->head_size &&
           tsm_read_little_endian(input->head + at, WORD) == ZSTD_MAGICNUMBER;
}

int tsm_input_unzstd(struct tsm_input **input)
{
    struct zstd *zstd = tsm_input_wrap(input, sizeof(*zstd), TSM_ZSTD_RATIO,
                                       (struct tsm_input){read_zstd, release_zstd});
    if (!zstd || !(zstd->context = ZSTD_createDCtx()))
        return tsm_fail_memory();
    return 0;
}
