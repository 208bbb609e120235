/* `tenshm path`: print the path of the file that holds an object. */
#include <stdio.h>
#include <string.h>

#include "core/util.h"
#include "tools/common/errors.h"
#include "tools/common/open-arrays.h"
#include "tools/common/options.h"
#include "verbs.h"

static const struct argp argp = {
    NULL, NULL, "NAME",
    "Print the file in /dev/shm that holds an object. For a dataset on the host it is a "
    "safetensors file. So it is for weights on the host, whose file lasts until their next "
    "version.\v"
    "Example:\n  cp \"$(tenshm path train)\" train.safetensors"};

static const char *without_namespace(const char *name)
{
    const char *colon = strchr(name, ':');
    return colon ? colon + 1 : name;
}

int verb_path(int argc, char **argv)
{
    const char *name = cli_parse(&argp, argc, argv, NULL, 1, 1).items[0];
    struct tenshm_object object;
    CLI_TRY(tenshm_inspect(name, &object));
    if (object.device_bytes)
        return cli_fail(EINVAL, "'%s' is in GPU memory, which no file holds; use `tenshm save`",
                        name);
    if (object.kind != TENSHM_WEIGHTS) {
        puts(object.path);
        return 0;
    }
    TSM_CLEANUP(arrays_close) struct opened_arrays weights = {0};
    CLI_TRY(arrays_open(name, false, &weights));
    int prefix = (int)(strlen(object.path) - strlen(without_namespace(object.name)));
    printf("%.*s%s\n", prefix, object.path,
           without_namespace(tenshm_dataset_name(weights.contents)));
    return 0;
}
