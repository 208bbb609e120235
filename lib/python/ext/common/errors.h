/* Turns the library's error codes into Python exceptions. */
#pragma once

#include "python/ext/extension.h"

/* A code that the library never gives. It means that a Python exception is already set. */
#define RAISED (-4096)

/* Raise the exception for a code, with tenshm_error() as its message. Returns NULL. */
PyObject *raise_code(int code);

/* Return None if the code is not negative, and otherwise call raise_code(). */
PyObject *none_or_raise(int code);

/* Clear the exception that is being raised, and return it. */
PyObject *take_exception(void);

/* Decode text from the library, which may have been cut in the middle of a character. */
PyObject *lenient_text(const char *text);
