/*
 * tenshm-spawner PROGRAM... is the supervisor of spawned workers. It is a program of its own, so
 * that it stays small however large the pool's owner is.
 */
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/error.h"
#include "pool/protocol.h"

enum { EXEC_FAILED_STATUS = 127 };

int main(int argc, char **argv)
{
    int socket;
    unsigned rank;
    if (argc < 2 || tsm_pool_inherit_socket(&socket) < 0 ||
        tsm_pool_supervise(socket, NULL, &rank) < 0) {
        fprintf(stderr, "tenshm-spawner: %s\n", argc < 2 ? "only pools run this" : tenshm_error());
        return 1;
    }
    execvp(argv[1], argv + 1);
    struct tsm_pool_report report = {.kind = TSM_POOL_EXEC_FAILED, .error = errno};
    send(socket, &report, sizeof(report), MSG_NOSIGNAL);
    return EXEC_FAILED_STATUS;
}
