/* Names of objects, text on its way to a terminal, and what /proc says of a process. */
#include <limits.h>
#include <string.h>

#include "core/segment/name.h"
#include "core/text.h"
#include "targets.h"
#include "tools/common/output.h"
#include "tools/mem/mem.h"

void fuzz_name(const char *bytes, size_t size)
{
    (void)size;
    struct tsm_name name, made;
    int as_new = tsm_name_new(bytes, &made);
    if (tsm_name_parse(bytes, &name) < 0) {
        EXPECT(as_new < 0);
        return;
    }
    const char *file = name.path + sizeof(TSM_SHM_DIR);
    EXPECT(!strchr(file, '/') && strlen(file) <= NAME_MAX);
    EXPECT(strcmp(name.text, bytes) == 0 && tsm_is_plain_text(name.path, strlen(name.path)));
    EXPECT(as_new < 0 || (strcmp(made.path, name.path) == 0 && !tsm_name_is_hidden(&made)));
    uint64_t id, part;
    int hidden_kinds = tsm_name_is_lifetime_link(&name, &id) + tsm_name_is_loan(&name, &id);
    EXPECT(hidden_kinds == tsm_name_is_hidden(&name) && !tsm_name_is_part(&name, &id, &part));
}

void fuzz_text(const char *bytes, size_t size)
{
    TSM_AUTO_FREE char *shown = NULL;
    size_t length;
    FILE *stream = open_memstream(&shown, &length);
    cli_put_bytes(stream, bytes, size);
    EXPECT(fclose(stream) == 0 && length >= size && tsm_is_plain_text(shown, length));
    json_auto_t *json = cli_json_bytes(bytes, size);
    EXPECT(json_is_string(json));
}

void fuzz_smaps(const char *bytes, size_t size)
{
    TSM_CLEANUP(fclose_pointer) FILE *smaps = fmemopen((void *)bytes, size, "r");
    struct mem_process process = {.started_cuda = true};
    EXPECT(!smaps || mem_read_mappings(smaps, &process) <= size);
}

void fuzz_stat(const char *bytes, size_t size)
{
    struct mem_process process;
    EXPECT(!mem_read_stat(bytes, 1, &process) || strlen(process.name) < size);
}
