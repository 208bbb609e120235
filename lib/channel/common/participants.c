#include "channel/common/participants.h"

/* Each newcomer looks at this many seats, so that most seats are never those of the dead. */
#define PROBES 4
/* Up to this many, it looks at them all before it adds one. */
#define FEW_SEATS 32

_Static_assert(TSM_MAX_SEATS < TSM_NO_SEAT && TSM_MAX_SEATS == TENSHM_MAX_PRODUCERS, "limits");
_Static_assert(TSM_MAX_SEATS == TENSHM_MAX_QUEUE_USERS, "limits");

void tsm_roster_attach(struct tsm_roster *roster, struct tsm_channel *channel,
                       struct tsm_shared_roster *shared, size_t stride)
{
    roster->channel = channel;
    roster->shared = shared;
    tsm_shelf_attach(&roster->shelf, &channel->space, &shared->shelf, stride);
}

static bool plays(struct tsm_seat *seat, unsigned any_of)
{
    /* Pair with tsm_roster_vacate() and rescue(): what a departed occupant published is visible. */
    uint32_t roles = LOAD(seat->roles, acquire);
    return (roles & any_of) && !(roles & TSM_LEFT) && !(LOAD(seat->ticket, acquire) & TSM_RESCUED);
}

int tsm_roster_vacate(struct tsm_roster *roster, unsigned index)
{
    struct tsm_seat *seat = tsm_shelf_at(&roster->shelf, index);
    if (!seat)
        return tsm_unmapped();
    TSM_TRY(roster->clean(roster->channel, seat, index));
    tsm_fault_point("seat-cleaned");
    STORE(seat->roles, 0, release);
    STORE(seat->ticket, 0, release); /* Pairs with try_seats(): the next occupant finds it clean. */
    roster->vacated(roster->channel);
    return 0;
}

/* The occupant of a seat that holds `ticket` is dead. False if the seat has moved on. */
static bool note_death(struct tsm_roster *roster, struct tsm_seat *seat, uint64_t ticket)
{
    uint32_t roles = LOAD(seat->roles, acquire); /* If a successor's, we see its ticket next. */
    if (LOAD(seat->ticket, relaxed) != ticket)
        return false;
    if (!(roles & TSM_LEFT))
        FETCH(or, roster->shared->killed, roles, release);
    return true;
}

static int rescue(struct tsm_roster *roster, struct tsm_seat *seat, unsigned index, uint64_t ticket)
{
    if (roster->rescue)
        TSM_TRY(roster->rescue(roster->channel, seat, index));
    CAS(seat->ticket, ticket, ticket | TSM_RESCUED, release);
    roster->vacated(roster->channel);
    return 0;
}

static int reap_seat(struct tsm_roster *roster, unsigned index, uint64_t *known_alive)
{
    struct tsm_seat *seat = tsm_shelf_at(&roster->shelf, index);
    if (!seat)
        return tsm_unmapped();
    uint64_t ticket = LOAD(seat->ticket, acquire); /* Pairs with a cleaner's exchange, below. */
    uint64_t holder = ticket & ~(TSM_CLEANING | TSM_RESCUED);
    if (!ticket)
        return 0;
    if (holder == *known_alive || tsm_channel_is_alive(roster->channel, holder)) {
        *known_alive = holder;
        return ticket == (holder | TSM_CLEANING) ? rescue(roster, seat, index, ticket) : 0;
    }
    /* The kernel's report of the death orders the dead process's writes before our reads. */
    TSM_TRY(tsm_channel_join(roster->channel));
    if (!note_death(roster, seat, ticket) ||
        !CAS(seat->ticket, ticket, roster->channel->ticket | TSM_CLEANING, acq_rel))
        return 0;
    tsm_fault_point("seat-reaping");
    int result = tsm_roster_vacate(roster, index);
    if (result < 0)
        STORE(seat->ticket, ticket, release); /* Leave it to someone who can. */
    return result;
}

int tsm_roster_reap(struct tsm_roster *roster)
{
    uint64_t known_alive = 0;
    for (unsigned i = tsm_shelf_count(&roster->shelf); i-- > 0;)
        TSM_TRY(reap_seat(roster, i, &known_alive));
    return 0;
}

static int reap_some(struct tsm_roster *roster)
{
    uint64_t known_alive = 0;
    unsigned count = tsm_shelf_count(&roster->shelf);
    unsigned first = FETCH(add, roster->shared->probed, PROBES, relaxed);
    for (unsigned i = 0; i < PROBES && i < count; i++)
        TSM_TRY(reap_seat(roster, (first + i) % count, &known_alive));
    return 0;
}

/* 1 if it took one of the first `count` seats. */
static int try_seats(struct tsm_roster *roster, unsigned count, bool only_fresh, unsigned *index,
                     struct tsm_seat **out)
{
    for (unsigned i = 0; i < count; i++) {
        struct tsm_seat *seat = tsm_shelf_at(&roster->shelf, i);
        if (!seat)
            return tsm_unmapped();
        if (!LOAD(seat->ticket, relaxed) &&
            (!only_fresh || roster->is_fresh(roster->channel, seat)) &&
            CAS(seat->ticket, 0, roster->channel->ticket, acquire)) {
            *index = i;
            *out = seat;
            return 1;
        }
    }
    return 0;
}

int tsm_roster_sit(struct tsm_roster *roster, unsigned *index, struct tsm_seat **out)
{
    TSM_TRY(tsm_channel_join(roster->channel));
    TSM_TRY(reap_some(roster));
    for (;;) {
        unsigned count = tsm_shelf_count(&roster->shelf);
        bool full = count >= TSM_MAX_SEATS;
        bool only_fresh = !full && roster->is_fresh;
        int seated = try_seats(roster, count, only_fresh, index, out);
        if (!seated && (full || count <= FEW_SEATS)) {
            TSM_TRY(tsm_roster_reap(roster));
            seated = try_seats(roster, count, only_fresh, index, out);
        }
        if (seated)
            return seated < 0 ? seated : 0;
        if (full)
            return tsm_fail(EUSERS, "'%s' has its limit of %d users at once; use fewer",
                            tsm_channel_name(roster->channel), TSM_MAX_SEATS);
        TSM_TRY(tsm_shelf_grow(&roster->shelf, count, roster->shelf.stride));
    }
}

static uint64_t count_players(struct tsm_roster *roster, unsigned role, bool probe)
{
    uint64_t count = 0;
    for (unsigned i = tsm_shelf_count(&roster->shelf); i-- > 0;) {
        struct tsm_seat *seat = tsm_shelf_at(&roster->shelf, i);
        if (seat && plays(seat, role))
            count += !probe || tsm_channel_is_alive(roster->channel, LOAD(seat->ticket, relaxed));
        if (count && !probe)
            break;
    }
    return count;
}

uint64_t tsm_roster_count_alive(struct tsm_roster *roster, unsigned role)
{
    return count_players(roster, role, true);
}

bool tsm_roster_is_bereft(struct tsm_roster *roster, unsigned roles)
{
    return (LOAD(roster->shared->killed, acquire) & roles) && !count_players(roster, roles, false);
}
