#include "engines/dense/blas-fork.h"

#include <pthread.h>

/* Writers go first, or a busy server would never let a fork through. */
static pthread_rwlock_t products = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

void tsm_blas_enter(void)
{
    pthread_rwlock_rdlock(&products);
}

void tsm_blas_leave(void)
{
    pthread_rwlock_unlock(&products);
}

static void hold_products(void)
{
    pthread_rwlock_wrlock(&products);
}

static void start_afresh(void)
{
    products = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

/* This runs after OpenBLAS's own constructor, so at a fork our handler runs before its. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(hold_products, tsm_blas_leave, start_afresh);
}
