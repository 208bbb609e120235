"""What is left of an exception when it has been carried to another process."""

import dataclasses
import json
import pickle
import subprocess
import threading
import urllib.error

import pytest

import tenshm
from tenshm._exceptions import describe, rebuild


class OwnSignature(Exception):
    def __init__(self, row, *, limit):
        super().__init__(f"row {row} is past {limit}")
        self.row = row


class Slotted(ValueError):
    __slots__ = ("row",)

    def __init__(self, row):
        self.row = row


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    row: int


def caught(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


def carried(error, **options):
    return rebuild(pickle.loads(pickle.dumps(describe(error))), **options)


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (KeyError("row"), []),
        (caught(open, "/no/such/file"), ["errno", "strerror", "filename"]),
        (caught(json.loads, "{"), ["pos", "doc"]),
        (caught(b"\xff".decode), ["object", "start"]),
        (caught(compile, "1 +", "file", "exec"), ["lineno", "filename"]),
        (caught(getattr, threading.Lock(), "absent"), ["name"]),
        (subprocess.CalledProcessError(2, ["ls"], output=b"text"), ["returncode", "output"]),
        (urllib.error.URLError("why", "file"), ["reason", "filename"]),
        (SystemExit(3), ["code"]),
        (ExceptionGroup("two", [KeyError(1), OSError(2, "x")]), ["message"]),
        (OwnSignature(5, limit=3), ["row"]),
        (Slotted(5), ["row"]),
        (Frozen(5), ["row"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_type_message_and_attributes_arrive(error, attributes):
    there = carried(error)
    assert (type(there), str(there), repr(there.args)) == (
        type(error),
        str(error),
        repr(error.args),
    )
    for name in attributes:
        assert getattr(there, name) == getattr(error, name)


def test_notes_causes_and_the_traceback_arrive():
    def fail():
        error = ValueError("outer")
        error.add_note("a note")
        raise error from KeyError("inner")

    there = carried(caught(fail))
    assert (there.__notes__, repr(there.__cause__)) == (["a note"], "KeyError('inner')")
    assert "in fail\n    raise error from" in str(there.__cause__.__cause__)
    there = carried(caught(fail), traceback_first=True)
    assert "in fail\n    raise error from" in str(there.__cause__)
    assert repr(there.__cause__.__cause__) == "KeyError('inner')"


def test_a_part_that_cannot_travel_is_left_out_alone():
    error = KeyError(1, lock := threading.Lock())
    error.lock, error.row, error.__cause__ = lock, None, error
    there = carried(error)
    assert (type(there), there.args, vars(there)) == (KeyError, (1, repr(lock)), {"row": None})


@pytest.mark.parametrize(("base", "kind"), [(KeyError, KeyError), (Exception, tenshm.RemoteError)])
def test_a_class_that_cannot_travel_gives_way_to_its_builtin_base(base, kind):
    class Local(base):
        pass

    there = carried(Local("text"))
    assert type(there) is kind
    assert "Local" in str(there) and "text" in str(there)
