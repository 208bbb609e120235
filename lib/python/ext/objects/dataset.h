/* tenshm._core.Dataset, the base of tenshm.Dataset. */
#pragma once

#include "python/ext/extension.h"

/* Raise if `code` is a failure, and otherwise give an instance of `type` that owns `dataset`. */
PyObject *dataset_wrap(PyObject *type, int code, struct tenshm_dataset *dataset);
