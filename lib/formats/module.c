/* The table of functions that the formats module exports. */
#include "core/os/module.h"
#include "formats/formats.h"

TSM_MODULE(struct tsm_formats) = {
    .version = PACKAGE_VERSION,
    .load_dataset = tsm_load_dataset,
    .load_weights = tsm_load_weights,
    .save_dataset = tsm_save_dataset,
    .save_array = tsm_save_array,
    .source_files = tsm_source_files,
};
