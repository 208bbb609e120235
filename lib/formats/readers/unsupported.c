/* Recognises common files that tenshm does not read, and tells the user what to do with them. */
#include "formats/readers/readers.h"

enum { START_SIZE = 512 };

#define VIA_PYTHON(reader)                                                                         \
    "; read it in Python with " reader ", and pass the arrays to tenshm.Dataset.create()"
#define PICKLE "a Python pickle, which can run code when read" VIA_PYTHON("pickle if you trust it")
#define ONLY_IN_PYTHON(kind)                                                                       \
    kind ", which only the Python package reads, and not from a pipe; give the file to `tenshm "   \
         "load` or tenshm.Dataset.load()"
#define CHECKPOINT ONLY_IN_PYTHON("a PyTorch checkpoint")
#define ARROW ONLY_IN_PYTHON("an Arrow file")
#define PIPE_FROM(tool) "compressed with " tool "; pipe `" tool " -dc` in, and give - as the file"
#define OVER_AND_OVER "compressed over and over; unpack it first"
#define WEB_PAGE "a web page, as a failed download leaves; download the file itself"
#define IMAGE "an image; load its folder, with --folder images to decode it"
#define TEXT ONLY_IN_PYTHON("text, such as CSV")

static const struct signature {
    const char *magic, *description;
    const char *format; /* As tenshm_source_files() calls it, if Python reads it. */
    size_t offset;
} signatures[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the data; run `git lfs pull`"},
    {"/annex/objects/", "a git-annex pointer, not the data; run `git annex get`"},
    {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", CHECKPOINT, "checkpoint"},
    {"\x80\x02", PICKLE},
    {"\x80\x03", PICKLE},
    {"\x80\x04", PICKLE},
    {"\x80\x05", PICKLE},
    {"(dp", PICKLE},
    {"(lp", PICKLE},
    {"cnumpy.", PICKLE},
    {"\x89HDF", "an HDF5 file" VIA_PYTHON("h5py")},
    {"MATLAB ", "a MATLAB file" VIA_PYTHON("scipy.io or h5py")},
    {"PAR1", ONLY_IN_PYTHON("a Parquet file"), "parquet"},
    {"ARROW1", ARROW, "arrow"},
    {"FEA1", ARROW, "arrow"},
    {"\xff\xff\xff\xff", ARROW, "arrow"},
    {"GGUF", "a GGUF model; use the model's safetensors files"},
    {"\x89PNG", IMAGE},
    {"\xff\xd8\xff", IMAGE},
    {"\3757zXZ", PIPE_FROM("xz")},
    {"BZh", PIPE_FROM("bzip2")},
    {"\x1f\x8b\x08", OVER_AND_OVER},
    {"\x28\xb5\x2f\xfd", OVER_AND_OVER},
    {"ustar", "a tar archive; unpack it, and load the files or their folder", .offset = 257},
    {"<!DOCTYPE", WEB_PAGE},
    {"<!doctype", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"\xff\xfe", TEXT, "text"},
    {"\xfe\xff", TEXT, "text"},
};

/* A table's cells may hold anything, so a first line that names several columns is enough. */
static bool is_text(const unsigned char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        if (bytes[i] == '\n' &&
            (memchr(bytes, ',', i) || memchr(bytes, ';', i) || memchr(bytes, '\t', i)))
            return true;
        if (bytes[i] < ' ' && (bytes[i] < '\t' || bytes[i] > '\r'))
            return false;
    }
    return true;
}

/* torch.save() writes a zip archive whose first member is NAME/data.pkl. */
static bool is_zipped_checkpoint(const unsigned char start[static START_SIZE])
{
    enum { NAME_SIZE_AT = 26, NAME_AT = 30 };
    static const char ending[] = "/data.pkl";
    uint64_t end = NAME_AT + tsm_read_little_endian(start + NAME_SIZE_AT, 2);
    return memcmp(start, "PK\3\4", 4) == 0 && end <= START_SIZE &&
           memcmp(start + end - strlen(ending), ending, strlen(ending)) == 0;
}

static int recognise(struct tsm_input *input, struct signature *out)
{
    unsigned char start[START_SIZE] = {0};
    size_t size;
    TSM_TRY(tsm_input_read_some(input, 0, start, sizeof(start), &size));
    for (size_t i = 0; i < TSM_COUNT(signatures); i++) {
        *out = signatures[i];
        if (memcmp(start + out->offset, out->magic, strlen(out->magic)) == 0)
            return 0;
    }
    if (size == 0)
        *out = (struct signature){.description = "empty" TSM_GET_IT_AGAIN};
    else if (is_zipped_checkpoint(start))
        *out = (struct signature){.description = CHECKPOINT, .format = "checkpoint"};
    else if (is_text(start, size))
        *out = (struct signature){.description = TEXT, .format = "text"};
    else
        *out = (struct signature){.description = "in no format that tenshm knows, or is cut short; "
                                                 "for bare elements, give --raw DTYPE[:SHAPE]"};
    return 0;
}

int tsm_fail_checkpoint(void)
{
    return tsm_fail(EINVAL,
                    "it is TorchScript, of which you can save the state_dict, or " CHECKPOINT);
}

int tsm_fail_unsupported(struct tsm_input *input)
{
    struct signature found;
    TSM_TRY(recognise(input, &found));
    return tsm_fail(EINVAL, "it is %s", found.description);
}

int tsm_find_python_format(struct tsm_input *input, const char **out)
{
    struct signature found;
    TSM_TRY(recognise(input, &found));
    *out = found.format;
    return 0;
}
