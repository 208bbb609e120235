/*
 * A loan keeps an object alive while a reference to it travels in another object, the carrier. It
 * is one more hard link to the lent object, named after the carrier's lifetime link. reap.c removes
 * the loans whose carrier has gone.
 */
#pragma once

#include "core/segment/name.h"
#include "tenshm.h"

/* tenshm_lend(), for two open files in the namespace of `sibling`. */
int tsm_lend(const struct tsm_name *sibling, int lent, int carrier, struct tenshm_loan *out);
