#include "echo-server.h"

#include "fixtures.h"

static int echo(void *unused, struct tenshm_batch *batch)
{
    (void)unused;
    const struct tenshm_array *inputs;
    size_t count;
    int code = tenshm_batch_gather(batch, &inputs, &count);
    return code < 0 ? code : tenshm_batch_answer(batch, inputs, count);
}

const struct tenshm_engine echo_engine = {.start = echo};

static void serve_echo(void *name)
{
    struct tenshm_server *server;
    REQUIRE(tenshm_server_create(name, &echo_engine, NULL, &server) == 0);
    REQUIRE(tenshm_server_run(server) == 0);
}

pid_t start_echo_server(const char *name)
{
    pid_t server = child_start(serve_echo, (void *)name);
    struct tenshm_client *client;
    REQUIRE(tenshm_client_open(name, 30, &client) == 0);
    tenshm_client_close(client);
    return server;
}

int call_echo(struct tenshm_client *client, int number)
{
    struct tenshm_array input = vector_of("x", TENSHM_I32, 1, &number);
    struct tenshm_answer answer;
    int code = tenshm_client_call(client, &input, 1, 30, &answer);
    REQUIRE(code < 0 || *(int *)answer.arrays->data == number);
    return code;
}
