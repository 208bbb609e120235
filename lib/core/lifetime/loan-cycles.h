/* Objects that carry each other's loans keep each other alive, until this finds them. */
#pragma once

#include "core/lifetime/reap.h"

/* End the loans that no chain of loans leads to from an object that is held or kept. */
int tsm_end_loan_cycles(const char *ns, struct tsm_reaping *tally);
