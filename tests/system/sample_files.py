#!/usr/bin/env python3
"""Load every file that a folder's EXPECTED.tsv lists, and compare it with the values there.

The columns are file, array ("-" for a lone one), NumPy's name for the dtype, shape, the SHA-256 of
the little-endian, C-order bytes (or REFUSE), and a note.
"""

import argparse
import csv
import hashlib
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, str]

STEMS = {"uint": "U", "int": "I", "float": "F", "bfloat": "BF", "complex": "C"}
SPECIAL = {"bool": "BOOL", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


class Checker:
    def __init__(self, command: str, folder: Path) -> None:
        self._command = command
        self._folder = folder

    def run(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([self._command, *arguments], capture_output=True, check=False)

    def faults(self, file: str, rows: list[Row]) -> Iterator[str]:
        raw = ["--raw", "U8"] if rows[0]["note"] == "decompressed bytes" else []
        loaded = self.run("load", "sample", str(self._folder / file), "--json", *raw)
        if rows[0]["sha256"] == "REFUSE":
            if loaded.returncode != 1 or loaded.stderr.count(b"\n") != 1:
                yield "it was not refused with one line"
            if json.loads(self.run("ls", "--json").stdout):
                yield "its refusal left something behind"
            return
        if loaded.returncode != 0:
            yield loaded.stderr.decode().strip()
            return
        arrays = {array["name"]: array for array in json.loads(loaded.stdout)["arrays"]}
        expected = {"data" if row["array"] == "-" else row["array"]: row for row in rows}
        if arrays.keys() != expected.keys():
            yield f"its arrays are {sorted(arrays)}"
            return
        for name, row in expected.items():
            if not has_type(arrays[name], row):
                yield f"{name} is {arrays[name]}"
            values = self.run("dump", "sample", name, "--raw").stdout
            if hashlib.sha256(values).hexdigest() != row["sha256"]:
                yield f"{name} has other values"


def has_type(array: dict[str, Any], row: Row) -> bool:
    shape = json.loads(row["shape"])
    stem, bits = re.findall(r"([a-z]+)(\d*)", row["dtype"])[0]
    if row["note"].startswith("no safetensors dtype"):
        return "numpy_dtype" in array and array["shape"] == [*shape, int(bits) // 8]
    dtype = SPECIAL.get(row["dtype"]) or STEMS[stem] + bits
    return bool(array["dtype"] == dtype and array["shape"] == shape)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tenshm", default="tenshm", help="the command to check")
    options = parser.parse_args()
    os.environ["TENSHM_NAMESPACE"] = f"samples-{os.getpid()}"

    files: dict[str, list[Row]] = defaultdict(list)
    with (options.folder / "EXPECTED.tsv").open(newline="") as table:
        for row in csv.DictReader(table, delimiter="\t"):
            files[row["file"]].append(row)
    checker = Checker(options.tenshm, options.folder)
    failed = 0
    for file, rows in files.items():
        try:
            faults = list(checker.faults(file, rows))
        finally:
            checker.run("rm", "--force", "sample")
        failed += bool(faults)
        for fault in faults:
            print(f"{file}: {fault}")
    print(f"{len(files) - failed} of {len(files)} samples are as expected")
    return 1 if failed or not files else 0


if __name__ == "__main__":
    sys.exit(main())
