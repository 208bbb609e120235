#include "serve/batch.h"

#include <string.h>

#include "core/error.h"

static void add_piece(struct tenshm_batch *batch, struct tsm_connection *connection, uint64_t rows)
{
    struct tenshm_piece *piece = &batch->pieces[batch->count];
    batch->origins[batch->count++] =
        (struct tsm_piece_origin){connection, connection->rows_started};
    piece->rows = rows;
    for (size_t i = 0; i < connection->inputs.count; i++)
        piece->inputs[i] =
            connection->input_rows[i] + connection->rows_started * connection->inputs.row_bytes[i];
    connection->rows_started += rows;
    connection->batches_running++;
    batch->rows += rows;
}

static void add_matching_requests(struct tenshm_batch *batch, uint64_t max_rows)
{
    const struct tsm_signature *signature = &batch->origins[0].connection->inputs;
    for (struct tsm_connection **link = &batch->connections->first, *connection;
         (connection = *link) && batch->count < TENSHM_MAX_PIECES && batch->rows < max_rows;) {
        if (!connection->runs_alone && connection->rows <= max_rows - batch->rows &&
            tsm_signature_equal(&connection->inputs, signature)) {
            add_piece(batch, connection, connection->rows);
            tsm_connections_dequeue(batch->connections, link);
        } else {
            link = &connection->next;
        }
    }
}

void tsm_batch_form(struct tenshm_batch *batch, uint64_t max_rows, bool alone)
{
    struct tsm_connection *oldest =
        tsm_connections_dequeue(batch->connections, &batch->connections->first);
    batch->count = batch->rows = 0;
    add_piece(batch, oldest, tsm_min(oldest->rows - oldest->rows_started, max_rows));
    if (oldest->rows_started < oldest->rows)
        tsm_connections_enqueue(batch->connections, batch->connections->tail, oldest);
    if (oldest->rows <= max_rows && !oldest->runs_alone && !alone)
        add_matching_requests(batch, max_rows);
    for (size_t i = 0; i < oldest->inputs.count; i++)
        tsm_array_from_spec(&oldest->inputs.specs[i], batch->rows, &batch->inputs[i]);
}

void tsm_batch_put_back(struct tenshm_batch *batch)
{
    struct tsm_connections *connections = batch->connections;
    while (batch->count > 0) {
        struct tsm_connection *connection = batch->origins[--batch->count].connection;
        connection->runs_alone = true;
        connection->is_declared = false;
        connection->rows_started = connection->batches_running = 0;
        tsm_connections_enqueue(connections, &connections->first, connection);
    }
}

void tsm_batch_finish(struct tenshm_batch *batch, int code, uint64_t version)
{
    struct tsm_connections *connections = batch->connections;
    for (size_t i = 0; i < batch->count; i++) {
        struct tsm_connection *connection = batch->origins[i].connection;
        if (code < 0)
            tsm_connection_fail(connection, code);
        if (--connection->batches_running == 0 && connection->rows_started == connection->rows)
            tsm_connection_answer(connections, connection, version);
    }
    tsm_connections_wake(connections);
}

void tsm_batch_drop_oldest(struct tsm_connections *connections)
{
    struct tsm_connection *connection = tsm_connections_dequeue(connections, &connections->first);
    connection->rows_started = connection->rows;
    if (connection->batches_running == 0)
        tsm_connection_answer(connections, connection, 0);
    tsm_connections_wake(connections);
}

bool tsm_batch_prefer_started(struct tsm_connections *connections)
{
    struct tsm_connection **link = &connections->first;
    while (*link && (*link)->rows_started == 0)
        link = &(*link)->next;
    if (!*link)
        return false;
    tsm_connections_enqueue(connections, &connections->first,
                            tsm_connections_dequeue(connections, link));
    return true;
}

const struct tenshm_array *tenshm_batch_inputs(const struct tenshm_batch *batch, size_t *count)
{
    *count = batch->origins[0].connection->inputs.count;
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
    if (batch->connections->regions.device == TENSHM_HOST)
        return 0;
    return tsm_fail(EINVAL, "an engine on a GPU reads and writes through the batch's pieces");
}

static int resize_join_buffer(struct tenshm_batch *batch, uint64_t size)
{
    if (size <= batch->joined_size && size >= batch->joined_size / 1024)
        return 0;
    free(batch->joined);
    batch->joined = aligned_alloc(TSM_CACHE_LINE, size);
    batch->joined_size = batch->joined ? size : 0;
    return batch->joined ? 0 : tsm_fail_memory();
}

static int join_inputs(struct tenshm_batch *batch, const struct tsm_signature *inputs)
{
    uint64_t offsets[TENSHM_MAX_CALL_ARRAYS];
    TSM_TRY(resize_join_buffer(batch, tsm_signature_place(inputs, batch->rows, offsets)));
    for (size_t i = 0; i < inputs->count; i++) {
        char *to = batch->gathered[i].data = batch->joined + offsets[i];
        for (const struct tenshm_piece *piece = batch->pieces; piece < batch->pieces + batch->count;
             piece++)
            to = mempcpy(to, piece->inputs[i], piece->rows * inputs->row_bytes[i]);
    }
    return 0;
}

int tenshm_batch_gather(struct tenshm_batch *batch, const struct tenshm_array **out, size_t *count)
{
    TSM_TRY(check_on_host(batch));
    const struct tsm_signature *inputs = &batch->origins[0].connection->inputs;
    for (size_t i = 0; i < inputs->count; i++) {
        batch->gathered[i] = batch->inputs[i];
        batch->gathered[i].data = (void *)batch->pieces[0].inputs[i];
    }
    if (batch->count > 1)
        TSM_TRY(join_inputs(batch, inputs));
    *out = batch->gathered;
    *count = inputs->count;
    return 0;
}

static int declare_piece(struct tenshm_batch *batch, size_t index)
{
    const struct tsm_piece_origin *origin = &batch->origins[index];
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
    return 0;
}

int tenshm_batch_declare(struct tenshm_batch *batch, const struct tenshm_array *outputs,
                         size_t count)
{
    batch->declared = false;
    int code = tsm_signature_of(&batch->outputs, outputs, count, batch->rows);
    if (code < 0)
        return tsm_fail(-code, "the engine's answer is unusable: %s", tenshm_error());
    for (size_t i = 0; i < batch->count; i++)
        TSM_TRY(declare_piece(batch, i));
    batch->declared = true;
    return 0;
}

int tenshm_batch_answer(struct tenshm_batch *batch, const struct tenshm_array *outputs,
                        size_t count)
{
    TSM_TRY(check_on_host(batch));
    TSM_TRY(tenshm_batch_declare(batch, outputs, count));
    for (size_t i = 0; i < count; i++) {
        const char *from = outputs[i].data;
        for (const struct tenshm_piece *piece = batch->pieces; piece < batch->pieces + batch->count;
             piece++) {
            uint64_t size = piece->rows * batch->outputs.row_bytes[i];
            TSM_TRY(
                tenshm_copy(piece->outputs[i], TENSHM_HOST, from, outputs[i].device, size, NULL));
            from += size;
        }
    }
    return 0;
}
