"""Kills, deletions and shortages, as a Python program meets them."""

import errno
import os
import resource
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import command_for, eventually, names, run_script, running_script, wait_until_blocked

import tenshm


@pytest.fixture
def own_files(monkeypatch, name):
    """Lists the files of a namespace that no other test uses."""
    space = f"{os.environ['TENSHM_NAMESPACE']}-{name}"
    monkeypatch.setenv("TENSHM_NAMESPACE", space)
    return lambda: list(Path("/dev/shm").glob(f"tenshm.{space}.*"))


def run_with_small_shm(code, *, as_root=False):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", *["--map-root-user"] * (not as_root), "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a /dev/shm of its own")
    done = subprocess.run(prefix + command_for(code), capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_interpreters_that_only_attach_take_nothing_with_them(name):
    with tenshm.Dataset.create(name, {"x": np.arange(5)}):
        for _ in range(4):
            assert run_script(f"print(tenshm.Dataset.open({name!r})['x'].sum())") == "10\n"


def test_killed_script_can_be_run_again_unchanged(name):
    code = f"""
        class Slow:
            def __array__(self, dtype=None, copy=None):
                print("filling", flush=True)
                input()
                return np.ones(3)
        data = tenshm.Dataset.create({name!r}, {{"x": np.ones(3), "y": Slow()}})
        print("published", flush=True)
        input()
    """
    for finish in (False, True, True):
        with running_script(code) as process:
            assert process.stdout.readline() == "filling\n"
            assert name not in names()
            if finish:
                print(file=process.stdin, flush=True)
                assert process.stdout.readline() == "published\n"
                with pytest.raises(FileExistsError, match="already exists"):
                    tenshm.Dataset.create(name, [1])


def test_killed_runs_leave_nothing_and_take_nothing_else(own_files):
    code = """
        manager = tenshm.Manager()
        held = tenshm.Dataset.create("data", np.ones(9)), manager.Queue(), manager.dict()
        weights = tenshm.Weights.create("weights", {"w": np.ones(9)})
        with tenshm.Pool(2) as pool, tenshm.serve("weights", abs):
            print(pool.apply(abs, (-1,)), flush=True)
            input()
    """
    tenshm.Dataset.create("kept", [1], keep=True).close()
    with tenshm.Dataset.create("live", [2]):
        for _ in range(3):
            with running_script(code) as process:
                assert process.stdout.readline() == "1\n"
        eventually(lambda: len(own_files()) == 2)
        assert names() == {"kept", "live"}
    tenshm.remove("kept")


def test_reader_sees_whole_versions_and_a_killed_publishers_last(own_files):
    code = """
        state = lambda k: {"a": np.full(5000, k), "b": np.full(7, k)}
        weights = tenshm.Weights.create("weights", state(1))
        while True:
            weights.publish(state(weights.version + 1))
    """

    def check_newest(weights):
        weights.refresh()
        assert {*weights["a"], *weights["b"]} == {weights.version}

    with running_script(code):
        weights = tenshm.Weights.open("weights", timeout=30)
        while weights.version < 1000:
            check_newest(weights)
    with weights:
        check_newest(weights)
        eventually(lambda: len(own_files()) == 3)  # The name, its lifetime link, and one version.


def test_run_goes_on_after_its_files_are_deleted(own_files):
    code = """
        data = tenshm.Dataset.create("data", {"x": np.arange(5)})
        ring = tenshm.Ring.create("ring")
        started = tenshm.Dict.create()
        def wait_for_the_other(rank):
            started[rank] = None
            return started.wait(1 - rank)
        with tenshm.Pool(2) as pool:
            print(pool.map(wait_for_the_other, range(2), 1)[0], flush=True)
            input()
            ring.put(pool.map(abs, range(-3, 0)))
            print(ring.get(), pool.map(lambda x: 2 * x, range(3)), data["x"].sum())
    """
    with running_script(code) as process:
        assert process.stdout.readline() == "None\n"
        for path in own_files():
            path.unlink(missing_ok=True)
        with pytest.raises(FileNotFoundError, match="RemoveIPC"):
            tenshm.Ring.open("ring")
        assert process.communicate("\n", timeout=30) == ("[3, 2, 1] [0, 2, 4] 10\n", "")
    eventually(lambda: not own_files())


def test_full_shm_is_an_error_that_loses_nothing():
    code = """
        try:
            tenshm.Dataset.create("large", np.zeros(100 << 20, np.uint8))
        except OSError as error:
            print("--shm-size" in str(error), tenshm.objects())
        shared = tenshm.Manager().dict()
        try:
            while True:
                shared[len(shared)] = np.full(100_000, len(shared))
        except OSError as error:
            print("--shm-size" in str(error), len(shared) > 50)
        print(all((value == key).all() for key, value in shared.items()))
    """
    assert run_with_small_shm(code) == "True []\nTrue True\nTrue\n"


def test_twenty_writers_fill_a_dict_and_every_value_is_whole():
    code = """
        shared = tenshm.Dict.create()
        for rank in range(20):
            if os.fork() == 0:
                own = tenshm.Dict.open(shared.name)
                try:
                    for size in range(rank, 10**6, 997):
                        own[size] = np.full(size, size)
                except OSError as error:
                    os._exit(error.errno)
        print({os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(20)}, len(shared) > 20)
        print(all(np.array_equal(shared[size], np.full(size, size)) for size in shared))
    """
    assert run_with_small_shm(code) == f"{{{errno.ENOSPC}}} True\nTrue\n"


def test_two_users_each_have_their_own_object_of_one_name():
    code = """
        del os.environ["TENSHM_NAMESPACE"]
        Dataset = tenshm.Dataset
        for user in 65533, 65532:
            if os.fork() == 0:
                os.setuid(user)
                Dataset.create("train", [user], keep=True).close()
                print(Dataset.open("train")["data"], flush=True)
                try:
                    Dataset.open("65533:train")
                except PermissionError:
                    print("private", flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_with_small_shm(code, as_root=True) == "[65533]\n[65532]\nprivate\n"


def test_pool_moves_large_arrays_through_a_small_shm():
    code = """
        with tenshm.Pool(4) as pool:
            arrays = (np.full(1 << 17, i) for i in range(200))
            print(all((x == -i).all() for i, x in enumerate(pool.imap(np.negative, arrays))))
    """
    assert run_with_small_shm(code) == "True\n"


def test_pin_past_the_memlock_limit_names_it_and_the_dataset_works():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        data = tenshm.Dataset.create(None, {"x": np.ones(1 << 20)})
        try:
            data.pin()
        except OSError as error:
            print("ulimit -l" in str(error), data["x"].sum())
    """
    assert run_with_small_shm(code) == "True 1048576.0\n"


def test_running_out_of_descriptors_names_the_limit(name):
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = [tenshm.Dataset.create({name!r}, [1])]
        try:
            while True:
                held.append(tenshm.Dataset.create(None, [1]))
        except OSError as error:
            del held[1:]
            print("ulimit -n" in str(error), len(tenshm.Dataset.open({name!r})))
    """
    assert run_script(code) == "True 1\n"


def test_reading_a_million_strings_takes_no_private_memory(name):
    code = f"""
        def private():
            with open("/proc/self/status") as status:
                return int(status.read().split("RssAnon:")[1].split()[0]) << 10
        before = private()
        total = sum(map(len, tenshm.Dataset.open({name!r})["text"]))
        print(total, private() - before < 4 << 20)
    """
    with tenshm.Dataset.create(name, {"text": ["x" * (1 + i % 40) for i in range(10**6)]}):
        assert run_script(code) == "20500000 True\n"


def test_idle_pool_and_server_sleep():
    def seconds(pids):
        fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
        workers = sum(int(x[11]) + int(x[12]) for x in fields) / os.sysconf("SC_CLK_TCK")
        return workers + sum(resource.getrusage(resource.RUSAGE_SELF)[:2])

    started = tenshm.Dict.create()

    def wait_for_all(_):
        started[started.add("count")] = True
        return started.wait(16, 30) and os.getpid()

    with tenshm.serve(None, abs), tenshm.Pool(16) as pool:
        pids = set(pool.map(wait_for_all, range(16), chunksize=1))
        wait_until_blocked(*pids)
        before = seconds(pids)
        time.sleep(1)
        assert seconds(pids) - before < 0.1  # Loose, for slow machines. One spinner would be 1.
        assert pool.apply(abs, (-1,)) == 1
