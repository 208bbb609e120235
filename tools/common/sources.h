/* The [ARRAY=]FILE operands of `tenshm load` and `tenshm publish`. */
#pragma once

#include "tenshm.h"

/* All zeros gives the defaults. */
struct sources {
    struct tenshm_source *items;
    size_t count;
    const char *raw;
    const char *folder; /* "files" or "images", or NULL to go by what a folder holds. */
};

/* Turn operands into sources, cutting each at its '=' in place. */
int sources_parse(char **operands, size_t count, struct sources *sources);
void sources_free(struct sources *sources);

/*
 * If only Python can read the sources, have it do `verb`, which is "load" or "publish", and set
 * `*done`. The result is as that of python_run().
 */
int sources_hand_over(const char *verb, const char *name, const struct sources *sources,
                      const struct tenshm_load_options *options, bool *done);

/* Say on stderr what the load left out, if anything. */
void sources_report_left_out(const struct tenshm_dataset *loaded);
