/*
 * One client slot, as in lib/serve/wire.h. A caller sends two calls in turn, and may cancel the
 * first and write the second over it. Another thread sleeps on the same bit, as those do that wait
 * on a client's home slot.
 *
 * No call may be computed from another's request, or after it was cancelled. A sleep has no timeout
 * here, so a lost wake-up, which in the code would last until the next tick, is a hang.
 */
#define IDLE 0
#define WAITING 1
#define BEGUN 2

byte serial, phase, request, answer_serial, answer, wakes;
bool pending, sleepers, asleep[2], cancelled[3];

inline await_answer(me, wanted)
{
    do
    :: answer_serial == wanted -> break
    :: else ->
       seen = wakes;
       sleepers = true;
       if
       :: answer_serial == wanted -> break
       :: else
       fi;
#ifdef FAULT_SLEEP_ON_BITS
       d_step { asleep[me] = sleepers };
#else
       d_step { asleep[me] = (wakes == seen) };
#endif
       !asleep[me]
    od
}

inline send(number)
{
    request = number;
    d_step { serial = number; phase = WAITING };
    pending = true
}

active proctype caller()
{
    byte seen;
    send(1);
    if
    :: d_step { phase == WAITING -> phase = IDLE; cancelled[1] = true }
    :: skip -> await_answer(0, 1); assert(answer == 1)
    fi;
    send(2);
    await_answer(0, 2);
    assert(answer == 2)
}

active proctype other_thread()
{
    byte seen;
    await_answer(1, 2)
}

active proctype server()
{
    byte read_serial, read_request;
    bool begun;
end:
    do
    :: d_step { pending -> pending = false };
       d_step { read_serial = serial; begun = (phase == WAITING) };
       read_request = request;
#ifndef FAULT_NO_COMPARE
       d_step { begun = begun && serial == read_serial && phase == WAITING;
#else
       d_step {
#endif
                if :: begun -> phase = BEGUN :: else fi };
       if
       :: begun ->
          assert(!cancelled[read_serial] && read_request == read_serial);
          answer = read_request;
          answer_serial = read_serial;
          if
          :: sleepers -> sleepers = false; wakes++; d_step { asleep[0] = false; asleep[1] = false }
          :: else
          fi
       :: else
       fi
    od
}
