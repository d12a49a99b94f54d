"""A group of ranks that exchange Python objects, and sleep while they wait for each other.

In `Lockstep`, the ranks first compare labels, so that a mismatch is an error and not a hang.
"""

from __future__ import annotations

import functools
import os
import time
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from hvd_rasa.cluster.control.deadlock import activity, turns
from hvd_rasa.errors import HvdRasaError

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI's own waits spin. That suits a short wait within a step, but wastes a core in a long one.
_SPIN_SECONDS = 0.005
_LONGEST_SLEEP = 0.02
OUT_OF_STEP_REMEDY = (
    "Every rank must make the same collective calls. If ranks have different numbers of batches, "
    "end each epoch with optimizer.flush(); with synchronised batch norm, use "
    "hvd_rasa.shard(..., even=True)."
)
_ASKING = "asking who else is "
_LABEL = np.dtype("S96")


def wait_for(requests: Sequence[MPI.Request], doing: str = "") -> None:
    start = time.perf_counter()
    while requests and not type(requests[0]).Testall(requests):
        pause(start, doing)


def pause(waiting_since: float, doing: str = "") -> None:
    waited = time.perf_counter() - waiting_since
    if waited < _SPIN_SECONDS:
        os.sched_yield()
    else:
        activity.note_wait(waiting_since, doing)
        time.sleep(min(waited / 50, _LONGEST_SLEEP))


class Group:
    """Wraps an mpi4py communicator. `Group()` is this rank alone, and needs no MPI."""

    def __init__(self, comm: MPI.Comm | None = None, tag: int = 0) -> None:
        self.comm: MPI.Comm = comm
        self._tag = tag  # Of `send` and `receive`.
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        if comm:
            from mpi4py.util import pkl5

            # Pickle protocol 5 carries objects of over 2 GiB, and arrays without a copy.
            self._objects = pkl5.Intracomm(comm)

    @functools.cached_property
    def twin(self) -> Group:
        """The same ranks, whose calls never meet this group's. The first use is a collective."""
        return Group(self.comm.Dup()) if self.size > 1 else self

    def barrier(self) -> None:
        if self.size > 1:
            wait_for([self.comm.Ibarrier()])

    def broadcast(self, value: Any, root: int = 0) -> Any:
        if self.size == 1:
            return value
        self.barrier()
        received = self._objects.bcast(value, root)
        return value if self.rank == root else received

    def allgather(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which must be small, in rank order."""
        if self.size == 1:
            return [value]
        self.barrier()
        return self.comm.allgather(value)

    def allgather_array(self, mine: np.ndarray, doing: str) -> np.ndarray:
        """Of the same shape on every rank. It takes no pickle, and no barrier first."""
        by_rank = mine[None].repeat(self.size, 0)
        wait_for([self.comm.Iallgather(mine, by_rank)] if self.size > 1 else [], doing)
        return by_rank

    def gather(self, value: Any, root: int = 0) -> list[Any]:
        """Returns every rank's `value` in rank order on `root`, and an empty list elsewhere."""
        self.barrier()
        if self.rank != root:
            self.send(value, root)
            return []
        return [value if rank == root else self.receive(rank) for rank in range(self.size)]

    def scatter(self, values: Sequence[Any], root: int = 0) -> Any:
        """Returns this rank's element of the `values` of `root`."""
        self.barrier()
        if self.rank != root:
            return self.receive(root)
        for rank, value in enumerate(values):
            if rank != root:
                self.send(value, rank)
        return values[root]

    def send(self, value: object, to: int) -> None:
        """Spins until `to` receives, so call it only when the receiver is known to be ready."""
        self._objects.send(value, to, self._tag)

    def receive(self, source: int) -> Any:
        start = time.perf_counter()
        while not self.comm.Iprobe(source, self._tag):
            pause(start)
        return self._objects.recv(source=source, tag=self._tag)

    def subgroup(self, ranks: Sequence[int]) -> Group:
        """A collective of this whole group. Only `ranks` may use the result."""
        if len(ranks) in (1, self.size):
            return self if len(ranks) == self.size else Group()
        return Group(self.comm.Split(int(self.rank in ranks), self.rank))

    def spans_job(self) -> bool:
        from mpi4py import MPI

        return self.size == MPI.COMM_WORLD.size

    def on_this_node(self) -> Group:
        if self.size == 1:
            return self
        from mpi4py import MPI

        return Group(self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank))


def out_of_step(labels: list[str] | dict[int, str]) -> HvdRasaError:
    """`labels` are by rank."""
    (first, doing), *rest = (
        sorted(labels.items()) if isinstance(labels, dict) else enumerate(labels)
    )
    other = next(rank for rank, label in rest if label != doing)
    return HvdRasaError(
        f"Ranks are out of step: rank {first} is {doing}, but rank {other} is {labels[other]}. "
        + OUT_OF_STEP_REMEDY
    )


class Lockstep:
    def __init__(self, group: Group) -> None:
        """All ranks of `group` must construct this together."""
        self.rank, self.size = group.rank, group.size
        self._group = group.twin
        self.comm = self._group.comm
        self._takes_turns = group.size > 1 and group.spans_job()

    def barrier(self, doing: str) -> None:
        """Waits for all ranks. `doing` completes the phrase "rank 0 is ..."."""
        if len(set(by_rank := self.labels(doing))) > 1:
            raise out_of_step(by_rank)

    def labels(self, doing: str) -> list[str]:
        """Waits for all ranks, and says what each is doing."""
        if self._takes_turns:
            turns.enter_barrier(doing)
        by_rank = self._group.allgather_array(np.array([doing], _LABEL).view(np.uint8), doing)
        labels = [label.decode() for label in by_rank.view(_LABEL).ravel().tolist()]
        turns.leave_barrier()
        if not doing.startswith(_ASKING) and any(x.startswith(_ASKING) for x in labels):
            return self.labels(doing)
        return labels

    def all_are(self, doing: str) -> bool:
        """Waits for all ranks. Those in any other collective go on waiting there, undisturbed."""
        return len(set(self.labels(_ASKING + doing))) == 1

    def allgather(self, doing: str, value: Any) -> list[Any]:
        self.barrier(doing)
        return self.comm.allgather(value) if self.size > 1 else [value]

    def broadcast(self, doing: str, value: Any, root: int = 0) -> Any:
        self.barrier(doing)
        return self._group.broadcast(value, root)

    def require_same(self, doing: str, **values: object) -> None:
        """Raises on all ranks if one of `values`, which must be small, differs between them."""
        by_rank = self.allgather(doing, values)
        for rank, theirs in enumerate(by_rank):
            for name, first in by_rank[0].items():
                if theirs[name] != first:
                    raise HvdRasaError(
                        f"While {doing}, `{name}` must be the same on all ranks, but it is "
                        f"{first} on rank 0 and {theirs[name]} on rank {rank}."
                    )
