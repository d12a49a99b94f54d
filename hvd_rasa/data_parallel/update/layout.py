"""How gradients lie while they travel: end to end, so that an update needs few allreduces.

As in Horovod, the gradient of a large `Embedding` goes apart, as rows that are allgathered. Only
CPUs do that: a GPU adds repeated rows in no fixed order, and ranks that each did so would drift.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import Backend, MpiBackend
from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.layers import own_name, tf_variable, variable_key, variable_name
from hvd_rasa.errors import HvdRasaError

BUCKET = 1 << 23  # Values. A smaller message would spend too much of its time in latency.
LARGE = 1 << 20  # With fewer weights, the whole gradient is as quick as another collective.
_ALL = slice(None)


class Layout:
    def __init__(
        self,
        variables: Sequence[tf.Variable],
        goes_apart: Callable[[tf.Variable], bool] = lambda variable: False,
    ) -> None:
        """A variable that `goes_apart` keeps its place in lists, but has no room in the vector."""
        self.variables = list({variable_key(v): v for v in variables}.values())
        self._places = {variable_key(v): place for place, v in enumerate(self.variables)}
        dtypes = [tf_variable(variable).dtype for variable in self.variables]
        for variable, dtype in zip(self.variables, dtypes):
            if not dtype.is_floating:
                raise HvdRasaError(f"{variable_name(variable)} is {dtype.name}, not a float.")
        self.dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        self.apart = [place for place, v in enumerate(self.variables) if goes_apart(v)]
        self.lengths = [
            0 if place in self.apart else math.prod(variable.shape)
            for place, variable in enumerate(self.variables)
        ]

    @property
    def length(self) -> int:
        return sum(self.lengths)

    @functools.cached_property
    def buckets(self) -> list[slice]:
        """Runs of variables, each of which is reduced as soon as the backward pass has left it.

        On CPUs a large variable is alone, since copying it in and out costs more than a message.
        """
        ends, filled = [len(self.variables)], 0
        for place in reversed(range(len(self.variables))):
            is_edge = filled and max(self.lengths[place : place + 2]) >= LARGE and _on_cpus()
            if (is_edge or filled >= BUCKET) and any(self.lengths[: place + 1]):
                ends, filled = [place + 1, *ends], 0
            filled += self.lengths[place]
        return list(map(slice, [0, *ends], ends))

    def in_buckets(self, vector: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(vector, [sum(self.lengths[bucket]) for bucket in self.buckets])

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """Each variable as rows along its last axis. A vector is one row."""
        shapes = [[1, *variable.shape] for variable in self.variables]
        return [(math.prod(shape[:-1]), shape[-1]) for shape in shapes]

    def matrices(self, vector: tf.Tensor) -> list[tf.Tensor]:
        return list(map(tf.reshape, tf.split(vector, self.lengths), self.matrix_shapes))

    def arrange(
        self, gradients: Sequence[tf.Tensor | None], variables: Sequence[tf.Variable]
    ) -> list[tf.Tensor | None]:
        """One gradient for each of our variables: dense unless it goes apart, or None."""
        arranged: list[tf.Tensor | None] = [None] * len(self.variables)
        for gradient, variable in zip(gradients, variables):
            place = self._places.get(variable_key(variable))
            if place is None:
                raise HvdRasaError(
                    f"The optimizer was not built for {variable_name(variable)}. Call "
                    "optimizer.build(variables) with all of them first, or use a new optimizer."
                )
            if place in self.apart and arranged[place] is None:
                arranged[place] = gradient
            elif gradient is not None:
                dense = tf.cast(tf.convert_to_tensor(gradient), self.dtype)
                if dense.shape != variable.shape:
                    dense = tf.ensure_shape(dense, variable.shape)
                if arranged[place] is not None:
                    dense += tf.cast(tf.convert_to_tensor(arranged[place]), self.dtype)
                arranged[place] = dense
        return arranged

    def join(self, arranged: Sequence[tf.Tensor | None], bucket: slice = _ALL) -> tf.Tensor:
        parts = [
            _shaped(part, [length])
            if length and part is not None
            else tf.zeros([length], self.dtype)
            for part, length in zip(arranged[bucket], self.lengths[bucket])
        ]
        return tf.concat(parts, 0)

    def split(self, vector: tf.Tensor, bucket: slice = _ALL) -> list[tf.Tensor]:
        """The variables that go apart get an empty vector."""
        parts = tf.split(vector, self.lengths[bucket])
        return [
            part if place in self.apart else tf.cast(_shaped(part, v.shape), tf_variable(v).dtype)
            for part, (place, v) in zip(parts, list(enumerate(self.variables))[bucket])
        ]


def _shaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Most variables are vectors, and a deep model's update takes seconds to trace."""
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)


def _on_cpus() -> bool:
    return not any(device.gpu for device in current_job().devices)


def may_travel_as_rows(variable: tf.Variable, backend: Backend) -> bool:
    """By name and size, since a rank that never sees a gradient must choose the same variables."""
    on_cpus = isinstance(backend, MpiBackend) and _on_cpus()
    is_table = own_name(variable) == "embeddings" and len(variable.shape) == 2
    return on_cpus and is_table and math.prod(variable.shape) >= LARGE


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

    def as_slices(self, variable: tf.Variable) -> tf.IndexedSlices:
        values = tf.cast(self.values, tf_variable(variable).dtype)
        return tf.IndexedSlices(values, self.indices, tf.constant(list(variable.shape), tf.int64))
