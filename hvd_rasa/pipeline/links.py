"""Tensors between neighbouring stages, as buffers that carry their types and shapes."""

from __future__ import annotations

import collections
import contextlib
import json
import threading
import time
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.group import Group, pause
from hvd_rasa.kernels.library import empty

_ALIGNMENT = 64
_POLL_SECONDS = 0.003


def pack(tensors: Sequence[Any]) -> np.ndarray:
    """Members may be None."""
    arrays = [None if x is None else np.asarray(x) for x in tensors]
    outline = [None if x is None else (tf.as_dtype(x.dtype).name, x.shape) for x in arrays]
    header = json.dumps(outline).encode()
    chunks: list[Any] = [
        np.array([len(header)], np.int64).view(np.uint8),
        np.frombuffer(header, np.uint8),
    ]
    for array in arrays:
        if array is not None:
            gap = np.zeros(-sum(map(len, chunks)) % _ALIGNMENT, np.uint8)
            chunks += [gap, np.ravel(array).view(np.uint8)]
    return np.concatenate(chunks)


def unpack(buffer: np.ndarray) -> list[Any]:
    at = 8 + int(buffer[:8].view(np.int64)[0])
    tensors: list[Any] = []
    for entry in json.loads(buffer[8:at].tobytes()):
        if entry is None:
            tensors.append(None)
            continue
        at += -at % _ALIGNMENT
        array: Any = np.ndarray(entry[1], tf.as_dtype(entry[0]).as_numpy_dtype, buffer, at)
        tensors.append(tf.constant(array))
        at += array.nbytes
    return tensors


class Links:
    """MPI moves data only while it is called, so a thread calls it while the stage computes."""

    def __init__(self, chain: Group) -> None:
        self._comm: Any = chain.comm.Dup() if chain.size > 1 else None
        self._lock = threading.Lock()
        self._leaving: list[tuple[Any, np.ndarray]] = []
        self._arriving: dict[int, Any] = collections.defaultdict(collections.deque)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        if not self._comm:
            yield
            return
        closed = threading.Event()

        def keep_moving() -> None:
            while not closed.wait(_POLL_SECONDS):
                self._move()

        mover = threading.Thread(target=keep_moving, daemon=True)
        mover.start()
        try:
            yield
            self._move_until(lambda: not self._leaving)
        finally:
            closed.set()
            mover.join()

    def send(self, tensors: Sequence[Any], stage: int) -> None:
        """Returns at once."""
        buffer = pack(tensors)
        with self._lock:
            self._leaving.append((self._comm.Isend(buffer, stage), buffer))

    def receive(self, stage: int) -> list[Any]:
        queue = self._arriving[stage]
        self._move_until(lambda: queue and not queue[0][0])
        with self._lock:
            return unpack(queue.popleft()[1])

    def _move_until(self, done: Any) -> None:
        start = time.perf_counter()
        while not done():
            pause(start)
            self._move()

    def _move(self) -> None:
        from mpi4py import MPI

        status = MPI.Status()
        with self._lock:
            while message := self._comm.Improbe(status=status):
                size = status.Get_count()
                buffer = empty(-(-size // 4)).view(np.uint8)[:size]
                self._arriving[status.source].append((message.Irecv(buffer), buffer))
            for queue in list(self._arriving.values()):
                for request, _ in queue:
                    request.Test()  # A request that is complete becomes false.
            self._leaving = [each for each in self._leaving if not each[0].Test()]
