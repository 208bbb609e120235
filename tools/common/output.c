#include "output.h"

#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "core/util.h"
#include "errors.h"

struct cli_string cli_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1023.5; unit++)
        value /= 1024;
    struct cli_string out;
    snprintf(out.text, sizeof(out.text), "%.*f %s", unit > 0 && value < 99.95, value, units[unit]);
    return out;
}

struct cli_string cli_grouped(uint64_t count)
{
    char digits[24];
    int length = snprintf(digits, sizeof(digits), "%" PRIu64, count);
    struct cli_string out = {{0}};
    for (int from = 0, to = 0; from < length; from++) {
        if (from > 0 && (length - from) % 3 == 0)
            out.text[to++] = ',';
        out.text[to++] = digits[from];
    }
    return out;
}

struct cli_string cli_device_name(int device)
{
    struct cli_string out;
    if (device > TENSHM_HOST)
        snprintf(out.text, sizeof(out.text), "cuda:%d", TENSHM_CUDA_ORDINAL(device));
    else
        snprintf(out.text, sizeof(out.text), "%s", device == TENSHM_HOST ? "cpu" : "cuda");
    return out;
}

/* tenshm's text is UTF-8, whatever the user's locale. */
static locale_t utf8_locale(void)
{
    static locale_t utf8;
    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    return utf8;
}

static bool is_safe(wchar_t character)
{
    bool reorders_line = (character >= 0x202a && character <= 0x202e) ||
                         (character >= 0x2066 && character <= 0x2069);
    return iswprint((wint_t)character) && !reorders_line;
}

static int put_escape(FILE *stream, unsigned char byte)
{
    static const char controls[] = {'\n', '\r', '\t'}, letters[] = "nrt";
    const char *control = memchr(controls, byte, sizeof(controls));
    char escape[8];
    int length = control ? snprintf(escape, sizeof(escape), "\\%c", letters[control - controls])
                         : snprintf(escape, sizeof(escape), "\\x%02x", byte);
    if (stream)
        fputs(escape, stream);
    return length;
}

/*
 * Gives the length in bytes of the character at `text`, and adds its width to `*columns`. Gives 0
 * if the character has to be escaped.
 */
static size_t measure_character(const char *text, size_t size, size_t *columns)
{
    wchar_t character;
    locale_t before = uselocale(utf8_locale());
    size_t length = mbrtowc(&character, text, size, &(mbstate_t){0});
    if (length == 0 || length > size || !is_safe(character))
        length = 0;
    else
        *columns += (size_t)wcwidth(character);
    uselocale(before);
    return length;
}

/* The same for all the characters up to the first that has to be escaped. */
static size_t measure_safe_run(const char *text, size_t size, size_t *columns)
{
    size_t at = 0;
    for (size_t length = 1; at < size && length > 0; at += length) {
        bool is_plain = text[at] >= ' ' && text[at] <= '~';
        *columns += is_plain;
        length = is_plain ? 1 : measure_character(text + at, size - at, columns);
    }
    return at;
}

/* Write `text` with escapes, and give its width in columns. With a NULL stream, only measure. */
static size_t put_safely(FILE *stream, const char *text, size_t size)
{
    size_t columns = 0;
    for (size_t at = 0; at < size;) {
        size_t length = measure_safe_run(text + at, size - at, &columns);
        if (stream)
            fwrite(text + at, 1, length, stream);
        if ((at += length) < size)
            columns += (size_t)put_escape(stream, (unsigned char)text[at++]);
    }
    return columns;
}

void cli_put_bytes(FILE *stream, const void *bytes, size_t size)
{
    put_safely(stream, bytes, size);
}

void cli_put_text(FILE *stream, const char *text)
{
    put_safely(stream, text, strlen(text));
}

int cli_text_width(const char *text)
{
    return (int)put_safely(NULL, text, strlen(text));
}

json_t *cli_json_bytes(const void *bytes, size_t size)
{
    json_t *string = json_stringn(size ? bytes : "", size);
    if (string)
        return string;
    TSM_AUTO_FREE char *escaped = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&escaped, &length);
    if (!stream)
        return NULL;
    cli_put_bytes(stream, bytes, size);
    return fclose(stream) == 0 ? json_stringn(escaped, length) : NULL;
}

json_t *cli_json_number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

int cli_print_json(json_t *value)
{
    TSM_AUTO_FREE char *text = json_dumps(value, JSON_ENSURE_ASCII | JSON_ENCODE_ANY);
    json_decref(value);
    if (!text)
        return cli_fail_memory();
    puts(text);
    return 0;
}
