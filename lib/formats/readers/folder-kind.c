/*
 * Tells a model or shards from a folder of samples. This goes by the files' names, which is all
 * that says how they belong together.
 */
#include <ctype.h>
#include <fcntl.h>

#include "data/layout/json.h"
#include "formats/readers/folder-list.h"

#define AS_FILES "or take them as records with --folder files (folder=\"files\" in Python)"

static bool has_file(int fd, const char *name)
{
    return faccessat(fd, name, F_OK, 0) == 0;
}

const char *tsm_folder_model(int fd)
{
    /* This is the order in which Hugging Face's libraries prefer them. */
    static const char *const names[] = {
        "model.safetensors",
        "model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.safetensors.index.json",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "diffusion_pytorch_model.bin",
        "adapter_model.bin",
    };
    bool has_config = has_file(fd, "config.json") || has_file(fd, "adapter_config.json");
    for (size_t i = 0; i < TSM_COUNT(names); i++) {
        if ((has_config || tsm_ends_with(names[i], ".json")) && has_file(fd, names[i]))
            return names[i];
    }
    return NULL;
}

static const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Give the suffix that marks a file as arrays or a table, even if it is compressed, or else NULL.
 */
static const char *data_suffix(const char *path)
{
    static const char *const suffixes[] = {".npy", ".npz", ".safetensors", ".pt",    ".pth",
                                           ".csv", ".tsv", ".parquet",     ".arrow", ".feather"};
    static const char *const endings[] = {"", ".gz", ".lz4", ".zst"};
    for (const char *dot = file_name(path); (dot = strchr(dot, '.')); dot++) {
        for (size_t i = 0; i < TSM_COUNT(suffixes); i++) {
            size_t length = strlen(suffixes[i]);
            for (size_t j = 0; j < TSM_COUNT(endings); j++) {
                if (strncasecmp(dot, suffixes[i], length) == 0 && !strcmp(dot + length, endings[j]))
                    return suffixes[i];
            }
        }
    }
    return NULL;
}

/* What people, Spark and Hugging Face put beside shards to describe them. */
static bool is_description(const char *path)
{
    static const char *const starts[] = {"README",      "LICENSE",   "dataset_info",
                                         "state.json",  "_metadata", "_SUCCESS",
                                         "_committed_", "_started_", "_common_metadata"};
    for (size_t i = 0; i < TSM_COUNT(starts); i++) {
        if (tsm_starts_with(file_name(path), starts[i]))
            return !data_suffix(path);
    }
    return false;
}

static bool share_folder(const char *a, const char *b)
{
    size_t length = (size_t)(file_name(a) - a);
    return file_name(b) == b + length && strncmp(a, b, length) == 0;
}

/* "train-0" and "train-1" are shards of one whole. "train-0" and "test-0", or "0-x" and "0-y", are
 * not. */
static bool are_numbered_alike(const char *a, const char *b)
{
    size_t length = strcspn(a, "0123456789");
    if (length != strcspn(b, "0123456789") || strncmp(a, b, length) != 0)
        return false;
    if (tsm_starts_with(a, "part-")) /* Spark appends with the same numbers and another id. */
        return true;
    while (a[length] && a[length] == b[length])
        length++;
    return a[length] == b[length] || isdigit((unsigned char)a[length]) ||
           isdigit((unsigned char)b[length]);
}

/* A name such as "train-00001-of-00004" says how many shards the whole has. */
static int check_complete(const char *path, size_t count)
{
    const char *name = file_name(path), *of = strstr(name, "-of-");
    if (!of || of == name || !isdigit((unsigned char)of[-1]))
        return 0;
    unsigned long long total = strtoull(of + strlen("-of-"), NULL, 10);
    if (total == 0 || total == count)
        return 0;
    return tsm_fail(EINVAL,
                    "%.100s is one of %llu shards, but the folder has %zu; complete the folder, or "
                    "list the files to join",
                    path, total, count);
}

static int compare_numbered(const void *left, const void *right)
{
    return strverscmp(*(char *const *)left, *(char *const *)right);
}

static int keep_shards(struct tsm_path_list *list)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->paths.count; i++) {
        if (is_description(list->paths.items[i]))
            free(list->paths.items[i]);
        else
            list->paths.items[kept++] = list->paths.items[i];
    }
    list->paths.count = kept;
    for (size_t i = 0; i < kept; i++)
        TSM_TRY(check_complete(list->paths.items[i], kept));
    qsort(list->paths.items, kept, sizeof(char *), compare_numbered);
    return 1;
}

int tsm_folder_select_shards(struct tsm_path_list *list)
{
    const char *first = NULL, *suffix = NULL, *elsewhere = NULL, *unlike = NULL;
    for (size_t i = 0; i < list->paths.count; i++) {
        const char *path = list->paths.items[i];
        if (is_description(path))
            continue;
        if (!first)
            suffix = data_suffix(first = path);
        if (!suffix || data_suffix(path) != suffix)
            return 0;
        if (!share_folder(first, path))
            elsewhere = path;
        else if (!are_numbered_alike(file_name(first), file_name(path)))
            unlike = path;
    }
    /* Arrays in several folders are samples, sorted by class. Tables there are splits. */
    if (!first || (elsewhere && strcmp(suffix, ".parquet") != 0 && strcmp(suffix, ".arrow") != 0))
        return 0;
    if (elsewhere || unlike)
        return tsm_fail(EINVAL,
                        "%.100s and %.100s are not named like shards of one whole; list the files "
                        "to join, name each as ARRAY=FILE, " AS_FILES,
                        first, elsewhere ? elsewhere : unlike);
    return keep_shards(list);
}
