/* A stack of spare objects that threads share. */
#pragma once

#include <pthread.h>

/* Starts an object that is costly to make and serves one thread at a time. */
struct tsm_spare {
    struct tsm_spare *next;
};

/* All zeros is an empty one. */
struct tsm_spares {
    pthread_mutex_t lock;
    struct tsm_spare *top;
};

/* The one that was put back last, or NULL. */
static inline void *tsm_spares_take(struct tsm_spares *spares)
{
    pthread_mutex_lock(&spares->lock);
    struct tsm_spare *spare = spares->top;
    if (spare)
        spares->top = spare->next;
    pthread_mutex_unlock(&spares->lock);
    return spare;
}

static inline void tsm_spares_put(struct tsm_spares *spares, struct tsm_spare *spare)
{
    pthread_mutex_lock(&spares->lock);
    spare->next = spares->top;
    spares->top = spare;
    pthread_mutex_unlock(&spares->lock);
}
