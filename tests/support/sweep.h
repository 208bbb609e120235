/* What the suites of the trainer and of `tenshm train` share. */
#pragma once

#include "fixtures.h"

enum { EXAMPLE_ROWS = 603, EXAMPLE_WIDTH = 30, EXAMPLE_CLASSES = 4 };

/*
 * Create a dataset of `rows` examples, at most EXAMPLE_ROWS. Each row of "x" is noise that is
 * brighter in the columns that its class, in "y", picks.
 */
struct tenshm_dataset *share_examples(const char *name, uint64_t rows,
                                      const struct tenshm_dataset_options *options);

struct tenshm_dataset *load_file(const char *path);

/* Whether two host datasets hold the same bytes under the same names. */
bool same_arrays(const struct tenshm_dataset *one, const struct tenshm_dataset *other);

/* The first moves into a new, empty folder, and the second removes that folder. */
void enter_scratch_folder(void);
void leave_scratch_folder(void);
