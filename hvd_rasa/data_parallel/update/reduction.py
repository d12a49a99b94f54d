"""The first two links: a rank adds up its micro-batches, and the ranks add up those sums."""

from __future__ import annotations

import functools
import itertools
from typing import Collection, NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import Backend
from hvd_rasa.cluster.collectives.graph_calls import on_host
from hvd_rasa.data_parallel.update.chain import Gradient, Reduced, is_not_finite
from hvd_rasa.data_parallel.update.layout import Layout, Rows

# A collective has a static length, so the rows in use travel in pieces. The last is partly empty.
_MOST_PIECES, _SMALLEST_PIECE = 32, 1024


class Sums(NamedTuple):
    """Of some micro-batches, on one rank or on all."""

    buckets: Sequence[tf.Tensor]  # The gradients, each times its weight, as the layout has them.
    weight: tf.Tensor
    uses: tf.Tensor  # For each variable, the micro-batches that had a gradient for it.
    rows: Sequence[Rows] = ()  # For each variable that goes apart.
    certain: Collection[int] = ()  # The variables that are known, while tracing, to have been used.

    @classmethod
    def of(cls, arranged: Sequence[tf.Tensor | None], weight: tf.Tensor, layout: Layout) -> Sums:
        """Of one micro-batch. An empty one may well give NaN, and must count for nothing."""
        weight, present = tf.cast(weight, layout.dtype), [x is not None for x in arranged]
        rows = [Rows.of(arranged[x], layout.variables[x], layout.dtype) for x in layout.apart]
        return cls(
            [tf.math.multiply_no_nan(layout.join(arranged, x), weight) for x in layout.buckets],
            weight,
            tf.constant(list(map(float, present)), layout.dtype),
            [each.times(weight) for each in rows],
            set(itertools.compress(itertools.count(), present)),
        )

    @classmethod
    def zeros(cls, layout: Layout) -> Sums:
        """What a rank with no batch sends."""
        return cls.of([None] * len(layout.variables), tf.zeros([]), layout)

    def mean(self, layout: Layout) -> Gradient:
        values: list[tf.Tensor | tf.IndexedSlices] = []
        for vector, bucket in zip(self.buckets, layout.buckets):
            values += layout.split(vector * (1 / self.weight), bucket)
        for rows, place in zip(self.rows, layout.apart):
            values[place] = rows.times(1 / self.weight).as_slices(layout.variables[place])
        doubtful = [place for place in range(len(values)) if place not in self.certain]
        return Gradient(values, layout.variables, {x: self.uses[x] > 0 for x in doubtful})


class Accumulator:
    """Gradient accumulation: a rank's own sums, from one update to the next."""

    def __init__(self, layout: Layout, micro_batches: int, ranks: int) -> None:
        self._layout, self._micro_batches, self._ranks = layout, micro_batches, ranks
        with tf.init_scope():
            zeros = tf.nest.flatten(Sums.zeros(layout)[:3]) if micro_batches > 1 else []
            self._pending = [tf.Variable(zero, trainable=False) for zero in zeros]
            with on_host(ranks):
                self.micro_batches_done = tf.Variable(0, dtype=tf.int64, trainable=False)

    def add(self, sums: Sums, is_last: bool | tf.Tensor) -> tf.Tensor:
        """Says whether an update is due."""
        for pending, value in zip(self._pending, tf.nest.flatten(sums[:3])):
            pending.assign_add(value, read_value=False)
        with on_host(self._ranks):
            return (self.micro_batches_done.assign_add(1) >= self._micro_batches) | is_last

    def take(self) -> Sums:
        """The sums since the last call."""
        if not self._pending:
            return Sums.zeros(self._layout)
        *buckets, weight, uses = (pending.read_value() for pending in self._pending)
        for pending in self._pending:
            pending.assign(tf.zeros(pending.shape, pending.dtype))
        self.micro_batches_done.assign(0)
        return Sums(buckets, weight, uses)


class Allreduce:
    """Adds up all ranks' sums: whole or only the rows in use, in full precision or compressed."""

    def __init__(
        self,
        backend: Backend,
        doing: str,
        layout: Layout,
        compression: tf.DType | None,
        sparse_rows: bool,
    ) -> None:
        self._backend, self._doing, self._layout = backend, doing, layout
        self._is_alone = backend.ranks.size == 1
        self._compression = None if self._is_alone else compression
        self._sparse_rows = sparse_rows and not self._is_alone

    def __call__(
        self, mine: Sums, checks: bool, *extras: tf.Tensor
    ) -> tuple[Reduced, list[tf.Tensor]]:
        """A collective. `extras` are short vectors, whose sums come back too.

        If it `checks`, the result tells on which ranks the gradient is not finite.
        """
        ranks, layout = self._backend.ranks, self._layout
        flag = is_not_finite([*mine.buckets, *(x.values for x in mine.rows)]) if checks else False
        by_rank = tf.stack([flag if rank == ranks.rank else False for rank in range(ranks.size)])
        heights = tf.reshape([tf.size(x.indices) for x in mine.rows], [-1])
        parts = [mine.weight[None], mine.uses, by_rank, heights, *extras]
        metadata = tf.concat([tf.cast(part, layout.dtype) for part in parts], 0)
        is_plain = not (self._compression or self._sparse_rows)
        # The last variables' bucket goes first, while the backward pass computes the others.
        early = [self._exactly(x)[0] for x in reversed(mine.buckets[1:] if is_plain else [])]
        *first, metadata = self._exactly(*mine.buckets[:is_plain], metadata)
        weight, uses, by_rank, heights, *totals = tf.split(metadata, [x.shape[0] for x in parts])
        weight, buckets = tf.reshape(weight, []), [*first, *reversed(early)]
        if not is_plain:  # A sum could overflow 16 bits, so each rank sends its part of the mean.
            share = tf.math.divide_no_nan(tf.concat(mine.buckets, 0), weight)
            buckets, weight = layout.in_buckets(self.of_vector(share)), tf.sign(weight)
        rows = [
            self._of_rows(own, heights[number], layout.variables[place])
            for number, (own, place) in enumerate(zip(mine.rows, layout.apart))
        ]
        return Reduced(Sums(buckets, weight, uses, rows, mine.certain), by_rank > 0, weight), totals

    def of_vector(self, vector: tf.Tensor) -> tf.Tensor:
        """A collective. The plain sum over ranks, of all variables' gradients end to end."""
        if not self._sparse_rows:
            return self._of_values(vector)
        matrices, shapes = self._layout.matrices(vector), self._layout.matrix_shapes
        used = self._rows_in_use(matrices)
        sent = [tf.gather(matrix, rows) for matrix, rows in zip(matrices, used)]
        total = self._in_pieces(tf.concat([tf.reshape(x, [-1]) for x in sent], 0))
        parts = tf.split(total, tf.stack([tf.size(x, tf.int64) for x in sent]), num=len(sent))
        return self._layout.join(
            [
                tf.math.unsorted_segment_sum(tf.reshape(part, tf.shape(mine)), rows, height)
                for part, mine, rows, (height, _) in zip(parts, sent, used, shapes)
            ]
        )

    def _exactly(self, *vectors: tf.Tensor) -> list[tf.Tensor]:
        return list(vectors) if self._is_alone else self._backend.allreduce(self._doing, *vectors)

    def _of_values(self, vector: tf.Tensor) -> tf.Tensor:
        if self._compression:
            return self._backend.allreduce_compressed(self._doing, vector, self._compression)
        return self._exactly(vector)[0]

    def _of_rows(self, mine: Rows, count: tf.Tensor, variable: tf.Variable) -> Rows:
        """`count` is the rows of all ranks. The whole table is sent if that is less."""
        height = variable.shape[0]

        def as_a_whole() -> Rows:
            dense = tf.math.unsorted_segment_sum(mine.values, mine.indices, height)
            (total,) = self._exactly(tf.reshape(dense, [-1]))
            return Rows(tf.range(height, dtype=tf.int64), tf.reshape(total, [height, -1]))

        def gathered() -> Rows:
            return Rows(*self._backend.concatenate(self._doing, *mine))

        if self._is_alone:
            return mine
        exchange = functools.partial(tf.cond, count < height, gathered, as_a_whole)
        return tf.cond(count > 0, exchange, lambda: mine)

    def _rows_in_use(self, matrices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """For each matrix, the sorted numbers of the rows that must travel.

        They are found by their values, since only a rank that has a batch sees an IndexedSlices.
        """
        heights = [matrix.shape[0] for matrix in matrices]
        mine = tf.concat([tf.reduce_any(matrix != 0, 1) for matrix in matrices], 0)
        (users,) = self._exactly(tf.cast(mine, tf.float32))
        # One search serves all matrices, because the host must wait for the length of each result.
        found = tf.where(users > 0)[:, 0]
        counts = tf.stack([tf.math.count_nonzero(part) for part in tf.split(users, heights)])
        starts = itertools.accumulate([0, *heights])
        return [
            rows - start for rows, start in zip(tf.split(found, counts, num=len(heights)), starts)
        ]

    def _in_pieces(self, values: tf.Tensor) -> tf.Tensor:
        whole, length = self._layout.length, tf.size(values, tf.int64)
        size = max(-(-whole // _MOST_PIECES), min(whole, _SMALLEST_PIECE))
        padded = tf.pad(values, [[0, tf.maximum(length + -length % size, size) - length]])
        totals = tf.map_fn(self._of_values, tf.reshape(padded, [-1, size]), parallel_iterations=1)
        return tf.reshape(totals, [-1])[:length]
