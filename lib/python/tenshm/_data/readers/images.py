"""A folder of images, decoded by Pillow and labelled by the subfolders that they are in."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from ..arrays import layout, to_entry
from ..contents import Contents
from ..optional import need
from ..progress import Progress
from ..sources import File, Source, refusal
from ..stack import Stack
from ..threads import map_in_threads
from . import shards

Image = need("PIL.Image", "decoding images")

_FILES_PER_TASK = 16
# Each of these modes holds all that those before it do.
_MODES = ["L", "RGB", "RGBA"]
# Pillow knows the suffixes of these, but cannot decode them by itself.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_DEEP_MODES = ("I;16", "I", "F")


def _narrowest_mode(image: Any) -> str:
    if image.mode.startswith(_DEEP_MODES):
        return str(image.mode)
    if image.has_transparency_data:
        return "RGBA"
    return "L" if image.mode in ("1", "L") else "RGB"


def _decode(file: File, mode: str | None) -> tuple[str, Any]:
    """Give the pixels in `mode` if that holds them, and else in the mode that they need."""
    with shards.blaming(file, "an image"), Image.open(file.path) as image:
        # The further frames of a camera's JPEG file, or of Photoshop's, are previews and layers.
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            raise refusal(file.path, "it has several frames; save each as a file of its own")
        needed = _narrowest_mode(image)
        if mode in _MODES and needed in _MODES:
            needed = max(mode, needed, key=_MODES.index)
        return needed, np.asarray(image if image.mode == needed else image.convert(needed))


def _decode_all(name: str, files: list[File], mode: str) -> Stack | str:
    """Give all the images in `mode`, or else the wider mode that one of them needs."""
    stack, done = Stack(name), 0
    tasks = (files[i : i + _FILES_PER_TASK] for i in range(0, len(files), _FILES_PER_TASK))
    with Progress("decoding images") as progress:
        for decoded in map_in_threads(lambda some: [_decode(x, mode) for x in some], tasks):
            for needed, pixels in decoded:
                if needed != mode and not {needed, mode} <= set(_MODES):
                    problem = f"its mode is {needed}, and that of others is {mode}; convert them"
                    raise refusal(files[done].path, problem)
                if needed != mode:
                    return needed
                pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
                stack.extend(pixels[None], layout(name, (), pixels.dtype))
                done += 1
            progress.show(done, len(files))
    return stack


def add(contents: Contents, source: Source, files: list[File]) -> None:
    """Add "images", "labels" and "names". Files whose suffixes are no image's are left out."""
    if not os.path.isdir(source.path):
        raise refusal(source.path, "it is no folder; give the folder that has the images")
    kinds = Image.registered_extensions()
    suffixes = {x for x, kind in kinds.items() if kind in Image.OPEN and kind not in _NOT_DECODED}
    files = [x for x in files if os.fsdecode(os.path.splitext(x.path)[1]).lower() in suffixes]
    if not files:
        raise refusal(source.path, "it has no images; check the path")
    prefix = f"{source.array}." if source.array else ""
    paths = [file.path[len(source.path) + 1 :] for file in files]
    folders = [os.fsdecode(path.partition(b"/")[0]) if b"/" in path else "" for path in paths]
    if "" in folders and any(folders):
        raise refusal(files[folders.index("")].path, "it is in no class's folder; move it into one")

    result: Stack | str = _decode(files[0], None)[0]
    while isinstance(result, str):
        result = _decode_all(prefix + "images", files, result)
    result.add_to(contents)
    if any(folders):
        classes, labels = np.unique(folders, return_inverse=True)
        contents.entries.append(to_entry(prefix + "labels", labels.astype(np.int64)))
        contents.metadata[prefix + "labels.classes"] = json.dumps(classes.tolist())
    try:
        contents.entries.append(to_entry(prefix + "names", [path.decode() for path in paths]))
    except UnicodeDecodeError:
        contents.entries.append(to_entry(prefix + "names", paths))
