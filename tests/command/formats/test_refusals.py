"""`tenshm load` refuses each kind of bad file with one line that gives the cause."""

import gzip
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from writers import entry, idx, lz4, noise, npy, npy_by_hand, npy_claiming, zipped, zstd
from writers import safetensors_by_hand as tensors

ARRAY = noise("u1", 3000)
BYTE = entry("U8", [1], 0, 1)
WHOLE = {
    "npy": npy(ARRAY),
    "idx": idx(8, ARRAY),
    "safetensors": safetensors.numpy.save({"x": ARRAY}),
    "npz": zipped({"x.npy": npy(ARRAY)}),
    "deflated npz": zipped({"x.npy": npy(ARRAY)}, zipfile.ZIP_DEFLATED),
    "gzip": gzip.compress(npy(ARRAY)),
    "lz4": lz4(npy(ARRAY)),
    "zstd": zstd(npy(ARRAY)),
}


def ragged(*offsets, kind="text"):
    header = {
        "__metadata__": {"tenshm.ragged.s": kind},
        "s.values": entry("U8", [4], 0, 4),
        "s.offsets": entry("I64", [len(offsets)], 4, 4 + 8 * len(offsets)),
    }
    return tensors(header, b"abcd" + np.array(offsets, "i8").tobytes())


def noted(key, value):
    return tensors({"__metadata__": {key: value}, "x": BYTE}, b"\0")


BAD = {
    "empty": (b"", "it is empty"),
    "pickle": (pickle.dumps(ARRAY), "a Python pickle"),
    "pickle in gzip": (gzip.compress(pickle.dumps(ARRAY, 2)), "a Python pickle"),
    "checkpoint": (zipped({"m/version": b"3", "m/data.pkl": b""}), "it is TorchScript"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "config": (b'{"hidden": 3}', 'no "weight_map"'),
    "json lines": (b'{"a": 1}\n{"a": 2}\n', "bad on line 2"),
    "only objects": (zipped({"x.npy": npy(np.array([{}]))}), "only pickled Python objects"),
    "zip of others": (zipped({"a\n.png": b"1"}), "a?.png: it is not an .npy file"),
    "binary": (bytes(range(1, 200)), "--raw DTYPE"),
    "objects": (npy(np.array([{}])), "pickled Python objects"),
    "object field": (npy(np.zeros(1, [("a", "O")])), "pickled Python objects"),
    "two npy": (npy(ARRAY) * 2, "goes on past the 3128 bytes"),
    "npy 4": (b"\x93NUMPY\4\0" + bytes(9), "version 4"),
    "npy long header": (b"\x93NUMPY\2\0\xff\xff\xff\xff", "over the limit of 1048576"),
    "npy code": (npy_by_hand("__import__('os')"), "makes no sense"),
    "npy no shape": (npy_by_hand("{'descr': '<f4', 'fortran_order': True}"), "lacks"),
    "npy negative": (npy_claiming("'<f4'", "(-1,)"), "makes no sense at `-1"),
    "npy overflow": (npy_claiming("'<f4'", (1 << 32, 1 << 32)), "too large for any memory"),
    "npy rank": (npy_claiming("'<f4'", (1,) * 33), "over 32 axes"),
    "npy dtype": (npy_claiming("'<i3'", (1,)), "'<i3' is not one that NumPy writes"),
    "npy deep": (npy_claiming("[('a'," * 5000, (1,)), "nested too deeply"),
    "idx rank": (b"\0\0\x08\xff" + bytes([1] * 2000), "255 axes"),
    "long header": (struct.pack("<Q", 1 << 40) + b'{"x"', "over the limit of 100000000"),
    "bad json": (tensors(b'{"x": }'), "bad JSON"),
    "nul padding": (tensors(b"{}\0\0"), "more than spaces"),
    "twice": (tensors(b'{"x": {}, "x": {}}'), "duplicate"),
    "overlap": (tensors({"x": BYTE, "y": BYTE}, b"\0"), "overlaps another"),
    "hole": (tensors({"x": entry("U8", [1], 1, 2)}, b"\0\0"), "belong to no array"),
    "size": (tensors({"x": entry("F32", [1], 0, 1)}, b"\0"), "do not match"),
    "dtype": (tensors({"x": entry("F33", [1], 0, 1)}, b"\0"), 'unknown dtype "F33"'),
    "rank": (tensors({"x": entry("U8", [1] * 33, 0, 1)}, b"\0"), "over the limit of 32"),
    "metadata": (noted("epoch", 3), '"epoch" is not a string'),
    "newer": (noted("tenshm.format", "3"), "upgrade tenshm"),
    "numpy size": (noted("tenshm.numpy.x", "'<U5'"), "does not match its last axis"),
    "numpy objects": (noted("tenshm.numpy.x", "'|O'"), "pickled Python objects"),
    "offsets fall": (ragged(0, 3, 2, 4), 'offsets of "s" do not rise'),
    "offsets start": (ragged(1, 4), 'offsets of "s" do not rise'),
    "offsets end": (ragged(0, 5), 'offsets of "s" do not rise'),
    "offsets none": (ragged(), "not empty"),
    "ragged kind": (ragged(0, 4, kind="trees"), "ragged in no known way"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_file_gets_one_line_with_the_cause(tenshm, case):
    tenshm.refuses(*BAD[case])


@pytest.mark.parametrize("kind", WHOLE)
def test_truncated_file(tenshm, kind):
    for kept in (20, len(WHOLE[kind]) // 2, -1):
        tenshm.refuses(WHOLE[kind][:kept], "truncated")


@pytest.mark.parametrize("kind", ["npz", "deflated npz", "gzip", "lz4", "zstd"])
def test_flipped_bit_under_a_checksum(tenshm, kind):
    content = bytearray(WHOLE[kind])
    content[len(content) // 2] ^= 1
    tenshm.refuses(bytes(content), "download or write it again")


def test_size_that_cannot_be_is_refused_before_memory_is_taken(tenshm, tmp_path):
    header = npy_claiming("'|u1'", (1 << 50,))
    (tmp_path / "plain").write_bytes(header)
    (tmp_path / "packed").write_bytes(gzip.compress(header))
    tenshm.fails("it is truncated", "load", "set", "plain")
    tenshm.fails("too small to unpack", "load", "set", "packed")
    tenshm.fails("bytes of /dev/shm", "load", "set", "-", stdin=header)
    tenshm.fails("bytes of /dev/shm", "publish", "set", "--device=cpu", "-", stdin=header)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("F32", "holds 10 bytes, which is not a multiple of 1 F32"),
        ("U8:-1,3", "not a multiple of 3 U8"),
        ("U8:-1,-1", "is no shape"),
        ("U8:", "is no shape"),
        ("U9", '"U9" is no dtype'),
        ("U8:4294967296,4294967296", "too large"),
    ],
)
def test_raw_form_that_does_not_fit(tenshm, form, text):
    tenshm.refuses(bytes(10), text, "--raw", form)


def test_failed_replacement_keeps_the_old_dataset(tenshm):
    tenshm.load("-", stdin=npy(ARRAY))
    tenshm.fails("truncated", "load", "set", "--replace", "-", stdin=npy(ARRAY + 1)[:-1])
    tenshm.assert_holds(ARRAY)


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(0x1950A86A20F9469CFC6C, 2),
        zipped({"model/data.pkl": b""}),
        b"x,y\r\n1,2\r\n",
        gzip.compress("x,y\n".encode("utf-16")),
        b"PAR1\0",
    ],
    ids=["old checkpoint", "checkpoint", "csv", "packed csv", "parquet"],
)
def test_file_for_python_says_what_to_install(tenshm, monkeypatch, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setenv("TENSHM_PYTHON", str(tmp_path / "absent"))
    tenshm.fails("reading file needs tenshm's Python package", "load", "set", "file")
    tenshm.fails("pip install", "publish", "set", "--device=cpu", "file")
    tenshm.fails("not from a pipe", "load", "set", "-", stdin=content)


@pytest.mark.parametrize(
    "nothing", [gzip.compress(b""), lz4(b""), zstd(b"")], ids=["gzip", "lz4", "zstd"]
)
def test_nested_empty_frames_are_refused_at_a_limit(tenshm, nothing):
    middle = gzip.compress(nothing * 50_000)
    tenshm.refuses(gzip.compress(middle * 10_000, 1), "limit of 16 MiB")
