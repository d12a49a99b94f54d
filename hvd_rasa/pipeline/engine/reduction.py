"""Allreduces the gradients of variables that several ranks hold: replicas, and tied weights."""

from __future__ import annotations

import math
from typing import Sequence

import tensorflow as tf

from hvd_rasa.cluster.backend import Backend, backend_among
from hvd_rasa.cluster.ranks import world


class SharedVariables:
    """Knows which ranks hold each variable. A variable has the same name on all of them."""

    def __init__(self, names: Sequence[str]) -> None:
        """A collective."""
        rank = world().rank
        ranks_of: dict[str, tuple[int, ...]] = {}
        for other, theirs in enumerate(world().allgather("comparing stages", list(names))):
            for name in theirs:
                ranks_of[name] = (*ranks_of.get(name, ()), other)
        self._is_first_holder = [ranks_of[name][0] == rank for name in names]
        backends = {ranks: backend_among(ranks) for ranks in sorted(set(ranks_of.values()))}
        indices = {name: index for index, name in enumerate(names)}
        # The order is the same on all ranks, so that the collectives cannot deadlock.
        self._shared: list[tuple[list[int], Backend]] = [
            ([indices[name] for name in ranks_of if ranks_of[name] == ranks], backend)
            for ranks, backend in backends.items()
            if len(ranks) > 1 and rank in ranks
        ]

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        """Gives each variable the value that it has on the lowest rank that holds it."""
        for indices, backend in self._shared:
            for index in indices:
                backend.broadcast("aligning a shared weight", [variables[index]], 0)

    def allreduce(self, sums: Sequence[tf.Variable], used: list[bool]) -> None:
        """Sums `sums` in place. A variable becomes `used` if any rank has a gradient for it."""
        for indices, backend in self._shared:
            uses = tf.constant([float(used[index]) for index in indices])
            fused = _fuse([sums[index] for index in indices], uses)
            (fused,) = backend.allreduce("summing the gradients of shared weights", fused)
            for index, count in zip(indices, _unfuse(fused, [sums[i] for i in indices]).numpy()):
                used[index] = bool(count)

    def global_norm(self, squares: Sequence[float]) -> float:
        """The norm over all stages, from each tensor's sum of squares. A copy is not counted."""
        mine = sum(float(square) for square, first in zip(squares, self._is_first_holder) if first)
        return math.sqrt(sum(world().allgather("adding up a norm", mine)))


def _fuse(sums: Sequence[tf.Variable], uses: tf.Tensor) -> tf.Tensor:
    """Joins them in one vector, of a type that holds them all and that MPI can add."""
    dtype = tf.float64 if any(total.dtype == tf.float64 for total in sums) else tf.float32
    return tf.concat([tf.cast(tf.reshape(part, [-1]), dtype) for part in (*sums, uses)], 0)


def _unfuse(fused: tf.Tensor, sums: Sequence[tf.Variable]) -> tf.Tensor:
    """Assigns each of `sums` its part, and returns the uses."""
    *parts, uses = tf.split(fused, [*(total.shape.num_elements() for total in sums), len(sums)])
    for total, part in zip(sums, parts):
        total.assign(tf.reshape(tf.cast(part, total.dtype), total.shape))
    return uses
