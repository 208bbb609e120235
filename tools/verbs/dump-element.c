#include "dump-element.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "tools/common/output.h"

uint64_t element_size(const struct tenshm_array *array)
{
    return array->numpy_dtype ? array->shape[array->ndim - 1]
                              : (tenshm_dtype_bits(array->dtype) + 7) / 8;
}

/*
 * Estimate how many digits a float needs to be read back exactly. print_real() starts from this
 * estimate, because each of its tries has to print and parse the number.
 */
static int fewest_float_digits(double value)
{
    int digits = FLT_DIG;
    if (!isnormal(value))
        return digits;
    double scale = exp10(digits - 1 - floor(log10(fabs(value))));
    for (; digits < FLT_DECIMAL_DIG && (float)(rint(value * scale) / scale) != value; digits++)
        scale *= 10;
    return digits;
}

static void print_real(FILE *out, enum tenshm_dtype dtype, const unsigned char *bytes,
                       bool with_sign)
{
    size_t size = tenshm_dtype_bits(dtype) / 8;
    double given, value, back;
    memcpy(&given, bytes, size);
    tenshm_convert(&value, TENSHM_F64, &given, dtype, 1, 1);
    char text[32];
    int digits = dtype == TENSHM_F64   ? DBL_DIG
                 : dtype == TENSHM_F32 ? fewest_float_digits(value)
                                       : 3;
    do {
        snprintf(text, sizeof(text), with_sign ? "%+.*g" : "%.*g", digits, value);
        tenshm_convert(&back, dtype, &(double){strtod(text, NULL)}, TENSHM_F64, 1, 1);
    } while (memcmp((unsigned char *)&back, bytes, size) != 0 && digits++ < DBL_DECIMAL_DIG);
    fputs(text, out);
}

static void print_complex(FILE *out, enum tenshm_dtype half, const unsigned char *bytes)
{
    print_real(out, half, bytes, false);
    print_real(out, half, bytes + tenshm_dtype_bits(half) / 8, true);
    putc('j', out);
}

static void print_integer(FILE *out, const unsigned char *bytes, size_t size, bool is_signed)
{
    bool negative = is_signed && bytes[size - 1] >= 0x80;
    uint64_t value = negative ? UINT64_MAX : 0;
    memcpy(&value, bytes, size);
    value = negative ? -value : value;
    char digits[20];
    size_t count = 0;
    do
        digits[count++] = (char)('0' + value % 10);
    while (value /= 10);
    if (negative)
        putc_unlocked('-', out);
    while (count > 0)
        putc_unlocked(digits[--count], out);
}

static void print_hex(FILE *out, const unsigned char *bytes, size_t size)
{
    fputs("0x", out);
    for (size_t i = 0; i < size; i++)
        fprintf(out, "%02x", bytes[i]);
}

static void print_code_point(FILE *out, uint32_t point)
{
    static const unsigned char leads[] = {0x00, 0xC0, 0xE0, 0xF0};
    unsigned char utf8[4];
    point = point > 0x10FFFF ? 0xFFFD : point;
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    for (int i = more; i > 0; i--, point >>= 6)
        utf8[i] = 0x80 | (point & 0x3F);
    utf8[0] = (unsigned char)(leads[more] | point);
    cli_put_bytes(out, utf8, (size_t)more + 1);
}

/* NumPy pads its strings with zeros. */
static void print_padded(FILE *out, const unsigned char *bytes, size_t size, bool is_utf32)
{
    size_t used = size;
    while (used > 0 && bytes[used - 1] == 0)
        used--;
    putc('"', out);
    for (size_t i = 0; is_utf32 && i < used && i + 4 <= size; i += 4) {
        uint32_t point;
        memcpy(&point, bytes + i, sizeof(point));
        print_code_point(out, point);
    }
    if (!is_utf32)
        cli_put_bytes(out, bytes, used);
    putc('"', out);
}

static void print_numpy(FILE *out, const char *descr, const unsigned char *bytes, size_t size)
{
    if (strncmp(descr, "'<U", 3) == 0 || strncmp(descr, "'|S", 3) == 0)
        print_padded(out, bytes, size, descr[2] == 'U');
    else if (size == 16 && strcmp(descr, "'<c16'") == 0)
        print_complex(out, TENSHM_F64, bytes);
    else if (size == 8 && strncasecmp(descr, "'<M8", 4) == 0)
        print_integer(out, bytes, size, true);
    else
        print_hex(out, bytes, size);
}

void element_print(FILE *out, const struct tenshm_array *array, const unsigned char *bytes)
{
    size_t size = element_size(array);
    enum tenshm_dtype dtype = array->dtype;
    if (array->numpy_dtype)
        print_numpy(out, array->numpy_dtype, bytes, size);
    else if (dtype == TENSHM_BOOL)
        fputs(*bytes ? "true" : "false", out);
    else if (dtype <= TENSHM_I64)
        print_integer(out, bytes, size, tenshm_dtype_name(dtype)[0] == 'I');
    else if (dtype <= TENSHM_F64)
        print_real(out, dtype, bytes, false);
    else if (dtype == TENSHM_C64)
        print_complex(out, TENSHM_F32, bytes);
    else
        print_hex(out, bytes, size);
}
