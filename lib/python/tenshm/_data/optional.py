"""Importing the libraries that own other formats, which only those who need them install."""

from __future__ import annotations

import importlib
from typing import Any

_PACKAGES = {"PIL": "pillow"}


def need(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        top = module.partition(".")[0]
        if (error.name or top).partition(".")[0] != top:
            raise
        package = _PACKAGES.get(top, top)
        message = f"{purpose} needs {package}; run `pip install {package}`"
        raise ModuleNotFoundError(message, name=top) from None
