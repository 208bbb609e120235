/* An array's elements as text. */
#pragma once

#include "tools/common/cli.h"

/* Bytes in what element_print() takes: an element, or one byte of elements that are smaller. */
uint64_t element_size(const struct tenshm_array *array);

/* Numbers get digits enough to read back exactly. What has no plain form is in hexadecimal. */
void element_print(const struct tenshm_array *array, const unsigned char *bytes);
