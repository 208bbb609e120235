/*
 * Converts an array from Fortran order to C order while it is read. It works on one tile at a time,
 * so that no second copy of the array exists.
 *
 * The array is treated as a matrix whose rows are its first axis and whose columns are all other
 * axes together. The source is then stored column by column. With more than two axes, the columns
 * also change their order: the second axis varies fastest in the source, and the last in the
 * result.
 */
#include "core/os/threads.h"
#include "formats/catalog.h"

enum {
    RANDOM_TILE = 1 << 20, /* A tile of this size stays in a core's cache. */
    /* An input that is read in order gives whole columns, so a larger tile is faster. */
    IN_ORDER_TILE = 32 << 20,
    SHORTEST_READ = 4096,
    COLUMNS_AT_ONCE = 16,
};

struct matrix {
    const struct tsm_input_range *range;
    const uint64_t *shape;
    unsigned ndim;
    uint64_t item, rows, columns;
    uint64_t tile_rows, tile_columns, tiles_down;
    char *to, *tiles; /* `tiles` has room for one tile per thread. */
    struct tsm_progress_counter *counter;
};

static uint64_t result_column(const struct matrix *matrix, uint64_t column)
{
    uint64_t result = 0;
    for (unsigned axis = 1; axis < matrix->ndim; axis++) {
        result = result * matrix->shape[axis] + column % matrix->shape[axis];
        column /= matrix->shape[axis];
    }
    return result;
}

/* A strip is a few columns of a tile. `to` holds where each column's first element goes. */
struct strip {
    const char *from;
    char *to[COLUMNS_AT_ONCE];
    uint64_t rows, columns, row_bytes;
};

/* This is always inlined, so that a constant `item` size turns memcpy() into one move. */
static inline __attribute__((always_inline)) void scatter(struct strip strip, size_t item)
{
    for (uint64_t row = 0; row < strip.rows; row++) {
        for (uint64_t i = 0; i < strip.columns; i++)
            memcpy(strip.to[i] + row * strip.row_bytes, strip.from + (i * strip.rows + row) * item,
                   item);
    }
}

static void scatter_strip(const struct strip *strip, size_t item)
{
    switch (item) {
    case 1:
        scatter(*strip, 1);
        break;
    case 2:
        scatter(*strip, 2);
        break;
    case 4:
        scatter(*strip, 4);
        break;
    case 8:
        scatter(*strip, 8);
        break;
    default:
        scatter(*strip, item);
    }
}

static int transpose_tile(void *context, size_t index, unsigned thread)
{
    const struct matrix *matrix = context;
    uint64_t item = matrix->item;
    uint64_t top = index % matrix->tiles_down * matrix->tile_rows;
    uint64_t left = index / matrix->tiles_down * matrix->tile_columns;
    uint64_t rows = tsm_min(matrix->tile_rows, matrix->rows - top);
    uint64_t columns = tsm_min(matrix->tile_columns, matrix->columns - left);
    char *tile = matrix->tiles + thread * matrix->tile_rows * matrix->tile_columns * item;

    uint64_t adjacent = rows == matrix->rows ? columns : 1;
    for (uint64_t i = 0; i < columns; i += adjacent) {
        uint64_t at = matrix->range->start + ((left + i) * matrix->rows + top) * item;
        TSM_TRY(tsm_input_read(matrix->range->input, at, tile + i * rows * item,
                               adjacent * rows * item));
    }
    for (uint64_t first = 0; first < columns; first += COLUMNS_AT_ONCE) {
        struct strip strip = {tile + first * rows * item, .rows = rows,
                              .columns = tsm_min(COLUMNS_AT_ONCE, columns - first),
                              .row_bytes = matrix->columns * item};
        for (uint64_t i = 0; i < strip.columns; i++)
            strip.to[i] =
                matrix->to + top * strip.row_bytes + result_column(matrix, left + first + i) * item;
        scatter_strip(&strip, item);
    }
    return tsm_progress_add(matrix->counter, rows * columns * item);
}

int tsm_transpose(const struct tsm_input_range *range, const struct tenshm_array *array, void *to,
                  struct tsm_progress_counter *counter)
{
    struct matrix matrix = {range, array->shape, array->ndim, .to = to, .counter = counter};
    matrix.item =
        array->numpy_dtype ? array->shape[--matrix.ndim] : tenshm_dtype_bits(array->dtype) / 8;
    matrix.rows = array->shape[0];
    matrix.columns = range->size / matrix.item / matrix.rows;

    bool random = range->input->access == TSM_RANDOM;
    uint64_t tile_items = tsm_max((random ? RANDOM_TILE : IN_ORDER_TILE) / matrix.item, 1);
    uint64_t wanted_rows = tsm_max(SHORTEST_READ / matrix.item + 1, tile_items / matrix.columns);
    matrix.tile_rows = tsm_min(matrix.rows, random ? wanted_rows : tile_items);
    matrix.tile_columns = tsm_min(matrix.columns, tile_items / matrix.tile_rows);
    matrix.tiles_down = (matrix.rows + matrix.tile_rows - 1) / matrix.tile_rows;
    uint64_t count =
        matrix.tiles_down * ((matrix.columns + matrix.tile_columns - 1) / matrix.tile_columns);

    unsigned width = random ? (unsigned)tsm_min(tsm_parallel_width(), count) : 1;
    TSM_AUTO_FREE char *tiles =
        malloc(width * matrix.tile_rows * matrix.tile_columns * matrix.item);
    matrix.tiles = tiles;
    return tiles ? tsm_parallel(count, width, transpose_tile, &matrix) : tsm_fail_memory();
}
