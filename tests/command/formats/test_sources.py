"""`tenshm load` reads each format, as the format's own library writes it."""

import gzip
import json
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from writers import entry, idx, lz4, noise, npy, npy_by_hand, safetensors_by_hand, zipped, zstd

PLAIN = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16 g G U3 S5 M8[ns] m8[D]".split()  # noqa: SIM905
RECORDS = [
    [("a", "<i4"), ("b", ">f8", (2, 3)), ("c", [("d", "S2"), ("e", "<U1")])],
    np.dtype([("a", "u1"), ("b", "<f8")], align=True),
    [(("a title", "a"), "<i2"), ('it\'s "quoted" \\', "u1")],
    [("größe", "<f4")],
    [("大小", "<f4")],
    [(f"field{i}", "u1") for i in range(5000)],
]


def load_both_ways(tenshm, content, expected):
    Path("file").write_bytes(content)
    for source in ("file", "-"):
        assert tenshm.load(source, stdin=content) == ["data"]
        tenshm.assert_holds(expected)


@pytest.mark.parametrize("code", PLAIN)
def test_npy_of_each_dtype_in_both_byte_orders_and_layouts(tenshm, code):
    for order in "<>":
        array = noise(np.dtype(code).newbyteorder(order), (3, 4, 5))
        load_both_ways(tenshm, npy(array), array)
        load_both_ways(tenshm, npy(np.asfortranarray(array)), array)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("dtype", RECORDS)
def test_npy_of_records_comes_back_as_it_was(tenshm, dtype):
    array = noise(dtype, (2, 3))
    load_both_ways(tenshm, npy(np.asfortranarray(array)), array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 32])
def test_npy_versions_and_edge_shapes(tenshm, version, shape):
    array = noise("f4", shape)
    load_both_ways(tenshm, npy(array, version), array)


@pytest.mark.parametrize("shape", [(700_001, 3), (2, 600_001), (1500, 1100), (3, 700, 5, 211)])
def test_fortran_order_over_many_tiles(tenshm, shape):
    array = np.arange(np.prod(shape), dtype="u4").reshape(shape)
    load_both_ways(tenshm, npy(np.asfortranarray(array)), array)


def test_npy_header_of_another_writer(tenshm):
    header = '{u"shape":(2L,),\n\t"fortran_order":True ,"descr":"=u2"}'
    load_both_ways(tenshm, npy_by_hand(header, b"\1\0\2\0"), np.array([1, 2], "u2"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_keeps_names_and_order(tenshm, save):
    arrays = {"z": noise(">f8", (900, 700)).T, "a/b": noise("U2", 3), "é": noise("i1", 0)}
    save("set.npz", **arrays)
    for source in ("set.npz", "-"):
        assert tenshm.load(source, stdin=Path("set.npz").read_bytes()) == list(arrays)
        for name, array in arrays.items():
            tenshm.assert_holds(array, name)


def test_npz_with_more_members_than_plain_zip_counts(tenshm):
    member = npy(np.uint8([5]))
    Path("many").write_bytes(zipped({f"{i}.npy": member for i in range(66_000)}))
    assert len(tenshm.load("many")) == 66_000
    tenshm.assert_holds(np.uint8([5]), "65999")


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]
)
def test_idx_of_each_type(tenshm, code, dtype):
    array = noise(dtype, (4, 3, 2))
    load_both_ways(tenshm, idx(code, array), array)


SKIPPABLE = struct.pack("<II", 0x184D2A5F, 3) + b"abc"
WRAPPINGS = {
    "gzip": lambda content: gzip.compress(content, 1),
    "gzip members, padded": lambda c: gzip.compress(c[:9]) + gzip.compress(c[9:], 1) + bytes(99),
    "lz4": lz4,
    "lz4 linked": lambda content: lz4(content, "-BD", "-B4", "-BX"),
    "lz4 mixed": lambda c: SKIPPABLE + lz4(c[:50], "-l") + lz4(c[50:70]) + lz4(c[70:], "-l"),
    "zstd frames": lambda c: SKIPPABLE + zstd(c[:9]) + zstd(c[9:]) + SKIPPABLE,
    "lz4 in gzip": lambda content: gzip.compress(lz4(content), 1),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_every_format_inside_every_wrapping(tenshm, wrapping):
    array = np.tile(noise("u1", 999), (1100, 1))
    archive = zipped({"data.npy": npy(array)}, zipfile.ZIP_DEFLATED)
    for content in (npy(array), archive, safetensors.numpy.save({"data": array}), idx(8, array)):
        load_both_ways(tenshm, WRAPPINGS[wrapping](content), array)


def test_small_sized_lz4_frames_of_another_writer(tenshm):
    array = noise("u2", 2_000_000)
    content, frames = npy(array), b""
    for start in range(0, len(content), 777_777):
        Path("part").write_bytes(content[start : start + 777_777])
        frames += lz4(b"", "--content-size", "-B4", "-BD", "-BX", "-c", "part")
    load_both_ways(tenshm, frames, array)


@pytest.mark.parametrize(
    ("form", "shape"),
    [("F32", 24), ("f32:2,12", (2, 12)), ("float32:-1,2,3", (4, 2, 3)), ("F32:2x-1", (2, 12))],
)
def test_raw_bytes(tenshm, form, shape):
    array = noise("f4", shape)
    for content in (array.tobytes(), gzip.compress(array.tobytes())):
        Path("file").write_bytes(content)
        for source in ("file", "-"):
            tenshm.load("--raw", form, source, stdin=content)
            tenshm.assert_holds(array)


def test_safetensors_unaligned_and_with_metadata(tenshm):
    header = {"f": entry("F32", [], 1, 5) | {"extra": 1}, "b": entry("F4", [2], 0, 1)}
    header["__metadata__"] = {"by": "me"}
    Path("file").write_bytes(safetensors_by_hand(header, b"\7" + struct.pack("<f", 1.5)))
    assert tenshm.load("file") == ["f", "b"]
    tenshm.assert_holds(np.array(1.5, "f4"), "f")
    assert tenshm.json("info", "set")["metadata"] == {"by": "me"}


def test_safetensors_whose_length_spells_the_gzip_magic(tenshm):
    header = json.dumps({"data": entry("U8", [1], 0, 1)}).encode().ljust(0x088B1F)
    load_both_ways(tenshm, safetensors_by_hand(header, b"\7"), np.uint8([7]))


def write_shards(weight_map):
    Path("model").mkdir(exist_ok=True)
    safetensors.numpy.save_file({"a": noise("f4", 3), "b": noise("i8", 2)}, "model/one")
    safetensors.numpy.save_file({"c": noise("f2", 5)}, "model/two")
    Path("model/index").write_text(json.dumps({"weight_map": weight_map}, indent=2))


def test_sharded_model_through_its_index(tenshm):
    write_shards({"a": "one", "c": "two", "b": "one"})
    assert sorted(tenshm.load("model/index")) == ["a", "b", "c"]
    tenshm.assert_holds(noise("f2", 5), "c")
    tenshm("load", "set", "model/index")
    os.utime("model/two", (1, 1))
    tenshm.fails("built from something else", "load", "set", "model/index")


@pytest.mark.parametrize(
    ("weight_map", "text"),
    [
        ({"a": "one", "d": "two"}, 'puts "d" in two, which lacks it'),
        ({"a": "three"}, "model/three: cannot open it"),
        ({"a": "../model/one"}, "no file of its own folder"),
        ({}, 'no "weight_map" of tensors'),
        ({"a": "index"}, "not a safetensors file"),
    ],
)
def test_index_that_lies(tenshm, weight_map, text):
    write_shards(weight_map)
    tenshm.fails(text, "load", "set", "model/index")


def test_names_of_arrays(tenshm):
    np.save("lr=0.1.npy", noise("u1", 1))
    np.savez("pair.npz", x=[1], y=[2])
    np.savez("one.npz", x=[1])
    sources = ["lr=0.1.npy", "a=lr=0.1.npy", "train=pair.npz", "b=one.npz", "one.npz"]
    assert tenshm.load(*sources) == ["data", "a", "train.x", "train.y", "b", "x"]
    tenshm.fails("as in x=images.npy", "load", "twice", "lr=0.1.npy", "data=one.npz")
    tenshm.fails('two arrays are called "x"', "load", "twice", "pair.npz", "one.npz")
    tenshm.fails("runs/lr=2.npy: cannot open it", "load", "lost", "runs/lr=2.npy")


def records(tenshm, name):
    stored = safetensors.numpy.load_file(tenshm.json("info", "set")["path"])
    values, offsets = stored[f"{name}.values"], stored[f"{name}.offsets"]
    return [part.tobytes() for part in np.split(values, offsets[1:-1])]


def test_folder_is_records_in_the_order_of_their_paths(tenshm):
    files = {"a": b"", "b/c/é": noise("u1", 5_000_000).tobytes(), "b/d": b"22"}
    for name, content in (files | {".DS_Store": b"1", "b/.git/config": b"2"}).items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content)
    Path("in/link").symlink_to("b/d")
    assert tenshm.load("in") == ["data", "names"]
    assert records(tenshm, "data") == [*files.values(), b"22"]
    assert tenshm("dump", "set", "names").decode().split() == [*files, "link"]
    tenshm("load", "set", "in")
    Path("in/b/d").write_bytes(b"333")
    tenshm.fails("built from something else", "load", "set", "in")


def test_folder_keeps_names_that_are_not_utf8_as_bytes(tenshm):
    Path("in").mkdir()
    Path(os.fsdecode(b"in/\xff")).touch()
    assert tenshm.load("x=in") == ["x", "x.names"]
    assert records(tenshm, "x.names") == [b"\xff"]
    assert tenshm.json("info", "set")["arrays"][1]["ragged"] == "bytes"


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda path: None, "a folder with no files"),
        (os.mkfifo, "x is neither a file nor a folder"),
        (lambda path: os.symlink(".", path), "x is a link to a folder above it"),
        (lambda path: os.symlink("gone", path), "cannot examine x"),
    ],
)
def test_folder_that_cannot_be_records(tenshm, make, text):
    Path("in").mkdir()
    make("in/x")
    tenshm.fails(text, "load", "set", "in")


def test_links_that_branch_at_every_level_are_refused_at_a_limit(tenshm):
    for level in range(30):
        Path(str(level)).mkdir()
        for link in "ab":
            Path(f"{level}/{link}").symlink_to(f"../{level + 1}")
    Path("30").mkdir()
    tenshm.fails("more paths than the limit of 100", "load", "set", "0")


def test_npz_leaves_out_pickled_members_and_says_so(tenshm):
    np.savez("runs.npz", x=[1, 2], infos=np.array([{}]), y=[3], more=np.zeros(1, [("a", "O")]))
    done = tenshm.run("load", "set", "runs.npz")
    assert b"left out runs.npz: infos.npy, runs.npz: more.npy: pickled" in done.stderr
    assert [array["name"] for array in tenshm.json("info", "set")["arrays"]] == ["x", "y"]
    tenshm.assert_holds(np.array([3]), "y")
