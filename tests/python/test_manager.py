"""The same operations on multiprocessing's Manager and on ours."""

import dataclasses
import datetime
import enum
import multiprocessing
import pathlib
import pickle
import queue
import random
import time
import tracemalloc
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from support import START_METHODS, eventually, names, run_forked, run_script, when_blocked

import tenshm


class Pair(NamedTuple):
    first: object
    second: object


class Level(enum.IntEnum):
    ONE = 1


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Caseless(str):
    def __eq__(self, other):
        return isinstance(other, Caseless) and self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


WORD = "word"
NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
KEYS = [
    *(1, 1.0, True, 1 + 0j, Fraction(1), np.int8(1), np.float32(1), Level.ONE),
    *(0, -0.0, False, np.bool_(False), 0.5, Fraction(1, 2), np.float16(0.5), 7, Decimal("7.00")),
    *(0.1, Decimal("0.1"), Fraction(1, 10), 2**70, 2.0**70, 2**63, 2.0**63, -(2.0**63), 1j),
    *(float("inf"), Decimal("inf"), None, "", "1", b"1", np.str_("1"), "\udc80", "x" * 3000),
    *((), (1, 2), (1.0, 2), Pair(True, 2), (WORD, WORD), (WORD, "".join("word")), ((1,), None)),
    *(frozenset([1, 9]), frozenset([9, 1.0]), Frozen(1), Frozen(1.0), (Frozen(True), 1)),
    *(Caseless("Key"), Caseless("KEY"), Colour.RED, uuid.UUID(int=1), pathlib.Path("a"), int),
    *(NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2))), [1], ([1],), {}),
]


@pytest.fixture(scope="module")
def standard():
    with multiprocessing.get_context("spawn").Manager() as manager:
        yield manager


def outcome(target, method, *args, **kwargs):
    try:
        value = getattr(target, method)(*args, **kwargs)
    except Exception as error:
        return type(error), type(error) is KeyError and repr(error.args)
    return repr(list(value) if method == "__iter__" else value)


def compare(theirs, ours, operations):
    for method, args, kwargs in operations:
        expected, found = (outcome(x, method, *args, **kwargs) for x in (theirs, ours))
        assert found == expected, (method, args, kwargs)
        assert not hasattr(ours, "keys") or len(ours) == len(theirs), (method, args)


@pytest.mark.parametrize("seed", range(3))
def test_dict_does_what_the_standard_one_does(standard, seed):
    rng = random.Random(seed)

    def operation(i):
        key = rng.choice(KEYS)
        choices = [
            *[("__setitem__", key, [i])] * 6,
            *((method, key) for method in ("__getitem__", "__delitem__", "__contains__")),
            *((method, key) for method in ("get", "pop", "setdefault")),
            *((method, key, i) for method in ("get", "pop", "setdefault")),
            ("update", [(key, i), (rng.choice(KEYS), None)]),
            (rng.choice(["keys", "values", "items", "copy", "__len__", "__iter__", "__str__"]),),
            (rng.choice(["popitem"] * 30 + ["clear"]),),
        ]
        method, *args = rng.choice(choices)
        return method, args, {}

    compare(standard.dict(), tenshm.Manager().dict(), map(operation, range(1500)))


def test_dict_is_made_as_the_standard_one_is(standard):
    theirs, ours = (manager.dict([(1, 2)], a=3) for manager in (standard, tenshm.Manager()))
    calls = [("update", [], {"b": 4}), ("update", [5], {}), ("items", [], {}), ("pop", [], {})]
    compare(theirs, ours, calls + [("popitem", [], {})] * 4)


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
@pytest.mark.parametrize("maxsize", [0, -1, 2])
def test_queue_does_what_the_standard_one_does(standard, kind, maxsize):
    rng = random.Random(maxsize)

    def operation(i):
        return rng.choice(
            [
                ("put_nowait", [i], {}),
                ("put", [(i, "x"), False], {}),
                ("put", [], {"item": None, "timeout": rng.choice([0, 0.001, -1])}),
                ("get_nowait", [], {}),
                ("get", [0, -1], {}),
                ("get", [], {"block": True, "timeout": rng.choice([0, 0.001, -1])}),
                ("get", [], {"wait": 1}),
                *((method, [], {}) for method in ("qsize", "empty", "full")),
            ]
        )

    theirs, ours = (getattr(manager, kind)(maxsize) for manager in (standard, tenshm.Manager()))
    compare(theirs, ours, map(operation, range(500)))
    compare(
        theirs, ours, [("get_nowait", [], {}), ("task_done", [], {})] * 200 + [("join", [], {})]
    )


def test_value_is_a_copy_and_a_nested_dict_is_shared():
    manager = tenshm.Manager()
    outer = manager.dict(plain=[], nested=manager.dict())
    outer["plain"].append(1)
    outer["nested"]["a"] = 1
    assert (outer["plain"], outer["nested"].copy()) == ([], {"a": 1})


@pytest.mark.parametrize("drop", ["__delitem__", "pop", "overwrite", "clear"])
def test_handle_in_a_dict_goes_with_its_entry(name, drop):
    shared = tenshm.Manager().dict(key=tenshm.Dataset.create(name, [1]))
    assert shared["key"].name in names()
    if drop == "overwrite":
        shared["key"] = 0
    else:
        getattr(shared, drop)(*["key"][: drop != "clear"])
    eventually(lambda: name not in names())


def test_add_and_apply_lose_nothing():
    shared = tenshm.Manager().dict()

    def work(rank):
        for _ in range(10_000):
            shared.add("count")
        for i in range(50):
            shared.add(Frozen(i % 5), 0.5)
            shared.apply("list", lambda items, i=i: [*items, (rank, i)], default=[])

    assert run_forked(work, 8) == [0] * 8
    assert shared.pop("count") == 80_000
    assert sorted(shared.pop("list")) == [(rank, i) for rank in range(8) for i in range(50)]
    assert shared.copy() == {Frozen(i): 40 for i in range(5)}


def test_threads_that_add_the_same_new_key_make_one_entry():
    run_script("""
        import datetime, threading

        def count(shared, start):
            start.wait()
            shared.add(datetime.date(2000, 1, 1))

        for _ in range(50):
            args = tenshm.Dict.create(), threading.Barrier(4)
            threads = [threading.Thread(target=count, args=args) for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert args[0].values() == [4], args[0].values()
    """)


def test_keys_with_their_own_eq_take_no_memory_once_they_are_deleted():
    before, shared = names(), tenshm.Dict.create()

    def churn(start):
        for i in range(start, start + 3000):
            key = Frozen(str(i) * 200)
            shared[key] = i
            assert shared.pop(key) == i
        held = sum(info.host_bytes for info in tenshm.objects() if info.name not in before)
        return held, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    first, second = churn(0), churn(3000)
    tracemalloc.stop()
    assert second[0] == first[0] and second[1] < first[1] + 300_000


def test_keys_with_their_own_eq_are_read_once_however_many_dicts_are_in_use(monkeypatch):
    dicts, reads, loads = [tenshm.Dict.create() for _ in range(20)], [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda data: reads.append(data) or loads(data))
    for i in range(50):
        for shared in dicts:
            shared[Frozen(i)] = i
    assert len(reads) <= 2 * 20 * 50


def test_equal_keys_in_other_spellings_share_an_entry_as_it_comes_and_goes():
    shared, totals = tenshm.Dict.create(), tenshm.Dict.create()

    def work(rank):
        key = Caseless(["key", "KEY", "Key", "keY"][rank])
        for _ in range(1500):
            shared.add(key)
            assert len(shared) <= 1
            totals.add("taken", shared.pop(key, 0))

    assert run_forked(work, 4) == [0] * 4
    assert (len(shared), totals["taken"]) == (0, 6000)


def test_wait_finds_an_equal_key_in_another_spelling():
    shared = tenshm.Dict.create()
    when_blocked(shared.__setitem__, Caseless("KEY"), 1)
    assert shared.wait(Caseless("key"), 20) == 1


def test_add_grows_past_64_bits_and_apply_needs_a_value():
    shared = tenshm.Manager().dict(n=2**63 - 1)
    assert (shared.add("n", 1), shared.add("n", -(2**63))) == (2**63, 0)
    with pytest.raises(KeyError):
        shared.apply("absent", abs)
    with pytest.raises(TimeoutError):
        shared.wait("absent", 0.01)


def square_jobs(jobs, results):
    while (job := jobs.get()) is not None:
        results[job] = job * job
        jobs.task_done()


@pytest.mark.parametrize("ending", ["close", "terminate"])
@pytest.mark.parametrize("method", START_METHODS)
def test_works_with_the_standard_pool(method, ending):
    manager = tenshm.Manager()
    jobs, results = manager.JoinableQueue(), manager.dict()
    pool = multiprocessing.get_context(method).Pool(2)
    calls = [pool.apply_async(square_jobs, (jobs, results)) for _ in range(2)]
    for i in range(200):
        jobs.put(i)
    jobs.join()
    if ending == "close":
        for _ in calls:
            jobs.put(None)
        assert [call.get() for call in calls] == [None, None]
    getattr(pool, ending)()
    pool.join()
    assert results.copy() == {i: i * i for i in range(200)}
    jobs.put("still works")
    assert jobs.get() == "still works"


@pytest.mark.parametrize("method", START_METHODS)
def test_queue_never_raises_because_its_producers_left(method):
    jobs = tenshm.Manager().Queue()
    context = multiprocessing.get_context(method)
    leaver = context.Process(target=jobs.put, args=(1,))
    victim = context.Process(target=put_and_sleep, args=(jobs,))
    for process in leaver, victim:
        process.start()
    assert (jobs.get(), jobs.get()) == (1, 1)
    victim.kill()
    for process in leaver, victim:
        process.join()
    with pytest.raises(queue.Empty):
        jobs.get(timeout=0.6)


def put_and_sleep(jobs):
    jobs.put(1)
    time.sleep(60)


def test_exit_prints_nothing_and_leaves_nothing():
    code = """
        import threading
        manager = tenshm.Manager()
        jobs, results = manager.Queue(), manager.dict()
        results["self"] = jobs
        threading.Thread(target=jobs.get, daemon=True).start()
        print(jobs.name, results.name)
    """
    made = set(run_script(code).split())
    eventually(lambda: not made & names())
