/* A server that answers each request with its own arrays. */
#pragma once

#include "support.h"

extern const struct tenshm_engine echo_engine;

/* Run that engine in a child, and wait until it can be called. */
pid_t start_echo_server(const char *name);

/* Send `number`, and require that it comes back. Returns 0, or the call's error. */
int call_echo(struct tenshm_client *client, int number);
