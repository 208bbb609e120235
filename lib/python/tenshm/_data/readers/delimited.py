"""CSV and TSV. pyarrow parses them, and this decides which columns are more than text.

pyarrow's own guess would turn the code 007 into 7, and an id of 20 digits into a float. Here a
column becomes numbers only if that loses nothing, and otherwise stays the text that it is.
"""

from __future__ import annotations

import codecs
import collections
import contextlib
import csv
import io
import itertools
import operator
import re
from typing import Any

import numpy as np

from ..optional import need
from ..sources import refusal
from ..threads import map_in_threads
from . import quotes

pa = need("pyarrow", "reading CSV")
pc = need("pyarrow.compute", "reading CSV")
pa_csv = need("pyarrow.csv", "reading CSV")

_SAMPLE_BYTES, _SAMPLE_ROWS, _MAX_HEADER_BYTES = 1 << 16, 20, 1 << 20
_ROWS_PER_TASK = 1 << 16
_DELIMITERS = ",\t;|"
# How people and programs write a missing number. Among text, only those that the file also uses
# for numbers count, since NA is Namibia too.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", r"\N"]
_BOOLEANS = ["TRUE", "True", "true"], ["FALSE", "False", "false"]
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d+)?|")
_PRECISE = re.compile(r"\.\d{4}")  # With fewer decimals, a later row may show a code such as 038.9.
# A leading zero or plus marks a code or a telephone number. Floats hold 15 digits for sure.
_NO_FLOAT = r"^-?0[\dxX]|^\+\d+$|^-?\d{16,}$"
_MAYBE_THOUSANDS = r"^-?[1-9]\d{0,2}([.,]\d{3})?$|^0$"
_NOT_UTF8 = 'its text is not UTF-8; save it as "CSV UTF-8", or convert it with iconv'
_STRAY_QUOTE = "a quote opens a cell and never closes it; close it, or copy the whole file again"
_ONE_TABLE = "the file must be one table, with the names of all columns in its first line"


def _any(column: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def _all(column: Any, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(column, pattern)).as_py() is not False


def _cast(column: Any, *kinds: Any) -> Any:
    """Give the column as the first of `kinds` that holds it, or None. A failure costs little."""
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            column.slice(0, 100).cast(kind)
            parts = (column.slice(i, _ROWS_PER_TASK) for i in range(0, len(column), _ROWS_PER_TASK))
            cast = map_in_threads(operator.methodcaller("cast", kind), parts)
            return pa.chunked_array([chunk for part in cast for chunk in part.chunks], kind)
    return None


def _has_leading_zero(column: Any) -> bool:
    """Only the cells that start with a zero or a sign are searched, since searching is slow."""
    suspects = []
    for chunk in filter(len, column.chunks):
        _, offsets, text = chunk.buffers()
        starts = np.frombuffer(offsets, np.int32, len(chunk), 4 * chunk.offset)
        firsts = np.frombuffer(text or b"1", np.uint8).take(starts, mode="clip")
        if (rows := np.flatnonzero(firsts < ord("1"))).size:
            suspects.append(chunk.take(rows))
    return bool(suspects) and _any(pa.chunked_array(suspects), r"^-?0.|^\+")


def _to_numbers(column: Any, delimiter: str) -> Any:
    if (integers := _cast(column, pa.int64(), pa.uint64())) is not None:
        return None if _has_leading_zero(column) else integers
    has_commas = delimiter != "," and _any(column.slice(0, 10_000), ",")
    # 1.234 is a thousand and more where semicolons part the fields, and 1,234 is elsewhere.
    if has_commas != (delimiter == ";") and _all(column, _MAYBE_THOUSANDS):
        return None
    if has_commas and _any(column, r"\."):
        return None
    floats = _cast(pc.replace_substring(column, ",", ".") if has_commas else column, pa.float64())
    if floats is None or _any(column, _NO_FLOAT):
        return None
    # A code such as 12e345 would become infinity.
    return None if _any(column.filter(pc.is_inf(floats)), r"\d") else floats


def _to_values(column: Any, delimiter: str) -> Any:
    """Give a column of text as the numbers, flags or times that it spells, or else None."""
    if (numbers := _to_numbers(column, delimiter)) is not None:
        return numbers
    start = set(column.slice(0, 100).drop_null().to_pylist())
    words = _BOOLEANS[0] + _BOOLEANS[1]
    if start <= set(words) and set(column.unique().drop_null().to_pylist()) <= set(words):
        return column.cast(pa.bool_())
    times = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("s", "us", "ns")]
    return _cast(column, pa.date32(), *times)


def _without(column: Any, markers: list[str]) -> Any:
    is_missing = pc.is_in(column, pa.array(markers))
    return pc.if_else(is_missing, None, column) if pc.any(is_missing).as_py() else column


def _convert(column: Any, delimiter: str) -> tuple[Any, set[str]]:
    """Give a column's values or else its text, and the words that it has for a missing number."""
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column))]), set()
    if (values := _to_values(column, delimiter)) is not None:
        return values, set()
    start = pc.utf8_trim_whitespace(column.slice(0, 100))
    if _to_values(_without(start, _MISSING), delimiter) is None:
        return column, set()
    trimmed = pc.utf8_trim_whitespace(column)
    cleaned = _without(trimmed, _MISSING)
    if cleaned.null_count == len(column) or (values := _to_values(cleaned, delimiter)) is None:
        return column, set()
    return values, set(trimmed.filter(cleaned.is_null()).unique().to_pylist()) - {None, ""}


def _first_rows(text: str, delimiter: str, has_quoting: bool = True) -> list[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting)
    found: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # A very long field ends the sample.
        found.extend(itertools.islice(filter(None, rows), _SAMPLE_ROWS))
    return found or [[]]


def _choose_delimiter(text: str) -> str:
    def score(delimiter: str) -> tuple[bool, int]:
        widths = list(map(len, _first_rows(text, delimiter)))
        return widths[0] > 1 and len(set(widths[:-1] or widths)) == 1, widths[0]

    return max(_DELIMITERS, key=score)


def _check_header(header: list[str], path: bytes) -> None:
    if len(header) < 2 and not re.search(rb"\.[ct]sv(\.\w+)?$", path, re.IGNORECASE):
        raise refusal(path, "it is text, but no table; if it is one column, name it NAME.csv")
    names = [name.strip() for name in header if name.strip()]
    numbers = [name for name in names if re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?", name)]
    are_positions = names == list(map(str, range(len(names))))  # as pandas names columns
    if not are_positions and (numbers == names or not all(map(str.isdigit, numbers))):
        raise refusal(
            path,
            f"its first line has numbers, such as {numbers[0]}, where the columns' names "
            f"belong; add a line of names",
        )
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise refusal(path, f"two columns are called {twice[0]!r}; rename one")


def _may_be_rounded(column: Any) -> bool:
    """Whether floats are so large that only their text can tell them from long ids."""
    chunks = column.chunks if column.type == pa.float64() else ()
    # NumPy does this several times faster than pyarrow's min_max().
    return any((np.abs(chunk.to_numpy(zero_copy_only=False)) >= 1e15).any() for chunk in chunks)


def _parse(source: Any, path: bytes) -> tuple[Any, str]:
    """Give the delimiter, and a table of text but for the columns that plainly hold decimals."""
    start = source.read(_SAMPLE_BYTES)
    if b"\n" not in start:
        start += source.read(_MAX_HEADER_BYTES)
    encoding = "utf-16" if start.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf8"
    text = start.decode(encoding, "replace").removeprefix("\ufeff")
    stated = re.match(r'"?sep=(.)"?\r?\n', text)  # This is how Excel names the delimiter.
    delimiter = stated[1] if stated else _choose_delimiter(text)
    # Spreadsheets quote the cells of TSV, but most programs write quotes as any other character.
    has_quoting = delimiter != "\t" or not quotes.are_stray(source, encoding, delimiter)
    header, *rows = _first_rows(text[stated.end() :] if stated else text, delimiter, has_quoting)
    _check_header(header, path)

    def parse(kinds: dict[str, Any], has_breaks: bool) -> Any:
        source.seek(0)
        table = pa_csv.read_csv(
            source,
            pa_csv.ReadOptions(skip_rows=int(bool(stated)), encoding=encoding),
            pa_csv.ParseOptions(
                delimiter=delimiter,
                quote_char=has_quoting and '"',
                newlines_in_values=has_breaks,
                ignore_empty_lines=len(header) > 1,
            ),
            pa_csv.ConvertOptions(
                column_types=kinds,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        # A quote that never closes takes the rest of the file into the last cell.
        last = str(table.columns[-1][-1].as_py()) if table.num_rows else ""
        if ("\n" in last or "\r" in last) and quotes.are_stray(source, encoding, delimiter):
            raise refusal(path, _STRAY_QUOTE)
        return table

    as_text = dict.fromkeys(header, pa.string())
    decimals = {
        name: pa.float64()
        for name, *cells in zip(header, *rows[:-1], strict=False)
        if delimiter != ";"
        and _PRECISE.search(" ".join(cells))
        and all(map(_DECIMAL.fullmatch, cells))
    }
    has_breaks = any("\n" in cell or "\r" in cell for row in (header, *rows) for cell in row)
    # The quick way fails if a later row has a word among the decimals, or a line break in a cell.
    with contextlib.suppress(pa.ArrowInvalid):
        table = parse(as_text | decimals, has_breaks)
        if not any(map(_may_be_rounded, table.columns)):
            return table, delimiter
    try:
        return parse(as_text, has_breaks=True), delimiter
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise refusal(path, _NOT_UTF8) from None
        raise refusal(path, f"{' '.join(str(error).split())[:200]}; {_ONE_TABLE}") from None


def _without_blank_end(table: Any) -> Any:
    """A spreadsheet saves the rows below a table too, if they have ever been used."""
    count = table.num_rows
    while table.num_columns > 1 and count and not any(x[count - 1].is_valid for x in table.columns):
        count -= 1
    return table.slice(0, count)


def read(source: Any, path: bytes) -> Any:
    table, delimiter = _parse(source, path)
    table = _without_blank_end(table)
    try:
        names = table.column_names
    except UnicodeDecodeError:
        raise refusal(path, _NOT_UTF8) from None
    columns = {}
    unnamed = "column1"
    while unnamed in names:
        unnamed += "_"
    for number, (name, column) in enumerate(zip(names, table.columns, strict=True), 1):
        if name.strip() or number == 1:  # pandas and R give the column of row labels no name.
            columns[name if name.strip() else unnamed] = column
        elif column.null_count < len(column):
            raise refusal(path, f"its first line has no name for column {number}; {_ONE_TABLE}")
    del table, column

    def convert(name: str) -> tuple[Any, set[str]]:
        """Each column of text is freed as soon as it has been converted."""
        column, columns[name] = columns[name], None
        return _convert(column, delimiter)

    texts = [name for name in columns if columns[name].type == pa.string()]
    converted = dict(zip(texts, map_in_threads(convert, texts), strict=True))
    markers = sorted(set().union(*(markers for _, markers in converted.values())))
    columns |= {name: column for name, (column, _) in converted.items()}
    return pa.table(
        {
            name: _without(column, markers) if markers and column.type == pa.string() else column
            for name, column in columns.items()
        }
    )
