/*
 * Loans keep an object alive while a message or a pickle refers to it; see tenshm_lend(). In Python
 * a loan is the tuple (name, carrier, ticket).
 */
#pragma once

#include "python/ext/extension.h"

/* End each loan of a tuple. This is also the module's redeem(). */
PyObject *redeem_loans(PyObject *module, PyObject *loans);
