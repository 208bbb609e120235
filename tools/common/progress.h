/* The line that shows how far a load or a save has got. */
#pragma once

#include "tenshm.h"

/* Gives a callback that draws the line on stderr, if that is a terminal. */
struct tenshm_progress progress_start(const char *action);

/* Erase the line. */
void progress_end(void);
