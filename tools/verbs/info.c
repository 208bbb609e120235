/* `tenshm info`: describe one object. */
#include <inttypes.h>

#include "core/util.h"
#include "tools/common/describe.h"
#include "tools/common/errors.h"
#include "tools/common/open-arrays.h"
#include "tools/common/options.h"
#include "tools/common/output.h"
#include "verbs.h"

enum { WIDEST_NAME_COLUMN = 60 };

static const struct argp argp = {
    cli_json_options, NULL, "NAME",
    "Describe an object: for a dataset or weights, its arrays and metadata too. A server is "
    "NAME@server. This never starts CUDA.\v"
    "Example:\n  tenshm info train"};

static void print_arrays(const struct tenshm_dataset *dataset)
{
    size_t count;
    const struct tenshm_array *arrays = tenshm_dataset_arrays(dataset, &count);
    uint64_t width = 0;
    for (size_t i = 0; i < count; i++)
        width = tsm_max(width, (uint64_t)cli_text_width(arrays[i].name));
    for (size_t i = 0; i < count; i++) {
        int padding = (int)tsm_min(width, WIDEST_NAME_COLUMN) - cli_text_width(arrays[i].name);
        fputs("  ", stdout);
        cli_put_text(stdout, arrays[i].name);
        printf("%*s  %9s  ", padding > 0 ? padding : 0, "",
               cli_size(tenshm_array_bytes(&arrays[i])).text);
        describe_print_type(&arrays[i]);
        putchar('\n');
    }
}

static void print_metadata(const struct tenshm_dataset *dataset)
{
    size_t count;
    const struct tenshm_note *notes = tenshm_dataset_metadata(dataset, &count);
    if (count > 0)
        puts("metadata:");
    for (size_t i = 0; i < count; i++) {
        fputs("  ", stdout);
        cli_put_text(stdout, notes[i].key);
        fputs(" = ", stdout);
        cli_put_text(stdout, notes[i].value);
        putchar('\n');
    }
}

static void print_contents(const struct opened_arrays *opened)
{
    const struct tenshm_dataset *dataset = opened->contents;
    if (opened->weights)
        printf("version:  %" PRIu64 "\n", tenshm_weights_version(opened->weights));
    else
        printf("access:   %s\n", tenshm_dataset_writable(dataset) ? "writable" : "read-only");
    if (opened->dataset && tenshm_dataset_device(dataset) == TENSHM_HOST)
        printf("pinning:  %s in RAM; each process that uses a GPU registers it with CUDA\n",
               tenshm_dataset_pinned(dataset) & TENSHM_PIN_RAM ? "locked" : "not locked");
    fputs("contents: ", stdout);
    describe_print_summary(dataset);
    putchar('\n');
    print_arrays(dataset);
    print_metadata(dataset);
}

int verb_info(int argc, char **argv)
{
    struct cli_operands operands = cli_parse(&argp, argc, argv, NULL, 1, 1);
    const char *name = operands.items[0];
    struct tenshm_object object;
    CLI_TRY(tenshm_inspect(name, &object));
    TSM_CLEANUP(arrays_close) struct opened_arrays opened = {0};
    if (object.kind == TENSHM_DATASET || object.kind == TENSHM_WEIGHTS)
        CLI_TRY(arrays_open(name, false, &opened));
    if (operands.json)
        return cli_print_json(describe_fully_json(&object, &opened));

    printf("name:     %s\nkind:     %s\nstate:    %s\npath:     %s\nmemory:   %s shared",
           object.name, tenshm_kind_name(object.kind), describe_state(&object), object.path,
           cli_size(object.host_bytes).text);
    if (object.device_bytes)
        printf(", %s on a GPU", cli_size(object.device_bytes).text);
    putchar('\n');
    if (opened.contents)
        print_contents(&opened);
    return 0;
}
