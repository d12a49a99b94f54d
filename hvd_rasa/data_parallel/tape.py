"""A gradient tape that returns the mean gradient of all ranks, for a plain optimizer."""

from __future__ import annotations

import zlib
from typing import Any, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import world_backend
from hvd_rasa.cluster.collectives.graph_calls import refuse_strategy
from hvd_rasa.cluster.ranks import size, world
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.compat.layers import is_variable, tf_variable
from hvd_rasa.data_parallel.collectives import sum_over_ranks
from hvd_rasa.data_parallel.options import (
    COMPRESSIONS,
    Average,
    Sum,
    checked_compression,
    checked_op,
    ignore_tuning,
)
from hvd_rasa.data_parallel.update.layout import Rows, may_travel_as_rows
from hvd_rasa.data_parallel.weighting import micro_batch_weight
from hvd_rasa.errors import invalid
from hvd_rasa.util.patching import attach

# Marks a variable whose latest gradient is that of all ranks already.
_REDUCED = "_hvd_rasa_reduced"
Gradients = Sequence[Any]  # Tensors, `IndexedSlices` and None.


class DistributedGradientTape:
    """Stands in for `gradtape`, which itself still gives this rank's own gradients."""

    @unconverted
    def __init__(
        self,
        gradtape: tf.GradientTape,
        *,
        compression: str | None = None,
        op: str = Average,
        **tuning: object,
    ) -> None:
        ignore_tuning("DistributedGradientTape", tuning)
        refuse_strategy()
        if not isinstance(gradtape, tf.GradientTape):
            raise invalid("gradtape", gradtape, "a tf.GradientTape")
        self._tape, self._op = gradtape, checked_op(op)
        self._narrow = COMPRESSIONS[checked_compression(compression)]

    def __enter__(self) -> DistributedGradientTape:
        self._tape.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._tape.__exit__(*error)

    def __getattr__(self, name: str) -> object:
        return getattr(self._tape, name)

    @unconverted
    def gradient(
        self, target: object, sources: object, *arguments: object, **options: object
    ) -> object:
        """A collective. Ranks count alike, or by their weights within `hvd_rasa.weighted`."""
        own = self._tape.gradient(target, sources, *arguments, **options)
        flat = tf.nest.flatten(sources)
        found = reduced_gradients(tf.nest.flatten(own), flat, self._op, self._narrow)
        return tf.nest.pack_sequence_as(own, found)


def reduced_gradients(
    gradients: Gradients, sources: Sequence[tf.Tensor], op: str, narrow: tf.DType | None
) -> list[tf.Tensor | None]:
    """A collective. The mean or the sum of all ranks' gradients, as dense tensors."""
    used = [gradient is not None for gradient in gradients]
    if tf.executing_eagerly():  # Python's own branches may differ between ranks.
        used = list(map(any, zip(*world().allgather("comparing a tape's sources", used))))
    # A sparse gradient is dense even on one rank, as it is for a DistributedOptimizer.
    dense = [
        _dense(tf.zeros_like(source) if gradient is None else gradient, source) if is_used else None
        for gradient, source, is_used in zip(gradients, sources, used)
    ]
    for variable in filter(is_variable, sources):
        attach(tf_variable(variable), _REDUCED, True)
    weight = micro_batch_weight().variable.read_value()
    share = tf.math.divide_no_nan(weight, sum_over_ranks("summing a tape's weights", weight))
    return summed_gradients(dense, sources, share * size() if op == Sum else share, narrow)


def were_reduced(variables: Sequence[tf.Variable]) -> bool:
    """Whether `reduced_gradients` has had all of them since this was last asked."""
    return all([vars(tf_variable(variable)).pop(_REDUCED, False) for variable in variables])  # noqa: C419


def summed_gradients(
    gradients: Gradients,
    sources: Sequence[tf.Tensor],
    factor: float | tf.Tensor,
    narrow: tf.DType | None,
) -> list[tf.Tensor | None]:
    """A collective. The sum of each gradient times its rank's `factor`. All have the same Nones."""
    found, backend = list(gradients), world_backend()
    places = [place for place, gradient in enumerate(found) if gradient is not None]
    # The checksum keeps apart two graphs whose gradients are for different sources.
    doing = f"summing the gradients of tape {zlib.crc32(repr(places).encode()):08x}"
    for place in list(places) if size() > 1 else ():
        gradient, source = found[place], sources[place]
        is_sparse = isinstance(gradient, tf.IndexedSlices) and is_variable(source)
        if is_sparse and may_travel_as_rows(source, backend):
            mine = Rows.of(gradient, source, gradient.dtype).times(tf.cast(factor, gradient.dtype))
            found[place] = Rows(*backend.concatenate(doing, *mine)).as_slices(source)
            places.remove(place)
    if size() == 1 or not places:
        return found
    dense = [_dense(found[place], sources[place]) for place in places]
    dtype = tf.float64 if any(x.dtype == tf.float64 for x in dense) else tf.float32
    vector = tf.concat([tf.cast(tf.reshape(x, [-1]), dtype) for x in dense], 0)
    # An empty batch may well give NaN, and must count for nothing.
    total = sum_over_ranks(doing, tf.math.multiply_no_nan(vector, tf.cast(factor, dtype)), narrow)
    lengths = [x.shape.num_elements() or tf.size(x) for x in dense]
    for place, part, mine in zip(places, tf.split(total, lengths), dense):
        found[place] = _dense(tf.cast(tf.reshape(part, tf.shape(mine)), mine.dtype), mine)
    return found


def _dense(gradient: tf.Tensor | tf.IndexedSlices, source: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.convert_to_tensor(gradient), source.shape)
