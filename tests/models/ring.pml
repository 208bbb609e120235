/*
 * One lane of a ring, as in lib/channel/ring/. Lanes share nothing but the heap and a wakeup.
 *
 * Each step is one access to shared memory, and a process can crash before any of them. Spin
 * also tries every pause, so a stop needs no model of its own. A successor starts only once its
 * predecessor is dead, which is what the kernel's locks prove. Memory is sequentially consistent
 * here: the comments in the code argue the orderings.
 *
 * Odd messages are large: they travel in a heap block, which the record names.
 */
#define SLOTS 2
#define BLOCKS 2
#define MESSAGES 4
#define LIVES 3 /* Of producers, and of consumers. The last of each does not crash. */

mtype = {FREE, PRIVATE, FILLED, FREEING};

byte head, tail;
byte first_half[SLOTS], second_half[SLOTS]; /* A record, written in two steps. */
byte record_block[SLOTS], record_generation[SLOTS];
mtype phase[BLOCKS] = FREE;
byte generation[BLOCKS], number[BLOCKS], content[BLOCKS];

/* What only the checks can see. */
byte committed[MESSAGES]; /* The value of each message. It differs between producers. */
byte released;
byte producers_gone, consumers_gone;

#define STEP(action) if :: d_step { action } :: life + 1 < LIVES -> goto gone fi
#define AWAIT(condition, action) \
    if :: d_step { condition -> action } :: life + 1 < LIVES -> goto gone fi

proctype producer(byte life)
{
    byte mine, block, value;
    producers_gone == life;

    /* clean_lane() */
    STEP(mine = tail);
    for (block : 0 .. BLOCKS - 1) {
#ifndef FAULT_NO_CLEANING
        STEP(if
             :: phase[block] == PRIVATE || (phase[block] == FILLED && number[block] == mine) ->
                 phase[block] = FREE
             :: else
             fi);
#else
        skip;
#endif
    }

    do
    :: mine == MESSAGES -> break
    :: else ->
        AWAIT(mine - head < SLOTS, value = 1 + life * MESSAGES + mine);
        if
        :: mine % 2 ->
            AWAIT(phase[0] == FREE || phase[1] == FREE,
                  block = (phase[0] == FREE -> 0 : 1); phase[block] = PRIVATE; generation[block]++);
            STEP(content[block] = value);
            STEP(number[block] = mine);
            STEP(phase[block] = FILLED);
            STEP(record_block[mine % SLOTS] = block);
            STEP(record_generation[mine % SLOTS] = generation[block])
        :: else
        fi;
        STEP(first_half[mine % SLOTS] = value);
#ifdef FAULT_EARLY_COMMIT
        STEP(committed[mine] = value; tail = mine + 1);
        STEP(second_half[mine % SLOTS] = value; mine++)
#else
        STEP(second_half[mine % SLOTS] = value);
        STEP(committed[mine] = value; mine++; tail = mine)
#endif
    od;
gone:
    atomic { mine = 0; block = 0; value = 0; producers_gone++ }
}

proctype consumer(byte life)
{
    byte mine, block;
    bool unreleased;
    consumers_gone == life;

    /* become_consumer() */
    for (block : 0 .. BLOCKS - 1) {
        STEP(if :: phase[block] == FREEING -> phase[block] = FREE :: else fi);
    }
    STEP(mine = head);

    do
    :: mine == MESSAGES -> break
    :: else ->
        AWAIT(tail != mine, unreleased = true);
        if
        :: mine % 2 ->
            STEP(block = record_block[mine % SLOTS]);
#ifndef FAULT_NO_STATE_CHECK
            STEP(unreleased = phase[block] == FILLED &&
                              generation[block] == record_generation[mine % SLOTS]);
#endif
            if
            :: unreleased ->
                STEP(assert(released == mine && content[block] == committed[mine]));
                STEP(phase[block] = FREEING; released++);
                STEP(phase[block] = FREE)
            :: else
            fi;
            STEP(assert(released == mine + 1); mine++; head = mine)
        :: else ->
            STEP(assert(released == mine && first_half[mine % SLOTS] == committed[mine]));
            STEP(assert(second_half[mine % SLOTS] == committed[mine]));
            STEP(released++; mine++; head = mine)
        fi
    od;
gone:
    atomic { mine = 0; block = 0; unreleased = false; consumers_gone++ }
}

init
{
    byte life;
    atomic {
        for (life : 0 .. LIVES - 1) {
            run producer(life);
            run consumer(life)
        }
    }
    /* A hang never gets past here, which spin reports as an invalid end state. */
    producers_gone == LIVES && consumers_gone == LIVES;
    assert(released == MESSAGES && phase[0] == FREE && phase[1] == FREE)
}
