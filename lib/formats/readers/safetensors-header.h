/* A safetensors header from any writer. */
#pragma once

#include "data/layout/layout.h"

/*
 * As tsm_layout_scan(), but for any JSON that the format allows, with nothing but spaces after it.
 * On success the arrays also lie apart, and fill `data_size` exactly.
 */
int tsm_safetensors_parse_header(struct tsm_layout *layout, const char *text, size_t size);
