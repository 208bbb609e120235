"""Producers that put one object at a time, and one consumer that gets its own copy of each."""

import contextlib
import dataclasses
import functools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from trials import FORK, Trials, installed

import tenshm

BACKLOG_BYTES = 8 << 20  # what each bounded subject may hold
BACKLOG_ITEMS = 4096


class Payload(NamedTuple):
    item: Any
    size: int

    @property
    def backlog(self) -> int:
        return min(BACKLOG_ITEMS, BACKLOG_BYTES // self.size)


@dataclasses.dataclass
class Metric:
    step: int
    name: str
    value: float


PAYLOADS = {
    "small object": Payload((7, "loss", 0.25), 64),
    "dataclass": Payload(Metric(7, "loss", 0.25), 128),
    "4 KB array": Payload(np.ones(1 << 10, np.float32), 4 << 10),
    "1 MB array": Payload(np.ones(1 << 18, np.float32), 1 << 20),
}

# What a producer calls to get its put(), and what receives some objects and says how many.
Ends = tuple[Callable[[], Callable[[Any], object]], Callable[[], int]]


def queue_ends(channel: Any, payload: Payload) -> Ends:
    steps = range(max(1, payload.backlog // 64))

    def receive() -> int:
        get = channel.get
        for _ in steps:
            get()
        return len(steps)

    return lambda: channel.put, receive


@contextlib.contextmanager
def ring(payload: Payload) -> Iterator[Ends]:
    with tenshm.Ring.create() as channel:
        yield queue_ends(channel, payload)


@contextlib.contextmanager
def queue(payload: Payload) -> Iterator[Ends]:
    with tenshm.Queue.create(None, payload.backlog) as channel:
        yield queue_ends(channel, payload)


@contextlib.contextmanager
def standard_queue(payload: Payload) -> Iterator[Ends]:
    yield queue_ends(FORK.Queue(payload.backlog), payload)


@contextlib.contextmanager
def manager_queue(payload: Payload) -> Iterator[Ends]:
    with FORK.Manager() as manager:
        yield queue_ends(manager.Queue(payload.backlog), payload)


@contextlib.contextmanager
def faster_fifo(payload: Payload) -> Iterator[Ends]:
    """With plain pickle, which is faster than its default, and with get_many()."""
    import faster_fifo

    dumps = functools.partial(pickle.dumps, protocol=5)
    channel = faster_fifo.Queue(BACKLOG_BYTES, loads=pickle.loads, dumps=dumps)
    yield lambda: channel.put, lambda: len(channel.get_many(max_messages_to_get=1024))


class ZeroMQ:
    """PUSH and PULL. A large array stays outside its pickle, and is not copied in Python."""

    def __init__(self, kind: str, address: str, payload: Payload) -> None:
        import zmq

        self.socket = zmq.Context().socket(getattr(zmq, kind))
        self.socket.hwm = payload.backlog
        (self.socket.bind if kind == "PULL" else self.socket.connect)(address)
        if payload.size > 1 << 16:
            self.put, self.get = self._put_in_parts, self._get_in_parts
        else:
            send, receive = self.socket.send, self.socket.recv
            self.put = lambda item: send(pickle.dumps(item, 5))
            self.get = lambda: pickle.loads(receive())

    def _put_in_parts(self, item: Any) -> Any:
        buffers: list[Any] = []
        head = pickle.dumps(item, 5, buffer_callback=buffers.append)
        return self.socket.send_multipart([head, *buffers], copy=False)

    def _get_in_parts(self) -> Any:
        head, *buffers = self.socket.recv_multipart(copy=False)
        return pickle.loads(head.bytes, buffers=buffers)


@contextlib.contextmanager
def pyzmq(payload: Payload) -> Iterator[Ends]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/socket"
        consumer = ZeroMQ("PULL", address, payload)
        yield lambda: ZeroMQ("PUSH", address, payload).put, queue_ends(consumer, payload)[1]
        consumer.socket.context.destroy(linger=0)


def produce(connect: Callable[[], Callable[[Any], object]], item: Any) -> None:
    put = connect()
    while True:
        put(item)


def measure(trials: Trials, subject: Any, payload: Payload, count: int) -> float:
    with subject(payload) as (connect, receive):
        producers = [
            FORK.Process(target=produce, args=(connect, payload.item)) for _ in range(count)
        ]
        try:
            for producer in producers:
                producer.start()
            return trials.rate(receive)
        finally:
            for producer in filter(FORK.Process.is_alive, producers):
                producer.kill()
                producer.join()


def run(trials: Trials) -> None:
    subjects = {"tenshm.Ring": ring, "tenshm.Queue": queue, "multiprocessing.Queue": standard_queue}
    if installed("faster_fifo"):
        subjects["faster-fifo"] = faster_fifo
    if installed("zmq"):
        subjects["pyzmq"] = pyzmq
    for name, payload in PAYLOADS.items():
        compared = {**subjects, "Manager queue": manager_queue} if payload.size < 100 else subjects
        for count in 1, 16:
            trials.compare(
                f"{name}, {count} producer{'s' * (count > 1)}",
                "objects/s",
                {
                    x: functools.partial(measure, trials, compared[x], payload, count)
                    for x in compared
                },
            )
