/*
 * Waiting, as in lib/channel/common/wakeup.c, for jobs, for their end, and for join.
 *
 * A long sleep has no timeout here, so a lost wake-up, which in the code would last until the next
 * tick, is a hang. Nobody crashes, since it is those ticks that make up for deaths. A waker with no
 * fence may read the bell while its store is still in flight, and a nap outlasts any such store.
 *
 * With PASSES_ON the takers' bell wakes one sleeper, as a queue's does. Without, it wakes them all.
 */
#define TAKERS 2 /* The script `check` defines PUTS: 1 or 2. */
#define JOINER TAKERS
#define JOBS 0
#define SETTLED 1
#define AWAKE 2

#if defined(PASSES_ON) && !defined(FAULT_NO_FENCE)
#define FENCED true
#else
#define FENCED false
#endif

byte word[2];
byte asleep_on[TAKERS + 1] = AWAKE;
byte waiting, finished, in_flight;
bool shut, flying[TAKERS + PUTS];

proctype memory(byte writer)
{
end:
    do
    :: d_step {
           flying[writer] ->
           if :: writer < TAKERS -> finished++ :: else -> waiting++ fi;
           flying[writer] = false; in_flight--
       }
    od
}

#define STORE d_step { flying[me] = true; in_flight++ }
#define DRAIN !flying[me]

inline wake_all(bell)
{
    d_step {
        for (seen : 0 .. TAKERS) {
            if :: asleep_on[seen] == bell -> asleep_on[seen] = AWAKE :: else fi
        }
        seen = 0
    }
}

inline wake_one(bell)
{
    atomic {
        if
        :: asleep_on[0] == bell -> asleep_on[0] = AWAKE
        :: asleep_on[1] == bell -> asleep_on[1] = AWAKE
        :: else
        fi
    }
}

/* tsm_bell_wake(), whose exchange releases the waker's store. */
inline ring(bell, everyone, drained)
{
    seen = word[bell];
    if
    :: seen % 2 ->
        drained;
        if
        :: d_step { word[bell] == seen -> word[bell]++; seen = 0 };
           if :: everyone -> wake_all(bell) :: else -> wake_one(bell) fi
        :: d_step { word[bell] != seen -> seen = 0 }
        fi
    :: else -> seen = 0
    fi
}

#ifdef FAULT_NO_NAP
#define NAPS false
#else
#define NAPS (seen != napped_on)
#endif

/* sleep_until() */
inline await(bell, ready)
{
    do
    :: d_step { word[bell] = word[bell] | 1; seen = word[bell] };
       if :: ready -> break :: else fi;
       d_step { if :: word[bell] == seen -> asleep_on[me] = bell :: else fi };
       atomic {
           if
#ifdef FAULT_SHORT_NAP
           :: asleep_on[me] == AWAKE -> napped_on = seen
#else
           :: asleep_on[me] == AWAKE
#endif
           :: NAPS && in_flight == 0 -> asleep_on[me] = AWAKE; napped_on = seen
           fi
       }
    od;
    atomic { seen = 0; napped_on = 0 }
}

#ifdef PASSES_ON
#define EVERYONE false
#else
#define EVERYONE true
#endif

proctype producer(byte me)
{
    byte seen;
    STORE;
    !FENCED || DRAIN;
    ring(JOBS, EVERYONE, DRAIN)
}

/* It takes one job, and then has other things to do. */
proctype taker(byte me)
{
    byte seen, napped_on;
    bool has_job;
    do
    :: d_step { waiting > 0 -> waiting--; has_job = true }; break
    :: waiting == 0 && shut -> break
    :: else -> await(JOBS, waiting > 0 || shut)
    od;
#if defined(PASSES_ON) && !defined(FAULT_NO_PASSING_ON)
    if
    :: waiting > 0 || shut -> ring(JOBS, !has_job, true)
    :: else
    fi;
#endif
    if
    :: has_job ->
        STORE;
        /* announce() */
        if
        :: word[SETTLED] % 2 ->
            DRAIN;
            if :: finished == PUTS -> ring(SETTLED, true, true) :: else fi
        :: else
        fi
    :: else
    fi
}

/* The shutdown comes either after the join, or as soon as the jobs are in. */
proctype owner(byte me)
{
    byte seen, napped_on;
    if
    :: await(SETTLED, finished == PUTS)
    :: waiting + finished == PUTS
    fi;
    shut = true;
    ring(JOBS, true, true)
}

init
{
    byte i;
    atomic {
        for (i : 0 .. TAKERS + PUTS - 1) {
            run memory(i);
            if :: i < TAKERS -> run taker(i) :: else -> run producer(i) fi
        }
        run owner(JOINER)
    }
}
