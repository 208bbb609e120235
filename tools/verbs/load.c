/* `tenshm load`: load files into a dataset. */
#include <stdio.h>

#include "core/util.h"
#include "tools/common/describe.h"
#include "tools/common/errors.h"
#include "tools/common/open-arrays.h"
#include "tools/common/options.h"
#include "tools/common/progress.h"
#include "tools/common/sources.h"
#include "verbs.h"

enum { KEY_RAW = 0x100, KEY_FOLDER, KEY_REPLACE, KEY_PIN, KEY_WRITABLE, KEY_PUBLIC };

struct load_settings {
    struct tenshm_load_options options;
    struct sources sources;
};

static const struct argp_option options[] = {
    {"raw", KEY_RAW, "DTYPE[:SHAPE]", 0, "The files are bare elements, such as F32:-1,28,28"},
    {"folder", KEY_FOLDER, "KIND", 0,
     "How to take a folder: files (a record for each, even if they are shards) or images (decoded, "
     "and labelled by their subfolders)"},
    {"replace", KEY_REPLACE, NULL, 0,
     "Take the name from what has it; its users keep the old data"},
    {"pin", KEY_PIN, NULL, 0, "Fail unless it can be locked in RAM"},
    {"writable", KEY_WRITABLE, NULL, 0, "Let those who open it write to it"},
    {"public", KEY_PUBLIC, NULL, 0, "Let other users read it, as NAMESPACE:NAME"},
    {"device", CLI_KEY_DEVICE, "DEVICE", 0,
     "auto (the default) or cpu, which workers read with no CUDA; or cuda[:N]"},
    CLI_OPTION_JSON,
    {0},
};

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    static const char *const kinds[] = {"files", "images", NULL};
    struct load_settings *load = state->input;
    struct tenshm_dataset_options *dataset = &load->options.dataset;
    if (key == KEY_RAW)
        load->sources.raw = value;
    else if (key == KEY_FOLDER)
        load->sources.folder = kinds[cli_parse_choice("--folder", value, kinds)];
    else if (key == KEY_REPLACE)
        dataset->flags |= TENSHM_REPLACE;
    else if (key == KEY_WRITABLE)
        dataset->flags |= TENSHM_WRITABLE;
    else if (key == KEY_PUBLIC)
        dataset->flags |= TENSHM_PUBLIC;
    else if (key == KEY_PIN)
        load->options.must_lock = true;
    else if (key == CLI_KEY_DEVICE)
        dataset->device = cli_parse_device(value);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp argp = {
    options, parse_option, "NAME [ARRAY=]FILE...",
    "Load files into a dataset that stays until `tenshm rm`, locked in RAM if the limit allows. "
    "A FILE is .npy, .npz, safetensors, a sharded model's index or IDX, plain or in gzip, LZ4 or "
    "zstd; "
    "with the Python package, also a PyTorch checkpoint, Parquet, Arrow or CSV; "
    "or a folder; or - for standard input. Files with the same arrays are joined along their rows. "
    "Loading the same, unchanged files again does nothing.\v"
    "Example:\n  tenshm load train x=train-images-idx3-ubyte.gz y=train-labels-idx1-ubyte.gz"};

static int report(const char *name, const struct opened_arrays *loaded, bool json)
{
    bool on_host = tenshm_dataset_device(loaded->dataset) == TENSHM_HOST;
    bool locked = on_host && tenshm_dataset_pin(loaded->dataset, TENSHM_PIN_RAM, TENSHM_HOST) == 0;
    if (json)
        return describe_print_json(name, loaded);
    printf("%s: ", name);
    describe_print_summary(loaded->dataset);
    puts(!on_host ? "" : locked ? ", locked in RAM" : ", not locked in RAM (--pin says why)");
    return 0;
}

static int load_dataset(const char *name, const struct sources *sources,
                        struct tenshm_load_options *settings, struct tenshm_dataset **out)
{
    bool done;
    int code = sources_hand_over("load", name, sources, settings, &done);
    if (code != 0 || done)
        return code != 0 ? code : tenshm_dataset_open(name, 0, out);
    settings->progress = progress_start("loading");
    code = tenshm_dataset_load(name, sources->items, sources->count, settings, TENSHM_FOREVER, out);
    progress_end();
    if (code == 0)
        sources_report_left_out(*out);
    return code;
}

int verb_load(int argc, char **argv)
{
    struct load_settings load = {.options.dataset.flags = TENSHM_KEEP};
    struct cli_operands operands = cli_parse(&argp, argc, argv, &load, 2, CLI_ANY_NUMBER);
    int *device = &load.options.dataset.device;
    if (*device == TENSHM_AUTO)
        *device = TENSHM_HOST;
    if (*device != TENSHM_HOST && load.options.must_lock)
        cli_misuse("--pin is for host memory; leave it out with --device cuda");
    if (load.sources.raw && load.sources.folder)
        cli_misuse("a folder has no raw form; leave out --raw or --folder");
    TSM_CLEANUP(sources_free) struct sources sources = load.sources;
    CLI_TRY(sources_parse(operands.items + 1, operands.count - 1, &sources));
    CLI_TRY(tenshm_device_shrink_context(*device));

    TSM_CLEANUP(arrays_close) struct opened_arrays loaded = {0};
    int code = load_dataset(operands.items[0], &sources, &load.options, &loaded.dataset);
    if (code != 0)
        return code;
    loaded.contents = loaded.dataset;
    return report(operands.items[0], &loaded, operands.json);
}
