/*
 * A queue that redelivers, as in lib/channel/queue/.
 *
 * Each step is one access to shared memory, and a process can crash before any of them. Nobody ever
 * waits: a producer with no free block and a taker with no job give up. Spin tries every pause, so
 * a stop needs no model. Cleaners clean up after dead participants while the others go on, and can
 * crash too. At the end, one process that does not crash cleans up and drains the queue. Memory is
 * sequentially consistent here: the comments in the code argue the orderings.
 */
/* The script `check` sets the sizes. BLOCKS counts the sentinel, block 0; a link of 0 is none. */
#define PARTICIPANTS (PRODUCERS + TAKERS)
#define JOBS (PRODUCERS * PUTS)
#define ATTEMPTS 2

mtype = {FREE, PRIVATE, FILLED, TAKEN, RETRY, FAILED, SENTINEL};

/* A block's state is one word: the first four. So is its link: the last two. */
mtype phase[BLOCKS] = FREE;
byte owner[BLOCKS], generation[BLOCKS], attempts[BLOCKS];
byte number[BLOCKS], content[BLOCKS];
byte link_id[BLOCKS], link_next[BLOCKS];
byte head_id, head_block, tail_id, tail_block;
byte retries_made, retries_cleared;
bool dead[PARTICIPANTS]; /* It has crashed, and no living cleaner has its entry. */

/* What only the checks can see. */
byte linked, taken, crashes, running;
byte job_content[JOBS + 1];
bool finished[JOBS + 1];

#define STEP(action) \
    if :: d_step { action } :: d_step { mortal && crashes < CRASHES -> crashes++ }; goto crashed fi
#define LOCALS(can_crash) \
    bool mortal = can_crash; byte id, block, next, mine, seen, count; mtype was; bool won
#define FORGET id = 0; block = 0; next = 0; mine = 0; seen = 0; count = 0; was = FREE; won = false
#define UNCHANGED(b) (phase[b] == was && generation[b] == seen)

/* queue_read_end() */
inline read_end(end_id, end_block)
{
    do
    :: STEP(id = end_id; block = end_block);
       STEP(won = number[block] == id);
       STEP(won = won && link_id[block] == id; next = link_next[block]);
       if
       :: won -> break
       :: else -> STEP(assert(end_id != id || end_block != block))
       fi
    od
}

#define ADVANCE(end_id, end_block) \
    if :: end_id == id && end_block == block -> end_id = id + 1; end_block = next :: else fi

inline find_last()
{
    do
    :: read_end(tail_id, tail_block);
       if
       :: next == 0 -> break
       :: else -> STEP(ADVANCE(tail_id, tail_block))
       fi
    od
}

inline find_first()
{
    do
    :: read_end(head_id, head_block);
       if
       :: next == 0 -> break
       :: else
       fi;
       STEP(was = phase[next]; seen = generation[next]);
       if
       :: was != FILLED -> STEP(ADVANCE(head_id, head_block))
       :: else ->
#ifdef FAULT_NO_SECOND_LOOK
           break
#else
           STEP(won = head_id == id);
           if :: won -> break :: else fi
#endif
       fi
    od
}

#ifdef FAULT_EARLY_REUSE
#define REUSABLE(b) true
#else
#define REUSABLE(b) (number[b] == 0 || number[b] + 2 <= head_id)
#endif

/* Reading a free block's number and allocating it are one step: its generation guards both. */
inline put(who, value)
{
    STEP(mine = 1;
         do
         :: mine < BLOCKS && !(phase[mine] == FREE && REUSABLE(mine)) -> mine++
         :: else -> break
         od;
         if
         :: mine < BLOCKS ->
             phase[mine] = PRIVATE; owner[mine] = who; generation[mine]++; attempts[mine] = 0
         :: else
         fi);
    if
    :: mine < BLOCKS ->
        STEP(content[mine] = value);
        do
        :: find_last();
           STEP(number[mine] = id + 1);
           STEP(link_id[mine] = id + 1; link_next[mine] = 0);
           STEP(phase[mine] = FILLED);
           STEP(won = link_id[block] == id && link_next[block] == 0;
                if
                :: won ->
                    link_next[block] = mine; linked++; assert(linked == id + 1);
                    job_content[linked] = value
                :: else
                fi);
           if :: won -> break :: else fi
        od;
        STEP(next = mine; ADVANCE(tail_id, tail_block))
    :: else
    fi;
    atomic { id = 0; block = 0; next = 0; mine = 0; won = false }
}

/* Leaves the job's block in `mine`, or 0. */
inline take(who)
{
    STEP(mine = 0; seen = retries_made; won = seen != retries_cleared);
    if
    :: won ->
        next = 1;
        do
        :: next < BLOCKS && mine == 0 ->
            STEP(if
                 :: phase[next] == RETRY -> phase[next] = TAKEN; owner[next] = who; mine = next
                 :: else
                 fi;
                 next++)
        :: else -> break
        od;
        if :: mine == 0 -> STEP(retries_cleared = seen) :: else fi
    :: else
    fi;
    do
    :: mine != 0 -> break
    :: else ->
        find_first();
        if :: next == 0 -> break :: else fi;
        STEP(if
             :: UNCHANGED(next) ->
                 phase[next] = TAKEN; owner[next] = who; mine = next;
                 taken++; assert(number[mine] == taken && taken <= linked) /* In order. */
             :: else
             fi);
        if :: mine != 0 -> STEP(ADVANCE(head_id, head_block)) :: else fi
    od;
    atomic { id = 0; block = 0; next = 0; seen = 0; was = FREE; won = false }
}

inline finish(who)
{
    STEP(assert(phase[mine] == TAKEN && owner[mine] == who && !finished[number[mine]]);
         assert(content[mine] == job_content[number[mine]]);
         finished[number[mine]] = true; phase[mine] = FREE; owner[mine] = 0; mine = 0)
}

/* clean_participant() */
inline clean(who)
{
    find_first();
    for (mine : 1 .. BLOCKS - 1) {
        STEP(was = (owner[mine] == who -> phase[mine] : FREE); seen = generation[mine]);
        if
        :: was == PRIVATE -> STEP(phase[mine] = FREE)
        :: was == TAKEN ->
            STEP(attempts[mine]++; phase[mine] = (attempts[mine] == ATTEMPTS -> FAILED : RETRY))
        :: was == FILLED ->
            find_last();
#ifdef FAULT_NO_TAIL_CHECK
            STEP(won = link_next[mine] == 0);
#else
            STEP(won = block != mine && link_next[mine] == 0);
#endif
            STEP(won = won && UNCHANGED(mine));
            if
            :: won -> STEP(number[mine] = 0); STEP(assert(UNCHANGED(mine)); phase[mine] = FREE)
            :: else
            fi
        :: else
        fi;
        atomic { id = 0; block = 0; next = 0; seen = 0; was = FREE; won = false }
    }
    STEP(retries_made++)
}

#define LEAVE(who) \
    atomic { FORGET; running-- }; goto gone; \
    crashed: atomic { FORGET; dead[who] = true; running-- }; \
    gone: skip

proctype producer(byte who)
{
    LOCALS(true);
    for (count : 1 .. PUTS) {
        put(who, who * PUTS + count)
    }
    LEAVE(who)
}

proctype taker(byte who)
{
    LOCALS(true);
    for (count : 1 .. TAKES) {
        take(who);
        if :: mine != 0 -> finish(who) :: else fi
    }
    LEAVE(who)
}

proctype cleaner(byte who)
{
    LOCALS(true);
    if
    :: d_step { dead[who] -> dead[who] = false; running++ }
    :: running == 0 -> goto gone
    fi;
    clean(who);
    LEAVE(who)
}

init
{
    LOCALS(false);
    atomic {
        phase[0] = SENTINEL;
        running = PARTICIPANTS;
        for (count : 0 .. PARTICIPANTS - 1) {
            if
            :: count < PRODUCERS -> run producer(count)
            :: else -> run taker(count)
            fi;
            run cleaner(count)
        }
    }
    atomic {
        _nr_pr == 1;
        for (count : 0 .. PARTICIPANTS - 1) {
            if :: dead[count] -> clean(count) :: else fi
        }
        do
        :: take(PARTICIPANTS);
           if :: mine != 0 -> finish(PARTICIPANTS) :: else -> break fi
        od;
        /* Every job that was linked is done or failed, and no other block is busy. */
        for (block : 1 .. BLOCKS - 1) {
            if
            :: phase[block] == FAILED ->
                assert(!finished[number[block]]); finished[number[block]] = true
            :: else -> assert(phase[block] == FREE && number[block] <= linked + 1)
            fi
        }
        for (id : 1 .. linked) {
            assert(finished[id])
        }
    }
crashed:
    skip
}
