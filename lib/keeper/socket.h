/*
 * How the keeper is found and spoken to. It owns a claim file and a datagram socket. Both are in
 * /dev/shm, so whoever shares the objects can reach it, from any network namespace. Each request
 * brings its own socket for the reply: the keeper has no connections, and waits for nobody.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TSM_KEEPER_ROLE "keeper" /* See claim.h. */

/* Where the keeper finds its claim and its socket when it starts. */
enum { TSM_POST_CLAIM_FD = 3, TSM_POST_SOCKET_FD = 4 };

enum tsm_request { TSM_TIDY = 1, TSM_DEPOSIT, TSM_WITHDRAW, TSM_PIN, TSM_IS_PINNED };

/* The descriptors of a request. A reply has at most one: the memory. */
enum { TSM_REPLY_FD, TSM_SEGMENT_FD, TSM_MEMORY_FD, TSM_LETTER_FDS };

struct tsm_letter {
    struct {
        uint32_t request;
        int32_t code;    /* In a reply: 0 or a negative errno. */
        uint64_t id;     /* The segment's in a request, and the keeper's in a reply. */
        uint64_t detail; /* In a reply to TSM_PIN: the keeper's memlock limit. */
    } body;
    int fds[TSM_LETTER_FDS];
    size_t fd_count;
};

/* Take the claim and bind the socket. -EBUSY, with no message, if a keeper has them. */
int tsm_post_open(const char *ns, int *claim, int *socket);

/* Whether the claim's file is still there. If it was deleted, another keeper may have started. */
bool tsm_post_is_current(int claim);

/* Remove the post's files. Its descriptors are still to be closed. */
void tsm_post_remove(const char *ns, int claim);

/* A socket that leads to the keeper and to no other user, or a negative errno. */
int tsm_post_connect(const char *ns);

/* Never waits. 0, or a negative errno with no message. */
int tsm_post_send(int socket, const struct tsm_letter *letter);

/*
 * Never waits. 0, -EPIPE if the sender left with no word, or another negative errno with no
 * message. The descriptors that arrived are the caller's to close, even on failure.
 */
int tsm_post_receive(int socket, struct tsm_letter *letter);

void tsm_letter_close_fds(struct tsm_letter *letter);
