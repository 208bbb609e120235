#include "core/os/module.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "core/error.h"
#include "core/util.h"

static char folder[PATH_MAX];

/*
 * This runs when the library is loaded, because its path may be relative to the working directory,
 * which the program may change later.
 */
__attribute__((constructor)) static void find_folder(void)
{
    Dl_info library;
    if (dladdr(folder, &library) && realpath(library.dli_fname, folder))
        *strrchr(folder, '/') = '\0';
}

void tsm_module_path(const char *file, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%.4000s/tenshm/%.64s", folder, file);
}

/*
 * dlopen() sets no errno. Check for a shortage of descriptors or of address space, so that it is
 * not reported as a module that is not installed.
 */
static int fail_to_load(const char *name)
{
    const char *reason = dlerror();
    TSM_AUTO_CLOSE int probe = open("/", O_PATH | O_CLOEXEC);
    if (probe < 0)
        return tsm_fail_errno("cannot load tenshm's %s module", name);
    struct rlimit addresses;
    bool limited = getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY;
    return tsm_fail(ENOPKG, "cannot load tenshm's %s module: %s%s", name, reason,
                    limited ? "; `ulimit -v` may be too low" : "");
}

int tsm_module_load(const char *name, const void **table)
{
    char file[64], path[PATH_MAX];
    snprintf(file, sizeof(file), "tenshm-%s.so", name);
    tsm_module_path(file, path);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const char *const *version = module ? dlsym(module, "tenshm_module") : NULL;
    if (!version)
        return fail_to_load(name);
    if (strcmp(*version, PACKAGE_VERSION) != 0)
        return tsm_fail(ENOPKG, "%s is from tenshm %s, not " PACKAGE_VERSION "; install again",
                        path, *version);
    *table = version;
    return 0;
}
