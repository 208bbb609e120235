/*
 * Handing a verb to the Python package, for what only Python can do. The interpreter is
 * $TENSHM_PYTHON, which the command that pip installs sets to its own, or else python3.
 *
 * `words` ends with NULL. Its first word names a function in tenshm/_verbs.py, which gets the rest.
 * `what` says what needs Python, as in "reading a.parquet", for the message that tells the user
 * what to install.
 */
#pragma once

/* Replace this process with Python. It returns only if that cannot be started. */
int python_exec(const char *what, const char *const *words);

/*
 * Run Python in a child, which ends if this process does. Returns 0, a negative errno, or the exit
 * status of a child that has failed and has said why.
 */
int python_run(const char *what, const char *const *words);
