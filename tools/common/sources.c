#include "sources.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "errors.h"

static bool exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

int sources_parse(char **operands, size_t count, const char *raw, struct tenshm_source **out)
{
    struct tenshm_source *sources = calloc(count, sizeof(*sources));
    if (!sources)
        return cli_fail_memory();
    size_t from_stdin = 0;
    for (size_t i = 0; i < count; i++) {
        sources[i] = (struct tenshm_source){.path = operands[i], .raw = raw};
        char *equals = strchr(operands[i], '=');
        /*
         * A path may contain '=' too. The operand is a path if a file of that whole name exists, or
         * if no file follows the '=' and a slash comes before it.
         */
        if (equals && equals != operands[i] && !exists(operands[i]) &&
            (exists(equals + 1) || strcmp(equals + 1, "-") == 0 ||
             !memchr(operands[i], '/', (size_t)(equals - operands[i])))) {
            *equals = '\0';
            sources[i].array = operands[i];
            sources[i].path = equals + 1;
        }
        from_stdin += strcmp(sources[i].path, "-") == 0;
    }
    *out = sources;
    if (from_stdin > 1)
        cli_misuse("standard input can be read only once");
    return 0;
}
