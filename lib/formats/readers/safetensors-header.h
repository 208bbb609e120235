/* Parses a safetensors header that any program may have written. */
#pragma once

#include "data/layout/layout.h"

/*
 * Like tsm_layout_scan(), but this accepts any JSON that the format allows, followed by nothing but
 * white space. On success the arrays do not overlap, and together fill `data_size` exactly.
 */
int tsm_safetensors_parse_header(struct tsm_layout *layout, const char *text, size_t size);
