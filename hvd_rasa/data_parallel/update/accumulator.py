"""Gradient accumulation: a rank's weighted sums, from one update to the next."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import on_host
from hvd_rasa.data_parallel.update.embeddings import Rows
from hvd_rasa.data_parallel.update.layout import Layout


class Sums(NamedTuple):
    """Every member adds up over micro-batches and over ranks."""

    gradient: tf.Tensor  # Times the micro-batch's weight, with all variables end to end.
    weight: tf.Tensor
    uses: tf.Tensor  # For each variable, the micro-batches that had a gradient for it.
    # These two are only for a micro-batch that makes an update by itself.
    buckets: Sequence[tf.Tensor] = ()  # The parts of `gradient`, which do not wait for each other.
    rows: Sequence[Rows] = ()  # The `gradient` of each variable that goes apart.


def sums_of(
    arranged: Sequence[tf.Tensor | None], weight: tf.Tensor, layout: Layout
) -> tuple[Sums, list[bool]]:
    """Also says which of the layout's variables are known, while tracing, to have a gradient."""
    weight, present = tf.cast(weight, layout.dtype), [x is not None for x in arranged]
    # An empty batch may well give NaN, and must count for nothing.
    buckets = [tf.math.multiply_no_nan(layout.join(arranged, x), weight) for x in layout.buckets]
    rows = [Rows.of(arranged[x], layout.variables[x], layout.dtype) for x in layout.apart]
    sums = Sums(
        tf.concat(buckets, 0) if buckets[1:] else buckets[0],
        weight,
        tf.constant(list(map(float, present)), layout.dtype),
        buckets,
        [each.times(weight) for each in rows],
    )
    return sums, present


class Accumulator:
    def __init__(self, layout: Layout, micro_batches: int, ranks: int) -> None:
        self._layout, self._micro_batches, self._ranks = layout, micro_batches, ranks
        with tf.init_scope():
            zeros = self.zeros()[:3] if micro_batches > 1 else ()
            self._pending = [tf.Variable(zero, trainable=False) for zero in zeros]
            with on_host(ranks):
                self.micro_batches_done = tf.Variable(0, dtype=tf.int64, trainable=False)

    def add(self, sums: Sums, is_last: bool | tf.Tensor) -> tf.Tensor:
        """Says whether an update is due."""
        for pending, value in zip(self._pending, sums):
            pending.assign_add(value, read_value=False)
        with on_host(self._ranks):
            return (self.micro_batches_done.assign_add(1) >= self._micro_batches) | is_last

    def take(self) -> Sums:
        """The sums since the last call."""
        zeros = self.zeros()
        if not self._pending:
            return zeros
        values = [pending.read_value() for pending in self._pending]
        for pending, zero in zip(self._pending, zeros):
            pending.assign(zero)
        self.micro_batches_done.assign(0)
        return Sums(*values)

    def zeros(self) -> Sums:
        """What a rank with no batch sends."""
        layout = self._layout
        shapes = ((layout.length,), (), (len(layout.variables),))
        gradient, weight, uses = (tf.zeros(shape, layout.dtype) for shape in shapes)
        rows = [Rows.of(None, layout.variables[x], layout.dtype) for x in layout.apart]
        return Sums(gradient, weight, uses, rows=rows)
