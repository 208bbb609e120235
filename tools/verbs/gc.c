/* `tenshm gc`: remove what dead processes left. */
#include "tools/common/errors.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "verbs.h"

static const struct argp argp = {
    cli_json_options, NULL, NULL,
    "Remove what dead processes left in the namespace, and nothing that is kept or in use. This "
    "happens by itself within two seconds, unless the keeper was killed with them.\v"
    "Example:\n  tenshm gc"};

int verb_gc(int argc, char **argv)
{
    bool json = cli_parse(&argp, argc, argv, NULL, 0, 0).json;
    size_t removed;
    uint64_t bytes;
    CLI_TRY(tenshm_collect(&removed, &bytes));
    if (json)
        return cli_print_json(
            json_pack("{sI sI}", "removed", (json_int_t)removed, "bytes", (json_int_t)bytes));
    printf("removed %s object%s, %s\n", cli_grouped(removed).text, removed == 1 ? "" : "s",
           cli_size(bytes).text);
    return 0;
}
