"""Sums a gradient over ranks: whole or only its rows in use, in full precision or compressed."""

from __future__ import annotations

import itertools
from typing import Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import Backend, MpiBackend
from hvd_rasa.data_parallel.update.embeddings import Rows
from hvd_rasa.data_parallel.update.layout import Layout

# A collective has a static length, so rows travel in buckets. The last is partly empty.
_MOST_BUCKETS, _SMALLEST_BUCKET = 32, 1024


class Reduction:
    def __init__(
        self,
        backend: Backend,
        doing: str,
        layout: Layout,
        compression: tf.DType | None,
        sparse_rows: bool,
    ) -> None:
        self._backend, self._doing, self._layout = backend, doing, layout
        is_alone = backend.ranks.size == 1
        self._compression = None if is_alone else compression
        self._sparse_rows = sparse_rows and not is_alone

    @property
    def is_plain(self) -> bool:
        """Whether a gradient travels as it is, so that other numbers can go in the same call."""
        return not (self._compression or self._sparse_rows)

    def exactly(self, *vectors: tf.Tensor) -> list[tf.Tensor]:
        if self._backend.ranks.size == 1:
            return list(vectors)
        return self._backend.allreduce(self._doing, *vectors)

    def overlapped(self, buckets: Sequence[tf.Tensor], metadata: tf.Tensor) -> list[tf.Tensor]:
        """Sums the last variables' bucket first, while the backward pass computes the others."""
        early = [self.exactly(bucket)[0] for bucket in reversed(buckets[1:])]
        first, metadata = self.exactly(buckets[0], metadata)
        return [tf.concat([first, *reversed(early)], 0) if early else first, metadata]

    def of_rows(self, rows: Rows, count: tf.Tensor, height: int) -> Rows:
        assert isinstance(self._backend, MpiBackend)
        return rows.summed_over_ranks(self._backend, self._doing, count, height)

    def of_gradient(self, vector: tf.Tensor) -> tf.Tensor:
        if not self._sparse_rows:
            return self._of_values(vector)
        matrices, shapes = self._layout.matrices(vector), self._layout.matrix_shapes
        used = self.rows_in_use(matrices)
        sent = [tf.gather(matrix, rows) for matrix, rows in zip(matrices, used)]
        total = self._in_buckets(tf.concat([tf.reshape(x, [-1]) for x in sent], 0))
        parts = tf.split(total, tf.stack([tf.size(x, tf.int64) for x in sent]), num=len(sent))
        return self._layout.join(
            [
                tf.math.unsorted_segment_sum(tf.reshape(part, tf.shape(mine)), rows, height)
                for part, mine, rows, (height, _) in zip(parts, sent, used, shapes)
            ]
        )

    def rows_in_use(self, matrices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """For each matrix, the sorted numbers of the rows that must travel. A collective.

        They are found by their values, since only a rank that has a batch sees an IndexedSlices.
        """
        heights = [matrix.shape[0] for matrix in matrices]
        if not self._sparse_rows:
            return [tf.range(height, dtype=tf.int64) for height in heights]
        mine = tf.concat([tf.reduce_any(matrix != 0, 1) for matrix in matrices], 0)
        (users,) = self.exactly(tf.cast(mine, tf.float32))
        # One search serves all matrices, because the host must wait for the length of each result.
        found = tf.where(users > 0)[:, 0]
        counts = tf.stack([tf.math.count_nonzero(part) for part in tf.split(users, heights)])
        starts = itertools.accumulate([0, *heights])
        return [
            rows - start for rows, start in zip(tf.split(found, counts, num=len(heights)), starts)
        ]

    def _in_buckets(self, values: tf.Tensor) -> tf.Tensor:
        whole, length = self._layout.length, tf.size(values, tf.int64)
        size = max(-(-whole // _MOST_BUCKETS), min(whole, _SMALLEST_BUCKET))
        padded = tf.pad(values, [[0, tf.maximum(length + -length % size, size) - length]])
        totals = tf.map_fn(self._of_values, tf.reshape(padded, [-1, size]), parallel_iterations=1)
        return tf.reshape(totals, [-1])[:length]

    def _of_values(self, vector: tf.Tensor) -> tf.Tensor:
        if self._compression:
            return self._backend.allreduce_compressed(self._doing, vector, self._compression)
        return self.exactly(vector)[0]
