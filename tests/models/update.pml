/*
 * A dict's update of many keys, as in lib/channel/dict/update.c.
 *
 * Each step is one access to shared memory, and a writer can crash before any of them. The next
 * writer starts once it is dead, which is what the lock ensures. A slot holds the number of the
 * update that wrote it, in place of a block. The reader must always get what the last commit gave.
 */
#define SLOTS 2
#define LIVES 3 /* Of writers. The last one does not crash. */
#define UPDATES 2
#define IS_STAGED(id) ((id) % 2)

byte table_id, slots[SLOTS], staged[SLOTS];

/* What only the checks can see. */
byte committed, writers_gone;

#define STEP(action) if :: d_step { action } :: life + 1 < LIVES -> goto gone fi
#define APPLY(i) slots[i] = (staged[i] -> staged[i] : slots[i])

proctype writer(byte life)
{
    byte i, round, number;
    writers_gone == life;

    /* tsm_dict_recover() */
    if
    :: IS_STAGED(table_id) ->
#ifndef FAULT_NO_RESUMING
        for (i : 0 .. SLOTS - 1) { STEP(APPLY(i)) }
#endif
        STEP(table_id++)
    :: else
    fi;
#ifndef FAULT_NO_UNSTAGING
    for (i : 0 .. SLOTS - 1) { STEP(staged[i] = 0) }
#endif
    for (i : 0 .. SLOTS - 1) { assert(slots[i] == committed && staged[i] == 0) }

    /* run_update() */
    for (round : 1 .. UPDATES) {
        number = life * UPDATES + round;
        for (i : 0 .. SLOTS - 1) { STEP(staged[i] = number) }
        STEP(table_id++; committed = number);
        for (i : 0 .. SLOTS - 1) { STEP(APPLY(i)) }
        STEP(table_id++);
        for (i : 0 .. SLOTS - 1) { STEP(staged[i] = 0) }
    }
gone:
    atomic { i = 0; round = 0; number = 0; writers_gone++ }
}

/* One call of tenshm_dict_get(), at any moment. It has no step that waits. */
proctype reader()
{
    byte key, id, value, earliest;
    select (key : 0 .. SLOTS - 1);
    earliest = committed;
again:
    id = table_id;
    value = (IS_STAGED(id) -> staged[key] : 0);
    value = (value -> value : slots[key]);
#ifndef FAULT_NO_SECOND_LOOK
    if :: table_id != id -> goto again :: else fi;
#endif
    assert(earliest <= value && value <= committed)
}

init
{
    byte life;
    atomic {
        run reader();
        for (life : 0 .. LIVES - 1) { run writer(life) }
    }
}
