"""The handle that tenshm.torch.share() gives. It imports torch only to handle tensors."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from .. import _core
from .._data.arrays import to_host
from .._data.weights import Weights
from .._handle import check_identity
from .client import Answer, Client
from .nesting import Nesting
from .server import Server


class Interface(NamedTuple):
    """What a caller must know of a model. It travels in the server's description."""

    positions: list[str]  # the names of the parameters that can be given by position
    inputs: Nesting  # of the arguments, as a dict by name
    outputs: Nesting
    weights_id: int

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        positions, inputs, outputs, weights_id = fields
        return cls(positions, Nesting.from_json(inputs), Nesting.from_json(outputs), weights_id)

    def to_json(self) -> list[Any]:
        return [self.positions, self.inputs.to_json(), self.outputs.to_json(), self.weights_id]

    def is_one_array_each_way(self) -> bool:
        """Whether the model takes one array, as its first argument, and gives one array."""
        takes_one = self.inputs.to_json()[1] == dict.fromkeys(self.positions[:1], "")
        return takes_one and self.outputs.structure is None


def _from_tensor(tensor: Any) -> Any:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # it has a gradient, is on a GPU or is no dtype of NumPy's
        return to_host("", tensor)


def _to_tensor(array: Any, like: Any) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array) if type(array) is np.ndarray else torch.from_dlpack(array)
    return tensor if like.is_cpu else tensor.to(like.device)


class SharedModel:
    """A model that one process runs for all. Call it as you would call the model.

    A call brings one row like the example, or a batch. Tensors are answered with tensors, and
    arrays with arrays.
    """

    training = False

    def __init__(self, client: Client, interface: Interface) -> None:
        self._client = client
        client._only_id = client.id
        self._interface = interface
        self._is_one_array_each_way = interface.is_one_array_each_way()

    @classmethod
    def open(cls, name: str, timeout: float | None = 0) -> Self:
        """Reach the model that was shared as `name`, waiting up to `timeout` seconds for it."""
        client = Client(name, timeout)
        fields = json.loads(client._idle[0].description() or "{}").get("model")
        if not fields:
            raise TypeError(f"the server {name!r} is no shared model; call it with tenshm.Client")
        return cls(client, Interface.from_json(fields))

    @property
    def name(self) -> str:
        """Of both the server and the weights."""
        return self._client.name

    def _arrays_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        positions = self._interface.positions
        arguments = dict(zip(positions, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            raise TypeError(f"the model takes {positions} by position, each once")
        given = {name: value for name, value in arguments.items() if value is not None}
        return self._interface.inputs.flatten(given)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float | None) -> Answer:
        arrays, like = self._arrays_of(args, kwargs), None
        tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
        for name, value in arrays.items():
            if isinstance(value, tensor_type):
                arrays[name], like = _from_tensor(value), value
        answer, version = self._client._call(arrays.get("", arrays), timeout)
        outputs = answer if type(answer) is dict else {"": answer}
        if like is not None:
            outputs = {name: _to_tensor(array, like) for name, array in outputs.items()}
        return Answer(self._interface.outputs.rebuild(outputs), version)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_one_array_each_way and len(args) == 1 and not kwargs:
            (value,) = args
            if type(value) is np.ndarray:
                return self._client(value)
            if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
                return _to_tensor(self._client(_from_tensor(value)), value)
        return self._call(args, kwargs, None).output

    forward = __call__

    def call(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Answer:
        """The output, and the version of the weights that computed it."""
        return self._call(args, kwargs, timeout)

    def _open_weights(self) -> Weights:
        with contextlib.ExitStack() as undo:
            weights = undo.enter_context(Weights.open(self.name))
            check_identity(self.name, weights.id, self._interface.weights_id)
            undo.pop_all()
        return weights

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> int:
        """Publish new weights, all at once, and give their version.

        Every call that starts afterwards, in any process, sees them.
        """
        state = importlib.import_module("tenshm.torch._state")
        with self._open_weights() as weights:
            return weights.publish(state.conform(state_dict, weights, strict))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the current weights, on the CPU."""
        state = importlib.import_module("tenshm.torch._state")
        with self._open_weights() as weights:
            copy: dict[str, Any] = state.copy_to_host(weights)
        return copy

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise ValueError("a shared model only evaluates; train a module, and load its state")
        return self

    def eval(self) -> Self:
        return self

    def stats(self) -> dict[str, int]:
        """As Client.stats()."""
        return self._client.stats()

    def _is_owner(self) -> bool:
        return isinstance(self._client, Server) and self._client._pid == os.getpid()

    def wait(self, timeout: float | None = None) -> None:
        """In the process that shared it: serve until another thread closes it, or Ctrl-C."""
        if not (isinstance(self._client, Server) and self._is_owner()):
            raise ValueError("only the process that shared a model can wait for it")
        self._client.wait(timeout)

    def close(self) -> None:
        """Let go of the handle. In the process that shared the model, stop serving it."""
        self._client.close()
        if self._is_owner():
            # Bound models may go on holding the weights, and must not keep the name from a rerun.
            with contextlib.suppress(FileNotFoundError), self._open_weights():
                _core.remove(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.name, self._client.id)

    def __repr__(self) -> str:
        return f"<tenshm.SharedModel {self.name!r}{', closed' * self._client.closed}>"


def _reopen(name: str, identity: int) -> SharedModel:
    model = SharedModel.open(name)
    check_identity(name, model._client.id, identity)
    return model
