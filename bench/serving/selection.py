"""The options that choose among a benchmark's cases and subjects."""

import argparse
import re
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


class Parser(argparse.ArgumentParser):
    """A parser with --only and --subjects."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description)
        for option, kind in ("--only", "cases"), ("--subjects", "subjects"):
            text = f"run the {kind} whose names contain this regular expression"
            self.add_argument(option, type=self._compile, default="", metavar="REGEX", help=text)

    @staticmethod
    def _compile(text: str) -> re.Pattern[str]:
        try:
            return re.compile(text, re.IGNORECASE)
        except re.error as error:
            raise argparse.ArgumentTypeError(f"{text!r} is no pattern: {error}") from None

    def choose(self, pattern: re.Pattern[str], items: Iterable[Item]) -> list[Item]:
        """The items whose names match. If none does, list them all and exit."""
        items = list(items)
        if not (chosen := [item for item in items if pattern.search(str(item))]):
            self.error(f"{pattern.pattern!r} matches none of: {'; '.join(map(str, items))}")
        return chosen
