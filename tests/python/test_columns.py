"""What goes into a dataset comes out, or is refused by name: lists, masks, frames and tables."""

import datetime
import decimal
import json
import pickle
import random

import numpy as np
import pytest
import safetensors

import tenshm
from tenshm import Dataset, Weights

SCALARS = [
    *(0, 1, -1, 255, 2**24 + 1, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63) - 1),
    *(True, 0.1, -2.5, 1e300, float("inf"), 1 + 2j, None, "", "1", "é\0", "\ud800", b"1", b"\0"),
    *(np.float32(0.1), np.uint64(2**64 - 1), np.int64(-(2**62) - 1), np.int8(3), np.float16(2)),
    *(np.datetime64("3000-01-01"), np.datetime64(1, "ns"), np.timedelta64(5, "s"), np.ma.masked),
]


def generate(rng, pool, depth):
    if not depth:
        return rng.choice(pool)
    length = rng.choice([2, 2, 2, 0, 1, 3])
    if depth == 1 and rng.random() < 0.3 and isinstance(value := rng.choice(pool), np.generic):
        return np.ma.array([value] * length, mask=[rng.random() < 0.1] * length)
    return [generate(rng, pool, depth - (rng.random() < 0.95)) for _ in range(length)]


def plain(value):
    """Python's own values, whose comparison is exact whatever their types."""
    if value is np.ma.masked:
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = {"D": 86400 * 10**9, "s": 10**9, "ns": 1}[np.datetime_data(value)[0]]
        return type(value), int(value.astype("i8")) * unit
    if isinstance(value, list | np.ndarray | tenshm.Records):
        return [plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def test_generated_lists_come_back_or_are_refused():
    rng, stored = random.Random(0), 0
    for _ in range(3000):
        given = generate(rng, rng.sample(SCALARS, rng.choice([1, 2, 2, 3])), rng.choice([1, 2, 3]))
        try:
            data = Dataset.create(None, {"x": given})
        except (TypeError, ValueError) as error:
            assert "'x'" in str(error), given
        else:
            assert plain(data["x"]) == plain(given), given
            stored += 1
    assert stored > 1000


def test_large_ids_stay_integers(pandas):
    ids = [12345678901234567891, 1234567890123456789]
    data = Dataset.create(None, {"a": ids, "b": pandas.Series(ids, dtype=object), "c": [ids, [1]]})
    assert data["a"].tolist() == data["b"].tolist() == data["c"][0].tolist() == ids


def test_masks_and_none_are_kept_through_a_copy_and_a_pickle():
    given = {"n": np.ma.array([1, 2], mask=[0, 1]), "x": [None, 0.5], "s": ["a", None]}
    made = Dataset.create(None, given)
    for data in Dataset.open(made.name), Dataset.create(None, made):
        assert list(data) == ["n", "x", "s"]
        assert [data[0], data[1]] == [
            {"n": 1, "x": None, "s": "a"},
            {"n": None, "x": 0.5, "s": None},
        ]
        assert data["n"].mask.tolist() == [False, True]
    assert pickle.loads(pickle.dumps(made["s"])) == ["a", None]
    assert np.isnan(np.from_dlpack(made.view("x"))[0])
    with pytest.raises(TypeError, match=r"'n\.filled' and 'n\.missing'"):
        made.view("n")
    with pytest.raises(ValueError, match="'n' has masked values"):
        Weights.create(None, given)


def test_frame_keeps_missing_values_and_categories(pandas):
    frame = pandas.DataFrame(
        {
            "id": pandas.array([2**62 + 1, None], "Int64"),
            "flag": pandas.array([None, True], "boolean"),
            "text": ["a", None],
            "size": pandas.Categorical([None, "S"], ["S", "M", "L"], ordered=True),
            "label": pandas.Categorical([7, 5]),
        }
    )
    data = Dataset.create(None, frame)
    assert data[0] == {"id": 2**62 + 1, "flag": None, "text": "a", "size": None, "label": 7}
    assert data[1] == {"id": None, "flag": True, "text": None, "size": "S", "label": 5}
    assert (data.categories("size"), data["size.codes"].tolist()) == (["S", "M", "L"], [-1, 0])
    pytest.importorskip("pyarrow")
    pandas.testing.assert_series_equal(data.to_arrow().to_pandas()["size"], frame["size"])


def arrow_columns(pa, rng, count, missing):
    def column(kind, make):
        values = [None if rng.random() < missing else make() for _ in range(count + 3)]
        array, cut = pa.array(values, kind), rng.randint(0, count)
        return pa.chunked_array([array[3 : 3 + cut], array[3 + cut :]], kind)

    def number():
        return rng.randrange(80_000)

    def word():
        return rng.choice(["", "a", "héllo", "longer than twelve bytes"])

    def pair():
        return [number(), number()]

    times = pa.timestamp("ns", "Asia/Tokyo"), pa.timestamp("s"), pa.duration("us"), pa.date32()
    kinds = pa.float32(), pa.int32(), pa.time32("s"), pa.time64("ns"), *times
    columns = {str(kind): column(kind, number) for kind in kinds}
    for kind in pa.string(), pa.large_string(), pa.string_view(), pa.binary():
        columns[str(kind)] = column(kind, word)
    return columns | {
        "id": column(pa.uint64(), lambda: rng.getrandbits(64)),
        "flag": column(pa.bool_(), lambda: rng.random() < 0.5),
        "nothing": column(pa.null(), lambda: None),
        "hash": column(pa.binary(2), lambda: rng.randbytes(2)),
        "kind": column(pa.dictionary(pa.int8(), pa.string(), True), word),
        "class": column(pa.dictionary(pa.int32(), pa.int64()), lambda: rng.randrange(3)),
        "tokens": column(pa.list_(pa.int32()), lambda: pair()[: rng.randrange(3)]),
        "words": column(pa.list_(pa.string()), lambda: [word(), word()][: rng.randrange(3)]),
        "money": column(pa.decimal128(30, 9), lambda: decimal.Decimal(number() ** 2).scaleb(-9)),
        "vector": column(pa.list_(pa.float32(), 2), pair),
        "boxes": column(pa.large_list(pa.list_(pa.int64())), lambda: [pair()] * rng.randrange(3)),
    }


@pytest.mark.parametrize(("count", "missing"), [(0, 0), (1, 0), (50, 0), (50, 0.3), (3, 1)])
def test_generated_tables_go_back_to_arrow_as_they_were(pa, tmp_path, count, missing):
    table = pa.table(arrow_columns(pa, random.Random(count), count, missing))
    made = Dataset.create(None, table.to_reader())
    made.save(tmp_path / "t.safetensors")
    for data in made, Dataset.load(None, tmp_path / "t.safetensors"):
        back = pa.table(data)
        back.validate(full=True)
        assert (back.schema, len(data)) == (table.schema, count)
        for name in table.column_names:
            assert back[name].equals(table[name]), name
        for name in (
            "id",
            "flag",
            "string_view",
            "kind",
            "class",
            "tokens",
            "boxes",
            "words",
            "money",
        ):
            assert plain(data[name]) == table[name].to_pylist(), name


def test_numbers_go_back_to_arrow_in_place(pa):
    when = datetime.datetime(2020, 1, 1, 9, tzinfo=datetime.timezone(datetime.timedelta(hours=9)))
    table = pa.table({"x": [1, 2], "gaps": [1, None], "v": [[1.0], [2.0]], "when": [when] * 2})
    data = Dataset.create(None, table, writable=True)  # All its views then have one address.
    assert (data["when"][0], data.zones) == (np.datetime64("2020-01-01"), {"when": "+09:00"})
    for name, column in zip(data, data.to_arrow().columns, strict=True):
        assert column.chunk(0).buffers()[-1].address == np.asarray(data[name]).ctypes.data


def test_large_columns_chunks_with_their_own_categories_fields_and_tensors(pa):
    numbers = np.arange(3_000_000)
    assert (Dataset.create(None, pa.table({"n": numbers}))["n"] == numbers).all()
    kinds = pa.chunked_array([pa.array(x).dictionary_encode() for x in (["a"], ["b", "a"])])
    tensors = np.arange(12.0).reshape(3, 2, 2)
    table = pa.table(
        {"k": kinds, "s": [{"a": 1}] * 3, "t": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)}
    )
    data = Dataset.create(None, {"train": table})
    assert (list(data), data["train.k"]) == (["train.k", "train.s.a", "train.t"], ["a", "b", "a"])
    np.testing.assert_array_equal(data["train.t"], tensors, strict=True)
    assert data.to_arrow()["train.t"].equals(table["t"])
    assert Weights.create(None, table.select(["s", "t"]))["s.a"].tolist() == [1] * 3


@pytest.mark.parametrize(
    "values", [[[["a"]]], [["a", None]], [[1, None]], [[[1], [2, 3]]], [[{"a": 1}]]]
)
def test_column_that_cannot_be_kept_is_named(pa, values):
    with pytest.raises((TypeError, ValueError), match="'x'"):
        Dataset.create(None, pa.table({"x": values}))


@pytest.mark.parametrize(("values", "version"), [([1, 2], "1"), ([1, None], "2")])
def test_only_files_that_need_it_have_the_newer_format(tmp_path, values, version):
    data = Dataset.create(None, {"x": values})
    data.save(tmp_path / "x.safetensors")
    live = next(info.path for info in tenshm.objects() if info.id == data.id)
    for path, key in (live, "tenshm.layout"), (tmp_path / "x.safetensors", "tenshm.format"):
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata()[key] == version
    renamed = Dataset.load(None, {"train": tmp_path / "x.safetensors"})
    assert [column.tolist() for column in renamed.values()] == [values]


def test_takes_polars_and_duckdb(pa):
    polars, duckdb = pytest.importorskip("polars"), pytest.importorskip("duckdb")
    rows = [{"id": 2**62 + 1, "s": "a", "k": "u"}, {"id": None, "s": None, "k": "v"}]
    frame = polars.DataFrame(rows, schema_overrides={"k": polars.Categorical})
    for source in frame, duckdb.from_arrow(pa.Table.from_pylist(rows)), frame.to_dict():
        data = Dataset.create(None, source)
        assert [data[0], data[1]] == rows
    assert polars.DataFrame(Dataset.create(None, frame)).equals(frame)


def test_takes_hugging_face_datasets(torch):
    datasets = pytest.importorskip("datasets")
    source = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "y": [0, 1, 0]})
    source = source.cast_column("y", datasets.ClassLabel(names=["no", "yes"])).select([2, 1])
    data = Dataset.create(None, source)
    assert [data[0], data[1]] == list(source)
    assert json.loads(data.metadata["y.classes"]) == ["no", "yes"]
    assert Dataset.create(None, datasets.DatasetDict(train=source))["train.text"] == ["c", "b"]
    assert Dataset.create(None, source.with_format("torch"))[1]["y"].equal(torch.tensor(1))
    doubled = source.with_transform(lambda rows: {"y": [2 * y for y in rows["y"]]})
    assert Dataset.create(None, doubled)[1] == {"y": 2}


def test_arrow_gets_whole_strings_and_the_right_times():
    pytest.importorskip("pyarrow")
    arrays = {"u": np.array(["a\0b"]), "s": np.array([b"a\0b"]), "t": np.array([3], "m8[10s]")}
    found = Dataset.create(None, arrays).to_arrow().to_pylist()
    assert found == [{"u": "a\0b", "s": b"a\0b", "t": datetime.timedelta(seconds=30)}]


def test_times_in_lists_and_unsigned_codes_go_back_to_arrow():
    pa = pytest.importorskip("pyarrow")
    words = [str(i) for i in range(200)]
    columns = {
        "zoned": pa.array([[1], [2, 3]], pa.list_(pa.timestamp("s", "Asia/Tokyo"))),
        "of_day": pa.array([[1], []], pa.list_(pa.time32("s"))),
        "codes": pa.DictionaryArray.from_arrays(pa.array([0, 199], "uint8"), words),
    }
    data = Dataset.create(None, pa.table(columns))
    assert data.zones == {"zoned": "Asia/Tokyo"}
    assert data.to_arrow().equals(pa.table(columns))
    with pytest.raises(TypeError, match="'empty' has the type struct"):
        Dataset.create(None, pa.table({"empty": pa.array([{}], pa.struct([]))}))
