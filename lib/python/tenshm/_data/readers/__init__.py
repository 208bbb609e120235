"""Reading the files that the library cannot, each through the package that owns its format."""

from __future__ import annotations

from typing import Any

from .. import inputs
from ..contents import Contents
from ..sources import File, Files, Source, warn_of_left_out
from .shards import load_natively


def _add_native(contents: Contents, sources: list[Source]) -> None:
    """The library reads its own formats into a dataset that lasts until it has been copied."""
    loaded = load_natively(*sources)
    warn_of_left_out(loaded)
    inputs.add_dataset(contents, loaded)
    contents.metadata |= {k: v for k, v in loaded._notes().items() if not k.startswith("tenshm.")}


def read(files: Files, join_shards: bool) -> Contents:
    contents = Contents()
    if files.are_images:
        from . import images

        for source, found in files.found:
            images.add(contents, source, found)
        return contents
    native = [source for source in files.sources if source not in dict(files.found)]
    # Files of one format, under one name for their arrays, may be shards.
    groups: dict[tuple[str | None, bool], list[File]] = {}
    for source, found in files.found:
        for file in found:
            if file.python_format:
                groups.setdefault((source.array, file.python_format == "checkpoint"), []).append(
                    file
                )
            else:
                native.append(source._replace(path=file.path))
    if native:
        _add_native(contents, native)
    for (name, are_checkpoints), group in groups.items():
        reader: Any
        if are_checkpoints:
            from . import checkpoints as reader
        else:
            from . import tables as reader
        reader.add(contents, name, group, join_shards)
    return contents
