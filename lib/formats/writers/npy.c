/* Saves one array as an .npy file, in the oldest version of the format that can hold its header. */
#include <inttypes.h>
#include <stdio.h>

#include "data/layout/json.h"
#include "formats/catalog.h"
#include "formats/formats.h"
#include "formats/readers/npy-header.h"
#include "formats/write-all.h"
#include "formats/writers/atomic-file.h"

enum { DATA_ALIGNMENT = 64, CHUNK = 8 << 20 };

static int format_header(const struct tenshm_array *array, char **out)
{
    const char *code = tsm_npy_code(array->dtype);
    if (array->ragged)
        return tsm_fail(EINVAL, ".npy cannot hold a ragged array; save the dataset instead");
    if (!code)
        return tsm_fail(EINVAL,
                        "NumPy has no dtype for %s; save the dataset, or take the raw bytes",
                        tenshm_dtype_name(array->dtype));
    char type[8], shape[TENSHM_MAX_DIMS * 24] = "", *end = shape;
    snprintf(type, sizeof(type), "'%c%s'", code[1] == '1' ? '|' : '<', code);
    unsigned ndim = array->ndim - (array->numpy_dtype != NULL);
    for (unsigned axis = 0; axis < ndim; axis++)
        end += sprintf(end, "%s%" PRIu64 "%s", axis ? ", " : "", array->shape[axis],
                       ndim == 1 ? "," : "");
    char *text;
    if (asprintf(&text, "{'descr': %s, 'fortran_order': False, 'shape': (%s), }",
                 array->numpy_dtype ? array->numpy_dtype : type, shape) < 0)
        return tsm_fail_memory();
    *out = text;
    return 0;
}

static int write_bytes(int fd, const void *bytes, size_t size)
{
    return tsm_write_all(fd, bytes, size, -1) ? 0 : tsm_fail_errno("cannot write it");
}

static int write_header(int fd, const char *text)
{
    size_t text_size = strlen(text);
    unsigned char version = text_size < UINT16_MAX - 2 * DATA_ALIGNMENT ? 1 : 2;
    for (size_t i = 0; i < text_size; i++) {
        if ((unsigned char)text[i] >= 0x80)
            version = 3;
    }
    size_t length_size = version == 1 ? 2 : 4, text_at = strlen(TSM_NPY_MAGIC) + 2 + length_size;
    size_t size = tsm_round_up(text_at + text_size + 1, DATA_ALIGNMENT), length = size - text_at;
    TSM_AUTO_FREE char *header = malloc(size);
    if (!header)
        return tsm_fail_memory();
    memset(header, ' ', size);
    char *end = stpcpy(header, TSM_NPY_MAGIC);
    end = mempcpy(end, (unsigned char[]){version, 0}, 2);
    end = mempcpy(end, &length, length_size);
    *stpcpy(end, text) = ' ';
    header[size - 1] = '\n';
    return write_bytes(fd, header, size);
}

static int write_npy(int fd, const char *text, const struct tenshm_array *array)
{
    TSM_TRY(write_header(fd, text));
    uint64_t size = tenshm_array_bytes(array);
    if (array->device == TENSHM_HOST)
        return write_bytes(fd, array->data, size);
    TSM_AUTO_FREE char *chunk = malloc(CHUNK);
    if (!chunk)
        return tsm_fail_memory();
    for (uint64_t done = 0; done < size; done += CHUNK) {
        size_t length = tsm_min(CHUNK, size - done);
        TSM_TRY(tenshm_copy(chunk, TENSHM_HOST, (char *)array->data + done, array->device, length,
                            NULL));
        TSM_TRY(write_bytes(fd, chunk, length));
    }
    return 0;
}

static int replace_file(const char *path, const char *text, const struct tenshm_array *array)
{
    TSM_CLEANUP(tsm_atomic_file_close) struct tsm_atomic_file output;
    TSM_TRY(tsm_atomic_file_open(&output, path));
    TSM_TRY(write_npy(output.fd, text, array));
    return tsm_atomic_file_commit(&output);
}

int tsm_save_array(const struct tenshm_array *array, const char *path)
{
    struct tenshm_array named = *array;
    named.name = array->name ? array->name : TSM_DEFAULT_ARRAY_NAME;
    TSM_TRY(tsm_layout_check_array(&named));
    if (!array->data && tenshm_array_bytes(array) > 0)
        return tsm_fail(EINVAL, "the array has no data; open or map its dataset in full");
    TSM_AUTO_FREE char *text = NULL;
    TSM_TRY(format_header(array, &text));
    if (strcmp(path, "-") == 0)
        return tsm_prefix_error("standard output", write_npy(STDOUT_FILENO, text, array));
    return tsm_prefix_error(path, replace_file(path, text, array));
}
