"""Client: calling any server, whether its engine is in Python or in C."""

from __future__ import annotations

from typing import Any

from .. import _core
from .caller import Caller, reopen
from .description import Description
from .forms import ClientForm, ObjectForm


class Client(Caller, _core.ValueCaller):
    """Calls the server `name` from any process or thread, with no CUDA.

    A call brings an array, or a tuple or a dict of arrays: one row like the server's example, or a
    batch of them. The answer has the same form, and is the caller's own. A server of objects takes
    and gives any one picklable object.
    """

    def __init__(self, name: str, timeout: float | None = 0) -> None:
        """Connect, waiting up to `timeout` seconds (None: for ever) for the server to appear."""
        self._open(name, timeout)

    @staticmethod
    def _make_form(name: str, description: Description) -> _core.Form:
        return ObjectForm() if description.objects else ClientForm(description.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (Client, self.name, self._only_id)
