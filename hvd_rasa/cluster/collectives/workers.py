"""The threads of a node's ranks, as workers that share memory.

The memory is a file that has no name, so the size of `/dev/shm` does not matter, and nothing is
left behind. Ranks that cannot open each other's, as in separate containers, count as nodes.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import math
import mmap
import os
import time
import uuid
from typing import Callable, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from hvd_rasa.cluster.collectives.group import Group, Lockstep
from hvd_rasa.cluster.devices.allotment import allowed_cores
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.kernels.adam import flushing_denormals

_LIBC = ctypes.CDLL(None)
_SPIN_SECONDS = 0.002  # A rank that has slept takes long to wake, if its core had nothing else.
T = TypeVar("T")


class Workers:
    def __init__(self, group: Group, threads: int, shares_memory: bool = True) -> None:
        """A collective. Each rank of `group` has as many `threads`."""
        self.group = group
        self._node = group.on_this_node() if shares_memory else Group()
        if self._node.size > 1 and not all(self._node.allgather(self._map(1) is not None)):
            self._node = Group()
        self.rank, self.ranks, self.threads = self._node.rank, self._node.size, threads
        self.count = self.ranks * threads
        self.own = range(self.rank * threads, (self.rank + 1) * threads)
        self._pool = concurrent.futures.ThreadPoolExecutor(max(threads - 1, 1))

        # The first rank of each node speaks for it.
        self._first_ranks = group.allgather(self._node.broadcast(group.rank))
        self._leaders = sorted(set(self._first_ranks))
        self.nodes, leaders = len(self._leaders), group.subgroup(self._leaders)
        self.between = Lockstep(leaders) if self.nodes > 1 and self.rank == 0 else None
        if self.ranks > 1:
            self._spins = len(set().union(*self._node.allgather(allowed_cores()))) >= self.count
            self._room = self.allocate(self.ranks, 128, dtype=np.uint8)
            self._semaphores = [ctypes.c_void_p(row.ctypes.data) for row in self._room]
            _LIBC.sem_init(self._semaphores[self.rank], 1, 0)
            self._node.barrier()

    def node_of(self, rank: int) -> int:
        """Among those `between` which sums travel."""
        return self._leaders.index(self._first_ranks[rank])

    def allocate(self, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """A collective of the node. Zeros, of which only the pages that are used take memory."""
        size = math.prod(shape)
        memory = self._map(max(size * np.dtype(dtype).itemsize, 1))
        assert memory is not None
        return np.frombuffer(memory, dtype, size).reshape(shape)

    def each(self, work: Callable[[int], T]) -> list[T]:
        """Runs `work` for each of this rank's workers at once."""

        def run(worker: int) -> T:
            with flushing_denormals():
                return work(worker)

        others = [self._pool.submit(run, worker) for worker in self.own[1:]]
        return [run(self.own[0]), *(future.result() for future in others)]

    def part(self, worker: int, count: int) -> slice:
        return slice(count * worker // self.count, count * (worker + 1) // self.count)

    def barrier(self) -> None:
        """Of the node. MPI's would spin, and so starve the others where ranks outnumber cores."""
        if self.ranks == 1:
            return
        first, *others = self._semaphores
        with stopwatch.phase("waiting"):
            if self.rank:
                _LIBC.sem_post(first)
                self._wait(self._semaphores[self.rank])
                return
            for _ in others:
                self._wait(first)
        for semaphore in others:
            _LIBC.sem_post(semaphore)

    def close(self) -> None:
        self._pool.shutdown()

    def _wait(self, semaphore: ctypes.c_void_p) -> None:
        until = time.perf_counter() + _SPIN_SECONDS
        # It does not yield, since any other program on this core would then keep it for long.
        while self._spins and time.perf_counter() < until:
            if not _LIBC.sem_trywait(semaphore):
                return
        while _LIBC.sem_wait(semaphore):  # A signal ends the call early.
            pass

    def _map(self, size: int) -> mmap.mmap | None:
        if self._node.size == 1:
            return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.ExitStack() as cleanup:
            name = path = f"hvd-rasa-{uuid.uuid4().hex}"
            if self._node.rank == 0:
                # conda-forge's Python has no `os.memfd_create`. The flag closes it on `exec`.
                descriptor = _LIBC.memfd_create(name.encode(), 1)
                cleanup.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
            name, path = self._node.broadcast((name, path))
            cleanup.callback(self._node.barrier)
            with contextlib.suppress(OSError):
                if name in os.readlink(path):  # In another container, it is another process's.
                    return mmap.mmap(cleanup.enter_context(open(path, "r+b")).fileno(), size)
        return None
