/* A safetensors header, as a dataset's description and as a dense model. */
#include "data/dataset/dataset.h"
#include "engines/dense/model.h"
#include "formats/readers/safetensors-header.h"
#include "targets.h"

static void expect_inside(const struct tsm_layout *layout, uint64_t start, uint64_t size)
{
    EXPECT(start <= layout->data_size && size <= layout->data_size - start);
}

static void expect_sound(const struct tsm_layout *layout)
{
    for (size_t i = 0; i < layout->count; i++) {
        expect_inside(layout, layout->places[i].data, tenshm_array_bytes(&layout->arrays[i]));
        expect_inside(layout, layout->places[i].offsets, tsm_offsets_bytes(&layout->arrays[i]));
        EXPECT(tsm_layout_array(layout, layout->arrays[i].name) == &layout->arrays[i]);
    }
}

/* Whatever tenshm writes, both of its readers read back the same. */
static void expect_round_trip(const struct tsm_layout *read)
{
    TSM_CLEANUP(tsm_layout_free) struct tsm_layout planned = {0}, parsed = {0};
    if (tsm_layout_plan(&planned, read->arrays, read->count, read->notes, read->note_count, 1) < 0)
        return;
    EXPECT(tsm_safetensors_parse_header(&parsed, planned.text, planned.text_size) == 0);
    EXPECT(parsed.count == read->count && planned.count == read->count);
    EXPECT(parsed.note_count == read->note_count && parsed.data_size == planned.data_size);
    for (size_t i = 0; i < read->count; i++) {
        const struct tenshm_array *array = &read->arrays[i];
        EXPECT(tsm_layout_array(&parsed, array->name) == &parsed.arrays[i]);
        EXPECT(tsm_layout_array(&planned, array->name) == &planned.arrays[i]);
        EXPECT(tsm_array_is_like(&parsed.arrays[i], array));
        EXPECT(tsm_array_is_like(&planned.arrays[i], array));
        EXPECT(parsed.places[i].data == planned.places[i].data);
    }
}

static void try_reader(__typeof__(tsm_layout_scan) *reader, const char *bytes, size_t size)
{
    TSM_CLEANUP(tsm_layout_free) struct tsm_layout read = {0};
    if (reader(&read, bytes, size) < 0)
        return;
    expect_sound(&read);
    expect_round_trip(&read);
}

void fuzz_header(const char *bytes, size_t size)
{
    try_reader(tsm_safetensors_parse_header, bytes, size);
}

void fuzz_segment(const char *bytes, size_t size)
{
    try_reader(tsm_layout_scan, bytes, size);
}

void fuzz_model(const char *bytes, size_t size)
{
    struct tenshm_dataset state = {0};
    struct tsm_model model = {0};
    if (tsm_safetensors_parse_header(&state.layout, bytes, size) == 0 &&
        tsm_model_read(&state, &(struct tenshm_dense_options){0}, &model) == 0) {
        EXPECT(model.count > 0);
        for (size_t i = 0; i < model.count; i++) {
            const struct tsm_layer *layer = &model.layers[i];
            EXPECT(i == 0 || layer->inputs == layer[-1].outputs);
            EXPECT(layer->inputs > 0 && tsm_max(layer->inputs, layer->outputs) <= model.widest);
            EXPECT(!layer->bias_array || layer->bias_array->shape[0] == layer->outputs);
        }
    }
    free(model.layers);
    tsm_layout_free(&state.layout);
}
