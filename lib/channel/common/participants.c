#include "channel/common/participants.h"

/*
 * Each new participant checks this many entries, so that dead ones cannot come to fill the table.
 */
#define PROBES_PER_ADD 4
/* While the table is this short, a new participant checks every entry before it adds one. */
#define FEW_ENTRIES 32

_Static_assert(TSM_MAX_PARTICIPANTS < TSM_NO_PARTICIPANT &&
                   TSM_MAX_PARTICIPANTS == TENSHM_MAX_PRODUCERS,
               "limits");
_Static_assert(TSM_MAX_PARTICIPANTS == TENSHM_MAX_QUEUE_USERS, "limits");

void tsm_participants_attach(struct tsm_participants *participants, struct tsm_channel *channel,
                             struct tsm_shared_participants *shared, size_t stride)
{
    participants->channel = channel;
    participants->shared = shared;
    tsm_slab_array_attach(&participants->entries, &channel->file, &shared->entries, stride);
}

static bool has_role(struct tsm_participant *entry, unsigned any_of)
{
    /*
     * These pair with the releases in tsm_participants_remove() and help_cleaner(), so whatever a
     * departed participant published is visible.
     */
    uint32_t roles = LOAD(entry->roles, acquire);
    return (roles & any_of) && !(roles & TSM_LEFT) &&
           !(LOAD(entry->member_id, acquire) & TSM_HELPED);
}

int tsm_participants_remove(struct tsm_participants *participants, unsigned index)
{
    struct tsm_participant *entry = tsm_slab_array_at(&participants->entries, index);
    if (!entry)
        return tsm_map_error();
    TSM_TRY(participants->clean(participants->channel, entry, index));
    tsm_fault_point("participant-cleaned");
    STORE(entry->roles, 0, release);
    /* Pairs with take_vacant_entry(): the next participant finds the entry clean. */
    STORE(entry->member_id, 0, release);
    participants->on_removed(participants->channel);
    return 0;
}

/* Record the roles of the dead `member_id`. Returns false if the entry has since changed hands. */
static bool record_death(struct tsm_participants *participants, struct tsm_participant *entry,
                         uint64_t member_id)
{
    /* Acquire, so that if these are a successor's roles, the next load sees its member_id. */
    uint32_t roles = LOAD(entry->roles, acquire);
    if (LOAD(entry->member_id, relaxed) != member_id)
        return false;
    if (!(roles & TSM_LEFT))
        FETCH(or, participants->shared->killed_roles, roles, release);
    return true;
}

static int help_cleaner(struct tsm_participants *participants, struct tsm_participant *entry,
                        unsigned index, uint64_t member_id)
{
    if (participants->help)
        TSM_TRY(participants->help(participants->channel, entry, index));
    CAS(entry->member_id, member_id, member_id | TSM_HELPED, release);
    participants->on_removed(participants->channel);
    return 0;
}

static int reap_entry(struct tsm_participants *participants, unsigned index, uint64_t *known_alive)
{
    struct tsm_participant *entry = tsm_slab_array_at(&participants->entries, index);
    if (!entry)
        return tsm_map_error();
    uint64_t member_id =
        LOAD(entry->member_id, acquire); /* Pairs with a cleaner's exchange, below. */
    uint64_t owner = member_id & ~(TSM_CLEANING | TSM_HELPED);
    if (!member_id)
        return 0;
    if (owner == *known_alive || tsm_channel_is_alive(participants->channel, owner)) {
        *known_alive = owner;
        return member_id == (owner | TSM_CLEANING)
                   ? help_cleaner(participants, entry, index, member_id)
                   : 0;
    }
    /* The kernel's report of the death orders the dead process's writes before our reads. */
    TSM_TRY(tsm_channel_join(participants->channel));
    if (!record_death(participants, entry, member_id) ||
        !CAS(entry->member_id, member_id, participants->channel->member_id | TSM_CLEANING, acq_rel))
        return 0;
    tsm_fault_point("participant-reaping");
    int result = tsm_participants_remove(participants, index);
    if (result < 0)
        STORE(entry->member_id, member_id, release); /* Let another process try. */
    return result;
}

int tsm_participants_reap(struct tsm_participants *participants)
{
    uint64_t known_alive = 0;
    for (unsigned i = tsm_slab_array_count(&participants->entries); i-- > 0;)
        TSM_TRY(reap_entry(participants, i, &known_alive));
    return 0;
}

static int reap_some(struct tsm_participants *participants)
{
    uint64_t known_alive = 0;
    unsigned count = tsm_slab_array_count(&participants->entries);
    unsigned first = FETCH(add, participants->shared->probe_cursor, PROBES_PER_ADD, relaxed);
    for (unsigned i = 0; i < PROBES_PER_ADD && i < count; i++)
        TSM_TRY(reap_entry(participants, (first + i) % count, &known_alive));
    return 0;
}

/* Returns 1 if it took one of the first `count` entries, and 0 if none would do. */
static int take_vacant_entry(struct tsm_participants *participants, unsigned count,
                             bool only_reusable, unsigned *index, struct tsm_participant **out)
{
    for (unsigned i = 0; i < count; i++) {
        struct tsm_participant *entry = tsm_slab_array_at(&participants->entries, i);
        if (!entry)
            return tsm_map_error();
        if (!LOAD(entry->member_id, relaxed) &&
            (!only_reusable || participants->is_reusable(participants->channel, entry)) &&
            CAS(entry->member_id, 0, participants->channel->member_id, acquire)) {
            *index = i;
            *out = entry;
            return 1;
        }
    }
    return 0;
}

int tsm_participants_add(struct tsm_participants *participants, unsigned *index,
                         struct tsm_participant **out)
{
    TSM_TRY(tsm_channel_join(participants->channel));
    TSM_TRY(reap_some(participants));
    for (;;) {
        unsigned count = tsm_slab_array_count(&participants->entries);
        bool full = count >= TSM_MAX_PARTICIPANTS;
        bool only_reusable = !full && participants->is_reusable;
        int taken = take_vacant_entry(participants, count, only_reusable, index, out);
        if (!taken && (full || count <= FEW_ENTRIES)) {
            TSM_TRY(tsm_participants_reap(participants));
            taken = take_vacant_entry(participants, count, only_reusable, index, out);
        }
        if (taken)
            return taken < 0 ? taken : 0;
        if (full)
            return tsm_fail(EUSERS, "'%s' has its limit of %d users at once; use fewer",
                            tsm_channel_name(participants->channel), TSM_MAX_PARTICIPANTS);
        TSM_TRY(tsm_slab_array_grow(&participants->entries, count, participants->entries.stride));
    }
}

static uint64_t count_with_role(struct tsm_participants *participants, unsigned role, bool probe)
{
    uint64_t count = 0;
    for (unsigned i = tsm_slab_array_count(&participants->entries); i-- > 0;) {
        struct tsm_participant *entry = tsm_slab_array_at(&participants->entries, i);
        if (entry && has_role(entry, role))
            count += !probe ||
                     tsm_channel_is_alive(participants->channel, LOAD(entry->member_id, relaxed));
        if (count && !probe)
            break;
    }
    return count;
}

uint64_t tsm_participants_count_alive(struct tsm_participants *participants, unsigned role)
{
    return count_with_role(participants, role, true);
}

bool tsm_participants_lost_last(struct tsm_participants *participants, unsigned roles)
{
    return (LOAD(participants->shared->killed_roles, acquire) & roles) &&
           !count_with_role(participants, roles, false);
}
