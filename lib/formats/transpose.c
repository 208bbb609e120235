/*
 * Fortran order to C order, a tile at a time, so that no second copy of the array exists.
 *
 * Seen as a matrix whose rows are the first axis, the source is stored by columns. Only the order
 * of the columns tells more than two axes from two: they count up with the second axis fastest in
 * the source, and with the last fastest in the result.
 */
#include "core/os/threads.h"
#include "formats/catalog.h"

enum {
    RANDOM_TILE = 1 << 20,    /* Stays in a core's cache. */
    IN_ORDER_TILE = 32 << 20, /* Whole columns, so the more the better. */
    SHORTEST_READ = 4096,
    COLUMNS_AT_ONCE = 16,
};

struct matrix {
    const struct tsm_input_range *range;
    const uint64_t *shape;
    unsigned ndim;
    uint64_t item, rows, columns;
    uint64_t tile_rows, tile_columns, tiles_down;
    char *to, *tiles; /* A tile for each thread. */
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

/* Some columns of a tile: `to` holds the place of each one's first element. */
struct strip {
    const char *from;
    char *to[COLUMNS_AT_ONCE];
    uint64_t rows, columns, row_bytes;
};

/* Inlined, so that a constant `item` turns memcpy() into one move. */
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

static int move_tile(void *context, size_t index, unsigned thread)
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
    uint64_t room = tsm_max((random ? RANDOM_TILE : IN_ORDER_TILE) / matrix.item, 1);
    uint64_t wanted_rows = tsm_max(SHORTEST_READ / matrix.item + 1, room / matrix.columns);
    matrix.tile_rows = tsm_min(matrix.rows, random ? wanted_rows : room);
    matrix.tile_columns = tsm_min(matrix.columns, room / matrix.tile_rows);
    matrix.tiles_down = (matrix.rows + matrix.tile_rows - 1) / matrix.tile_rows;
    uint64_t count =
        matrix.tiles_down * ((matrix.columns + matrix.tile_columns - 1) / matrix.tile_columns);

    unsigned width = random ? (unsigned)tsm_min(tsm_parallel_width(), count) : 1;
    TSM_AUTO_FREE char *tiles =
        malloc(width * matrix.tile_rows * matrix.tile_columns * matrix.item);
    matrix.tiles = tiles;
    return tiles ? tsm_parallel(count, width, move_tile, &matrix) : tsm_fail_memory();
}
