#include "errors.h"

#include <stdarg.h>
#include <string.h>

#include "core/util.h"
#include "interrupts.h"
#include "output.h"

static void print_line(const char *format, va_list arguments)
{
    char message[2048];
    vsnprintf(message, sizeof(message), format, arguments);

    /* The line is written in one call, so that the lines of several processes do not mix. */
    TSM_AUTO_FREE char *line = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&line, &size);
    if (!stream)
        return;
    fprintf(stream, "%s: ", program_invocation_short_name);
    cli_put_text(stream, message);
    fputc('\n', stream);
    if (fclose(stream) == 0)
        fwrite(line, 1, size, stderr);
}

void cli_say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
}

_Noreturn void cli_misuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
    fprintf(stderr, "Try `%s --help' for more information.\n", program_invocation_short_name);
    exit(CLI_MISUSE);
}

int cli_finish(int result)
{
    bool written = fflush(stdout) == 0 && !ferror(stdout);
    if (result < 0 && cli_interrupted())
        cli_die_of(cli_interrupted());
    if (result == 0 && !written)
        result = cli_fail(EIO, "cannot write the output: %s", strerror(errno));
    if (result < 0)
        cli_say("%s", tenshm_error());
    return result < 0 ? CLI_FAILURE : result;
}
