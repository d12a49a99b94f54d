"""Arranges the ranks as replicas of a chain of stages, and links each stage to its neighbours.

A link sends a header, and then each tensor's bytes. Threads download and send them while the stage
computes. The stage receives them itself, which a GPU need not wait for, since it is still at work
on the kernels that were launched before.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import HOST
from hvd_rasa.cluster.collectives.group import Group, Lockstep, pause
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.kernels.arrays import empty
from hvd_rasa.util.console import counted

_HEADER, _BYTES = range(2)  # Tags.
_NONE = 0  # In place of a dtype.
_NAP_SECONDS = 0.002


class Grid:
    """Consecutive ranks form a replica, so that activations tend to stay on a node."""

    def __init__(self, stages: int) -> None:
        """A collective."""
        ranks = world()
        ranks.require_same("making a pipeline", stages=stages)
        if ranks.size % stages:
            raise HvdRasaError(
                f"{counted(ranks.size, 'rank')} cannot be divided into {stages} stages. "
                f"Launch {stages} ranks, or a multiple of that."
            )
        self.stages, self.replicas = stages, ranks.size // stages
        self.replica, self.stage = divmod(ranks.rank, stages)
        self.is_first, self.is_last = self.stage == 0, self.stage == stages - 1
        self.everyone = split(0)
        self.chain = split(self.replica)
        self.peers = Lockstep(split(self.stage))


def split(colour: int) -> Group:
    """A collective. Returns the group of ranks that give the same `colour` (MPI_Comm_split)."""
    everyone = current_job().world
    return Group(everyone.comm.Split(colour, everyone.rank)) if everyone.size > 1 else Group()


class Links:
    def __init__(self, chain: Group) -> None:
        self._comm = chain.twin.comm
        # With a thread for each neighbour, one that is busy does not hold up the other.
        self._senders = {chain.rank + way: ThreadPoolExecutor(1) for way in (-1, 1)}
        self._downloader = ThreadPoolExecutor(1)
        self._sending: list[Future[None]] = []
        self._on_gpu = current_job().device.gpu is not None

    def send(self, tensors: Sequence[tf.Tensor | None], stage: int) -> None:
        """Waits neither for the tensors nor for the neighbour."""
        header: list[int] = []
        for x in tensors:
            header += [_NONE] if x is None else [x.dtype.as_datatype_enum, x.ndim, *x.shape]
        given = [x for x in tensors if x is not None]
        delivery = self._download(given) if self._on_gpu else lambda: given
        self._sending.append(self._senders[stage].submit(self._deliver, header, delivery, stage))

    def has_arrived(self, stage: int) -> bool:
        return self._comm.Iprobe(stage, _HEADER)

    def receive(self, stage: int) -> list[tf.Tensor | None]:
        from mpi4py import MPI

        start, status = time.perf_counter(), MPI.Status()
        while not self._comm.Iprobe(stage, _HEADER, status):
            self._forget_delivered()
            pause(start)
        header = np.empty(status.Get_count(MPI.INT64_T), np.int64)
        self._comm.Recv(header, stage, _HEADER)
        numbers = iter(header.tolist())
        return [
            None if dtype == _NONE else self._tensor(tf.as_dtype(dtype), numbers, stage)
            for dtype in numbers
        ]

    def flush(self) -> None:
        """Waits until the neighbours have all that was sent."""
        start = time.perf_counter()
        while self._sending:
            pause(start)
            self._forget_delivered()

    def _tensor(self, dtype: tf.DType, numbers: Iterator[int], stage: int) -> tf.Tensor:
        shape = list(itertools.islice(numbers, next(numbers)))
        raw = empty(math.prod(shape) * dtype.size, dtype=np.uint8)
        self._comm.Recv(raw, stage, _BYTES)
        return tf.constant(raw.view(dtype.as_numpy_dtype).reshape(shape))

    def _download(self, tensors: Sequence[tf.Tensor]) -> Callable[[], Sequence[tf.Tensor]]:
        """A copy waits for all kernels that were launched before it, so it must start now."""
        to_host, has_started = _copier(tuple(x.dtype for x in tensors)), threading.Event()

        def copy() -> Sequence[tf.Tensor]:
            has_started.set()
            return to_host(*tensors)

        copying = self._downloader.submit(copy)
        has_started.wait()
        return copying.result

    def _deliver(
        self, header: list[int], tensors: Callable[[], Sequence[tf.Tensor]], stage: int
    ) -> None:
        buffers = [np.ravel(x).view(np.uint8) for x in tensors()]
        taken = self._comm.Issend(np.array(header, np.int64), stage, _HEADER)
        requests = [self._comm.Isend(buffer, stage, _BYTES) for buffer in buffers]
        # MPI's waits spin, which takes half of a core that also computes. So without a GPU, the
        # wait begins only once the neighbour is receiving.
        while not (self._on_gpu or taken.Test()):
            time.sleep(_NAP_SECONDS)
        taken.Waitall([taken, *requests])

    def _forget_delivered(self) -> None:
        """Raises what a sender has, or else this stage would wait for an answer for ever."""
        for sent in [x for x in self._sending if x.done()]:
            self._sending.remove(sent)
            sent.result()


@functools.lru_cache(maxsize=None)
def _copier(dtypes: Sequence[tf.DType]) -> Callable[..., Sequence[tf.Tensor]]:
    """An eager copy would first wait for the whole GPU."""

    def to_host(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(HOST):
            return list(map(tf.identity, tensors))

    specs = (tf.TensorSpec(None, dtype) for dtype in dtypes)
    return tf.function(to_host, autograph=False).get_concrete_function(*specs)
