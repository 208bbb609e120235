#include "proc.h"

#include <string.h>

#include "core/util.h"

#define MOST_KIBIBYTES ((uint64_t)1 << 40)

FILE *proc_open(pid_t pid, const char *file)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/%s", pid, file);
    return fopen(path, "re");
}

bool proc_add_field(const char *line, const char *field, int64_t *sum)
{
    if (line[0] != field[0] || strncmp(line, field, strlen(field)) != 0)
        return false;
    *sum += (int64_t)tsm_min(strtoull(line + strlen(field), NULL, 10), MOST_KIBIBYTES) * 1024;
    return true;
}

int64_t proc_read_field(pid_t pid, const char *file, const char *field)
{
    TSM_CLEANUP(fclose_pointer) FILE *stream = proc_open(pid, file);
    TSM_AUTO_FREE char *line = NULL;
    int64_t bytes = 0;
    for (size_t capacity = 0; stream && getline(&line, &capacity, stream) > 0;)
        if (proc_add_field(line, field, &bytes))
            break;
    return bytes;
}
