#include "tail-python.h"

#include <inttypes.h>
#include <string.h>

#include "core/util.h"
#include "dump-element.h"
#include "python/ext/codec/format.h"
#include "tools/common/output.h"

#define SHOWN_ELEMENTS 16

/* Each print_ function gives false if the message is not well formed. */
struct item_printer {
    const unsigned char *start, *next, *end;
    FILE *out;
};

static const unsigned char *take(struct item_printer *printer, uint64_t size)
{
    if (size > (uint64_t)(printer->end - printer->next))
        return NULL;
    printer->next += size;
    return printer->next - size;
}

static bool take_count(struct item_printer *printer, uint64_t *count)
{
    const unsigned char *bytes = take(printer, 1);
    return bytes && ((*count = *bytes) < LONG_COUNT ||
                     ((bytes = take(printer, 8)) && memcpy(count, bytes, 8)));
}

/* Read an item's letter, which must be `item`, and its count. */
static bool take_head(struct item_printer *printer, enum item item, uint64_t *count)
{
    const unsigned char *letter = take(printer, 1);
    return letter && *letter == item && take_count(printer, count);
}

static bool print_number(struct item_printer *printer, enum tenshm_dtype dtype)
{
    const unsigned char *bytes = take(printer, tenshm_dtype_bits(dtype) / 8);
    if (!bytes)
        return false;
    if (dtype == TENSHM_BOOL)
        fputs(*bytes ? "True" : "False", printer->out);
    else
        element_print(printer->out, &(struct tenshm_array){.dtype = dtype}, bytes);
    return true;
}

static bool print_float(struct item_printer *printer)
{
    double value;
    const unsigned char *bytes = take(printer, sizeof(value));
    if (!bytes)
        return false;
    memcpy(&value, bytes, sizeof(value));
    if (value > -1e16 && value < 1e16 && value == (double)(int64_t)value)
        fprintf(printer->out, "%.1f", value);
    else
        element_print(printer->out, &(struct tenshm_array){.dtype = TENSHM_F64}, bytes);
    return true;
}

static bool print_string(struct item_printer *printer, const char *opening)
{
    uint64_t size;
    const unsigned char *text = take_count(printer, &size) ? take(printer, size) : NULL;
    if (!text)
        return false;
    fputs(opening, printer->out);
    uint64_t printed = 0;
    for (uint64_t i = 0; i < size; i++) {
        if (text[i] == '\'' || text[i] == '\\') {
            cli_put_bytes(printer->out, text + printed, i - printed);
            fprintf(printer->out, "\\%c", text[i]);
            printed = i + 1;
        }
    }
    cli_put_bytes(printer->out, text + printed, size - printed);
    fputc('\'', printer->out);
    return true;
}

/* An array is printed as its dtype, its shape and its first elements: F32[2, 8] [0.5, 1, ...]. */
static bool print_array(struct item_printer *printer, bool is_scalar)
{
    const unsigned char *head = take(printer, 2);
    if (!head || head[1] > TENSHM_MAX_DIMS || tenshm_dtype_bits(head[0]) < 8)
        return false;
    struct tenshm_array array = {.dtype = head[0], .ndim = head[1]};
    if (is_scalar)
        return array.ndim == 0 && print_number(printer, array.dtype);
    fprintf(printer->out, "%s[", tenshm_dtype_name(array.dtype));
    for (unsigned i = 0; i < array.ndim; i++) {
        if (!take_count(printer, &array.shape[i]))
            return false;
        fprintf(printer->out, "%s%" PRIu64, i ? ", " : "", array.shape[i]);
    }
    uint64_t size = tenshm_array_bytes(&array), position = printer->next - printer->start;
    if (size >= LARGE_ITEM && !take(printer, -position % ITEM_ALIGNMENT))
        return false;
    struct item_printer elements = *printer;
    if (!take(printer, size))
        return false;
    fputs("] [", printer->out);
    for (unsigned i = 0; i < SHOWN_ELEMENTS && elements.next < printer->next; i++) {
        fputs(i ? ", " : "", printer->out);
        print_number(&elements, array.dtype);
    }
    fputs(elements.next < printer->next ? ", ...]" : "]", printer->out);
    return true;
}

// NOLINTBEGIN(misc-no-recursion): MAX_DEPTH bounds it
static bool print_item(struct item_printer *printer, unsigned depth);

static bool print_container(struct item_printer *printer, enum item item, unsigned depth)
{
    const char *brackets = item == ITEM_DICT ? "{}" : item == ITEM_LIST ? "[]" : "()";
    uint64_t count = 0;
    bool ok = depth < MAX_DEPTH && take_count(printer, &count);
    fputc(brackets[0], printer->out);
    for (uint64_t i = 0; ok && i < count; i++) {
        fputs(i ? ", " : "", printer->out);
        ok = print_item(printer, depth + 1);
        if (ok && item == ITEM_DICT) {
            fputs(": ", printer->out);
            ok = print_item(printer, depth + 1);
        }
    }
    fprintf(printer->out, "%s%c", item == ITEM_TUPLE && count == 1 ? "," : "", brackets[1]);
    return ok;
}

static bool print_item(struct item_printer *printer, unsigned depth)
{
    const unsigned char *item = take(printer, 1);
    switch (item ? *item : 0) {
    case ITEM_NONE:
        return fputs("None", printer->out) >= 0;
    case ITEM_FALSE:
    case ITEM_TRUE:
        return fputs(*item == ITEM_TRUE ? "True" : "False", printer->out) >= 0;
    case ITEM_INTEGER:
        return print_number(printer, TENSHM_I64);
    case ITEM_FLOAT:
        return print_float(printer);
    case ITEM_TEXT:
    case ITEM_BYTES:
        return print_string(printer, *item == ITEM_TEXT ? "'" : "b'");
    case ITEM_TUPLE:
    case ITEM_LIST:
    case ITEM_DICT:
        return print_container(printer, *item, depth);
    case ITEM_ARRAY:
    case ITEM_SCALAR:
        return print_array(printer, *item == ITEM_SCALAR);
    default:
        return false;
    }
}
// NOLINTEND(misc-no-recursion)

static bool print_name(struct item_printer *printer)
{
    uint64_t size;
    const unsigned char *name = take_head(printer, ITEM_TEXT, &size) ? take(printer, size) : NULL;
    if (name)
        cli_put_bytes(printer->out, name, size);
    return name;
}

/* A dataclass or a named tuple comes as its module, its name, its items, and its fields or None. */
static bool print_record(struct item_printer *printer)
{
    uint64_t size, items = 0, fields = 0;
    bool ok = take_head(printer, ITEM_TUPLE, &size) && take_head(printer, ITEM_TEXT, &size) &&
              take(printer, size) && print_name(printer) && take_head(printer, ITEM_TUPLE, &items);
    fputc('(', printer->out);
    for (uint64_t i = 0; ok && i < items; i++) {
        fputs(i ? ", " : "", printer->out);
        ok = print_item(printer, 1);
    }
    if (ok)
        take_head(printer, ITEM_DICT, &fields);
    for (uint64_t i = 0; ok && i < fields; i++) {
        fputs(i || items ? ", " : "", printer->out);
        ok = print_name(printer) && fputc('=', printer->out) && print_item(printer, 1);
    }
    fputc(')', printer->out);
    return ok;
}

static bool print_message(struct item_printer *printer, uint64_t tag)
{
    if (tag == TAG_PACKED || tag == TAG_LENDING) {
        const struct cli_string size = cli_size(printer->end - printer->start);
        return fprintf(printer->out, "<a pickled object of %s>", size.text) > 0;
    }
    bool ok = tag == TAG_PLAIN   ? print_item(printer, 0)
              : tag == TAG_SPLIT ? print_record(printer)
                                 : print_number(printer, TENSHM_I64);
    return ok && printer->next == printer->end;
}

char *python_message_text(const struct tenshm_message *message)
{
    uint64_t tag = message->tag;
    if (tag != TENSHM_TAG_INT64 && (tag < TAG_PLAIN || tag > TAG_SPLIT))
        return NULL;
    TSM_AUTO_FREE char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;
    const unsigned char *data = message->data;
    bool ok = print_message(&(struct item_printer){data, data, data + message->size, out}, tag);
    return fclose(out) == 0 && ok ? TSM_TAKE(text) : NULL;
}
