/*
 * Waiting, as in lib/channel/common/wakeup.c, for jobs, for their end, and for join.
 *
 * A long sleep has no timeout here, so a lost wake-up, which in the code would last until the next
 * tick, is a hang. Nobody crashes, since it is those ticks that make up for deaths. A waker with no
 * fence may read the wakeup while its store is still in flight, and a short sleep outlasts that.
 *
 * With PASSES_ON a put wakes one taker, as in a queue. Without it, a put wakes them all.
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

inline wake_all(wakeup)
{
    d_step {
        for (seen : 0 .. TAKERS) {
            if :: asleep_on[seen] == wakeup -> asleep_on[seen] = AWAKE :: else fi
        }
        seen = 0
    }
}

inline wake_one(wakeup)
{
    atomic {
        if
        :: asleep_on[0] == wakeup -> asleep_on[0] = AWAKE
        :: asleep_on[1] == wakeup -> asleep_on[1] = AWAKE
        :: else
        fi
    }
}

/* tsm_wakeup_sleepers(), whose exchange releases the waker's store. */
inline wake(wakeup, everyone, drained)
{
    seen = word[wakeup];
    if
    :: seen % 2 ->
        drained;
        if
        :: d_step { word[wakeup] == seen -> word[wakeup]++; seen = 0 };
           if :: everyone -> wake_all(wakeup) :: else -> wake_one(wakeup) fi
        :: d_step { word[wakeup] != seen -> seen = 0 }
        fi
    :: else -> seen = 0
    fi
}

#ifdef FAULT_NO_SHORT_SLEEP
#define SLEEPS_BRIEFLY false
#else
#define SLEEPS_BRIEFLY (seen != slept_on)
#endif

/* sleep_until() */
inline await(wakeup, ready)
{
    do
    :: d_step { word[wakeup] = word[wakeup] | 1; seen = word[wakeup] };
       if :: ready -> break :: else fi;
       d_step { if :: word[wakeup] == seen -> asleep_on[me] = wakeup :: else fi };
       atomic {
           if
#ifdef FAULT_SLEEP_CUT_SHORT
           :: asleep_on[me] == AWAKE -> slept_on = seen
#else
           :: asleep_on[me] == AWAKE
#endif
           :: SLEEPS_BRIEFLY && in_flight == 0 -> asleep_on[me] = AWAKE; slept_on = seen
           fi
       }
    od;
    atomic { seen = 0; slept_on = 0 }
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
    wake(JOBS, EVERYONE, DRAIN)
}

/* It takes one job, and then has other things to do. */
proctype taker(byte me)
{
    byte seen, slept_on;
    bool has_job;
    do
    :: d_step { waiting > 0 -> waiting--; has_job = true }; break
    :: waiting == 0 && shut -> break
    :: else -> await(JOBS, waiting > 0 || shut)
    od;
#if defined(PASSES_ON) && !defined(FAULT_NO_PASSING_ON)
    if
    :: waiting > 0 || shut -> wake(JOBS, !has_job, true)
    :: else
    fi;
#endif
    if
    :: has_job ->
        STORE;
        /* wake_if_settled() */
        if
        :: word[SETTLED] % 2 ->
            DRAIN;
            if :: finished == PUTS -> wake(SETTLED, true, true) :: else fi
        :: else
        fi
    :: else
    fi
}

/* The shutdown comes either after the join, or as soon as the jobs are in. */
proctype owner(byte me)
{
    byte seen, slept_on;
    if
    :: await(SETTLED, finished == PUTS)
    :: waiting + finished == PUTS
    fi;
    shut = true;
    wake(JOBS, true, true)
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
