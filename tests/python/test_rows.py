"""A map-style dataset's rows come back from a tenshm dataset in the form that they had."""

import collections
import random

import numpy as np
import pytest

from tenshm import Dataset
from tenshm._data import progress, spool

Sample = collections.namedtuple("Sample", "x y")


class Rows:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
    else:
        assert found == expected


def test_rows_come_back_in_the_same_form(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 500)
    image = pytest.importorskip("PIL.Image")

    def make(i):
        target = {
            "boxes": torch.full((i % 3, 4), i / 7),
            "tokens": list(range(i % 4)),
            "text": None if i == 5 else "é" * i,
            3: [np.float32(i), b"\0", i % 2 == 0, None if i else 0.5],
        }
        pixels = np.full((1 + i % 2, 1 + i % 5, 3), i, np.uint8)
        half = torch.tensor([i, 1], dtype=torch.bfloat16)
        return Sample(pixels, torch.tensor(i)), image.fromarray(pixels), half, 2**63 + i, target

    made = Dataset.create(None, Rows(40, make))
    made.save(tmp_path / "rows.safetensors")
    for data in made, Dataset.load(None, tmp_path / "rows.safetensors"):
        assert len(data) == 40
        for i in range(40):
            assert_same(data[i], make(i))


def test_data_loader_gives_the_same_batches_and_may_change_them(torch):
    source = torch.utils.data.TensorDataset(torch.randn(10, 3), torch.arange(10))
    data = Dataset.create(None, torch.utils.data.Subset(source, range(10)))
    data[0][0].zero_()
    assert_same(*(list(torch.utils.data.DataLoader(x, 4)) for x in (data, source)))
    assert_same(Dataset.create(None, Rows(2, torch.tensor))[1], torch.tensor(1))


def test_rows_that_differ_between_reads_are_refused():
    own, reads = random.Random(0), collections.Counter()

    def seldom(i):
        reads[i] += 1
        random.random()
        return np.full(2, i == 777 and reads[i] > 1), i

    for make in lambda i: (own.random(), i), seldom:
        with pytest.raises(ValueError, match=r"'0' .* differs between two reads.*freeze"):
            Dataset.create(None, Rows(1000, make))


def test_rows_that_draw_from_their_own_seed_are_stored():
    def make(i):
        random.seed(i)
        return random.random()

    assert Dataset.create(None, Rows(100, make))[42] == make(42)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda i: (1,) * (1 + i), "differ in the type, keys or length"),
        (lambda i: {"ab"[i]: 1}, "differ in the type, keys or length"),
        (lambda i: {"x": np.zeros(1, ["f4", "f8"][i])}, "'x' differ in their dtype"),
        (lambda i: {"x": [0.5, 2**60 + 1][i]}, "'x' mixes"),
        (lambda i: {"x": np.ma.masked_all(1)}, "'x' has masked values"),
        (lambda i: {"x": {i}}, "'x' in the rows is a set"),
    ],
)
def test_rows_that_cannot_be_kept_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset.create(None, Rows(2, make))


def test_long_build_shows_progress(monkeypatch, capsys):
    Dataset.create(None, Rows(20, int))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    Dataset.create(None, Rows(20, int))
    assert "tenshm: reading rows: 25%" in capsys.readouterr().err


def test_rows_that_share_one_buffer_keep_their_values(torch):
    for buffer in np.zeros(1), torch.zeros(1), [0], {0: 0}:

        def fill(index, buffer=buffer):
            buffer[0] = index
            return buffer, index

        data = Dataset.create(None, Rows(40, fill))
        assert [data[i][0][0] for i in range(40)] == list(range(40))


def test_rare_draws_from_a_generator_of_the_datasets_own_are_refused(torch):
    generator = torch.Generator().manual_seed(0)
    draws = np.random.default_rng(0).random, random.Random(0).random
    for draw in (*draws, lambda: torch.rand(1, generator=generator).item()):
        with pytest.raises(ValueError, match="differs between two reads"):
            Dataset.create(None, Rows(1000, lambda i, draw=draw: draw() if i == 1 else 0.0))


def test_array_after_a_missing_value_does_not_become_a_list():
    with pytest.raises(ValueError, match="rows differ in the type"):
        Dataset.create(None, Rows(2, lambda i: {"a": np.ones(2) if i else None}))
