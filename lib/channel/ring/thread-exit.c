/* Taking back what a thread has of this process's rings, when it ends. */
#include "channel/ring/ring.h"

/* Under the fork lock. The key is never deleted, which is safe as the library is never unloaded. */
static struct tenshm_ring *followed;
static pthread_key_t exit_key;
static bool has_exit_key;

static void retire_this_thread(void *unused)
{
    (void)unused;
    tsm_fork_lock();
    for (struct tenshm_ring *ring = followed; ring; ring = ring->next_followed) {
        tsm_ring_retire_producer(ring);
        tsm_ring_retire_reader(ring);
    }
    tsm_fork_unlock();
}

static int follow_locked(struct tenshm_ring *ring)
{
    if (!has_exit_key && pthread_key_create(&exit_key, retire_this_thread) != 0)
        return tsm_fail(ENOMEM, "this process has run out of thread-specific keys");
    has_exit_key = true;
    if (pthread_setspecific(exit_key, &exit_key) != 0)
        return tsm_fail_memory();
    if (!ring->is_followed) {
        ring->next_followed = followed;
        followed = ring;
        ring->is_followed = true;
    }
    return 0;
}

int tsm_ring_follow_thread(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    int result = follow_locked(ring);
    tsm_fork_unlock();
    return result;
}

void tsm_ring_forget_threads(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    struct tenshm_ring **link = &followed;
    while (*link && *link != ring)
        link = &(*link)->next_followed;
    if (*link)
        *link = ring->next_followed;
    tsm_fork_unlock();
}
