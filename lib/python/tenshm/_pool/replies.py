"""How a task's value or exception travels from a worker to the job that waits for it."""

from __future__ import annotations

import contextlib
import traceback
from typing import TYPE_CHECKING, Any

import cloudpickle

from .. import _core
from .._channels.pickling import Packed, pack, reduce_special, unpack
from .._exceptions import RemoteError
from . import receive_code
from .reducers import reduce_decoration, with_sendable_annotations

if TYPE_CHECKING:
    from .results import Job


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = reduce_decoration(value) or reduce_special(value, self.carrier, self.loans)
        if reduced is NotImplemented:
            reduced = super().reducer_override(with_sendable_annotations(value))
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            return self._reduce_class(value, reduced)
        return reduced

    def _reduce_class(self, kind: type, reduced: Any) -> Any:
        receive_code.sent_classes.add(kind)
        return reduced


class _ReplyPickler(ByValuePickler):
    def _reduce_class(self, kind: type, reduced: Any) -> Any:
        make, args, state, _, _, set_state = reduced
        return make, args, (set_state, state), None, None, receive_code.finish_returned_class


def pack_reply(value: Any, carrier: str) -> Packed:
    """By name if it can, so that the pool's own classes come back as themselves."""
    try:
        return pack(value, carrier)
    except Exception:
        return pack(value, carrier, _ReplyPickler)


def describe_error(error: BaseException, carrier: str) -> tuple[Packed | None, str, str]:
    packed = None
    with contextlib.suppress(Exception):
        packed = pack_reply(error, carrier)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return packed, summary, "".join(traceback.format_exception(error))


class RemoteTraceback(Exception):
    """The cause of an exception from a worker."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


def _unpack_reply(packed: Any) -> Any:
    try:
        return unpack(packed)
    finally:
        _core.redeem(packed[0])


def rebuild_error(packed: Any, summary: str, trace: str) -> BaseException:
    error: BaseException = RemoteError(summary)
    with contextlib.suppress(Exception):
        error = _unpack_reply(packed)
    error.__cause__ = RemoteTraceback(trace)
    return error


def deliver(job: Job, index: int, packed: Packed) -> None:
    try:
        value = _unpack_reply(packed)
    except Exception as error:
        job._fail(index, error)
    else:
        job._succeed(index, value)
