"""Keeps an object alive while a pickle of its handle, made outside any channel, awaits loading.

Each process that makes such pickles has a dict, the ledger, which it holds until it exits. The
ledger carries one loan for each object, however often that is pickled, and records which of the
pickles have not been loaded. Whoever loads the last one ends the loan.
"""

from __future__ import annotations

import array
import bisect
import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _core

if TYPE_CHECKING:
    from ._handle import Loan

# The ledger's name, the object's key in it, the loan, and the number of this pickle. The value of
# that key is the loan, the count of pickles, and the bounds of the ranges of unloaded numbers.
Receipt = tuple[str, str, "Loan", int]

_ledger: _core.Dict | None = None


def _forget_ledger() -> None:
    global _ledger
    _ledger = None


os.register_at_fork(after_in_child=_forget_ledger)


def own_ledger() -> _core.Dict:
    """Give this process's ledger, which can carry any loan that is to end when the process does."""
    global _ledger
    if _ledger is None:
        created = _core.Dict._create(None, 0)
        _ledger = _ledger if _ledger is not None else created  # another thread may have been first
    return _ledger


def _toggle(ranges: bytes, number: int) -> bytes:
    """Add a number to the ranges, or take it out of them."""
    bounds = array.array("q", ranges)
    for bound in number, number + 1:
        place = bisect.bisect_left(bounds, bound)
        if place < len(bounds) and bounds[place] == bound:
            del bounds[place]
        else:
            bounds.insert(place, bound)
    return bounds.tobytes()


def _contains(ranges: bytes, number: int) -> bool:
    return bisect.bisect_right(array.array("q", ranges), number) % 2 == 1


def note_pickled(
    identity: int, lend: Callable[[str], Loan | None]
) -> tuple[Loan, Receipt] | tuple[None, None]:
    """Record one more pickle of an object. `lend` makes a loan of it to the carrier of a name."""
    ledger, key = own_ledger(), str(identity)

    def record() -> tuple[Loan, Receipt] | tuple[None, None]:
        loan, count, ranges = ledger.get(key) or (lend(ledger.name), 0, b"")
        if loan is None:
            return None, None
        ledger[key] = loan, count + 1, _toggle(ranges, count)
        return loan, (ledger.name, key, loan, count)

    return ledger._locked(record)


def note_loaded(receipt: Receipt) -> None:
    """Record that a pickle has been loaded. Doing that twice is harmless."""
    name, key, own_loan, number = receipt

    def record(ledger: _core.Dict) -> None:
        loan, count, ranges = ledger.get(key, (None, 0, b""))
        if loan != own_loan or not _contains(ranges, number):
            return
        if ranges := _toggle(ranges, number):
            ledger[key] = loan, count, ranges
        else:
            del ledger[key]
            _core.redeem((loan,))

    with contextlib.suppress(FileNotFoundError):  # the pickler has exited, which ends its loans
        ledger = _ledger if _ledger is not None and _ledger.name == name else None
        if ledger is None:
            ledger = _core.Dict._open(name, 0)
        ledger._locked(record, ledger)
