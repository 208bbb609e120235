/* How `tenshm dump` and `tenshm tail` print one element of an array, for each dtype. */
#pragma once

#include <stdio.h>

#include "tenshm.h"

/* The bytes that element_print() reads: one element, or one byte if elements are smaller. */
uint64_t element_size(const struct tenshm_array *array);

/* A number gets enough digits to be read back exactly. Other types may be in hexadecimal. */
void element_print(FILE *out, const struct tenshm_array *array, const unsigned char *bytes);
