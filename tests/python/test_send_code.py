"""How the code and the globals of __main__ reach a pool's workers."""

import sys
import textwrap

import pytest
from support import run_script, running_script


@pytest.fixture(params=["fork", "spawn"])
def run(request):
    """Runs a script in which `Pool` starts its workers in each way."""
    prelude = f"import functools\nPool = functools.partial(tenshm.Pool, start={request.param!r})\n"
    return lambda code: run_script(prelude + textwrap.dedent(code))


def test_initializer_and_tasks_share_the_workers_globals(run):
    code = """
        model, calls = None, []
        class Holder:
            suffix = None
        def load(value):
            global model
            model, Holder.suffix = value, "!"
        def helper():
            calls.append(1)
            return model + Holder.suffix, len(calls)
        def task():
            return helper()
        with Pool(1, load, ("loaded",)) as pool:
            print(pool.apply(task))
            model = "the parent's"
            print(pool.apply(lambda: helper()))
    """
    assert run(code) == "('loaded!', 1)\n('loaded!', 2)\n"


def test_members_that_a_worker_assigned_outlast_the_callers_changes(run):
    run("""
        import threading, types
        class Holder:
            model, epoch = None, 0
        holder, space, local = Holder(), types.SimpleNamespace(), threading.local()
        state = {"inner": {}, "cache": {"old": 0}}
        def load():
            Holder.model, holder.own, space.own, task.own, local.own = range(5)
            state["lock"], state["inner"]["own"], state["cache"]["own"] = threading.Lock(), 5, 6
        def task():
            own = Holder.model, holder.own, space.own, task.own, local.own, state["inner"]["own"]
            epochs = {Holder.epoch, holder.epoch, space.epoch, task.epoch, state["epoch"]}
            return own, state["lock"].locked(), epochs
        with Pool(1, load) as pool:
            for epoch in 1, 2:
                Holder.epoch = holder.epoch = space.epoch = task.epoch = state["epoch"] = epoch
                assert pool.apply(task) == (tuple(range(6)), False, {epoch})
            holder, state["inner"] = Holder(), {"new": 1}
            state["cache"].clear()
            fresh = pool.apply(lambda: (vars(holder), state["inner"], state["cache"]))
            assert fresh == ({}, {"new": 1}, {}), fresh
    """)


def test_workers_see_new_code_and_changed_globals(run):
    code = """
        class Config:
            step = 1
        scale, options, large = 1, {"shift": 0}, np.zeros(100_000, int)
        def task(x):
            return int(helper(x) * scale + options["shift"] + large[0]) + Config.step
        with Pool(2) as pool:
            print(type(pool.submit(task, 1).exception()).__name__)
            def helper(x):
                return x and helper(x - 1) + 1
            print(pool.apply(task, (1,)))
            scale = 10
            print(pool.apply(task, (1,)))
            options["shift"] = 100
            print(pool.apply(task, (1,)))
            large += 1000
            print(pool.apply(task, (1,)))
            Config.step = 2
            print(pool.apply(task, (1,)))
            def helper(x):
                return -x
            print(pool.apply(task, (1,)))
    """
    assert run(code).split() == ["NameError", "2", "11", "111", "1111", "1112", "1092"]


def test_workers_see_a_constant_that_was_defined_or_assigned_later(run):
    code = """
        def task():
            return limit
        with Pool(1) as pool:
            print(type(pool.submit(task).exception()).__name__)
            for limit in 1, 1, 2:
                print(pool.apply(task))
    """
    assert run(code).split() == ["NameError", "1", "1", "2"]


def test_classes_of_main_keep_their_identity_through_tasks_and_queues(run):
    code = """
        import dataclasses, enum
        class Mood(enum.Enum):
            GOOD = 1
        @dataclasses.dataclass
        class Result:
            mood: Mood
        class Job:
            def run(self):
                return Result(Mood.GOOD)
        class Oops(Exception):
            pass
        def fail():
            raise Oops
        def work(jobs):
            jobs.put(jobs.get().run())
        jobs = tenshm.Manager().Queue()
        jobs.put(Job())
        with Pool(1) as pool:
            pool.apply(work, (jobs,))
            print(jobs.get() == pool.apply(Job().run) == Result(Mood.GOOD))
            print(type(pool.submit(fail).exception()) is Oops)
    """
    assert run(code) == "True\nTrue\n"


def test_workers_see_changes_inside_classes_and_functions(run):
    run("""
        import types

        class Config:
            scale, _seen = np.zeros(1), set()

        def counter():
            count = 0
            def step(by=0):
                nonlocal count
                count += by
                return count
            return step

        def helper():
            return helper.limit

        helper.limit, step = 0, counter()
        table = {"size": 0, "frozen": types.MappingProxyType({})}

        def read():
            return Config.scale[0], len(Config._seen), helper(), step(), table["size"]

        with Pool(1) as pool:
            for change in (
                "pass", "Config.scale += 1", "Config._seen.add(1)", "helper.limit = 1", "step(1)",
                "table['size'] = 1",
            ):
                exec(change)
                assert pool.apply(read) == read(), change
    """)


def test_what_functools_decorates_travels_and_keeps_its_cache(run):
    run("""
        import functools

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.lru_cache(maxsize=1)
        def load():
            return os.urandom(8)

        @functools.singledispatch
        def kind(value):
            return "other"

        class Shape:
            @functools.cached_property
            def area(self):
                return 6

            @functools.lru_cache
            def sides(self):
                return 4

        with Pool(1) as pool:
            assert pool.map(fibonacci, [80]) == [fibonacci(80)]
            assert pool.apply(load) == pool.apply(load) == pool.apply(lambda: load())
            assert pool.apply(lambda shape: (shape.area, shape.sides()), (Shape(),)) == (6, 4)
            assert pool.apply(lambda: kind(1)) == "other"
            kind.register(int, lambda value: "int")
            assert pool.apply(lambda: kind(1)) == "int"
        with Pool(1, threads=2) as pool:
            assert pool.apply(lambda: (fibonacci(10), Shape().area, kind(1))) == (55, 6, "int")
    """)


@pytest.mark.parametrize("threads", [None, 2])
def test_class_that_comes_back_by_value_keeps_its_own_methods(run, threads):
    run(f"""
        SCALE = 1

        class Model:
            def scale(self):
                return SCALE

        def made_there():
            class New:
                size = 3
            return New()

        with Pool(1, threads={threads}) as pool:
            model, other = pool.apply(lambda: (Model(), made_there()))
        SCALE = 2
        assert (type(model), Model().scale(), other.size) == (Model, 2, 3)
    """)


def test_superseded_globals_are_freed(run):
    code = """
        def task(_):
            return theta[0]
        with Pool(1) as pool:
            for step in range(100):
                theta = np.full(1 << 17, step)
                assert pool.map(task, [0]) == [step]
            print(max(o.host_bytes for o in tenshm.objects() if o.kind == "dict") < 20 << 20)
    """
    assert run(code) == "True\n"


@pytest.mark.parametrize(
    "call",
    ["pool.apply(read, (0,))", "pool.submit(read, 0).result()", "pool.map(read, [0])[0]"],
)
def test_every_call_sees_a_change_of_any_size_at_any_depth(run, call):
    run(f"""
        import multiprocessing, types

        class Base:
            def size(self, default=0):
                return default

        class Shape(Base):
            @staticmethod
            def sides(seen=[]):
                return len(seen)

        def helper(x=0, *, y=0):
            return x, y

        array, names = np.zeros(1 << 20), list(map(str, range(50_000)))
        box = types.SimpleNamespace(lock=multiprocessing.get_context("spawn").Lock(), f=helper, n=0)
        left, right, renamed, rows = [1], [], {{"a": 1}}, [[i] for i in range(5000)]

        def read(_, default=0):
            data = array[-1], names[-1], box.n, left, right, renamed, rows[-1]
            return default, data, box.f(), Shape().size(), Shape.sides()

        with Pool(1) as pool:
            for change in (
                "pass", "array[-1] = 1", "names[-1] = 'x'", "box.n = 1", "right.append(left.pop())",
                "renamed['b'] = renamed.pop('a')", "read.__defaults__ = (1,)",
                "helper.__defaults__ = (1,)", "helper.__kwdefaults__['y'] = 1",
                "helper.__code__ = (lambda x, *, y: -x).__code__", "Base.size.__defaults__ = (1,)",
                "Shape.sides.__defaults__[0].append(1)", "rows[-1][0] = 0",
            ):
                exec(change)
                assert {call} == read(0), change
    """)


def test_each_of_a_run_of_submits_sees_its_own_moment(run):
    run("""
        large = np.zeros(100_000)
        unnamed = [lambda x=0: x + large[0]]
        with Pool(1) as pool:
            futures = []
            for i in range(20):
                large[0], unnamed[0].__defaults__ = i // 2, (100 * (i // 3),)
                futures.append((pool.submit(unnamed[0]), unnamed[0]()))
            assert all(future.result() == expected for future, expected in futures)
    """)


def test_what_has_not_changed_is_not_sent_again(run):
    run("""
        import abc, collections, dataclasses, enum, logging, multiprocessing

        @dataclasses.dataclass
        class Job(abc.ABC):
            items: list = dataclasses.field(default_factory=list)

        Pair = collections.namedtuple("Pair", "a b")
        Mood = enum.Enum("Mood", "GOOD")
        value = multiprocessing.get_context("spawn").Value("i")
        state = [np.ones(99_999), Job(), Pair(1, 2), Mood.GOOD, logging.getLogger(), value, len]

        def count(job: Job):
            state.append(None)
            return len(state)

        with Pool(1) as pool:
            assert [pool.apply(count, (Job(),)) for _ in range(3)] == [8, 9, 10]
    """)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@pytest.mark.parametrize("threads", [None, 2])
def test_annotation_may_name_what_was_never_imported(run, threads):
    run(f"""
        class Table:
            rows: DataFrame

            def size(self, other: DataFrame = None) -> int:
                return 1

        def task(x: DataFrame | int, y=2, *, z=3) -> int:
            return x and task(x - 1) or Table().size() + y + z

        with Pool(1, threads={threads}) as pool:
            assert pool.map(task, [1]) == [6]
    """)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="there are no lazy imports")
@pytest.mark.parametrize("threads", [None, 2])
def test_task_may_use_a_lazy_import(run, threads):
    run(f"""
        lazy import colorsys
        lazy from fractions import Fraction

        def task(x):
            return colorsys.__name__, str(Fraction(x, 2))

        with Pool(1, threads={threads}) as pool:
            assert pool.apply(task, (1,)) == task(1) == pool.apply(task, (1,))
    """)


def test_time_spent_on_a_large_global_is_explained_once():
    code = """
        import tenshm._code.send
        tenshm._code.send._SECONDS_BEFORE_WARNING = 0.002
        large = np.ones(1 << 23)
        def task():
            return large[0]
        with tenshm.Pool(1) as pool:
            print(sum(pool.apply(task) for _ in range(9)))
    """
    with running_script(code) as process:
        output, errors = process.communicate()
    assert (output, errors.count("changes in 'large'; keep it in a tenshm.Dataset")) == ("9.0\n", 1)


def test_objects_that_globals_and_code_share_stay_one_object(run):
    run("""
        import types

        MISSING, registry, layers = object(), {}, [[0], [1]]
        optimizer = types.SimpleNamespace(parameters=list(layers), rate=0)

        class Plugin:
            known = registry

        def default(value=MISSING):
            return value is MISSING

        unnamed = lambda: 0
        labels = {default: "named", unnamed: "unnamed"}

        def first():
            return len(layers), len(registry)

        def check():
            same = optimizer.parameters[1] is layers[1] and Plugin.known is registry
            return same, default(), labels[default], labels[unnamed]

        for tasks in None, 1:
            with Pool(1, first, maxtasksperchild=tasks) as pool:
                for change in (
                    "pass", "optimizer.rate += 1", "layers.append([])", "layers[1].append(0)",
                    "layers = layers[:]", "registry[len(registry)] = 0", "labels[len(labels)] = 0",
                ):
                    exec(change)
                    assert pool.apply(check) == (True, True, "named", "unnamed"), change
    """)


def test_object_that_is_shared_brings_the_globals_of_its_code(run):
    run("""
        class Model:
            def __call__(self):
                return scale

        scale, model = 1, Model()
        stages = [model]
        with Pool(1, maxtasksperchild=1) as pool:
            assert pool.apply(lambda: model()) == 1
            for scale in 2, 3:
                assert pool.apply(lambda: stages[0]()) == scale
    """)


def test_change_of_one_global_does_not_send_the_others_again(run):
    run("""
        large, gate = np.ones(1 << 17), tenshm.Dict.create()

        def helper():
            return large[0] + options["shift"] + step

        def task():
            return gate.wait("open") and helper()

        with Pool(1) as pool:
            futures, options = [], {}
            for step in range(50):
                options["shift"] = step
                futures.append(pool.submit(task))
            assert max(o.host_bytes for o in tenshm.objects() if o.kind == "dict") < 10 << 20
            gate["open"] = True
            assert [future.result() for future in futures] == list(range(1, 100, 2))
    """)


def test_global_view_of_a_dataset_is_the_same_memory(run):
    run("""
        arrays = {"grid": np.zeros((2, 4)), "days": np.arange(3).astype("M8[D]")}
        data = tenshm.Dataset.create(None, arrays, writable=True)
        row, days = data["grid"][1, ::-1], data["days"][1:]
        fixed = tenshm.Dataset.create(None, np.arange(4))["data"]
        with tenshm.Dataset.create(None, [10]) as closed:
            copied = closed["data"]

        def fill(i):
            row[i] = fixed[i] + copied[0]
            return str(days[0]), fixed.flags.writeable

        with Pool(2) as pool:
            assert pool.map(fill, range(4)) == [("1970-01-02", False)] * 4
        assert data["grid"].tolist() == [[0, 0, 0, 0], [13, 12, 11, 10]]
    """)


def test_global_array_over_a_shared_mapping_is_the_same_memory(tmp_path):
    run_script(f"""
        import mmap, multiprocessing.shared_memory, pickle
        path = {str(tmp_path / "a file")!r}
        on_disk = np.memmap(path, "i8", "w+", offset=5000, shape=(3, 1000))
        column, fixed = on_disk[::-1, 900], np.memmap(path, "i8", "r", offset=5000)
        private = np.memmap(path, "i8", "c", offset=5000)
        raw = np.frombuffer(multiprocessing.RawArray("d", 3))
        block = multiprocessing.shared_memory.SharedMemory(create=True, size=3)
        block.unlink()
        named = np.ndarray(3, "u1", block.buf)
        nameless = np.frombuffer(mmap.mmap(-1, 8))
        on_disk[0, 0], private[1] = 7, 8

        def fill(i):
            column[i] = raw[i] = named[i] = i + 1
            column.flush()
            return int(fixed[0]), fixed.flags.writeable, int(private[1])

        with tenshm.Pool(2, start="spawn") as pool:
            assert pool.map(fill, range(3)) == [(7, False, 8)] * 3
            try:
                sys.exit(pool.apply(lambda: nameless.sum() + 1))
            except pickle.PicklingError as error:
                assert "keep it in a tenshm.Dataset" in str(error)
        assert on_disk[::-1, 900].tolist() == raw.tolist() == named.tolist() == [1, 2, 3]
        del named
    """)


def test_forked_workers_keep_what_they_inherited_until_the_caller_changes_it():
    run_script("""
        import tempfile, threading, weakref

        class Scratch:
            def __init__(self):
                self.step, self.path = 0, tempfile.mkstemp()[1]
            def __del__(self, remove=os.remove):
                remove(self.path)

        class Shape:
            sides = 3

        scratch, shape, shapes = Scratch(), Shape(), [Shape()]
        guard, log, big = threading.Lock(), open(os.devnull, "w"), np.ones(1 << 22)

        dead = weakref.proxy(Shape())

        def look():
            assert type(dead) is weakref.ProxyType
            with guard:
                log.write("")
            return id(big), scratch.step, shape.sides, isinstance(globals()["shapes"][0], Shape)

        with tenshm.Pool(1) as pool:
            for step in range(4):
                assert pool.apply(look) == (id(big), step, 3 + step, True)
                scratch.step += 1
                Shape.sides += 1
            assert max(o.host_bytes for o in tenshm.objects()) < big.nbytes / 4
        assert os.path.exists(scratch.path)
        log.close()
    """)


def test_a_global_that_cannot_be_sent_is_explained():
    run_script("""
        import warnings
        numbers = None
        def task():
            return numbers
        with tenshm.Pool(1) as forked, tenshm.Pool(1, start="spawn") as spawned:
            numbers = (n for n in range(3))
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                assert forked.apply(task) is forked.apply(task) is None
            assert ["'numbers'" in str(x.message) and x.filename for x in said] == ["<string>"]
            error = spawned.submit(task).exception()
            assert error.__notes__[-1] == "The task uses the global 'numbers'."
    """)


def test_what_belongs_to_an_imported_module_goes_by_reference(run, tmp_path):
    (tmp_path / "settings.py").write_text(
        "OPTIONS, LIMIT = {'rate': 1}, 5\n"
        "def score(): return OPTIONS['rate']\n"
        "def scorer(): return lambda: OPTIONS['rate']\n"
    )
    run(f"""
        import random, types, warnings
        sys.path.insert(0, {str(tmp_path)!r})
        with Pool(1) as pool:
            import settings
            from os import environ
            from random import random as draw
            from settings import OPTIONS
            box, closure = types.SimpleNamespace(options=OPTIONS), settings.scorer()

            def trial(rate):
                OPTIONS["rate"], environ["RATE"] = rate, "set"
                random.seed(rate)
                return settings.score(), closure(), box.options["rate"], os.getenv("RATE"), draw()

            assert pool.apply(trial, (2,)) == (2, 2, 2, "set", random.Random(2).random())
            read = lambda: (OPTIONS["rate"], settings.LIMIT)
            assert pool.apply(read) == (2, 5)
            OPTIONS["rate"] = settings.LIMIT = 9
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                assert pool.apply(read) == pool.apply(read) == (2, 5)
        assert sorted(str(x.message).split()[0] for x in said) == [
            "settings.LIMIT", "settings.OPTIONS"
        ]
    """)


def test_what_is_defined_after_the_pool_travels_whole(run):
    run("""
        with Pool(1) as pool:
            import dataclasses, threading, typing
            UserId, WIDTH, guard = typing.NewType("UserId", int), 3, threading.Lock()
            grid = np.zeros((3, 4))
            column, flipped = grid[:, 1], grid.T[::-1]

            class Unit:
                pass

            @dataclasses.dataclass
            class Trial:
                unit: Unit = None
                layers: list = dataclasses.field(default_factory=list)

                class Step:
                    size = 2

            def task(user: UserId, trial):
                class Local:
                    width = WIDTH
                with guard:
                    column[:] = user
                defaults = [x.default is dataclasses.MISSING for x in dataclasses.fields(trial)]
                return Local.width, defaults, grid.tolist(), flipped.strides, type(Trial.Step())

            assert pool.apply(task, (7, Trial())) == task(7, Trial())
    """)


def test_running_threads_each_see_the_globals_of_their_own_call():
    code = """
        started = tenshm.Dict.create()
        def task():
            started[started.add("count")] = True
            return started.wait(3, 20) and rate
        with tenshm.Pool(1, threads=3) as pool:
            futures = []
            for rate in 1, 2, 3:
                futures.append(pool.submit(task))
            print([future.result() for future in futures])
    """
    with running_script(code) as process:
        output, errors = process.communicate()
    assert (output, errors.count("'rate' has changed while tasks")) == ("[1, 2, 3]\n", 1)
