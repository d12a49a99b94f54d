"""Keeps the gradient of a large `Embedding` as rows, which are allgathered, as in Horovod.

Every rank must choose the same variables, even one that never sees a gradient, so they are known
by their name and size. Only CPUs do this: a GPU adds repeated rows in no fixed order, and ranks
that each did so would drift apart.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import Backend, MpiBackend
from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.layers import own_name
from hvd_rasa.compat.version import keras

LARGE = 1 << 20  # With fewer weights, the whole gradient is as quick as another collective.


def may_travel_as_rows(variable: tf.Variable, backend: Backend) -> bool:
    on_cpus = isinstance(backend, MpiBackend) and not any(x.gpu for x in current_job().devices)
    is_table = own_name(variable) == "embeddings" and len(variable.shape) == 2
    return on_cpus and is_table and math.prod(variable.shape) >= LARGE


def only_adds_rows(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether rows, some of them repeated, give the update that their sum as a matrix gives."""
    if type(optimizer) is not keras.optimizers.SGD:
        return False
    return not any(
        getattr(optimizer, x) for x in ("momentum", "clipnorm", "global_clipnorm", "clipvalue")
    )


class Rows(NamedTuple):
    """A gradient. A row that occurs several times stands for their sum."""

    indices: tf.Tensor
    values: tf.Tensor

    @classmethod
    def of(
        cls, gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable, dtype: tf.DType
    ) -> Rows:
        height, width = variable.shape
        if gradient is None:
            return cls(tf.zeros([0], tf.int64), tf.zeros([0, width], dtype))
        if not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(
                tf.ensure_shape(gradient, [height, width]), tf.range(height)
            )
        values = tf.reshape(tf.cast(gradient.values, dtype), [-1, width])
        return cls(tf.cast(gradient.indices, tf.int64), values)

    def times(self, factor: tf.Tensor) -> Rows:
        """An empty batch may well give NaN, and its factor of 0 must leave nothing."""
        return Rows(self.indices, tf.math.multiply_no_nan(self.values, factor))

    def dense(self, height: int) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(self.values, self.indices, height)

    def summed_over_ranks(
        self, backend: MpiBackend, doing: str, count: tf.Tensor, height: int
    ) -> Rows:
        """A collective. `count` is the rows of all ranks, and the whole is sent if that is less."""
        if backend.ranks.size == 1:
            return self

        def as_a_whole() -> Rows:
            (total,) = backend.allreduce(doing, tf.reshape(self.dense(height), [-1]))
            return Rows(tf.range(height, dtype=tf.int64), tf.reshape(total, [height, -1]))

        return tf.cond(count < height, lambda: Rows(*backend.concatenate(doing, *self)), as_a_whole)
