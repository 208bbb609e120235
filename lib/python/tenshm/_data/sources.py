"""The files of a load, and who reads them: the library, or Python with the format's own package."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from .. import _core

if TYPE_CHECKING:
    from .contents import Contents

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path] | Mapping[str, Path | Sequence[Path]]
Folder = Literal["files", "images"] | None


class Source(NamedTuple):
    """A struct tenshm_source."""

    path: bytes
    array: str | None = None
    raw: str | None = None
    as_files: bool = False


class File(NamedTuple):
    """A struct tenshm_file."""

    path: bytes
    python_format: str | None
    compressed: bool


def parse(paths: Paths, raw: str | None = None, folder: Folder = None) -> tuple[Source, ...]:
    if folder not in (None, "files", "images"):
        raise ValueError(f"folder={folder!r} is no kind of folder; give 'files' or 'images'")
    named = paths.items() if isinstance(paths, Mapping) else [(None, paths)]
    return tuple(
        Source(os.fsencode(path), array, raw, folder is not None)
        for array, some in named
        for path in ([some] if isinstance(some, str | bytes | os.PathLike) else some)
    )


def refusal(path: bytes, problem: str) -> _core.InvalidInput:
    return _core.InvalidInput(errno.EINVAL, f"{os.fsdecode(path)}: {problem}")


def warn_of_left_out(loaded: _core.Dataset | _core.Weights) -> None:
    if note := loaded._note(_core.LEFT_OUT):
        warnings.warn(f"tenshm {note}", RuntimeWarning, stacklevel=3)


def _identify(path: bytes) -> tuple[int, ...]:
    status = os.fstat(0) if path == b"-" else os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


class Files:
    """The files that some sources stand for, as the library finds them."""

    def __init__(self, sources: tuple[Source, ...], folder: Folder = None) -> None:
        self.sources, self.are_images = sources, folder == "images"
        self.found = [
            (source, [File(*fields) for fields in _core.source_files(source)])
            for source in sources
            if folder != "files" or not os.path.isdir(source.path)
        ]
        self._all = [file for _, files in self.found for file in files]
        self.need_python = self.are_images or any(file.python_format for file in self._all)
        if self.need_python:
            # A folder of records has not been listed, and the key must cover what it holds.
            for source in sources:
                if not self.are_images and os.path.isdir(source.path):
                    listed = _core.source_files(source._replace(as_files=True))
                    self._all += [File(*fields) for fields in listed]
            self._identities = [_identify(file.path) for file in self._all]

    def key(self, *options: object) -> str:
        """Give what is the same for two loads of the same, unchanged files."""
        import hashlib

        if not all(os.path.isfile(file.path) or os.path.isdir(file.path) for file in self._all):
            return os.urandom(16).hex()  # What a pipe holds cannot be known in advance.
        forms = [source[1:] for source in self.sources]
        names = [
            os.path.relpath(x.path, source.path) for source, files in self.found for x in files
        ]
        plain = [
            dict(option) or None if isinstance(option, Mapping) else option for option in options
        ]
        facts = forms, names, self._identities, self.are_images, plain
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def check_unchanged(self) -> None:
        for file, identity in zip(self._all, self._identities, strict=True):
            if os.path.isfile(file.path) and _identify(file.path) != identity:
                raise refusal(
                    file.path, "it changed while it was read; load it once it is complete"
                )

    def read(self, *, join_shards: bool) -> Contents:
        from .readers import read

        return read(self, join_shards)
