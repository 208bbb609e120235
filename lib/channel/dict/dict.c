/* A dict as a whole: opening it, and counting its keys. */
#include "channel/dict/dict.h"

#include <sys/random.h>

TSM_DEFINE_CLEANUP(struct tenshm_dict, tenshm_dict_close)

static bool is_not_retained(struct tsm_heap *heap, tsm_ref ref, struct tsm_block *block)
{
    (void)block;
    struct tenshm_dict *dict = (struct tenshm_dict *)tsm_channel_of(heap);
    return LOAD(dict->shared->retained[ref % DICT_RETAINED], relaxed) != ref;
}

static void attach(struct tenshm_dict *dict)
{
    dict->shared = (struct shared_dict *)dict->channel.shared;
    dict->seed = dict->shared->seed;
    dict->channel.heap.reusable = is_not_retained;
}

int tenshm_dict_create(const char *name, unsigned flags, struct tenshm_dict **out)
{
    TSM_CLEANUP(tenshm_dict_close_pointer) struct tenshm_dict *dict = tsm_handle_new(sizeof(*dict));
    if (!dict)
        return tsm_fail_memory();
    TSM_TRY(
        tsm_channel_create(&dict->channel, name, flags, TENSHM_DICT, sizeof(struct shared_dict)));
    struct shared_dict *shared = (struct shared_dict *)dict->channel.shared;
    if (getentropy(&shared->seed, sizeof(shared->seed)) < 0)
        return tsm_fail_errno("cannot get a seed for the hash of '%s'", tenshm_dict_name(dict));
    attach(dict);
    /* Twice, so that both of the smallest tables have pages, and a full dict can be cleared. */
    TSM_TRY(tsm_dict_rebuild(dict, NULL, 0));
    TSM_TRY(tsm_dict_rebuild(dict, NULL, 0));
    TSM_TRY(tsm_segment_publish(&dict->channel.file.segment, flags));
    *out = TSM_TAKE(dict);
    return 0;
}

int tenshm_dict_open(const char *name, double timeout, struct tenshm_dict **out)
{
    TSM_CLEANUP(tenshm_dict_close_pointer) struct tenshm_dict *dict = tsm_handle_new(sizeof(*dict));
    if (!dict)
        return tsm_fail_memory();
    TSM_TRY(
        tsm_channel_open(&dict->channel, name, timeout, TENSHM_DICT, sizeof(struct shared_dict)));
    attach(dict);
    *out = TSM_TAKE(dict);
    return 0;
}

void tenshm_dict_close(struct tenshm_dict *dict)
{
    if (dict)
        tsm_channel_close(&dict->channel);
    free(dict);
}

const char *tenshm_dict_name(const struct tenshm_dict *dict)
{
    return tsm_channel_name(&dict->channel);
}

uint64_t tenshm_dict_id(const struct tenshm_dict *dict)
{
    return dict->channel.file.segment.id;
}

int tenshm_dict_length(struct tenshm_dict *dict, uint64_t *out)
{
    struct dict_table table;
    uint64_t word, length;
    do {
        TSM_TRY(dict_current_table(dict, &table));
        word = LOAD(table.shared->length, acquire); /* Pairs with prepare_length(). */
        length = table.is_staged ? LOAD(table.shared->staged_length, relaxed)
                                 : table_length(&table, word);
    } while (LOAD(table.shared->length, relaxed) != word || !dict_is_current(dict, &table));
    *out = length;
    return 0;
}

int tenshm_dict_stats(struct tenshm_dict *dict, struct tenshm_dict_stats *out)
{
    struct tenshm_dict_stats stats = {.writes = LOAD(dict->shared->writes, relaxed)};
    TSM_TRY(tenshm_dict_length(dict, &stats.length));
    *out = stats;
    return 0;
}
