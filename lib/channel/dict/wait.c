/* What locks and events need of a dict: waiting for a key to change, and knowing who is alive. */
#include "channel/dict/dict.h"

struct version_wait {
    struct tenshm_dict *dict;
    struct tenshm_bytes key;
    uint64_t version;
};

static int poll_version(void *context)
{
    const struct version_wait *wait = context;
    struct dict_lookup lookup = {0};
    for (;;) {
        int result = dict_find(wait->dict, wait->key, &lookup);
        TSM_TRY(result);
        if (result == DICT_MISSING)
            return wait->version != TENSHM_ABSENT;
        if (result == DICT_AGAIN)
            continue;
        uint64_t version = LOAD(lookup.snapshot.block->version, relaxed);
        if (lookup_is_intact(&lookup))
            return version != wait->version;
    }
}

int tenshm_dict_wait(struct tenshm_dict *dict, const void *key, size_t key_size, uint64_t version,
                     double timeout)
{
    struct version_wait wait = {dict, {key, key_size}, version};
    /* Whoever is to change the key often waits for this very core, so yield before spinning. */
    int result = poll_version(&wait);
    if (!result && timeout != 0 && tsm_yield(&(int64_t){tsm_now()}, TSM_QUICK_YIELD))
        result = poll_version(&wait);
    if (result)
        return result < 0 ? result : 0;
    return tsm_wakeup_wait(&(struct tsm_waiter){.wakeup = &dict->shared->changed,
                                                .poll = poll_version,
                                                .context = &wait,
                                                .timeout_message = "the key has not changed",
                                                .wakes_one = true},
                           &(struct tsm_time_limit){timeout});
}

void tenshm_dict_wake(struct tenshm_dict *dict, bool all)
{
    FENCE(seq_cst); /* Either we see a sleeper's flag, or it sees the write that we have made. */
    if (all)
        tsm_wakeup_all(&dict->shared->changed);
    else
        tsm_wakeup_one(&dict->shared->changed);
}

int tenshm_dict_member(struct tenshm_dict *dict, uint64_t *out)
{
    if (!tsm_channel_has_joined(&dict->channel))
        TSM_TRY(tsm_channel_join(&dict->channel));
    *out = dict->channel.member_id;
    return 0;
}

bool tenshm_dict_member_is_alive(struct tenshm_dict *dict, uint64_t member)
{
    return tsm_channel_is_alive(&dict->channel, member);
}
