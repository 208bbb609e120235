/* Exports views to frameworks, and reads their tensors, through DLPack. */
#pragma once

#include "python/ext/extension.h"

/* A view's methods __dlpack__() and __dlpack_device__(). */
PyObject *dlpack_export(PyObject *view, PyObject *args, PyObject *keywords);
PyObject *dlpack_device(PyObject *view, PyObject *unused);

/* Describe the tensor in a capsule, which is left unconsumed. */
bool dlpack_borrow(PyObject *capsule, struct tenshm_array *out);
