"""Finding the stray quotes of a CSV or TSV file.

pyarrow takes a quote at the start of a cell to last until the next one, or the end of the file, so
a stray one silently swallows rows. The csv module is slower, but can be told to object.
"""

from __future__ import annotations

import collections
import csv
import io
import sys
from typing import Any

_BLOCK_BYTES = 1 << 20


def _has_quotes(source: Any) -> bool:
    source.seek(0)
    return any(b'"' in block for block in iter(lambda: source.read(_BLOCK_BYTES), b""))


def are_stray(source: Any, encoding: str, delimiter: str) -> bool:
    """Whether some cell starts with a quote and does not end with one."""
    if not _has_quotes(source):
        return False
    source.seek(0)
    codec = "utf-8-sig" if encoding == "utf8" else encoding
    text = io.TextIOWrapper(source, codec, "replace", newline="")
    limit = csv.field_size_limit(sys.maxsize)
    try:
        collections.deque(csv.reader(text, delimiter=delimiter, strict=True), maxlen=0)
    except csv.Error:
        return True
    finally:
        csv.field_size_limit(limit)
        text.detach()
    return False
