/* Scope cleanup for the library's handles, as in TSM_CLEANUP(tenshm_dataset_close_pointer). */
#pragma once

#include "core/util.h"
#include "tenshm.h"

TSM_DEFINE_CLEANUP(struct tenshm_dataset, tenshm_dataset_close)
TSM_DEFINE_CLEANUP(struct tenshm_weights, tenshm_weights_close)
