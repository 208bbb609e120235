/*
 * One scenario for each of the library's protocols, and a small running system, the background, for
 * the scenarios to use. The suites run a scenario in a child and cut it short, by a kill or a
 * shortage, and then check that the background has come to no harm.
 */
#pragma once

#include "fixtures.h"

struct scenario {
    const char *name;
    /*
     * Returns the first error, and closes what it opened either way. A wrong result ends the
     * process.
     */
    int (*run)(void);
};
extern const struct scenario scenarios[];
extern const int scenario_count;

/* Start the background, and move to a folder of the test's own. */
void background_start(void);

/*
 * Assert that the background works, that `scenario` can run to its end, and that nothing is left.
 */
void background_check(const struct scenario *scenario);

/* Stop the background, and assert that it leaves nothing. */
void background_stop(void);
