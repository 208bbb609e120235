"""`tenshm save`, and reading saved files and live datasets with other programs."""

import ctypes
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from writers import lz4, noise, npy

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[2] / "docs/examples"
ARRAYS = {"odd": noise("u1", 7), "large": noise("f4", (1500, 1000)), "none": noise("i8", (0, 2))}


def load_arrays(tenshm):
    tenshm.load("-", stdin=safetensors.numpy.save(ARRAYS, {"by": "me"}))


def test_reference_reader_and_lz4_command_open_saved_files(tenshm):
    load_arrays(tenshm)
    tenshm("save", "set", "a.safetensors")
    report = tenshm.json("save", "set", "a.safetensors.lz4")
    packed = Path("a.safetensors.lz4").read_bytes()
    assert report["file_bytes"] == len(packed) < report["bytes"]
    assert lz4(packed, "-d") == Path("a.safetensors").read_bytes()
    with safetensors.safe_open("a.safetensors", "numpy") as saved:
        assert saved.metadata() == {"by": "me", "tenshm.format": "1"}
        np.testing.assert_equal({name: saved.get_tensor(name) for name in ARRAYS}, ARRAYS)


def test_damage_to_a_saved_lz4_file_is_found(tenshm):
    load_arrays(tenshm)
    tenshm("save", "set", "a.safetensors.lz4")
    tenshm("rm", "set")
    packed = Path("a.safetensors.lz4").read_bytes()
    tenshm.refuses(packed[: packed.rindex(packed[:4])], "truncated")
    tenshm.refuses(packed[:-99] + bytes([packed[-99] ^ 1]) + packed[-98:], "corrupt")


def test_save_keeps_the_mode_and_the_links_of_the_old_file(tenshm):
    load_arrays(tenshm)
    Path("old").write_text("old")
    os.chmod("old", 0o640)
    os.symlink("old", "a.safetensors")
    with open("old") as reader:
        tenshm("save", "set", "a.safetensors")
        assert reader.read() == "old"
    assert safetensors.numpy.load_file("old").keys() == ARRAYS.keys()
    assert os.stat("old").st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["a.safetensors", "old"]


def test_save_refuses_what_it_cannot_write(tenshm):
    load_arrays(tenshm)
    os.mkfifo("pipe.safetensors")
    tenshm.fails("end it in .safetensors", "save", "set", "a.npz")
    tenshm.fails("cannot create a file in gone", "save", "set", "gone/a.safetensors")
    tenshm.fails("not a regular file", "save", "set", "pipe.safetensors")


def test_save_does_not_write_through_a_dangling_link(tenshm):
    load_arrays(tenshm)
    os.symlink("gone", "a.safetensors")
    tenshm.fails("leads to no file", "save", "set", "a.safetensors")
    assert (os.listdir(), os.readlink("a.safetensors")) == (["a.safetensors"], "gone")


def make_root_obey_permissions():
    pr_capbset_drop, cap_dac_override = 24, 1
    assert os.geteuid() != 0 or ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override) == 0


def test_save_leaves_a_read_only_file(tenshm):
    load_arrays(tenshm)
    old = Path("a.safetensors")
    old.write_text("old")
    old.chmod(0o444)
    tenshm.fails("it is read-only", "save", "set", old, preexec_fn=make_root_obey_permissions)
    assert old.read_text() == "old"


@pytest.mark.parametrize("name", ["format-1.safetensors", "format-1.safetensors.lz4"])
def test_file_of_each_format_version_still_loads(tenshm, name):
    tenshm.load(HERE / name)
    assert tenshm.json("info", "set")["metadata"] == {"by": "tenshm"}
    assert tenshm("dump", "set").decode().splitlines() == [
        *["# x: F32 [2, 2]", "0.5 1", "-2 3", ""],
        *["# words: text [3]", "one", "", "três", ""],
        *["# blobs: bytes [1]", "\\xff", ""],
        *["# runs: I16 [2, *]", "1 2", "3", ""],
        *["# letters: '<U2' [1]", '"hi"'],
    ]


def test_examples_read_a_live_dataset_with_no_tenshm_code(tenshm):
    load_arrays(tenshm)
    path = tenshm("path", "set").decode().strip()
    for command in (
        [tenshm.build / "docs/examples/read_dataset", "set"],
        [sys.executable, EXAMPLES / "read_with_safetensors.py", path],
        [sys.executable, EXAMPLES / "read_with_memmap.py", path],
    ):
        assert int(subprocess.check_output([*command, "odd"])) == ARRAYS["odd"].sum()
    assert safetensors.numpy.load_file(path).keys() == ARRAYS.keys()


def test_outside_reader_holds_a_dataset_that_is_not_kept(tenshm):
    tenshm.load("-", stdin=npy(ARRAYS["large"]))
    path = tenshm.json("info", "set")["path"]
    view = runpy.run_path(EXAMPLES / "read_with_memmap.py")["map_array"](path, "data")
    os.chmod(path, 0o600)  # Without the sticky bit it is no longer kept.
    assert tenshm.json("gc")["removed"] == 0
    assert [(row["kept"], row["held"]) for row in tenshm.json("ls")] == [(False, True)]
    np.testing.assert_array_equal(view, ARRAYS["large"])
    del view
    tenshm("gc")
    assert not tenshm.files()
