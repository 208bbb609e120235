#include "engines/dense/blas-fork.h"

#include <pthread.h>

/*
 * Products are the readers of this lock, and fork() is the writer. Writers have priority, because a
 * busy server would otherwise delay a fork for ever.
 */
static pthread_rwlock_t products = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

void tsm_blas_enter(void)
{
    pthread_rwlock_rdlock(&products);
}

void tsm_blas_leave(void)
{
    pthread_rwlock_unlock(&products);
}

static void wait_for_products(void)
{
    pthread_rwlock_wrlock(&products);
}

static void reset_in_child(void)
{
    products = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

/*
 * This runs after OpenBLAS's constructor. Handlers run in reverse order before a fork, so ours runs
 * before that of OpenBLAS.
 */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(wait_for_products, tsm_blas_leave, reset_in_child);
}
