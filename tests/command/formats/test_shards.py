"""`tenshm load` joins shards along their rows, and finds them, or a model, in a folder."""

import gzip
import json
import resource
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from writers import noise, npy, zstd


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def test_shards_join_whatever_their_layout_and_compression(tenshm):
    whole = noise("u4", (3000, 500))
    a, empty, b, c, d = np.split(whole, [1200, 1200, 1201, 2000])
    shards = {
        "a": npy(a),
        "empty": npy(empty),
        "b": gzip.compress(npy(b)),
        "c": npy(np.asfortranarray(c)),
        "d": zstd(npy(d.astype(">u4"))),
    }
    write(shards | {"labels": npy(whole[0])})
    assert tenshm.load("y=labels", *(f"x={name}" for name in shards)) == ["y", "x"]
    tenshm.assert_holds(whole, "x")
    tenshm.assert_holds(whole[0], "y")


def test_shards_of_several_arrays_and_of_text(tenshm):
    for name, words in {"a": ["one", ""], "b": [], "c": ["three"]}.items():
        tensors = {
            "n": np.array(list(map(len, words)), "i8"),
            "s.values": np.frombuffer("".join(words).encode(), "u1"),
            "s.offsets": np.cumsum([0, *map(len, words)]),
        }
        safetensors.numpy.save_file(tensors, name, {"tenshm.ragged.s": "text"})
    assert sorted(tenshm.load("a", "b", "c", "a")) == ["n", "s"]
    tenshm.assert_holds(np.array([3, 0, 5, 3, 0]), "n")
    assert tenshm("dump", "set", "s") == b"one\n\nthree\none\n\n"


def test_folder_of_more_shards_than_open_files_in_the_order_of_their_numbers(tenshm):
    write({f"in/data/part-{i}.npy": npy(np.array([i])) for i in range(400)})
    write({"in/README.md": b"#", "in/data/_SUCCESS": b"", "in/data/.part-0.npy.crc": b"1"})
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))}
    assert tenshm.load("in", **few) == ["data"]
    tenshm.assert_holds(np.arange(400))
    assert tenshm.load("--folder=files", "in") == ["data", "names"]


@pytest.mark.parametrize("names", [("cat/0.npy", "dog/0.npy"), ("0.npy", "0.json")])
def test_folder_of_samples_stays_records(tenshm, names):
    write({f"in/{name}": npy(np.ones(2)) for name in names})
    assert tenshm.load("in") == ["data", "names"]


@pytest.mark.parametrize(
    ("files", "text"),
    [
        ({"0.npy": np.ones((1, 2)), "1.npy": np.ones((1, 3))}, "F64[1,2] and F64[1,3] do not join"),
        ({"0.npy": np.ones(1), "1.npy": np.ones(1, "f4")}, "do not join"),
        ({"0.npy": np.array("a"), "1.npy": np.array("b")}, "do not join"),
        ({"train-0.npy": np.ones(1), "test-0.npy": np.ones(1)}, "not named like shards"),
    ],
)
def test_folder_whose_join_would_be_a_guess(tenshm, files, text):
    write({f"in/{name}": npy(array) for name, array in files.items()})
    tenshm.fails(text, "load", "set", "in")


def test_weights_are_never_joined(tenshm):
    write({f"in/epoch-{i}.safetensors": safetensors.numpy.save({"w": np.ones(2)}) for i in (1, 2)})
    tenshm.fails('two arrays are called "w"', "publish", "set", "--device=cpu", "in")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_model_folder_gives_its_tensors(tenshm, is_sharded):
    write({"hf/config.json": b"{}", "hf/tokenizer.json": b"{}", "hf/pytorch_model.bin": b"old"})
    tensors = {"a": noise("f4", 3), "b": noise("f2", 2)}
    if is_sharded:
        index = {"weight_map": {name: name for name in tensors}}
        write({f"hf/{name}": safetensors.numpy.save({name: x}) for name, x in tensors.items()})
        write({"hf/model.safetensors.index.json": json.dumps(index).encode()})
    else:
        write({"hf/model.safetensors": safetensors.numpy.save(tensors)})
    tenshm("publish", "model", "--device=cpu", "hf")
    for name, array in tensors.items():
        tenshm.assert_holds(array, name, "model")
