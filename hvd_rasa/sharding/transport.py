"""The two collectives of a sharded update, on matrices whose rows are divided among the ranks.

Rank r has the rows from `bounds[r]` to `bounds[r + 1]`. A call starts a transfer, and `wait`
ends all that were started.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hvd_rasa.cluster.group import Group, wait_for
from hvd_rasa.cluster.job import Job, horovod
from hvd_rasa.report import stopwatch


class Transport:
    """For one rank, which has nothing to exchange."""

    def fill_in(self, matrix: np.ndarray, bounds: np.ndarray) -> None:
        """Writes the other ranks' rows into `matrix`."""

    def collect(self, matrix: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
        """What each other rank has in this rank's rows."""
        return []

    def all_started(self) -> None:
        """Says that no more transfers start before `wait`."""

    def wait(self) -> None:
        pass


class MpiTransport(Transport):
    def __init__(self, group: Group) -> None:
        self._comm, self._rank = group.comm, group.rank
        self._others = [(group.rank + step) % group.size for step in range(1, group.size)]
        self._arrivals: list[Any] = []
        self._transfers: list[Any] = []

    def fill_in(self, matrix: np.ndarray, bounds: np.ndarray) -> None:
        parts = np.split(matrix, bounds[1:-1])
        for other in self._others:
            self._swap(parts[self._rank], parts[other], other)

    def collect(self, matrix: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
        parts = np.split(matrix, bounds[1:-1])
        received = [np.empty_like(parts[self._rank]) for _ in self._others]
        for other, room in zip(self._others, received):
            self._swap(parts[other], room, other)
        return received

    def all_started(self) -> None:
        self._arrivals = [self._comm.Ibarrier()]

    def wait(self) -> None:
        with stopwatch.phase("waiting"):
            wait_for(self._arrivals)
        wait_for(self._transfers)
        self._arrivals, self._transfers = [], []

    def _swap(self, outgoing: np.ndarray, incoming: np.ndarray, other: int) -> None:
        if incoming.size:
            self._transfers.append(self._comm.Irecv(incoming, other, tag=1))
        if outgoing.size:
            self._transfers.append(self._comm.Isend(outgoing, other, tag=1))


class HorovodTransport(Transport):
    """Goes through NCCL where Horovod was built with it. Each call blocks."""

    def __init__(self) -> None:
        self._hvd = horovod()
        self._rank, self._size = self._hvd.rank(), self._hvd.size()

    def fill_in(self, matrix: np.ndarray, bounds: np.ndarray) -> None:
        mine = matrix[bounds[self._rank] : bounds[self._rank + 1]]
        matrix[:] = self._hvd.allgather(mine, name="weights").numpy()

    def collect(self, matrix: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
        splits = np.diff(bounds).astype(np.int32)
        received, _ = self._hvd.alltoall(matrix.view(np.uint8), splits, name="gradients")
        parts = np.split(received.numpy().view(matrix.dtype), self._size)
        return parts[self._rank + 1 :] + parts[: self._rank]


def choose_transport(job: Job, group: Group) -> Transport:
    if group.size == 1:
        return Transport()
    on_gpus = all(device.gpu is not None for device in job.devices)
    if job.settings.transport == "horovod" or (job.settings.transport == "auto" and on_gpus):
        return HorovodTransport()
    return MpiTransport(group)
