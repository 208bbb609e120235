/* Taking back what a thread has of this process's rings, when it ends. */
#include "channel/ring/ring.h"

/* Under the fork lock. The key is never deleted, which is safe as the library is never unloaded. */
static struct tenshm_ring *hooked_rings;
static pthread_key_t exit_key;
static bool has_exit_key;

static void retire_this_thread(void *unused)
{
    (void)unused;
    tsm_fork_lock();
    for (struct tenshm_ring *ring = hooked_rings; ring; ring = ring->next_hooked) {
        tsm_ring_retire_producer(ring);
        tsm_ring_retire_reader(ring);
    }
    tsm_fork_unlock();
}

static int hook_locked(struct tenshm_ring *ring)
{
    if (!has_exit_key && pthread_key_create(&exit_key, retire_this_thread) != 0)
        return tsm_fail(ENOMEM, "this process has run out of thread-specific keys");
    has_exit_key = true;
    if (pthread_setspecific(exit_key, &exit_key) != 0)
        return tsm_fail_memory();
    if (!ring->is_hooked) {
        ring->next_hooked = hooked_rings;
        hooked_rings = ring;
        ring->is_hooked = true;
    }
    return 0;
}

int tsm_ring_hook_thread_exit(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    int result = hook_locked(ring);
    tsm_fork_unlock();
    return result;
}

void tsm_ring_unhook_thread_exit(struct tenshm_ring *ring)
{
    tsm_fork_lock();
    struct tenshm_ring **link = &hooked_rings;
    while (*link && *link != ring)
        link = &(*link)->next_hooked;
    if (*link)
        *link = ring->next_hooked;
    tsm_fork_unlock();
}
