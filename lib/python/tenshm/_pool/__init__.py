"""tenshm.Pool.

     the owner's process                              the workers' processes
    +------------------------------+                 +--------------------------------+
    | Pool -> Owner, a Submitter   |   fork or spawn | template: becomes the          |
    |   monitor: learns of deaths <------------------>  supervisor, and forks these:  |
    |   feeder: sends tasks -------------+           |                                |
    |   collector: takes replies <---+   |   tasks   | Worker: one task at a time, or |
    +------------------------------+ |   +----------->  ThreadWorker: several         |
     another program, by name        |   |  (Queue)  |                                |
    +------------------------------+ |   |           | witness: says what a global    |
    | PoolLink -> Guest, a         | |   |           |  was at the fork               |
    |   Submitter too ---------------|---+           +---------------+----------------+
    |                              | |     replies (a Ring for each  |
    |                            <---+-------------- submitter) -----+
    +------------------------------+

    pool.py, results.py   the public methods, and what they return
    submitter.py          sends one process's tasks, and takes their replies
    owner.py              starts, watches and ends the workers
    protocol.py           the messages, and the states of a task
    launch.py             starts the template
    worker.py             the template, the witness, and running a task
    thread_worker.py      running several at once; stale_modules.py keeps their code fresh

Code and globals travel as ../_code describes.
"""
