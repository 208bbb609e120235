/*
 * The Manager's locks and semaphores, as in lib/python/tenshm/_channels/locks.py.
 *
 * Reading the state and swapping it are one step each, as the dict makes them, and a process can be
 * killed before any step. The model lets a waiter go on whenever the state has changed or a holder
 * is dead: wakeup.pml checks the wake-ups, and a waiter looks again four times a second anyway.
 */
#define PROCESSES 3
#define ROUNDS (_pid == 0 -> 2 : 1)
#define KILLS 2
#define ME (1 << _pid)

byte free = PERMITS, holders, version; /* `holders` has a bit for each process. */
byte dead;                             /* What the kernel's locks tell. */

/* What only the checks can see. */
byte inside, kills, reported, died_holding;

#define BITS(x) (((x) & 1) + ((x) >> 1 & 1) + ((x) >> 2 & 1))
#define AWAIT(condition, action) \
    if :: d_step { condition -> action } :: atomic { kills < KILLS -> kills++; goto killed } fi
#define STEP(action) AWAIT(true, action)
#define READ STEP(my_free = free; my_holders = holders; my_version = version)
#define SWAP(condition, action) \
    STEP(swapped = condition; if :: swapped -> action; version++ :: else fi)
#define UNCHANGED (version == my_version)

active[PROCESSES] proctype user()
{
    byte round, my_free, my_holders, my_version, found;
    bool swapped;
    for (round : 1 .. ROUNDS) {
        /* _take_slowly() */
        do
        :: READ;
            if
            :: my_free ->
                SWAP(UNCHANGED, free = my_free - 1; holders = my_holders | ME; inside = inside | ME);
                if :: swapped -> break :: else fi
            :: else ->
#ifdef FAULT_NO_CHECK
                AWAIT(!UNCHANGED, found = 0);
#else
                AWAIT(!UNCHANGED || (my_holders & dead), found = my_holders & dead);
#endif
                if
                :: found -> /* _found_dead() */
#ifdef FAULT_NO_VERSION
                    SWAP(true, free = BITS(found); holders = my_holders & ~found);
#else
                    SWAP(UNCHANGED, free = BITS(found); holders = my_holders & ~found;
                         assert(!(reported & found)); reported = reported | found);
#endif
                :: else
                fi
            fi
        od;
        assert(BITS(inside) <= PERMITS);

        /* _give() */
        do
        :: READ;
            SWAP(UNCHANGED, free = my_free + 1; holders = my_holders & ~ME; inside = inside & ~ME);
            if :: swapped -> break :: else fi
        od
    }
    goto gone;
killed:
    atomic { dead = dead | ME; died_holding = died_holding | (inside & ME); inside = inside & ~ME }
gone:
    /* A hang never gets here, which spin reports as an invalid end state. */
    atomic {
        round = 0; my_free = 0; my_holders = 0; my_version = 0; found = 0; swapped = false;
        assert(free + BITS(holders) == PERMITS && !(reported & ~died_holding))
    }
}
