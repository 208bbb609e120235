#include "gated-server.h"

#include <signal.h>
#include <sys/mman.h>

#include "fixtures.h"

static struct tenshm_server *running;
static struct gate ready;

static int compute(void *context, struct tenshm_batch *batch)
{
    struct gated *gated = context;
    const struct tenshm_array *inputs;
    size_t count;
    REQUIRE(tenshm_batch_gather(batch, &inputs, &count) == 0);
    for (; gated->is_held; usleep(200))
        gated->is_computing = true;
    gated->is_computing = false;
    struct tenshm_array output = *inputs;
    TSM_AUTO_FREE int *numbers = output.data = fetch(inputs);
    for (uint64_t row = 0; row < inputs->shape[0]; row++) {
        if (numbers[row] < 0) {
            TSM_AUTO_FREE char *details = calloc(1, (size_t)-numbers[row]);
            details[-numbers[row] - 1] = '!';
            tenshm_batch_explain(batch, details, (size_t)-numbers[row]);
            tenshm_error_set("negative");
            return -EDOM;
        }
        gated->log[gated->computed % GATED_LOG_SIZE] = numbers[row];
        gated->computed++;
        numbers[row] += gated->offset;
    }
    return tenshm_batch_answer(batch, &output, 1);
}

static void stop(int number)
{
    (void)number;
    tenshm_server_stop(running); // NOLINT(bugprone-signal-handler,cert-sig30-c)
}

static void serve(void *argument)
{
    struct gated *gated = argument;
    struct tenshm_engine engine = {.start = compute, .context = gated, .max_rows = gated->max_rows};
    REQUIRE(tenshm_server_create("gated", &engine, &gated->options, &running) == 0);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = stop}, NULL);
    gate_open(&ready);
    REQUIRE(tenshm_server_run(running) == 0 && tenshm_server_close(running) == 0);
}

struct gated *gated_new(struct tenshm_server_options options, int offset)
{
    struct gated *gated =
        mmap(NULL, sizeof(*gated), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(gated != MAP_FAILED);
    gated->options = options;
    gated->offset = offset;
    return gated;
}

struct gated *gated_start(struct gated *gated)
{
    ready = gate_new();
    gated->pid = child_start_ready(&ready, serve, gated);
    close(ready.fds[0]);
    close(ready.fds[1]);
    return gated;
}

struct tenshm_client *gated_connect(void)
{
    struct tenshm_client *client;
    REQUIRE(tenshm_client_open("gated", WAIT_SECONDS, &client) == 0);
    return client;
}

struct tenshm_server_stats gated_stats(void)
{
    struct tenshm_server_stats stats;
    REQUIRE(tenshm_server_stats("gated", &stats) == 0);
    return stats;
}

struct tenshm_call *submit_number(struct tenshm_client *client, int number)
{
    struct tenshm_array input = vector_of("x", TENSHM_I32, 1, &number);
    struct tenshm_call *call;
    REQUIRE(tenshm_client_submit(client, &input, 1, &call) == 0);
    return call;
}

int finish_call(struct tenshm_call *call)
{
    struct tenshm_answer answer;
    int code = tenshm_call_result(call, WAIT_SECONDS, &answer);
    int result = code < 0 ? code : *(int *)answer.arrays->data;
    tenshm_call_close(call);
    return result;
}

struct tenshm_call *hold_with(struct gated *gated, struct tenshm_client *client, int number)
{
    gated->is_held = true;
    struct tenshm_call *call = submit_number(client, number);
    ASSERT_EVENTUALLY(gated->is_computing);
    return call;
}
