/* Keeps each thread's last error message, and reports the library's version. */
#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[TSM_ERROR_SIZE];

const char *tenshm_version(void)
{
    return PACKAGE_VERSION;
}

const char *tenshm_error(void)
{
    return message;
}

void tenshm_error_set(const char *format, ...)
{
    /* The arguments may include the old message. */
    char text[TSM_ERROR_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}
