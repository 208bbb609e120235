/* `tenshm dump`: print an array's values as text, or write them as raw bytes or an .npy file. */
#include <inttypes.h>
#include <string.h>

#include "core/util.h"
#include "dump-element.h"
#include "tools/common/describe.h"
#include "tools/common/errors.h"
#include "tools/common/open-arrays.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "verbs.h"

enum { KEY_RAW = 0x100, KEY_NPY, KEY_ROWS };
enum { WINDOW = 1 << 20, TERMINAL_LINES = 30, TERMINAL_VALUES = 32, TERMINAL_BYTES = 200 };

struct dump {
    int format; /* KEY_RAW, KEY_NPY, or 0 for text. */
    bool has_rows, abridged;
    uint64_t first_row, end_row;
    /* The window is a copy, in host memory, of the part of a GPU's memory being printed. */
    unsigned char *window;
    const char *window_start;
    uint64_t window_size;
};

static const struct argp_option options[] = {
    {"raw", KEY_RAW, NULL, 0, "Write the bytes, little-endian and in C order"},
    {"npy", KEY_NPY, NULL, 0, "Write an .npy file"},
    {"rows", KEY_ROWS, "FIRST[:END]", 0, "Only this row or record, or those from it up to END"},
    {0},
};

static void parse_rows(struct dump *dump, char *text)
{
    char *end = strchr(text, ':');
    if (end)
        *end++ = '\0';
    dump->has_rows = true;
    dump->first_row = end && !*text ? 0 : cli_parse_count("--rows", text, 0, INT64_MAX);
    if (!end)
        dump->end_row = dump->first_row + 1;
    else if (*end)
        dump->end_row = cli_parse_count("--rows", end, dump->first_row, INT64_MAX);
}

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    struct dump *dump = state->input;
    if (key == KEY_ROWS)
        parse_rows(dump, value);
    else if (key != KEY_RAW && key != KEY_NPY)
        return ARGP_ERR_UNKNOWN;
    else if (dump->format && dump->format != key)
        cli_misuse("give --raw or --npy, not both");
    else
        dump->format = key;
    return 0;
}

static const struct argp argp = {
    options, parse_option, "NAME [ARRAY]",
    "Write the values of a dataset or of weights to standard output: as text, a row or a record on "
    "each line. A terminal gets only the start of each array, unless --rows is given.\v"
    "Example:\n  tenshm dump train y --rows 0:10\n  tenshm dump train x --npy > x.npy"};

/*
 * Point `*out` at `size` bytes from `at`, in host memory. Bytes on a GPU are copied to the window,
 * which reads ahead, but never past `end`.
 */
static int fetch(struct dump *dump, int device, const char *at, uint64_t size, const char *end,
                 const unsigned char **out)
{
    *out = (const unsigned char *)at;
    if (device == TENSHM_HOST || size == 0)
        return 0;
    if (at < dump->window_start || at + size > dump->window_start + dump->window_size) {
        free(dump->window);
        dump->window_start = at;
        dump->window_size = tsm_max(size, tsm_min(WINDOW, (uint64_t)(end - at)));
        if (!(dump->window = malloc(dump->window_size)))
            return cli_fail_memory();
        CLI_TRY(tenshm_copy(dump->window, TENSHM_HOST, at, device, dump->window_size, NULL));
    }
    *out = dump->window + (at - dump->window_start);
    return 0;
}

static int fetch_data(struct dump *dump, const struct tenshm_array *array, uint64_t offset,
                      uint64_t size, const unsigned char **out)
{
    const char *data = array->data;
    return fetch(dump, array->device, data + offset, size, data + tenshm_array_bytes(array), out);
}

/* Narrow an array to some of its rows, or a ragged one to the values of some of its records. */
static int narrow_to_rows(struct tenshm_array *array, uint64_t first, uint64_t end)
{
    if (array->ragged) {
        int64_t bounds[2];
        for (int i = 0; i < 2; i++)
            CLI_TRY(tenshm_copy(&bounds[i], TENSHM_HOST, array->offsets + (i ? end : first),
                                array->device, sizeof(int64_t), NULL));
        first = (uint64_t)bounds[0];
        end = (uint64_t)bounds[1];
        if (first > end || end > array->shape[0])
            return cli_fail(EPROTO, "the offsets of '%s' are damaged; load it again", array->name);
    }
    array->shape[0] = first;
    uint64_t skipped = tenshm_array_bytes(array);
    array->shape[0] = end - first;
    if (skipped == UINT64_MAX || tenshm_array_bytes(array) == UINT64_MAX)
        return cli_fail(EINVAL, "those rows of '%s' are no whole bytes; choose others",
                        array->name);
    array->data = (char *)array->data + skipped;
    array->ragged = TENSHM_NOT_RAGGED;
    return 0;
}

static int write_raw(struct dump *dump, const struct tenshm_array *array)
{
    uint64_t size = tenshm_array_bytes(array);
    for (uint64_t done = 0; done < size && !ferror(stdout); done += WINDOW) {
        const unsigned char *bytes;
        CLI_TRY(fetch_data(dump, array, done, tsm_min(WINDOW, size - done), &bytes));
        fwrite(bytes, 1, tsm_min(WINDOW, size - done), stdout);
    }
    return 0;
}

static int print_line(struct dump *dump, const struct tenshm_array *array, uint64_t first,
                      uint64_t count)
{
    uint64_t size = element_size(array);
    uint64_t shown = dump->abridged ? tsm_min(count, TERMINAL_VALUES) : count;
    for (uint64_t i = 0; i < shown; i++) {
        const unsigned char *bytes;
        CLI_TRY(fetch_data(dump, array, (first + i) * size, size, &bytes));
        if (i > 0)
            putchar_unlocked(' ');
        element_print(stdout, array, bytes);
    }
    puts(shown < count ? " ..." : "");
    return 0;
}

static uint64_t count_elements(const struct tenshm_array *array)
{
    return tenshm_array_bytes(array) / tsm_max(element_size(array), 1);
}

static unsigned count_axes(const struct tenshm_array *array)
{
    return array->ndim - (array->numpy_dtype != NULL);
}

/*
 * Whether to stop before line `line` of `lines`: either the output has failed, or a terminal has
 * had enough, in which case this says how many lines are left out.
 */
static bool should_stop(const struct dump *dump, uint64_t line, uint64_t lines)
{
    if (!dump->abridged || line < TERMINAL_LINES)
        return ferror(stdout);
    printf("... and %s more lines\n", cli_grouped(lines - line).text);
    return true;
}

/*
 * Each line holds the last axis, but an array with one axis has a line for each element. A blank
 * line separates the matrices of an array with more than two axes.
 */
static int print_rows(struct dump *dump, const struct tenshm_array *array)
{
    unsigned axes = count_axes(array);
    bool is_packed = tenshm_dtype_bits(array->dtype) < 8;
    uint64_t width = axes < 2 || is_packed ? 1 : array->shape[axes - 1];
    uint64_t lines = width ? count_elements(array) / width : 0;
    for (uint64_t line = 0; line < lines && !should_stop(dump, line, lines); line++) {
        if (line > 0 && axes > 2 && !is_packed && line % array->shape[axes - 2] == 0)
            putchar('\n');
        CLI_TRY(print_line(dump, array, line * width, width));
    }
    return 0;
}

static int print_string(struct dump *dump, const struct tenshm_array *record)
{
    uint64_t shown = dump->abridged ? tsm_min(record->shape[0], TERMINAL_BYTES) : record->shape[0];
    const unsigned char *bytes;
    CLI_TRY(fetch_data(dump, record, 0, shown, &bytes));
    cli_put_bytes(stdout, bytes, shown);
    puts(shown < record->shape[0] ? "..." : "");
    return 0;
}

static int print_records(struct dump *dump, const struct tenshm_array *array, uint64_t first,
                         uint64_t end)
{
    for (uint64_t i = first; i < end && !should_stop(dump, i - first, end - first); i++) {
        struct tenshm_array record = *array;
        CLI_TRY(narrow_to_rows(&record, i, i + 1));
        CLI_TRY(array->ragged == TENSHM_RAGGED_ARRAYS
                    ? print_line(dump, &record, 0, count_elements(&record))
                    : print_string(dump, &record));
    }
    return 0;
}

static int dump_array(struct dump *dump, const struct tenshm_array *whole)
{
    uint64_t rows = whole->ragged ? whole->records : count_axes(whole) ? whole->shape[0] : 0;
    uint64_t end = tsm_min(dump->end_row, rows);
    if (dump->has_rows && dump->first_row >= rows)
        return cli_fail(ERANGE, "'%s' has %" PRIu64 " rows, counted from 0; choose among those",
                        whole->name, rows);
    if (whole->ragged && !dump->format)
        return print_records(dump, whole, dump->first_row, end);
    struct tenshm_array array = *whole;
    if (dump->has_rows)
        CLI_TRY(narrow_to_rows(&array, dump->first_row, end));
    if (dump->format == KEY_NPY)
        return tenshm_array_save(&array, "-");
    return dump->format == KEY_RAW ? write_raw(dump, &array) : print_rows(dump, &array);
}

static int dump_all(struct dump *dump, const char *name, const struct tenshm_dataset *dataset)
{
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(dataset, &count);
    if (dump->format && count != 1)
        return cli_fail(EINVAL, "'%s' has %zu arrays; name one of those in `tenshm info %s`", name,
                        count, name);
    for (size_t i = 0; i < count; i++) {
        if (!dump->format) {
            fputs(i ? "\n# " : "# ", stdout);
            cli_put_text(stdout, arrays[i].name);
            fputs(": ", stdout);
            describe_print_type(&arrays[i]);
            putchar('\n');
        }
        CLI_TRY(dump_array(dump, &arrays[i]));
    }
    return 0;
}

static void release_dump(struct dump *dump)
{
    free(dump->window);
}

int verb_dump(int argc, char **argv)
{
    TSM_CLEANUP(release_dump) struct dump dump = {.end_row = UINT64_MAX};
    char **operands = cli_parse(&argp, argc, argv, &dump, 1, 2).items;
    if (dump.format && isatty(STDOUT_FILENO))
        cli_misuse("bytes would garble the terminal; send them to a file or a pipe");
    dump.abridged = !dump.has_rows && isatty(STDOUT_FILENO);
    TSM_CLEANUP(arrays_close) struct opened_arrays object = {0};
    CLI_TRY(arrays_open(operands[0], true, &object));
    if (!operands[1])
        return dump_all(&dump, operands[0], object.contents);
    const struct tenshm_array *array = tenshm_dataset_array(object.contents, operands[1]);
    return array ? dump_array(&dump, array) : -ENOENT;
}
