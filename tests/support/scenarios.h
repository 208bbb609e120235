/*
 * A small running system, and a scene for each of the library's protocols that a further process
 * plays beside it. The suites cut scenes short, by kills and by shortages.
 */
#pragma once

#include "fixtures.h"

struct scene {
    const char *name;
    /* Gives the first failure. Closes what it opened either way, and dies of a wrong result. */
    int (*play)(void);
};
extern const struct scene scenes[];
extern const int scene_count;

/* Create the system, and move to a folder of the test's own. */
void stage_build(void);

/* Assert that the system works, that `scene` can be played whole, and that nothing is left over. */
void stage_check(const struct scene *scene);

/* Close the system, and assert that it leaves nothing. */
void stage_strike(void);
