#include "engines/dense/few-rows.h"

#include "core/util.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define WITH_FMA __attribute__((target_clones("fma", "default")))
#else
#define WITH_FMA
#endif

/*
 * A tile's sums and operands fill the 16 registers of AVX. Rows are processed BLOCK_COLUMNS at a
 * time, so that they stay in the cache.
 */
enum { VECTOR_FLOATS = 8, TILE_ROWS = 4, TILE_OUTPUTS = 3, BLOCK_COLUMNS = 2048 };

typedef float vector
    __attribute__((vector_size(VECTOR_FLOATS * sizeof(float)), aligned(1), may_alias));

struct tile {
    const float *rows[TILE_ROWS], *weights[TILE_OUTPUTS];
    float products[TILE_ROWS][TILE_OUTPUTS];
};

WITH_FMA static void multiply_tile(struct tile *tile, size_t from, size_t to)
{
    vector sums[TILE_ROWS * TILE_OUTPUTS] = {0};
    for (; from + VECTOR_FLOATS <= to; from += VECTOR_FLOATS) {
#pragma GCC unroll 12
        for (int i = 0; i < TILE_ROWS * TILE_OUTPUTS; i++)
            sums[i] += *(const vector *)(tile->rows[i / TILE_OUTPUTS] + from) *
                       *(const vector *)(tile->weights[i % TILE_OUTPUTS] + from);
    }
#pragma GCC unroll 12
    for (int i = 0; i < TILE_ROWS * TILE_OUTPUTS; i++) {
        vector v = sums[i];
        float sum = ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7]));
        for (size_t k = from; k < to; k++)
            sum += tile->rows[i / TILE_OUTPUTS][k] * tile->weights[i % TILE_OUTPUTS][k];
        tile->products[i / TILE_OUTPUTS][i % TILE_OUTPUTS] = sum;
    }
}

/* At the edge of the matrix, a tile repeats the last row or output, and drops those results. */
static void add_tiles(const struct tsm_layer *layer, const float *const *rows, size_t count,
                      size_t output, size_t from, float *out)
{
    struct tile tile;
    size_t outputs = tsm_min(TILE_OUTPUTS, layer->outputs - output);
    for (size_t k = 0; k < TILE_OUTPUTS; k++)
        tile.weights[k] = layer->weight + (output + tsm_min(k, outputs - 1)) * layer->inputs;
    for (size_t row = 0; row < count; row += TILE_ROWS) {
        for (size_t i = 0; i < TILE_ROWS; i++)
            tile.rows[i] = rows[tsm_min(row + i, count - 1)];
        multiply_tile(&tile, from, tsm_min(from + BLOCK_COLUMNS, layer->inputs));
        for (size_t i = 0; i < tsm_min(TILE_ROWS, count - row); i++)
            for (size_t k = 0; k < outputs; k++)
                out[(row + i) * layer->outputs + output + k] += tile.products[i][k];
    }
}

void tsm_multiply_few(const struct tsm_layer *layer, const float *const *rows, size_t count,
                      float *out)
{
    for (size_t from = 0; from < layer->inputs; from += BLOCK_COLUMNS)
        for (size_t output = 0; output < layer->outputs; output += TILE_OUTPUTS)
            add_tiles(layer, rows, count, output, from, out);
}
