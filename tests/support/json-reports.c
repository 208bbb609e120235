#include "json-reports.h"

#include <stdarg.h>

json_t *json_of(int status, const char *format, ...)
{
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof(command), format, arguments);
    va_end(arguments);
    struct outcome outcome = process_run(command);
    ck_assert_msg(outcome.status == status, "status %d from %s: %.1000s%.2000s", outcome.status,
                  command, outcome.err, outcome.out);
    json_t *root = json_loads(outcome.out, 0, NULL);
    ck_assert_msg(root, "not JSON: %.1000s", outcome.out);
    return root;
}

json_t *at(const json_t *root, const char *path)
{
    TSM_AUTO_FREE char *copy = strdup(path);
    for (char *rest = copy, *key; (key = strsep(&rest, "."));)
        root = json_is_array(root) ? json_array_get(root, strtoul(key, NULL, 10))
                                   : json_object_get(root, key);
    ck_assert_msg(root, "the JSON has no %s", path);
    return (json_t *)root;
}

double number_at(const json_t *root, const char *path)
{
    ck_assert_msg(json_is_number(at(root, path)), "%s is no number", path);
    return json_number_value(at(root, path));
}

const char *text_at(const json_t *root, const char *path)
{
    ck_assert_msg(json_is_string(at(root, path)), "%s is no string", path);
    return json_string_value(at(root, path));
}

json_t *entry_with(const json_t *list, const char *key, const char *text)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (strcmp(text_at(json_array_get(list, i), key), text) == 0)
            return json_array_get(list, i);
    return NULL;
}
