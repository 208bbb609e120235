/* An input that reads bytes in memory. */
#include "formats/input/input.h"

struct memory_input {
    struct tsm_input input;
    const char *bytes;
};

static int read_memory(struct tsm_input *input, uint64_t offset, void *buffer, size_t size,
                       size_t *got)
{
    *got = tsm_min(size, input->size - offset);
    memcpy(buffer, ((struct memory_input *)input)->bytes + offset, *got);
    return 0;
}

int tsm_input_open_memory(const void *bytes, size_t size, struct tsm_input **out)
{
    struct memory_input *memory_input = tsm_input_new(
        sizeof(*memory_input), (struct tsm_input){read_memory, .access = TSM_RANDOM, .size = size});
    if (!memory_input)
        return -ENOMEM;
    memory_input->bytes = bytes;
    *out = &memory_input->input;
    return 0;
}
