#include "usage.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "suite.h"

size_t namespace_files(void)
{
    glob_t found = namespace_glob(getenv("TENSHM_NAMESPACE"));
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

uint64_t namespace_bytes(void)
{
    glob_t found = namespace_glob(getenv("TENSHM_NAMESPACE"));
    uint64_t bytes = 0;
    struct stat status;
    for (size_t i = 0; i < found.gl_pathc; i++)
        if (stat(found.gl_pathv[i], &status) == 0)
            bytes += (uint64_t)status.st_blocks * 512;
    globfree(&found);
    return bytes;
}

uint64_t private_bytes(pid_t pid)
{
    char path[64], status[4096] = "";
    snprintf(path, sizeof(path), "/proc/%d/status", pid);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    REQUIRE(fd >= 0 && read(fd, status, sizeof(status) - 1) > 0);
    const char *line = strstr(status, "RssAnon:");
    REQUIRE(line);
    return strtoull(line + strlen("RssAnon:"), NULL, 10) << 10;
}

bool has_mapped(const char *text)
{
    return process_has_mapped(getpid(), text);
}

bool process_has_mapped(pid_t process, const char *text)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/maps", process);
    FILE *maps = fopen(path, "re");
    REQUIRE(maps);
    bool found = false;
    for (char line[4096]; !found && fgets(line, sizeof(line), maps);)
        found = strstr(line, text) != NULL;
    fclose(maps);
    return found;
}
