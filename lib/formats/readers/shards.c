/* Reads a sharded model's index: JSON whose "weight_map" names the file that has each tensor. */
#include <jansson.h>

#include "data/layout/json.h"
#include "formats/readers/readers.h"

struct cursor {
    struct tsm_input *input;
    uint64_t offset;
    int code;
};

static size_t read_json_bytes(void *buffer, size_t size, void *context)
{
    struct cursor *cursor = context;
    size_t got = 0;
    cursor->code = tsm_input_read_some(cursor->input, cursor->offset, buffer, size, &got);
    cursor->offset += got;
    if (cursor->offset > TSM_MAX_HEADER)
        cursor->code = tsm_fail(EINVAL,
                                "it is JSON of over %d bytes, which is the limit for a model's "
                                "index; read it in Python",
                                TSM_MAX_HEADER);
    return cursor->code < 0 ? (size_t)-1 : got;
}

/* An index that was downloaded must not lead to the user's other files. */
static bool stays_in_folder(const char *file)
{
    return file && *file && *file != '/' && !tsm_starts_with(file, "../") && !strstr(file, "/../");
}

/* Scan one shard, and remove its tensors from `unseen`, which starts as the whole weight map. */
static int scan_shard(struct tsm_catalog *catalog, const char *index_path, const char *file,
                      json_t *unseen)
{
    const char *slash = strrchr(index_path, '/');
    const char *path =
        slash ? tsm_catalog_sprintf(catalog, "%.*s/%s", (int)(slash - index_path), index_path, file)
              : tsm_catalog_sprintf(catalog, "./%s", file);
    if (!path)
        return -ENOMEM;
    size_t first = catalog->arrays.count;
    TSM_TRY(tsm_catalog_scan_shard(catalog, path));
    for (size_t i = first; i < catalog->arrays.count; i++)
        json_object_del(unseen, catalog->arrays.items[i].name);
    return 0;
}

static int scan_map(struct tsm_catalog *catalog, const char *path, json_t *map)
{
    json_auto_t *files = json_object();
    const char *key;
    json_t *value;
    json_object_foreach (map, key, value) {
        if (!stays_in_folder(json_string_value(value)))
            return tsm_fail_corrupt("it puts \"%.200s\" in no file of its own folder", key);
        if (json_object_set_new(files, json_string_value(value), json_null()) < 0)
            return tsm_fail_memory();
    }
    json_object_foreach (files, key, value)
        TSM_TRY(scan_shard(catalog, path, key, map));

    void *missing = json_object_iter(map);
    if (missing && !catalog->key_only)
        return tsm_fail(
            EINVAL, "it puts \"%.200s\" in %.200s, which lacks it; download the model again",
            json_object_iter_key(missing), json_string_value(json_object_iter_value(missing)));
    return 0;
}

int tsm_scan_shards(struct tsm_catalog *catalog, struct tsm_input *index, const char *path)
{
    struct cursor cursor = {index};
    json_error_t error;
    json_auto_t *document = json_load_callback(read_json_bytes, &cursor, 0, &error);
    TSM_TRY(cursor.code);
    if (!document)
        return tsm_fail(EINVAL,
                        "it is not a model's index: its JSON is bad on line %d (%s); JSON data "
                        "can go from Python to tenshm.Dataset.create()",
                        error.line, error.text);
    json_t *map = json_object_get(document, "weight_map");
    if (json_object_size(map) == 0)
        return tsm_fail(
            EINVAL, "it is JSON with no \"weight_map\" of tensors; for a sharded model, load its "
                    "model.safetensors.index.json");
    return scan_map(catalog, path, map);
}
