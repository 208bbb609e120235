#include "python.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "core/util.h"
#include "errors.h"

/* The first step keeps files in the current folder from being taken for modules. */
static const char program[] = "import sys\n"
                              "sys.path[:] = filter(None, sys.path)\n"
                              "try:\n"
                              "    from tenshm._verbs import main\n"
                              "except ImportError:\n"
                              "    sys.exit(sys.argv[1] + ': ' + sys.argv[2])\n"
                              "main(sys.argv[1], sys.argv[3], *sys.argv[4:])\n";

int python_exec(const char *what, const char *const *words)
{
    const char *python = getenv("TENSHM_PYTHON");
    if (!python || !*python)
        python = "python3";
    char lacking[1024];
    snprintf(lacking, sizeof(lacking),
             "%.400s needs tenshm's Python package, which %.200s lacks; run `pip install .` in "
             "tenshm's source folder, or set TENSHM_PYTHON to a Python that has it",
             what, python);
    const char *start[] = {python,          "-c", program, program_invocation_short_name, lacking,
                           tenshm_version()};
    size_t count = 0;
    while (words[count])
        count++;
    TSM_AUTO_FREE const char **argv = calloc(TSM_COUNT(start) + count + 1, sizeof(*argv));
    if (!argv)
        return cli_fail_memory();
    memcpy(mempcpy(argv, start, sizeof(start)), words, count * sizeof(*words));
    execvp(python, (char *const *)argv);
    if (errno == ENOENT)
        return cli_fail(ENOENT, "%s", lacking);
    return cli_fail(EIO, "cannot start %.200s: %s", python, strerror(errno));
}

int python_run(const char *what, const char *const *words)
{
    pid_t parent = getpid();
    signal(SIGCHLD, SIG_DFL); /* If it were ignored, the child's status would be lost. */
    pid_t child = fork();
    if (child < 0)
        return cli_fail(EAGAIN, "cannot start Python: %s", strerror(errno));
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        _exit(getppid() == parent ? cli_finish(python_exec(what, words)) : CLI_FAILURE);
    }
    int status;
    if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
        return cli_fail(ECHILD, "cannot wait for Python: %s", strerror(errno));
    if (WIFSIGNALED(status))
        return cli_fail(EIO, "Python was ended by a signal (%s) while %.400s",
                        strsignal(WTERMSIG(status)), what);
    return WEXITSTATUS(status);
}
