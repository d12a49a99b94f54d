"""The links that reduce and apply, for Adam on weights that a node's workers read in place.

Each worker adds the dense weights' gradient into a vector of its own. It then owns a part of the
weights: it adds up that part of everyone's vectors, and updates it. A table's gradient is never
sent. The workers publish the gradient of its *outputs*, from which each makes that of its own rows.
Between nodes one rank adds up both, and every node makes the same update.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np

from hvd_rasa.batching.ragged import Sparse
from hvd_rasa.cluster.collectives.backend import backend_for
from hvd_rasa.cluster.collectives.workers import Workers
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.data_parallel.options import AdamSettings
from hvd_rasa.data_parallel.update.chain import Reduced
from hvd_rasa.kernels.adam import adam
from hvd_rasa.kernels.arrays import zeros
from hvd_rasa.kernels.rows import find_columns, look_up_gradient

WIDTH = 64  # The dense weights are rows of this length. Each begins a row, and has one L2 factor.


class WeightMatrix(NamedTuple):
    """The description of a matrix of weights."""

    width: int
    l2: np.ndarray  # For each row.
    is_trainable: np.ndarray


class Product(NamedTuple):
    """Some rows of a sparse matrix times a table, for the whole batch."""

    table: int
    matrix: Sparse
    ids: np.ndarray
    key: int
    threshold: int  # With `key`, this says which entries dropout has left out.
    dy: np.ndarray


class SharedGradient(NamedTuple):
    """The tables' part of a step's gradient. The dense part is in `SharedAdam.gradients`."""

    products: Sequence[Product]
    published: np.ndarray  # It holds every `dy`.
    is_finite: bool  # On this rank.
    rate_scale: float


class _Shard:
    """One worker's rows of a matrix, and how far each is with its updates."""

    def __init__(
        self, state: np.ndarray, about: WeightMatrix, own: np.ndarray, is_table: bool
    ) -> None:
        count, width, flat = len(about.l2), about.width, state.reshape(-1)
        # A table's row lies beside its moments, since a step reaches each row by itself.
        gap, stride = (width, 3 * width) if is_table else (count * width, width)
        self.done, self.moving = np.zeros(count, np.int32), np.zeros(count, np.uint8)
        self._state = flat, flat[gap:], flat[2 * gap :], stride, about.l2.astype(np.float32)
        self.own, self.trained = own, own[about.is_trainable[own]]
        self.about, self.penalty = about, 0.0
        # The rows of a table that this step uses, and where each row is among those.
        self.found, self.places = own[:0], np.full(count, -1, np.int32)
        self.room = np.empty(count, np.int64)

    def advance(
        self, rows: np.ndarray, gradient: np.ndarray | None, rates: np.ndarray, by: AdamSettings
    ) -> None:
        gradient = np.empty((0, self.about.width), np.float32) if gradient is None else gradient
        decay = 1 - by.beta_1, 1 - by.beta_2, by.epsilon
        self.penalty += adam(*self._state, self.done, self.moving, rows, gradient, rates, *decay)


class SharedAdam:
    def __init__(
        self,
        workers: Workers,
        dense: WeightMatrix,
        tables: Sequence[WeightMatrix],
        settings: AdamSettings,
        in_bfloat16: bool,
    ) -> None:
        """A collective. Fill in `dense` and `tables` on one rank, and then call `broadcast`."""
        self._workers, self._settings, self._in_bfloat16 = workers, settings, in_bfloat16
        self.updates, count = settings.updates, len(dense.l2)
        # Each has the weights, and their first and second moments.
        self.dense = workers.allocate(3, count * WIDTH)
        self.tables = [workers.allocate(len(x.l2), 3, x.width) for x in tables]
        self.gradients = workers.allocate(workers.count, count * WIDTH)
        self._is_bad = workers.allocate(workers.group.size)
        self._shards: dict[int, list[_Shard]] = {}
        for worker in workers.own:
            self._shards[worker] = [
                *(
                    _Shard(state, about, np.arange(worker, len(state), workers.count), True)
                    for state, about in zip(self.tables, tables)
                ),
                _Shard(self.dense, dense, np.arange(count)[workers.part(worker, count)], False),
            ]
            for shard in self._shards[worker]:
                shard.moving[:] = shard.about.is_trainable & (self.updates > 0)
        self._own_entries: dict[tuple[Sparse, int], tuple[np.ndarray, ...]] = {}
        self._rates = np.zeros(0, np.float32)  # Of each update since the last `finish`.
        self._backend = backend_for(workers.between) if workers.between else None

    def broadcast(self, root: int) -> None:
        """A collective."""
        workers = self._workers
        workers.barrier()
        if workers.between:
            workers.between.barrier("sending weights")
            for state in (self.dense, *self.tables):
                workers.between.comm.Bcast(state, workers.node_of(root))
        workers.barrier()

    def begin_step(self, worker: int, products: Sequence[Product]) -> None:
        """Between two barriers. Brings up to date the worker's rows that the step will read."""
        self.gradients[worker].fill(0)
        self._is_bad.fill(0)
        for table, shard in enumerate(self._shards[worker][:-1]):
            shard.places[shard.found], count = -1, 0
            for each in (x for x in products if x.table == table):
                starts, columns, _ = self._entries(each.matrix, worker)
                count = find_columns(starts, columns, each.ids, shard.places, shard.room, count)
            shard.found = shard.room[:count]
            shard.advance(shard.found, None, self._rates, self._settings)

    def add_up(self, doing: str, *arrays: np.ndarray, is_exact: bool = True) -> None:
        """A collective. Waits for the node's workers, and adds in the other nodes' arrays."""
        workers, backend = self._workers, self._backend
        workers.barrier()
        if backend:
            with stopwatch.phase("communication"):
                for array in arrays:
                    backend.add_up(doing, array, self._in_bfloat16 and not is_exact)
        if workers.nodes > 1:
            workers.barrier()

    def reduce(self, gradient: SharedGradient) -> Reduced:
        """A collective. Within one node, `apply` adds up the vectors as it goes."""
        workers, sums = self._workers, self.gradients
        self._is_bad[workers.group.rank] = not gradient.is_finite
        workers.barrier()
        if workers.nodes > 1:
            workers.each(lambda worker: self._summed(worker, sums))
            self.add_up(
                "summing gradients", sums[0], gradient.published, self._is_bad, is_exact=False
            )
        return Reduced(gradient, self._is_bad)

    def apply(self, gradient: SharedGradient) -> None:
        workers = self._workers
        sums = self.gradients[:1] if workers.nodes > 1 else self.gradients
        self.updates += 1
        rate, beta_1, beta_2, *_ = self._settings
        correction = math.sqrt(1 - beta_2**self.updates) / (1 - beta_1**self.updates)
        self._rates = np.append(self._rates, np.float32(rate * gradient.rate_scale * correction))
        workers.each(lambda worker: self._update(worker, sums, gradient.products))

    def finish(self) -> float:
        """A collective. Brings all rows up to date. Returns the sum of this rank's part of the L2
        penalty before each update since the last call."""

        def catch_up(worker: int) -> float:
            penalty = 0.0
            for shard in self._shards[worker]:
                shard.advance(shard.own, None, self._rates, self._settings)
                penalty, shard.penalty, shard.done[:] = penalty + shard.penalty, 0.0, 0
            return penalty

        penalty, self._rates = sum(self._workers.each(catch_up)), self._rates[:0]
        self._workers.barrier()
        return penalty

    def penalty(self) -> float:
        """This rank's part of it, after `finish`."""
        matrices = [*(x[:, 0] for x in self.tables), self.dense[0].reshape(-1, WIDTH)]
        return sum(
            float(np.einsum("i,ij,ij", shard.about.l2[shard.own], *[weights[shard.own]] * 2))
            for shards in self._shards.values()
            for shard, weights in zip(shards, matrices)
        )

    def _summed(self, worker: int, sums: np.ndarray) -> np.ndarray:
        """Leaves the worker's rows of the sum in the first vector."""
        rows = self._workers.part(worker, sums.shape[1] // WIDTH)
        total, *others = sums[:, rows.start * WIDTH : rows.stop * WIDTH]
        for other in others:
            total += other
        return total.reshape(-1, WIDTH)

    def _update(self, worker: int, sums: np.ndarray, products: Sequence[Product]) -> None:
        *tables, dense = self._shards[worker]
        total = self._summed(worker, sums)
        if len(dense.trained) < len(total):
            total = total[dense.trained - dense.own[0]]
        dense.advance(dense.trained, total, self._rates, self._settings)
        for table, shard in enumerate(tables):
            if len(shard.found) and shard.about.is_trainable[0]:
                total = zeros(len(shard.found), shard.about.width)
                for each in (x for x in products if x.table == table):
                    entries = self._entries(each.matrix, worker)
                    look_up_gradient(
                        *entries, each.ids, each.key, each.threshold, each.dy, shard.places, total
                    )
                shard.advance(shard.found, total, self._rates, self._settings)

    def _entries(self, matrix: Sparse, worker: int) -> tuple[np.ndarray, ...]:
        """The matrix with only the worker's columns, so that it need not pass over the others."""
        if self._workers.count == 1:
            return matrix.starts, matrix.columns, matrix.values
        if (matrix, worker) not in self._own_entries:
            is_own = np.arange(matrix.width) % self._workers.count == worker
            kept = np.flatnonzero(is_own[matrix.columns])
            starts = np.searchsorted(kept, matrix.starts)
            self._own_entries[matrix, worker] = starts, matrix.columns[kept], matrix.values[kept]
        return self._own_entries[matrix, worker]
