/* This parser accepts only the Python literals that describe an array. It evaluates nothing. */
#include "formats/readers/npy-header.h"

#include <ctype.h>
#include <stdio.h>

#include "formats/input/input.h"

enum { MAX_NESTING = 32 };
#define LARGEST_ITEM INT32_MAX /* NumPy has the same limit. */

static const char *const codes[] = {
    [TENSHM_BOOL] = "b1", [TENSHM_U8] = "u1",  [TENSHM_I8] = "i1",  [TENSHM_U16] = "u2",
    [TENSHM_I16] = "i2",  [TENSHM_U32] = "u4", [TENSHM_I32] = "i4", [TENSHM_U64] = "u8",
    [TENSHM_I64] = "i8",  [TENSHM_F16] = "f2", [TENSHM_F32] = "f4", [TENSHM_F64] = "f8",
    [TENSHM_C64] = "c8",
};

const char *tsm_npy_code(enum tenshm_dtype dtype)
{
    return (size_t)dtype < TSM_COUNT(codes) ? codes[dtype] : NULL;
}

static void skip_blanks(const char **at)
{
    *at += strspn(*at, " \t\r\n");
}

static bool try_take(const char **at, const char *token)
{
    skip_blanks(at);
    if (strncmp(*at, token, strlen(token)) != 0)
        return false;
    *at += strlen(token);
    return true;
}

static int fail_unexpected(const char *at)
{
    return *at ? tsm_fail_corrupt("its NumPy header makes no sense at `%.20s`", at)
               : tsm_fail_corrupt("its NumPy header ends too soon");
}

static int expect(const char **at, const char *token)
{
    return try_take(at, token) ? 0 : fail_unexpected(*at);
}

/* An item must be followed by a comma, which is consumed, or by `bracket`, which is not. */
static int end_item(const char **at, char bracket)
{
    return try_take(at, ",") || **at == bracket ? 0 : fail_unexpected(*at);
}

/* Copy as much as fits of the text between the quotes. Escape sequences are not decoded. */
static int read_string(const char **at, char *out, size_t size)
{
    try_take(at, "u"); /* Python 2 marked its Unicode strings. */
    const char *open = *at, *end = open + 1;
    if (*open != '\'' && *open != '"')
        return fail_unexpected(open);
    for (; *end != *open; end++) {
        if (*end == '\\')
            end++;
        if (*end == '\0' || *end == '\n')
            return fail_unexpected(open);
    }
    snprintf(out, size, "%.*s", (int)tsm_min((size_t)(end - open - 1), size), open + 1);
    *at = end + 1;
    return 0;
}

static int read_count(const char **at, uint64_t *out)
{
    skip_blanks(at);
    char *end;
    errno = 0;
    *out = strtoull(*at, &end, 10);
    if (!isdigit((unsigned char)**at) || errno)
        return fail_unexpected(*at);
    *at = end + (*end == 'L'); /* Python 2 wrote an L after a long integer. */
    return 0;
}

static int read_shape(const char **at, unsigned *ndim, uint64_t shape[TENSHM_MAX_DIMS])
{
    TSM_TRY(expect(at, "("));
    for (*ndim = 0; !try_take(at, ")"); ++*ndim) {
        if (*ndim == TENSHM_MAX_DIMS)
            return tsm_fail(EINVAL, "it has over %d axes, which is the limit; reshape it",
                            TENSHM_MAX_DIMS);
        TSM_TRY(read_count(at, &shape[*ndim]));
        TSM_TRY(end_item(at, ')'));
    }
    return 0;
}

/*
 * Returns the size of the numbers that make up an element of this kind and width, or 0 if NumPy has
 * no such type. read_type() handles the types in `codes` itself.
 */
static unsigned unit_of(char kind, uint64_t width, const char *rest)
{
    if (kind == 'M' || kind == 'm')
        return width == 8 && (!*rest || (*rest == '[' && rest[strlen(rest) - 1] == ']')) ? 8 : 0;
    if (*rest)
        return 0;
    switch (kind) {
    case 'S':
    case 'a':
    case 'V':
        return 1;
    case 'U':
        return 4;
    case 'f':
        return width == 12 || width == 16 ? (unsigned)width : 0;
    case 'c':
        return width == 16 || width == 24 || width == 32 ? (unsigned)width / 2 : 0;
    default:
        return 0;
    }
}

/*
 * Read an optional byte order, a kind and a width, as in "<f4", "|S8" or "<M8[ns]".
 */
static int read_type(const char **at, struct tsm_descr *out)
{
    char text[32] = "";
    TSM_TRY(read_string(at, text, sizeof(text)));
    const char *code = text + (text[0] && strchr("<>|=", text[0]));
    out->has_objects = *code == 'O';
    if (out->has_objects)
        return tsm_fail(EINVAL, "it holds pickled Python objects, which can run code when read; if "
                                "you trust it, save it again with a numeric or string dtype");
    char *rest = text;
    uint64_t width = *code && isdigit((unsigned char)code[1]) ? strtoull(code + 1, &rest, 10) : 0;
    unsigned unit = rest != text && width <= LARGEST_ITEM ? unit_of(*code, width, rest) : 0;
    for (size_t dtype = 0; dtype < TSM_COUNT(codes); dtype++) {
        if (codes[dtype] && strcmp(code, codes[dtype]) == 0) {
            out->dtype = (enum tenshm_dtype)dtype;
            unit = (unsigned)(*code == 'c' ? width / 2 : width);
        }
    }
    if (unit == 0)
        return tsm_fail(EINVAL, "its dtype '%s' is not one that NumPy writes" TSM_GET_IT_AGAIN,
                        text);
    out->item_size = *code == 'U' ? width * unit : width;
    out->swap = text[0] == '>' ? unit : 0;
    return 0;
}

static int fail_too_large(void)
{
    return tsm_fail_corrupt("its dtype is too large, or nested too deeply");
}

/* A field's name is a string, or a title and a string. */
static int skip_field_name(const char **at)
{
    char ignored[1];
    if (!try_take(at, "("))
        return read_string(at, ignored, sizeof(ignored));
    while (!try_take(at, ")")) {
        TSM_TRY(read_string(at, ignored, sizeof(ignored)));
        TSM_TRY(end_item(at, ')'));
    }
    return 0;
}

/* Read the rest of a tuple after its type. If a shape follows, multiply `size` by it. */
static int read_subarray_shape(const char **at, uint64_t *size)
{
    TSM_TRY(end_item(at, ')'));
    if (try_take(at, ")"))
        return 0;
    unsigned ndim = 1;
    uint64_t shape[TENSHM_MAX_DIMS];
    TSM_TRY(**at == '(' ? read_shape(at, &ndim, shape) : read_count(at, &shape[0]));
    for (unsigned axis = 0; axis < ndim; axis++) {
        if (__builtin_mul_overflow(*size, shape[axis], size) || *size > LARGEST_ITEM)
            return fail_too_large();
    }
    TSM_TRY(end_item(at, ')'));
    return expect(at, ")");
}

static int read_descr(const char **at, unsigned depth, struct tsm_descr *out);

/* Read the type that is one part of `whole`, and the rest of its tuple. */
// NOLINTNEXTLINE(misc-no-recursion): see read_descr().
static int read_part(const char **at, unsigned depth, struct tsm_descr *whole,
                     struct tsm_descr *part)
{
    *part = (struct tsm_descr){0};
    int code = read_descr(at, depth + 1, part);
    whole->has_objects = part->has_objects;
    return code < 0 ? code : read_subarray_shape(at, &part->item_size);
}

/* Read a type string, a (type, shape) tuple, or a list of (name, type[, shape]) tuples. */
// NOLINTNEXTLINE(misc-no-recursion): records nest, and `depth` bounds that.
static int read_descr(const char **at, unsigned depth, struct tsm_descr *out)
{
    if (depth > MAX_NESTING)
        return fail_too_large();
    skip_blanks(at);
    *out = (struct tsm_descr){.text = *at};
    struct tsm_descr part;
    if (depth > 0 && try_take(at, "(")) {
        TSM_TRY(read_part(at, depth, out, &part));
        out->item_size = part.item_size;
    } else if (try_take(at, "[")) {
        while (!try_take(at, "]") && out->item_size <= LARGEST_ITEM) {
            TSM_TRY(expect(at, "("));
            TSM_TRY(skip_field_name(at));
            TSM_TRY(expect(at, ","));
            TSM_TRY(read_part(at, depth, out, &part));
            TSM_TRY(end_item(at, ']'));
            out->item_size += part.item_size;
        }
    } else {
        TSM_TRY(read_type(at, out));
    }
    out->text_size = (size_t)(*at - out->text);
    return out->item_size > LARGEST_ITEM ? fail_too_large() : 0;
}

static int expect_end(const char *at)
{
    skip_blanks(&at);
    return *at ? fail_unexpected(at) : 0;
}

int tsm_npy_parse_descr(const char *text, struct tsm_descr *out)
{
    TSM_TRY(read_descr(&text, 0, out));
    return expect_end(text);
}

enum { HAS_DESCR = 1, HAS_ORDER = 2, HAS_SHAPE = 4 };

/* Read one key and its value. Returns the key's HAS_ flag, or a negative errno. */
static int read_entry(const char **at, struct tsm_npy_header *out)
{
    const char *start = *at;
    char key[16];
    TSM_TRY(read_string(at, key, sizeof(key)));
    TSM_TRY(expect(at, ":"));
    if (strcmp(key, "descr") == 0) {
        TSM_TRY(read_descr(at, 0, &out->descr));
        return HAS_DESCR;
    }
    if (strcmp(key, "shape") == 0) {
        TSM_TRY(read_shape(at, &out->ndim, out->shape));
        return HAS_SHAPE;
    }
    if (strcmp(key, "fortran_order") != 0)
        return fail_unexpected(start);
    out->fortran = try_take(at, "True");
    return out->fortran || try_take(at, "False") ? HAS_ORDER : fail_unexpected(*at);
}

int tsm_npy_parse_header(const char *text, struct tsm_npy_header *out)
{
    *out = (struct tsm_npy_header){0};
    int seen = 0;
    TSM_TRY(expect(&text, "{"));
    while (!try_take(&text, "}")) {
        int entry = read_entry(&text, out);
        TSM_TRY(entry);
        TSM_TRY(end_item(&text, '}'));
        seen |= entry;
    }
    if (seen != (HAS_DESCR | HAS_ORDER | HAS_SHAPE))
        return tsm_fail_corrupt("its NumPy header lacks descr, fortran_order or shape");
    return expect_end(text);
}
