"""Dataset.once() builds once among many processes, and never gives what something else built."""

import argparse
import collections
import dataclasses
import errno
import functools
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from support import run_forked, run_script, running_script

import tenshm
from tenshm import Dataset

FOLD = 0


def load(setting=None):
    return [FOLD]


@dataclasses.dataclass
class Settings:
    fold: int


class Loader:
    def __init__(self, fold):
        self.fold, self.unrelated = fold, np.random.default_rng().random()

    def build(self):
        return self._read()

    def _read(self):
        return [self.fold]


def naming(value):
    return lambda: load(value)


BUILDS = {
    "code": lambda fold: [lambda: [0], lambda: [1]][fold],
    "closure": naming,
    "default": lambda fold: lambda fold=fold: [fold],
    "partial": lambda fold: functools.partial(load, setting={"folds": [fold]}),
    "path": lambda fold: naming(Path(f"fold{fold}")),
    "array": lambda fold: naming(np.arange(5000) == 2500 + fold),
    "type": lambda fold: naming([1, 1.0][fold]),
    "namespace": lambda fold: naming(argparse.Namespace(fold=fold)),
    "dataclass": lambda fold: naming(Settings(fold)),
    "method": lambda fold: Loader(fold).build,
    "cached": lambda fold: functools.cache(naming(fold)),
}


@pytest.mark.parametrize("kind", BUILDS)
def test_other_code_or_arguments_are_refused(name, kind):
    with Dataset.once(name, BUILDS[kind](0)) as first:
        assert Dataset.once(name, BUILDS[kind](0)).id == first.id
        with pytest.raises(OSError, match=r"replace=True.*key=") as raised:
            Dataset.once(name, BUILDS[kind](1))
        assert raised.value.errno == errno.ESTALE


def test_global_of_a_function_that_build_calls_counts(name, monkeypatch):
    with Dataset.once(name, lambda: load()):
        monkeypatch.setitem(globals(), "FOLD", 1)
        with pytest.raises(OSError, match="other arguments"):
            Dataset.once(name, lambda: load())
        assert Dataset.once(name, lambda: load(), replace=True)["data"][0] == 1


def test_build_may_change_what_it_names(name):
    calls = []

    def build():
        calls.append(1)
        return [5]

    with Dataset.once(name, build) as first:
        assert (Dataset.once(name, build).id, calls) == (first.id, [1])


def test_same_program_agrees_across_processes(name):
    code = f"""
        WORDS = {{"a", "b", "c", "d"}}
        def build():
            print("built")
            return [len(WORDS), "a" in {{"a", "e", "f"}}]
        tenshm.Dataset.once({name!r}, build, keep=True)
    """
    try:
        assert run_script(code, PYTHONHASHSEED="1") == "built\n"
        assert run_script("\n" + code, PYTHONHASHSEED="2") == ""
    finally:
        tenshm.remove(name)


def test_key_decides_if_it_is_given(name):
    with Dataset.once(name, lambda: [1], key="a"):
        assert Dataset.once(name, lambda: [2], key="a")["data"][0] == 1
        for key in "b", None:
            with pytest.raises(OSError, match=name) as raised:
                Dataset.once(name, lambda: [1], key=key)
            assert raised.value.errno == errno.ESTALE


def test_exception_in_build_reaches_the_caller(name):
    with pytest.raises(ZeroDivisionError):
        Dataset.once(name, lambda: 1 / 0)
    assert Dataset.once(name, lambda: [1])["data"][0] == 1


def test_build_is_taken_over_from_a_killed_builder(name):
    with running_script(f"tenshm.Dataset.once({name!r}, lambda: input('building'))") as builder:
        assert builder.stdout.read(8) == "building"
        threading.Timer(0.1, builder.kill).start()
        assert Dataset.once(name, lambda: [2], timeout=20)["data"][0] == 2


def test_builds_once_among_many(name):
    counts = tenshm.Dict.create()

    def ask(_):
        data = Dataset.once(name, lambda: {"x": [counts.add("builds")]})
        assert data["x"][0] == 1
        if counts.add("opened") == 6:
            counts["all"] = True
        counts.wait("all", 10)

    assert run_forked(ask, 6) == [0] * 6


def test_arguments_inside_the_objects_of_libraries_count(torch):
    pa = pytest.importorskip("pyarrow")
    pd, data = pytest.importorskip("pandas"), torch.utils.data
    makers = [
        lambda i: data.Subset(data.TensorDataset(torch.tensor([i])), [0]),
        lambda i: data.StackDataset(x=[i]),
        lambda i: torch.nn.Sequential(torch.nn.PReLU(init=i)),
        lambda i: (torch.float16, torch.float32)[i],
        lambda i: pa.array([i]),
        lambda i: pa.table({str(i): [0]}),
        lambda i: pa.table({"kind": pa.array([str(i)]).dictionary_encode()}),
        lambda i: pd.Series([2**60 + i, None], dtype="Int64"),
        lambda i: (torch.nn.LazyLinear(i + 1), torch.empty(1, device="meta")),
        lambda i: re.compile(str(i)),
        lambda i: collections.deque([i]),
        np.random.default_rng,
    ]
    for make in makers:
        with Dataset.once("by-library", naming(make(0))) as first:
            with Dataset.once(first.name, naming(make(0))) as second:
                assert second.id == first.id
            with pytest.raises(OSError, match="other arguments"):
                Dataset.once(first.name, naming(make(1)))
