/* The forms at the start of a request, which a client may have filled with anything. */
#include "serve/wire.h"

#include <string.h>

#include "targets.h"

/* The rows, as eight bytes, and then the forms. */
void fuzz_forms(const char *bytes, size_t size)
{
    uint64_t rows, offsets[TENSHM_MAX_CALL_ARRAYS];
    struct tsm_signature signature = {0};
    if (size < sizeof(rows))
        return;
    memcpy(&rows, bytes, sizeof(rows));
    size_t count = (size - sizeof(rows)) / sizeof(struct tsm_array_spec);
    if (tsm_signature_read(&signature, bytes + sizeof(rows), count) < 0 || rows > TSM_MAX_ROWS)
        return;
    uint64_t end = tsm_signature_place(&signature, rows, offsets);
    for (size_t i = count; end != UINT64_MAX && i-- > 0; end = offsets[i]) {
        struct tenshm_array array = {0};
        tsm_array_from_spec(&signature.specs[i], rows, &array);
        EXPECT(strlen(array.name) <= TENSHM_MAX_CALL_NAME);
        EXPECT(offsets[i] <= end && tenshm_array_bytes(&array) <= end - offsets[i]);
    }
}
