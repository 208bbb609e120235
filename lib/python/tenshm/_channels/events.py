"""The Manager's Event, Condition and Barrier.

As in locks.py, each keeps its state under one key of a dict, and changes it by compare-and-swap.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _core
from .dict import Dict
from .locks import CHECK_SECONDS, Lock, RLock
from .proxy import Proxy

_T = TypeVar("_T")
_STATE = "state"
_ENDED = "ended"


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _seconds_until(deadline: float) -> float:
    return max(0, deadline - time.monotonic())


class Event(Proxy):
    """A threading.Event that processes share."""

    # The state counts the changes, so it is odd while the event is set. A waiter can tell from it
    # that the event was set, even if it has been cleared again.
    def __init__(self) -> None:
        self._shared = Dict.create()
        self._shared[_STATE] = 0

    def is_set(self) -> bool:
        return bool(self._shared[_STATE] & 1)

    def set(self) -> None:
        changes, version = self._shared._read(_STATE, None)
        # If the swap fails, another process has set the event since this call began.
        if not changes & 1 and self._shared._swap(_STATE, changes + 1, version):
            self._shared._wake(True)

    def clear(self) -> None:
        changes, version = self._shared._read(_STATE, None)
        if changes & 1:
            self._shared._swap(_STATE, changes + 1, version)

    def wait(self, timeout: float | None = None) -> bool:
        changes, version = self._shared._read(_STATE, None)
        if changes & 1:
            return True
        return self._shared._wait(_STATE, version, timeout if timeout is None else max(timeout, 0))


_wait_numbers = itertools.count()


class Condition(Proxy):
    """A threading.Condition that processes share, on a Lock or an RLock of the Manager's."""

    # The state is the waiters that have not been notified, oldest first. Each is a member id and a
    # number that tells the threads of that member apart.
    def __init__(self, lock: Lock | None = None) -> None:
        if not isinstance(lock, Lock | None):
            raise TypeError(f"the lock must be a tenshm Manager's Lock or RLock, not {lock!r}")
        self._lock = RLock() if lock is None else lock
        self._shared = Dict.create()
        self._shared[_STATE] = ()

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()

    def __enter__(self) -> bool:
        return self._lock.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._lock.__exit__()

    def wait(self, timeout: float | None = None) -> bool:
        """If this raises PeerDied, for a killed holder of the lock, we hold the lock again."""
        if not self._lock._is_owned():
            raise RuntimeError("cannot wait on un-acquired lock")
        shared, deadline = self._shared, _deadline(timeout)
        waiter = shared._member(), next(_wait_numbers)
        while True:
            waiters, version = shared._read(_STATE, None)
            if shared._swap(_STATE, (*waiters, waiter), version):
                break
        notified = False
        depth = self._lock._release_fully()
        try:
            notified = self._await_notification(waiter, deadline)
        finally:
            try:
                notified = notified or not self._withdraw(waiter)
            finally:
                self._acquire_again(depth)
        return notified

    def _await_notification(self, waiter: tuple[int, int], deadline: float) -> bool:
        while True:
            waiters, version = self._shared._read(_STATE, None)
            if waiter not in waiters:
                return True
            left = _seconds_until(deadline)
            if not (left and self._shared._wait(_STATE, version, left)):
                return False

    def _withdraw(self, waiter: tuple[int, int]) -> bool:
        """Stop being a waiter. Give False if we have been notified after all."""
        while True:
            waiters, version = self._shared._read(_STATE, None)
            if waiter not in waiters:
                return False
            if self._shared._swap(_STATE, tuple(x for x in waiters if x != waiter), version):
                return True

    def _acquire_again(self, depth: int) -> None:
        try:
            self._lock._acquire(math.inf, depth)
        except _core.PeerDied:
            self._acquire_again(depth)  # the caller's `with` block is going to release it
            raise

    def wait_for(self, predicate: Callable[[], _T], timeout: float | None = None) -> _T:
        deadline = _deadline(timeout)
        while not (result := predicate()) and (left := _seconds_until(deadline)):
            self.wait(left)
        return result

    def _notify(self, count: float) -> None:
        if not self._lock._is_owned():
            raise RuntimeError("cannot notify on un-acquired lock")
        shared = self._shared
        while True:
            waiters, version = shared._read(_STATE, None)
            if not waiters:
                return
            left, rest = count, waiters if count < len(waiters) else ()
            while rest and left > 0:  # a dead waiter must not use up a notification
                left -= shared._is_alive(rest[0][0])
                rest = rest[1:]
            if shared._swap(_STATE, rest, version):
                shared._wake(True)
                return

    def notify(self, n: int = 1) -> None:
        self._notify(n)

    def notify_all(self) -> None:
        self._notify(math.inf)


class Barrier(Proxy):
    """A threading.Barrier that processes share. The last party to arrive calls the action.

    A party that is killed while it waits still counts as arrived. If one is killed in the action,
    the barrier breaks.
    """

    # The state is (round, arrived, runner, broken, failures). The runner is the member id of the
    # party that is calling the action, or 0. A round ends when it is passed, reset or aborted.
    # The failures map each round that was not passed to the number of its parties that have yet to
    # find that out.
    #
    # Parties wait on the key _ENDED, which is written after each round, so that the arrivals of the
    # others do not disturb them. They look at the state now and then in case its writer was killed.
    def __init__(
        self, parties: int, action: Callable[[], object] | None = None, timeout: float | None = None
    ) -> None:
        if parties < 1:
            raise ValueError("parties must be >= 1")
        self._parties, self._has_action, self._timeout = parties, bool(action), timeout
        self._shared = Dict.create()
        self._shared.update({_STATE: (0, 0, 0, False, {}), "action": action})

    @property
    def parties(self) -> int:
        return self._parties

    @property
    def n_waiting(self) -> int:
        arrived: int = self._shared[_STATE][1]
        return arrived

    @property
    def broken(self) -> bool:
        broken: bool = self._shared[_STATE][3]
        return broken

    def wait(self, timeout: float | None = None) -> int:
        shared = self._shared
        while True:
            ended = shared._read(_ENDED, None)[1]
            (this_round, arrived, runner, broken, failures), version = shared._read(_STATE, None)
            index: int = arrived
            if broken:
                raise threading.BrokenBarrierError
            if runner:
                self._await_action(this_round, runner, ended)
            elif index + 1 < self._parties:
                if shared._swap(_STATE, (this_round, index + 1, 0, False, failures), version):
                    self._await_end(
                        this_round, ended, self._timeout if timeout is None else timeout
                    )
                    return index
            elif self._has_action:
                state = this_round, index + 1, shared._member(), False, failures
                if shared._swap(_STATE, state, version):
                    self._run_action(this_round)
                    return index
            elif shared._swap(_STATE, (this_round + 1, 0, 0, False, failures), version):
                self._announce_end()
                return index

    def _announce_end(self) -> None:
        self._shared[_ENDED] = None
        self._shared._wake(True)

    def _await_action(self, this_round: int, runner: int, ended: int) -> None:
        changed = self._shared._wait(_ENDED, ended, CHECK_SECONDS)
        if not changed and not self._shared._is_alive(runner):
            self._end_round(this_round, passed=False, broken=True)

    def _await_end(self, this_round: int, ended: int, timeout: float | None) -> None:
        shared, deadline, runner = self._shared, _deadline(timeout), 0
        while True:
            if runner:  # everyone has arrived, so the timeout no longer applies
                self._await_action(this_round, runner, ended)
            elif timeout is None:
                shared._wait(_ENDED, ended, CHECK_SECONDS)
            elif left := _seconds_until(deadline):
                shared._wait(_ENDED, ended, min(left, CHECK_SECONDS))
            else:
                self._end_round(this_round, passed=False, broken=True)
            ended = shared._read(_ENDED, None)[1]
            current, _, runner, _, failures = shared[_STATE]
            if current != this_round:
                break
        if this_round in failures:
            self._raise_failure(this_round)

    def _run_action(self, this_round: int) -> None:
        try:
            self._shared["action"]()
        except BaseException:
            self._end_round(this_round, passed=False, broken=True)
            self._acknowledge(this_round)
            raise
        if not self._end_round(this_round, passed=True, broken=False):
            self._raise_failure(this_round)

    def _end_round(self, this_round: int | None, *, passed: bool, broken: bool) -> bool:
        """End a round, or give False if it has ended already. None means the current one."""
        while True:
            (current, arrived, _, _, failures), version = self._shared._read(_STATE, None)
            if this_round not in (None, current):
                return False
            if arrived and not passed:
                failures[current] = arrived
            if self._shared._swap(_STATE, (current + 1, 0, 0, broken, failures), version):
                self._announce_end()
                return True

    def _acknowledge(self, failed_round: int) -> None:
        def count_down(state: tuple[Any, ...]) -> tuple[Any, ...]:
            failures = state[-1]
            if left := failures.pop(failed_round) - 1:
                failures[failed_round] = left
            return state

        self._shared.apply(_STATE, count_down)

    def _raise_failure(self, failed_round: int) -> None:
        self._acknowledge(failed_round)
        raise threading.BrokenBarrierError

    def abort(self) -> None:
        self._end_round(None, passed=False, broken=True)

    def reset(self) -> None:
        self._end_round(None, passed=False, broken=False)
