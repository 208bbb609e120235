/* The [ARRAY=]FILE operands of `tenshm load` and `tenshm publish`. */
#pragma once

#include "tenshm.h"

/* Turn operands into sources, cutting each at its '=' in place. Release `*out` with free(). */
int sources_parse(char **operands, size_t count, const char *raw, struct tenshm_source **out);
