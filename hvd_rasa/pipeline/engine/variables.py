"""Variables between ranks: the gradients of replicas and tied weights, and copies to rank 0."""

from __future__ import annotations

import math
from typing import Callable, Iterable, Iterator, Mapping, Sequence, Tuple

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import Backend, backend_among
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError

Variables = Mapping[str, tf.Variable]
Reader = Callable[[str, Tuple[int, ...]], np.ndarray]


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


def collect(everyone: Group, variables: Variables) -> Iterator[tuple[str, np.ndarray]]:
    """A collective, which all ranks must run to its end. It yields only on rank 0."""
    seen = set()
    for rank, names in enumerate(everyone.allgather(list(variables))):
        for name in (name for name in names if name not in seen):
            seen.add(name)
            if everyone.rank == 0:
                yield name, everyone.receive(rank) if rank else variables[name].numpy()
            elif everyone.rank == rank:
                everyone.send(variables[name].numpy(), 0)


def distribute(everyone: Group, variables: Variables, read: Reader | None) -> None:
    """A collective. Only rank 0 has `read`, which gives the value for a name and a shape."""
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    for rank, wanted in enumerate(everyone.allgather(shapes)):
        for name, shape in wanted.items():
            if read and rank == 0:
                variables[name].assign(read(name, shape))
            elif read:
                everyone.send(read(name, shape), rank)
            elif everyone.rank == rank:
                variables[name].assign(everyone.receive(0))


def reader(source: str, names: Iterable[str], load: Callable[[str], np.ndarray]) -> Reader:
    known = set(names)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = load(name) if name in known else None
        if array is None or array.shape != shape:
            found = "nothing" if array is None else f"shape {array.shape}"
            raise HvdRasaError(
                f"{source} is of another model or optimizer: it has {found} for {name}, where "
                f"shape {shape} is needed."
            )
        return array

    return read
