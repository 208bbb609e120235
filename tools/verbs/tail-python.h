/* How `tenshm tail` prints the objects that Python sends. */
#pragma once

#include <stdio.h>

#include "tenshm.h"

/*
 * Give a message as Python would print its object, in text that the caller frees. Gives NULL for
 * bytes and strings, which need no decoding, and for a message that is not well formed.
 */
char *python_message_text(const struct tenshm_message *message);
