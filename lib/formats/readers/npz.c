/*
 * Reads NumPy's .npz format, which is a zip archive of .npy files. A zip_t is not thread-safe, so
 * each thread that reads a member borrows one from a free list. A member is opened twice, once for
 * its header and once for its data, and is closed in between.
 */
#include <zip.h>

#include "data/layout/json.h"
#include "formats/free-list.h"
#include "formats/readers/npy-header.h"
#include "formats/readers/readers.h"

struct archive {
    struct tsm_input *input;
    struct tsm_free_list readers;
    bool has_pickles;
};

struct npz_reader {
    struct tsm_free_node node;
    zip_t *zip;
    struct tsm_input *input;
    uint64_t position;
    zip_error_t error;
};

struct npz_member {
    struct tsm_input input;
    struct archive *archive;
    uint64_t index;
    struct npz_reader *reader;
    zip_file_t *file;
};

static zip_int64_t source_callback(void *context, void *data, zip_uint64_t size,
                                   zip_source_cmd_t command)
{
    struct npz_reader *reader = context;
    size_t got;
    zip_int64_t position;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_OPEN:
        reader->position = 0;
        return 0;
    case ZIP_SOURCE_READ:
        if (tsm_input_read_some(reader->input, reader->position, data, size, &got) < 0) {
            zip_error_set(&reader->error, ZIP_ER_READ, EIO);
            return -1;
        }
        reader->position += got;
        return (zip_int64_t)got;
    case ZIP_SOURCE_SEEK:
        position = zip_source_seek_compute_offset(reader->position, reader->input->size, data, size,
                                                  &reader->error);
        if (position < 0)
            return -1;
        reader->position = (uint64_t)position;
        return 0;
    case ZIP_SOURCE_TELL:
        return (zip_int64_t)reader->position;
    case ZIP_SOURCE_STAT:
        *(zip_stat_t *)data = (zip_stat_t){.valid = ZIP_STAT_SIZE, .size = reader->input->size};
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&reader->error, data, size);
    default:
        return 0;
    }
}

static int fail_zip(zip_error_t *error)
{
    switch (zip_error_code_zip(error)) {
    case ZIP_ER_MEMORY:
        return tsm_fail_memory();
    case ZIP_ER_NOZIP:
        return tsm_fail(EINVAL, "it is truncated: its zip directory is missing" TSM_GET_IT_AGAIN);
    case ZIP_ER_NOPASSWD:
    case ZIP_ER_ENCRNOTSUPP:
    case ZIP_ER_COMPNOTSUPP:
        return tsm_fail(EINVAL, "it is encrypted, or compressed in an unusual way; unzip it, and "
                                "load its .npy files");
    default:
        return tsm_fail_corrupt("zip reports \"%s\"", zip_error_strerror(error));
    }
}

static int take_reader(struct archive *archive, struct npz_reader **out)
{
    if ((*out = tsm_free_list_pop(&archive->readers)))
        return 0;
    TSM_AUTO_FREE struct npz_reader *reader = calloc(1, sizeof(*reader));
    if (!reader)
        return tsm_fail_memory();
    reader->input = archive->input;
    TSM_CLEANUP(zip_error_fini) zip_error_t error = {0};
    zip_source_t *source = zip_source_function_create(source_callback, reader, &error);
    if (!source || !(reader->zip = zip_open_from_source(source, ZIP_RDONLY, &error))) {
        zip_source_free(source);
        return fail_zip(&error);
    }
    *out = TSM_TAKE(reader);
    return 0;
}

static void release_archive(void *object)
{
    struct archive *archive = object;
    for (struct npz_reader *reader; (reader = tsm_free_list_pop(&archive->readers)); free(reader))
        zip_discard(reader->zip);
    free(archive);
}

static void close_member(struct tsm_input *input)
{
    struct npz_member *member = (struct npz_member *)input;
    if (member->file)
        zip_fclose(TSM_TAKE(member->file));
    if (member->reader)
        tsm_free_list_push(&member->archive->readers, &TSM_TAKE(member->reader)->node);
}

/* libzip tests the member's checksum when a read meets its end. */
static int read_open_member(struct npz_member *member, char *buffer, size_t size, size_t *got)
{
    for (*got = 0; *got < size;) {
        zip_int64_t count = zip_fread(member->file, buffer + *got, size - *got);
        if (count < 0)
            return fail_zip(zip_file_get_error(member->file));
        if (count == 0)
            break;
        *got += (size_t)count;
    }
    return 0;
}

static int open_member_at(struct npz_member *member, uint64_t offset)
{
    TSM_TRY(take_reader(member->archive, &member->reader));
    member->file = zip_fopen_index(member->reader->zip, member->index, 0);
    if (!member->file)
        return fail_zip(zip_get_error(member->reader->zip));
    char header[4096];
    for (size_t got = 1; offset > 0 && got > 0; offset -= got)
        TSM_TRY(read_open_member(member, header, tsm_min(offset, sizeof(header)), &got));
    return 0;
}

static int read_member(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                       size_t *got)
{
    struct npz_member *member = (struct npz_member *)input;
    *got = 0;
    int code = member->file ? 0 : open_member_at(member, offset);
    if (code == 0)
        code = read_open_member(member, buffer, size, got);
    if (code < 0 || *got < size)
        close_member(input);
    return code;
}

static int scan_member(struct tsm_catalog *catalog, struct archive *archive,
                       const zip_stat_t *entry)
{
    struct npz_member *member = tsm_input_new(
        sizeof(*member), (struct tsm_input){read_member, close_member, .size = entry->size});
    if (!member)
        return -ENOMEM;
    struct tsm_input *input = &member->input;
    member->archive = archive;
    member->index = entry->index;
    if (entry->comp_method == ZIP_CM_STORE || entry->comp_method == ZIP_CM_DEFLATE)
        input->max_size =
            archive->input->size * (entry->comp_method == ZIP_CM_STORE ? 1 : TSM_DEFLATE_RATIO);
    const char *label = tsm_catalog_sprintf(catalog, "%s: %s", archive->input->label, entry->name);
    TSM_TRY(tsm_catalog_adopt_input(catalog, input, label));
    int stem = (int)strlen(entry->name) - (tsm_ends_with(entry->name, ".npy") ? 4 : 0);
    const char *name = tsm_catalog_sprintf(catalog, "%.*s", stem, entry->name);
    if (!label || !name)
        return -ENOMEM;

    TSM_TRY(tsm_input_read_head(input));
    if (!tsm_input_starts_with(input, TSM_NPY_MAGIC))
        return tsm_fail(EINVAL, "it is not an .npy file; unzip the archive, and load the files or "
                                "their folder");
    bool is_pickled = false;
    int code = tsm_scan_npy(catalog, input, name, &is_pickled);
    close_member(input);
    archive->has_pickles |= is_pickled;
    return is_pickled ? TSM_APPEND(&catalog->left_out, label) : code;
}

static int scan_members(struct tsm_catalog *catalog, struct archive *archive, zip_t *zip)
{
    uint64_t count = (uint64_t)zip_get_num_entries(zip, 0);
    TSM_TRY(tsm_layout_check_count(count));
    for (uint64_t i = 0; i < count; i++) {
        const char *name = zip_get_name(zip, i, 0);
        if (name && tsm_ends_with(name, "/data.pkl"))
            return tsm_fail_checkpoint();
    }
    for (uint64_t i = 0; i < count; i++) {
        zip_stat_t entry;
        TSM_TRY(tsm_progress_add(catalog->counter, 0));
        if (zip_stat_index(zip, i, 0, &entry) < 0)
            return fail_zip(zip_get_error(zip));
        /* Skip folders, and the metadata that macOS adds to an archive. */
        if (!tsm_ends_with(entry.name, "/") && !tsm_starts_with(entry.name, "__MACOSX/"))
            TSM_TRY(tsm_prefix_error(entry.name, scan_member(catalog, archive, &entry)));
    }
    return 0;
}

int tsm_scan_npz(struct tsm_catalog *catalog, struct tsm_input *input)
{
    struct archive *archive = calloc(1, sizeof(*archive));
    TSM_TRY(tsm_catalog_own(catalog, archive, release_archive));
    archive->input = input;
    struct npz_reader *reader;
    TSM_TRY(take_reader(archive, &reader));
    /* Only one thread scans, so the members can borrow this reader while it is listing them. */
    tsm_free_list_push(&archive->readers, &reader->node);
    size_t first = catalog->arrays.count;
    TSM_TRY(scan_members(catalog, archive, reader->zip));
    if (archive->has_pickles && catalog->arrays.count == first)
        return tsm_fail(EINVAL, "it holds only pickled Python objects, which can run code when "
                                "read; if you trust it, save it again with numeric dtypes");
    return 0;
}
