"""Small programs, put together at random from common idioms, print what they do on multiprocessing.

An idiom defines step_N(x). A program chains some of those, and calls them through a pool in several
ways. It has one worker, so that what a worker keeps from task to task is the same in every run.
"""

import os
import random
import re
import textwrap

import pytest
from support import run_script

PROGRAMS = int(os.environ.get("TENSHM_TEST_PROGRAMS", 8))

# In all of these, N stands for a number that differs in each idiom, and K for a random one.
DEFINITIONS = [
    "SCALE_N = K\ndef step_N(x): return x * SCALE_N",
    "step_N = lambda x, k=K: x + k",
    "def step_N(x): return x if x < K else step_N(x // 2)",
    "seen_N = []\ndef step_N(x):\n    seen_N.append(x)\n    return x + len(seen_N)",
    "total_N = 0\ndef step_N(x):\n    global total_N\n    total_N += x\n    return total_N",
    "step_N = functools.partial(operator.mul, K)",
    "lock_N = threading.Lock()\ndef step_N(x):\n    with lock_N: return x + K",
    "pattern_N = re.compile('[0-K]')\ndef step_N(x): return x + len(pattern_N.findall(str(x)))",
    "from random import random, seed\ndef step_N(x):\n    seed(x)\n    return int(random() * 99)",
    "rng_N = np.random.default_rng(K)\ndef step_N(x): return x + int(rng_N.integers(99))",
    "Id_N = typing.NewType('Id_N', int)\ndef step_N(x: Id_N) -> Id_N: return Id_N(x + K)",
    "import xml.dom.minidom\ndef step_N(x): return x + xml.dom.minidom.Node.TEXT_NODE",
    """
    def counter_N():
        count = K
        def step(x):
            nonlocal count
            count += 1
            return x + count
        return step
    step_N = counter_N()
    """,
    """
    @functools.cache
    def slow_N(x): return x * K
    def step_N(x): return slow_N(x % 3) + slow_N.cache_info().hits
    """,
    """
    def twice_N(function):
        @functools.wraps(function)
        def wrapper(x): return function(function(x))
        return wrapper
    @twice_N
    def step_N(x): return x + K
    """,
    """
    @functools.singledispatch
    def step_N(x): return 0
    @step_N.register
    def _(x: int): return x + K
    """,
    """
    @contextlib.contextmanager
    def bonus_N(): yield K
    def step_N(x):
        with bonus_N() as bonus: return x + bonus
    """,
    """
    @dataclasses.dataclass(frozen=True)
    class Config_N:
        rate: int = K
        sizes: list = dataclasses.field(default_factory=list)
    config_N = Config_N()
    def step_N(x): return x + dataclasses.asdict(dataclasses.replace(config_N, sizes=[x]))["rate"]
    """,
    """
    class Mode_N(enum.Enum):
        LOW = 1
        HIGH = K + 1
    weights_N = {Mode_N.LOW: 2, Mode_N.HIGH: K}
    def step_N(x): return x + weights_N[list(Mode_N)[x % 2]] + (Mode_N(1) is Mode_N.LOW)
    """,
    """
    class Base_N(abc.ABC):
        calls = 0
        @abc.abstractmethod
        def __call__(self, x): ...
        @classmethod
        def count(cls):
            cls.calls += 1
            return cls.calls
    class Child_N(Base_N):
        @property
        def shift(self): return K
        def __call__(self, x): return x + self.shift + super().count()
    step_N = Child_N()
    """,
    """
    class Cell_N:
        __slots__ = "value", "owner"
    cell_N = Cell_N()
    cell_N.value, cell_N.owner = K, cell_N
    cells_N = [cell_N]
    def step_N(x):
        cells_N[0].owner.value += 1
        return x + cell_N.value
    """,
    """
    grid_N = np.zeros((3, K), int)
    row_N = grid_N[1, ::-1]
    def step_N(x):
        row_N[0] += x
        return int(grid_N.sum())
    """,
    """
    known_N = {}
    class Plugin_N:
        def __init_subclass__(cls): known_N[cls.__name__] = cls
    class Double_N(Plugin_N):
        factor = K
    def step_N(x): return x * known_N["Double_N"].factor
    """,
    """
    class Counted_N(type):
        def __init__(cls, *args): made_N.append(cls.__name__)
    made_N = []
    class Thing_N(metaclass=Counted_N): pass
    def step_N(x): return x + len(made_N) + isinstance(Thing_N, Counted_N)
    """,
    """
    WIDTH_N = K
    def step_N(x):
        class Local:
            width = WIDTH_N
        return x + Local.width + sum(WIDTH_N for _ in range(2))
    """,
    """
    Pair_N = collections.namedtuple("Pair_N", "low high")
    counts_N = collections.defaultdict(lambda: Pair_N(0, K))
    def step_N(x): return x + counts_N[x % 4].high + len(counts_N)
    """,
    """
    class Odd_N(ValueError): pass
    def step_N(x):
        if x % 7 == K % 7: raise Odd_N(x, "is odd")
        return x
    """,
]
# These reach a worker only if they come before the pool.
SETTINGS = [
    "def pick_N(x): return x + K\ndef step_N(x): return globals()['pick_N'](x)",
    "def step_N(x): return eval('x + HIDDEN_N')\nHIDDEN_N = K",
    "os.environ['SHIFT_N'] = 'K'\ndef step_N(x): return x + int(os.getenv('SHIFT_N'))",
    "decimal.DefaultContext.prec = K\nstep_N = lambda x: x + len(str(decimal.Decimal(1) / 7))",
    "sys.setrecursionlimit(1000 + K)\ndef step_N(x): return x + sys.getrecursionlimit()",
    "string.SHIFT_N = K\ndef step_N(x): return x + string.SHIFT_N",
    "numbers_N = (n * K for n in itertools.count())\ndef step_N(x): return x + next(numbers_N)",
    """
    class Root_N: pass
    class Leaf_N(Root_N): pass
    def step_N(x): return x + len(Root_N.__subclasses__())
    """,
    """
    logging.getLogger("idiom_N").setLevel(K)
    def step_N(x): return x + logging.getLogger("idiom_N").level
    """,
    """
    shared_N = multiprocessing.get_context("fork").Value("i", K)
    def step_N(x):
        with shared_N.get_lock():
            shared_N.value += 1
        return x + shared_N.value
    """,
    """
    warnings.filterwarnings("error", "idiom_N")
    def step_N(x):
        try: warnings.warn("idiom_N")
        except UserWarning: return x + K
    """,
]
CALLS = [
    "pool.apply(task, (K,))",
    "pool.apply_async(task, (), {'x': K}).get()",
    "pool.map(task, range(K), 1)",
    "pool.map(task, iter(range(2 * K)), 3)",
    "pool.map_async(functools.partial(task, shift=K), [1, 2], 1).get()",
    "pool.starmap(task, [(K, 1), (2, K)], 2)",
    "[outcome(next, results) for results in [pool.imap(task, range(4))] * 5]",
    "[outcome(next, results) for results in [pool.imap_unordered(task, [K, 1])] * 2]",
    "pool.apply(Job(K).run)",
    "pool.map(Job.run, [Job(K), Job(1)], 1)",
    "pool.apply(Job, (np.arange(K).reshape(1, K).T,))",
    "pool.map(Job(0), [K, 1, 2], 2)",
]
PREAMBLE = """
import abc, collections, contextlib, dataclasses, decimal, enum, functools, itertools, logging
import multiprocessing, operator, re, string, threading, typing, warnings

def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), error.args

def prepare(offset):
    global OFFSET
    OFFSET = offset
"""
TASK = """
def task(x, shift=0):
    for step in {steps}:
        x = step(x + OFFSET + shift) % 1000
    return x

@dataclasses.dataclass
class Job:
    x: int

    def run(self):
        return Job(task(self.x))

    def __call__(self, x):
        self.x += x
        return task(self.x)
"""
# Each program is the __main__ of a forked process, which saves starting an interpreter for it.
DRIVER = """
import multiprocessing.pool, numpy.random, traceback
tenshm.Pool
for _program in {programs!r}:
    if not os.fork():
        try:
            exec(_program)
        except BaseException:
            traceback.print_exc()
        print("end", flush=True)
        os._exit(0)
    os.wait()
"""


def make_program(seed, pool, pool_comes_first):
    rng = random.Random(seed)

    def fill(text, number=0):
        text = re.sub(r"_N\b", f"_{number}", textwrap.dedent(text))
        return re.sub(r"\bK\b", str(rng.randint(2, 9)), text)

    settings, definitions = rng.sample(SETTINGS, 3), rng.sample(DEFINITIONS, 7)
    idioms = [fill(text, number) for number, text in enumerate(settings + definitions)]
    steps = ", ".join(f"step_{number}" for number in rng.sample(range(len(idioms)), len(idioms)))
    early, late = idioms[: len(settings)], [*idioms[len(settings) :], TASK.format(steps=steps)]
    start = fill(f"pool = {pool}(1, prepare, (K,), {rng.choice([None, None, 3])})")
    calls = [f"print(outcome(lambda: {fill(call)}))" for call in rng.sample(CALLS, 6)]
    middle = [start, *late] if pool_comes_first else [*late, start]
    return "\n".join([PREAMBLE, *early, *middle, *calls, "pool.close(); pool.join()"])


def outputs(pool, pool_comes_first=False):
    programs = [make_program(seed, pool, pool_comes_first) for seed in range(PROGRAMS)]
    batches = (programs[start : start + 20] for start in range(0, PROGRAMS, 20))
    return "".join(run_script(DRIVER.format(programs=x)) for x in batches).split("end\n")


@pytest.fixture(scope="module")
def expected():
    found = outputs("multiprocessing.get_context('fork').Pool")
    assert len(set(found)) == PROGRAMS + 1 and "Error" not in "".join(found)
    return found


@pytest.mark.parametrize("pool_comes_first", [False, True])
def test_programs_print_what_they_do_on_multiprocessing(expected, pool_comes_first):
    """If the pool comes first, the definitions travel by value and are not inherited."""
    for seed, output in enumerate(outputs("tenshm.Pool", pool_comes_first)):
        assert output == expected[seed], make_program(seed, "tenshm.Pool", pool_comes_first)
