/*
 * Turns errno into a message with a remedy. This is apart from error.c because it has no state, so
 * modules can link it too.
 */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "core/error.h"

static const char *remedy(int code)
{
    switch (code) {
    case EMFILE:
        return "; close some handles, or raise `ulimit -n`";
    case ENFILE:
        return "; raise the sysctl fs.file-max";
    case ENOMEM:
        return "; free some memory, or raise `ulimit -v` or the sysctl vm.max_map_count";
    case EAGAIN:
        return "; raise `ulimit -u`, or the container's limit on processes";
    case EFBIG:
        return "; raise `ulimit -f`";
    case ENOSPC:
    case EDQUOT:
        return "; free some space there, or enlarge it";
    default:
        return "";
    }
}

int tsm_check_file_size(uint64_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) < 0 || size <= limit.rlim_cur)
        return 0;
    errno = EFBIG;
    return -1;
}

int tsm_describe_errno(const char *format, ...)
{
    int code = errno;
    char action[TSM_ERROR_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof(action), format, arguments);
    va_end(arguments);
    char buffer[128];
    return tsm_fail(code, "%s: %s%s", action, strerror_r(code, buffer, sizeof(buffer)),
                    remedy(code));
}
