/* Recognises common files that tenshm does not read, and tells the user what to do with them. */
#include "formats/readers/readers.h"

#define VIA_PYTHON(reader)                                                                         \
    "; read it in Python with " reader ", and pass the arrays to tenshm.Dataset.create()"
#define PICKLE "a Python pickle, which can run code when read" VIA_PYTHON("pickle if you trust it")
#define CHECKPOINT                                                                                 \
    "a PyTorch checkpoint, which is a pickle; if you trust it, convert its state_dict with "       \
    "safetensors.torch.save_file()"
#define PIPE_FROM(tool) "compressed with " tool "; pipe `" tool " -dc` in, and give - as the file"
#define WEB_PAGE "a web page, as a failed download leaves; download the file itself"
#define IMAGE "an image; load its folder as records, or decode it in Python with Pillow"
#define TEXT "text, such as CSV" VIA_PYTHON("pandas or numpy.loadtxt()")

static const struct {
    const char *magic, *description;
    size_t offset;
} signatures[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the data; run `git lfs pull`"},
    {"/annex/objects/", "a git-annex pointer, not the data; run `git annex get`"},
    {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", CHECKPOINT},
    {"\x80\x02", PICKLE},
    {"\x80\x03", PICKLE},
    {"\x80\x04", PICKLE},
    {"\x80\x05", PICKLE},
    {"(dp", PICKLE},
    {"(lp", PICKLE},
    {"cnumpy.", PICKLE},
    {"\x89HDF", "an HDF5 file" VIA_PYTHON("h5py")},
    {"MATLAB ", "a MATLAB file" VIA_PYTHON("scipy.io or h5py")},
    {"PAR1", "a Parquet file" VIA_PYTHON("pandas")},
    {"ARROW1", "an Arrow file" VIA_PYTHON("pyarrow")},
    {"GGUF", "a GGUF model; use the model's safetensors files"},
    {"\x89PNG", IMAGE},
    {"\xff\xd8\xff", IMAGE},
    {"\x28\xb5\x2f\xfd", PIPE_FROM("zstd")},
    {"\3757zXZ", PIPE_FROM("xz")},
    {"BZh", PIPE_FROM("bzip2")},
    {"\x1f\x8b\x08", "compressed over and over; unpack it first"},
    {"ustar", "a tar archive; unpack it, and load the files or their folder", 257},
    {"<!DOCTYPE", WEB_PAGE},
    {"<!doctype", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"\xff\xfe", TEXT},
    {"\xfe\xff", TEXT},
};

static bool is_text(const unsigned char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        if (bytes[i] < ' ' && (bytes[i] < '\t' || bytes[i] > '\r'))
            return false;
    }
    return true;
}

int tsm_fail_checkpoint(void)
{
    return tsm_fail(EINVAL, "it is " CHECKPOINT);
}

int tsm_fail_unsupported(struct tsm_input *input)
{
    unsigned char start[512] = {0};
    size_t size;
    TSM_TRY(tsm_input_read_some(input, 0, start, sizeof(start), &size));
    if (size == 0)
        return tsm_fail(EINVAL, "it is empty" TSM_GET_IT_AGAIN);
    for (size_t i = 0; i < TSM_COUNT(signatures); i++) {
        const char *magic = signatures[i].magic;
        if (memcmp(start + signatures[i].offset, magic, strlen(magic)) == 0)
            return tsm_fail(EINVAL, "it is %s", signatures[i].description);
    }
    if (is_text(start, size))
        return tsm_fail(EINVAL, "it is " TEXT);
    return tsm_fail(EINVAL, "it is not .npy, .npz, safetensors or IDX, or is cut short; for bare "
                            "elements, give --raw DTYPE[:SHAPE]");
}
