/* A loan is one more link to an object, named after the carrier. reap.c ends those that lapse. */
#pragma once

#include "core/segment/name.h"
#include "tenshm.h"

/* tenshm_lend(), for two open files in the namespace of `sibling`. */
int tsm_lend(const struct tsm_name *sibling, int lent, int carrier, struct tenshm_loan *out);
