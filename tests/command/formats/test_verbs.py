"""The verbs on datasets and weights: load, publish, ls, rm and dump."""

import os
import pty
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from writers import entry, noise, npy, safetensors_by_hand

HERE = Path(__file__).resolve().parent


@pytest.mark.parametrize("verb", "load publish save info path dump ls rm gc".split())  # noqa: SIM905
def test_help_has_an_example_and_misuse_gives_2(tenshm, verb):
    assert f"tenshm {verb}" in tenshm(verb, "--help").decode().split("Example:")[1]
    assert tenshm.run(verb, "--nonsense").returncode == 2


def test_loading_again_is_free_but_other_files_need_replace(tenshm):
    np.save("a.npy", [1])
    np.save("b.npy", [2])
    path = tenshm.json("load", "set", "a.npy")["path"]
    inode = os.stat(path).st_ino
    tenshm("load", "set", "a.npy")
    assert os.stat(path).st_ino == inode
    for other in ("b.npy", "x=a.npy", "-"):
        tenshm.fails("replace", "load", "set", other, stdin=npy(np.array([1])))
    tenshm.load("b.npy")
    tenshm.assert_holds(np.array([2]))


def test_pin_fails_with_the_limit_and_plain_load_goes_without(tenshm):
    np.save("a.npy", noise("u1", 1 << 20))
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))}
    if os.geteuid() == 0:  # Root may lock any amount.
        if not shutil.which("setpriv"):
            pytest.skip("root needs setpriv to give up CAP_IPC_LOCK")
        Path("unprivileged").write_text(
            f'#!/bin/sh\nexec setpriv --bounding-set -ipc_lock "{tenshm.program}" "$@"'
        )
        os.chmod("unprivileged", 0o700)
        tenshm.program = "./unprivileged"
    tenshm.fails("limit of 65536 bytes", "load", "set", "a.npy", "--pin", **limited)
    assert not tenshm.files()
    assert b"not locked in RAM" in tenshm("load", "set", "a.npy", **limited)
    assert tenshm.json("load", "small", "-", "--pin", stdin=npy(noise("u1", 1)), **limited)[
        "locked"
    ]


def test_publish_adds_versions_and_carries_metadata_over(tenshm):
    for version in (1, 2):
        safetensors.numpy.save_file({"w": np.full(2, version)}, f"{version}", {"at": f"{version}"})
    np.save("other.npy", np.zeros(3))
    tenshm("publish", "net", "1", "--device=cpu", "--activation=relu", "--input-scale=1/4")
    second = tenshm.json("publish", "net", "2")
    assert (second["version"], second["kept"]) == (2, True)
    assert second["metadata"] == {"at": "2", "activation": "relu", "input_scale": "0.25"}
    tenshm.fails("replace the weights", "publish", "net", "w=other.npy")
    tenshm.fails("leave --device out", "publish", "net", "2", "--device=cuda")
    tenshm.assert_holds(np.full(2, 2), "w", "net")
    assert safetensors.numpy.load_file(tenshm("path", "net").decode().strip())["w"][0] == 2
    assert tenshm.json("publish", "net", "other.npy", "--replace", "--device=cpu")["version"] == 1


def test_publish_records_no_scale_that_a_server_would_refuse(tenshm):
    np.save("w.npy", np.zeros(3))
    done = tenshm.run("publish", "net", "w.npy", "--device=cpu", "--input-scale=0")
    assert (done.returncode, tenshm.files()) == (2, [])
    assert b"would erase the input" in done.stderr


def test_publish_takes_the_arrays_in_any_order(tenshm):
    for version, names in enumerate(["ab", "ba"]):
        for name in names:
            np.save(name, np.full(3, ord(name) + version))
        tenshm("publish", "net", "--device=cpu", *(f"{name}={name}.npy" for name in names))
    for name in "ab":
        tenshm.assert_holds(np.full(3, ord(name) + 1), name, "net")


def test_publish_takes_no_private_copy(tenshm):
    def limit_private_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20))

    np.save("w.npy", np.ones(256 << 20, "u1"))
    for _ in range(2):
        limit = None if tenshm.is_sanitized() else limit_private_memory
        tenshm("publish", "net", "w.npy", "--device=cpu", preexec_fn=limit)


def test_publish_from_a_pipe_follows_one_that_overtook_it(tenshm):
    content = npy(np.full(1 << 20, 2))
    command = [tenshm.program, "publish", "net", "-", "--device=cpu"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as slow:
        slow.stdin.write(content[:-8])  # More than a pipe holds, so it is filling its version.
        tenshm(*command[1:], stdin=npy(np.full(1 << 20, 1)))
        slow.stdin.write(content[-8:])
    assert (slow.returncode, tenshm.json("info", "net")["version"]) == (0, 2)
    tenshm.assert_holds(np.full(1 << 20, 2), name="net")


def test_keeper_starts_under_qemu(tenshm):
    qemu = shutil.which(f"qemu-{os.uname().machine}")
    if not qemu or tenshm.is_sanitized():
        pytest.skip("needs qemu-user, and no sanitizer")
    command = [qemu, tenshm.program, "publish", "net", "-", "--device=cpu"]
    subprocess.run(command, input=npy(noise("u1", 1)), check=True, timeout=60)


def test_ls_and_rm(tenshm):
    for name in ("b", "a"):
        tenshm("load", name, "-", stdin=npy(noise("u1", 1)))
    rows = [line.split()[:2] for line in tenshm("ls").decode().splitlines()]
    assert rows == [["NAME", "KIND"], ["a", "dataset"], ["b", "dataset"]]
    tenshm.fails("no object 'gone'", "rm", "a", "gone", "b")
    tenshm("rm", "--force", "a")
    assert tenshm.json("ls") == []


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.array([0.1, 1e30, np.nan, -np.inf], "f4"), "0.1\n1e+30\nnan\n-inf\n"),
        (np.array([[0.1 + 0.2, 1]]), "0.30000000000000004 1\n"),
        (np.array([-(1 << 63), 5]), "-9223372036854775808\n5\n"),
        (np.array([[[True, False]], [[False, True]]]), "true false\n\nfalse true\n"),
        (np.array(1 - 2j), "1-2j\n"),
        (np.array(["é\x1b", ""]), '"é\\x1b"\n""\n'),
    ],
)
def test_dump_is_readable_and_exact(tenshm, array, text):
    tenshm.load("-", stdin=npy(array))
    assert tenshm("dump", "set", "data").decode() == text


def test_dump_prints_floats_exactly_and_briefly(tenshm):
    values = noise("u4", 20000).view("f4")
    values = np.concatenate([values, np.arange(1, 1000, dtype="f4") / np.float32(1000)])
    values = values[np.isfinite(values) & (abs(values) >= np.finfo("f4").tiny)]
    tenshm.load("-", stdin=npy(values))
    found = [float(word) for word in tenshm("dump", "set", "data").split()]
    np.testing.assert_array_equal(np.float32(found), values)
    assert found[-999:] == [n / 1000 for n in range(1, 1000)]


def test_dump_takes_rows_and_records(tenshm):
    tenshm.load(HERE / "format-1.safetensors")
    assert tenshm("dump", "set", "x", "--rows=1:", "--raw") == np.float32([-2, 3]).tobytes()
    assert tenshm("dump", "set", "words", "--rows=2", "--raw").decode() == "três"
    assert tenshm("dump", "set", "runs", "--rows=:1") == b"1 2\n"
    tenshm.fails("has 2 rows", "dump", "set", "x", "--rows=2")
    tenshm.fails("has 5 arrays", "dump", "set", "--raw")
    tenshm.fails("it has 'x', 'words'", "dump", "set", "y")
    tenshm.fails("cannot hold a ragged array", "dump", "set", "words", "--npy")


def test_names_from_files_cannot_drive_the_terminal(tenshm):
    header = {"\x1b[2J": entry("U8", [1], 0, 1), "__metadata__": {"\x1b": "\x1b"}}
    assert tenshm.load("-", stdin=safetensors_by_hand(header, b"\0")) == ["\x1b[2J"]
    assert b"\x1b" not in tenshm("info", "set") + tenshm("dump", "set")


def test_progress_shows_on_a_terminal_and_ctrl_c_leaves_nothing(tenshm):
    ours, theirs = pty.openpty()
    command = [tenshm.program, "load", "set", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=theirs) as loading:
        os.close(theirs)
        loading.stdin.write(npy(np.zeros(16 << 20, "u1"))[: 9 << 20])
        loading.stdin.flush()
        shown = b""
        while b"loading:  50%, 8.0 MiB of 16.0 MiB" not in shown:
            shown += os.read(ours, 100)
            assert len(shown) < 5000
        loading.send_signal(signal.SIGINT)
        assert loading.wait() == -signal.SIGINT
    os.close(ours)
    assert not tenshm.files()
