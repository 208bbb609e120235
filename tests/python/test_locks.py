"""The Manager's locks and events between processes, also when those are killed or stopped."""

import contextlib
import copy
import functools
import itertools
import os
import pickle
import signal
import sys
import threading

import pytest
from support import FORK, eventually, forked, names, run_forked, wait_until_blocked

import tenshm

manager = tenshm.Manager()
KINDS = ["Lock", "RLock", "Semaphore", "BoundedSemaphore", "Condition"]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def another_handle(shared):
    return pickle.loads(pickle.dumps(shared))


@pytest.mark.parametrize("kind", KINDS)
def test_lock_keeps_processes_and_threads_apart(kind):
    lock, total = getattr(manager, kind)(), manager.Value("i", 0)

    def count():
        for _ in range(1000):
            with lock:
                total.value += 1

    def work(_):
        thread = threading.Thread(target=count)
        thread.start()
        count()
        thread.join()

    assert run_forked(work, 3) == [0] * 3
    assert total.value == 6000


@pytest.mark.parametrize("options", [{}, {"blocking": False}, {"timeout": 20}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_acquire_raises_once_after_the_holder_is_killed(kind, options):
    lock = getattr(manager, kind)()

    def hold_and_die(_):
        with lock:
            die()

    run_forked(hold_and_die)
    with pytest.raises(tenshm.PeerDied, match="killed while it held"):
        lock.acquire(**options)
    assert lock.acquire(False)


def test_one_of_the_waiters_learns_of_the_kill_and_the_others_get_the_lock():
    lock, held, outcomes = manager.Lock(), manager.Event(), manager.list()

    def wait(_):
        try:
            with lock:
                outcomes.append("got")
        except tenshm.PeerDied:
            outcomes.append("died")

    # The holder drops its handle at once, which is no death.
    with forked(lambda _: (another_handle(lock).acquire(), held.set(), signal.pause())) as holder:
        held.wait()
        os.kill(holder[0].pid, signal.SIGSTOP)
        assert not lock.acquire(timeout=0.01)
        with forked(wait, 3) as waiters:
            wait_until_blocked(*(waiter.pid for waiter in waiters))
            holder[0].kill()
            eventually(lambda: len(outcomes) == 3)
    assert sorted(outcomes) == ["died", "got", "got"]


def test_lock_stays_locked_when_its_holder_exits_and_so_does_a_permit_with_no_owner():
    lock, semaphore = manager.Lock(), manager.Semaphore()
    run_forked(lambda _: lock.acquire())
    run_forked(lambda _: (semaphore.acquire(), die()))
    for shared in lock, semaphore:
        assert not shared.acquire(False)
        shared.release()
        assert shared.acquire(False)


def test_rlock_belongs_to_one_thread_of_one_process():
    lock, outcomes = manager.RLock(), manager.list()

    def try_it(_=None):
        with pytest.raises(RuntimeError, match="un-acquired"):
            lock.release()
        outcomes.append(lock.acquire(False))

    with lock, another_handle(lock):
        run_forked(try_it)
        thread = threading.Thread(target=try_it)
        thread.start()
        thread.join()
    assert outcomes[:] == [False, False] and not lock.locked()


def test_locks_that_other_processes_release_do_not_pile_up():
    before, requests, replies = names(), manager.Queue(), manager.Queue()

    def release_each(_):
        while True:
            requests.get().release()
            replies.put(None)

    with forked(release_each):
        for _ in range(100):
            (lock := manager.Lock()).acquire()
            requests.put(lock)
            replies.get()
    eventually(lambda: len(names() - before) < 50)


def test_process_that_locks_in_a_loop_does_not_starve_a_waiter():
    lock, turns = manager.Lock(), manager.Value("i", 0)

    def hog(_):
        while True:
            with lock:
                turns.value += 1
                sum(range(100_000))

    with forked(hog):
        for _ in range(10):
            eventually(lambda start=turns.value: turns.value > start)
            assert lock.acquire(timeout=20)
            lock.release()


def test_event_wakes_its_waiters_even_if_it_is_cleared_at_once():
    event = manager.Event()
    with forked(lambda _: sys.exit(not event.wait()), 2) as waiters:
        wait_until_blocked(*(waiter.pid for waiter in waiters))
        event.set()
        event.clear()
        eventually(lambda: [waiter.exitcode for waiter in waiters] == [0, 0])


def wait_on(condition):
    with condition:
        condition.wait()


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_notification_is_not_spent_on_a_killed_waiter(kind):
    condition = manager.Condition(getattr(manager, kind)())
    with forked(lambda _: wait_on(condition)) as (victim,):
        wait_until_blocked(victim.pid)
    with forked(lambda _: wait_on(condition)) as (waiter,):
        wait_until_blocked(waiter.pid)
        with condition:
            condition.notify()
        eventually(lambda: waiter.exitcode == 0)


def test_wait_raises_with_the_lock_held_if_its_notifier_is_killed():
    condition = manager.Condition()
    killer = FORK.Process(target=lambda: (condition.acquire(), condition.notify(), die()))
    with pytest.raises(tenshm.PeerDied), condition, condition:
        killer.start()
        condition.wait()
    killer.join()
    assert not condition.locked()


def test_lock_cannot_be_copied():
    with pytest.raises(TypeError, match="Lock cannot be copied"):
        copy.deepcopy({"lock": manager.Lock()})


def test_condition_refuses_a_lock_of_another_library():
    with pytest.raises(TypeError, match="Manager's Lock or RLock"):
        manager.Condition(FORK.Lock())


def test_barrier_keeps_processes_in_step_and_runs_its_action_once_a_round():
    rounds, places = manager.list(), manager.list()
    barrier = manager.Barrier(3, functools.partial(rounds.append, None))

    def work(_):
        for i in range(300):
            places.append((i, barrier.wait()))
            assert len(rounds) == i + 1

    assert run_forked(work, 3) == [0] * 3
    assert sorted(places) == [(i, place) for i in range(300) for place in range(3)]


def test_barrier_breaks_if_its_action_is_killed():
    barrier = manager.Barrier(2, die)
    with (
        forked(lambda _: (eventually(lambda: barrier.n_waiting), barrier.wait())),
        pytest.raises(threading.BrokenBarrierError),
    ):
        barrier.wait()
    assert barrier.broken


def test_stopped_party_learns_of_a_reset_although_later_rounds_have_passed():
    barrier = manager.Barrier(2)

    def expect_reset(_):
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait()

    with forked(expect_reset) as (party,):
        eventually(lambda: barrier.n_waiting)
        wait_until_blocked(party.pid)
        os.kill(party.pid, signal.SIGSTOP)
        barrier.reset()
        assert run_forked(lambda _: barrier.wait(), 2) == [0, 0]
        os.kill(party.pid, signal.SIGCONT)
        eventually(lambda: party.exitcode == 0)


def kill_before_each_step(action):
    """Run `action` in a new process again and again, killed before one more call of a dict's."""

    def run(steps):
        def count_down(frame, event, function):
            if event == "c_call" and "Dict." in function.__qualname__ and not next(steps):
                die()

        sys.setprofile(count_down)
        action()

    for step in itertools.count():
        (code,) = run_forked(lambda _, step=step: run(itertools.count(-step)))
        yield
        if code == 0:
            assert step > 1
            return
        assert code == -signal.SIGKILL


@pytest.mark.parametrize("kind", KINDS)
def test_lock_is_usable_after_a_kill_before_any_step(kind):
    lock = getattr(manager, kind)()

    def use():
        with lock:
            if kind == "Condition":
                lock.wait(0.001)
                lock.notify()

    for _ in kill_before_each_step(use):
        with contextlib.suppress(tenshm.PeerDied):
            assert lock.acquire(False)
            lock.release()
        assert lock.acquire(False)
        assert kind in ("RLock", "Condition") or not lock.acquire(False)
        lock.release()


def test_waiter_is_not_left_behind_by_a_kill_before_any_step_of_a_barrier():
    barrier, passed = manager.Barrier(2, int), []

    def wait():
        with contextlib.suppress(threading.BrokenBarrierError):
            passed.append(barrier.wait())

    def start_waiter():
        barrier.reset()
        (thread := threading.Thread(target=wait)).start()
        eventually(lambda: barrier.n_waiting)
        return thread

    waiter = start_waiter()
    for _ in kill_before_each_step(barrier.wait):
        if barrier.n_waiting == 1:  # the other party never arrived
            barrier.wait()
        waiter.join()
        waiter = start_waiter()
    barrier.abort()
    waiter.join()
    assert set(passed) == {0}
