/* A batch as its engine sees it: reading the inputs, and declaring or copying the outputs. */
#include <string.h>

#include "core/error.h"
#include "core/os/threads.h"
#include "serve/server/batch.h"

/* Copying this much takes several times as long as starting a thread. */
#define BYTES_PER_THREAD (2 * TSM_MIB)

static const struct tsm_signature *inputs_of(const struct tenshm_batch *batch, size_t piece)
{
    return &batch->origins[piece].connection->inputs;
}

const struct tenshm_array *tenshm_batch_inputs(const struct tenshm_batch *batch, size_t *count)
{
    *count = inputs_of(batch, 0)->count;
    return batch->inputs;
}

const struct tenshm_piece *tenshm_batch_pieces(const struct tenshm_batch *batch, size_t *count)
{
    *count = batch->count;
    return batch->pieces;
}

unsigned tenshm_batch_lane(const struct tenshm_batch *batch)
{
    return batch->lane;
}

static int check_on_host(const struct tenshm_batch *batch)
{
    if (batch->engine->device == TENSHM_HOST)
        return 0;
    return tsm_fail(EINVAL, "an engine on a GPU reads and writes through the batch's pieces");
}

static int check_piece(const struct tenshm_batch *batch, size_t index)
{
    if (index < batch->count)
        return 0;
    return tsm_fail(EINVAL, "the batch has %zu pieces, and none at index %zu", batch->count, index);
}

const struct tenshm_array *tenshm_batch_piece_inputs(struct tenshm_batch *batch, size_t index,
                                                     size_t *count)
{
    *count = 0;
    if (check_piece(batch, index) < 0)
        return NULL;
    const struct tsm_signature *inputs = inputs_of(batch, index);
    for (size_t i = 0; i < inputs->count; i++) {
        tsm_array_from_spec(&inputs->specs[i], batch->pieces[index].rows, &batch->gathered[i]);
        batch->gathered[i].data = (void *)batch->pieces[index].inputs[i];
        batch->gathered[i].device = batch->engine->device;
    }
    *count = inputs->count;
    return batch->gathered;
}

/* The copies of one array between its joined form and the pieces. */
struct copies {
    size_t count;
    uint64_t bytes;
    struct tenshm_span spans[TENSHM_MAX_PIECES];
};

static void add_copy(struct copies *copies, void *to, const void *from, uint64_t size)
{
    copies->spans[copies->count++] = (struct tenshm_span){to, from, size};
    copies->bytes += size;
}

static int copy_one(void *context, size_t index, unsigned thread)
{
    (void)thread;
    const struct tenshm_span *span = &((const struct copies *)context)->spans[index];
    if (span->size > 0)
        memcpy(span->to, span->from, span->size);
    return 0;
}

static int run_copies(struct copies *copies)
{
    uint64_t threads = tsm_min(copies->count, copies->bytes / BYTES_PER_THREAD);
    if (threads > 1)
        return tsm_parallel(copies->count, (unsigned)tsm_min(threads, tsm_parallel_width()),
                            copy_one, copies);
    for (size_t i = 0; i < copies->count; i++)
        copy_one(copies, i, 0);
    return 0;
}

static int join_inputs(struct tenshm_batch *batch, const struct tsm_signature *inputs)
{
    uint64_t offsets[TENSHM_MAX_CALL_ARRAYS];
    uint64_t need = tsm_signature_place(inputs, batch->rows, offsets);
    if (!tsm_region_fits(&batch->joined.mapping, need))
        TSM_TRY(tsm_regions_make_private(&batch->connections->regions, &batch->joined, need));
    for (size_t i = 0; i < inputs->count; i++) {
        char *joined = batch->gathered[i].data = batch->joined.mapping.base + offsets[i];
        batch->gathered[i].shape[0] = batch->rows;
        struct copies copies;
        copies.count = copies.bytes = 0;
        for (const struct tenshm_piece *piece = batch->pieces; piece < batch->pieces + batch->count;
             piece++)
            add_copy(&copies, joined + copies.bytes, piece->inputs[i],
                     piece->rows * inputs->row_bytes[i]);
        TSM_TRY(run_copies(&copies));
    }
    return 0;
}

int tenshm_batch_gather(struct tenshm_batch *batch, const struct tenshm_array **out, size_t *count)
{
    TSM_TRY(check_on_host(batch));
    if (batch->engine->any_shape)
        return tsm_fail(EINVAL, "an engine for any shape reads the batch piece by piece");
    *out = tenshm_batch_piece_inputs(batch, 0, count);
    return batch->count > 1 ? join_inputs(batch, inputs_of(batch, 0)) : 0;
}

static int declare_piece(struct tenshm_batch *batch, size_t index)
{
    struct tsm_piece_origin *origin = &batch->origins[index];
    struct tsm_connection *connection = origin->connection;
    /* Earlier batches of a split request may have written to its answer region already, so only the
     * first batch may replace or lay out that region. */
    if (!connection->is_declared)
        TSM_TRY(tsm_connection_declare(batch->connections, connection, &batch->outputs));
    else if (!tsm_signature_equal(&connection->outputs, &batch->outputs))
        return tsm_fail(EINVAL,
                        "the engine gave outputs of different shapes for parts of one request");
    for (size_t i = 0; i < batch->outputs.count; i++)
        batch->pieces[index].outputs[i] = connection->answer.for_engine +
                                          connection->output_offsets[i] +
                                          origin->first_row * batch->outputs.row_bytes[i];
    origin->is_declared = true;
    return 0;
}

/* Declare outputs of `rows` rows in all for `pieces` pieces, from the one at `first`. */
static int declare(struct tenshm_batch *batch, size_t first, size_t pieces, uint64_t rows,
                   const struct tenshm_array *outputs, size_t count)
{
    for (size_t i = first; i < first + pieces; i++)
        batch->origins[i].is_declared = false;
    int code = tsm_signature_of(&batch->outputs, outputs, count, rows);
    if (code < 0)
        return tsm_fail(-code, "the engine's answer is unusable: %s", tenshm_error());
    for (size_t i = first; i < first + pieces; i++)
        TSM_TRY(declare_piece(batch, i));
    return 0;
}

int tenshm_batch_declare(struct tenshm_batch *batch, const struct tenshm_array *outputs,
                         size_t count)
{
    return declare(batch, 0, batch->count, batch->rows, outputs, count);
}

static int answer(struct tenshm_batch *batch, size_t first, size_t pieces, uint64_t rows,
                  const struct tenshm_array *outputs, size_t count)
{
    TSM_TRY(check_on_host(batch));
    TSM_TRY(declare(batch, first, pieces, rows, outputs, count));
    for (size_t i = 0; i < count; i++) {
        struct copies copies;
        copies.count = copies.bytes = 0;
        for (const struct tenshm_piece *piece = batch->pieces + first; copies.count < pieces;
             piece++)
            add_copy(&copies, piece->outputs[i], (const char *)outputs[i].data + copies.bytes,
                     piece->rows * batch->outputs.row_bytes[i]);
        if (outputs[i].device == TENSHM_HOST) {
            TSM_TRY(run_copies(&copies));
            continue;
        }
        for (const struct tenshm_span *span = copies.spans; span < copies.spans + pieces; span++)
            TSM_TRY(tenshm_copy(span->to, TENSHM_HOST, span->from, outputs[i].device, span->size,
                                NULL));
    }
    return 0;
}

int tenshm_batch_answer(struct tenshm_batch *batch, const struct tenshm_array *outputs,
                        size_t count)
{
    return answer(batch, 0, batch->count, batch->rows, outputs, count);
}

int tenshm_batch_answer_piece(struct tenshm_batch *batch, size_t index,
                              const struct tenshm_array *outputs, size_t count)
{
    TSM_TRY(check_piece(batch, index));
    return answer(batch, index, 1, batch->pieces[index].rows, outputs, count);
}
