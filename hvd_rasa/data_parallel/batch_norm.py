"""Batch normalisation by the statistics of all ranks' examples."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Callable, ContextManager, Iterator, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import world_backend
from hvd_rasa.cluster.ranks import size, world
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import is_tracing_for_export, unconverted
from hvd_rasa.compat.layers import (
    Moments,
    layers_of,
    replace_moments,
    restoring_moments,
    tf_variable,
)
from hvd_rasa.data_parallel.collectives import sum_over_ranks
from hvd_rasa.data_parallel.weighting import micro_batch_weight


def SyncBatchNormalization(
    *arguments: object, **options: object
) -> keras.layers.BatchNormalization:
    """Keras's own BatchNormalization, synchronised over ranks. It is saved as the plain layer."""
    layer = keras.layers.BatchNormalization(*arguments, **{**options, "synchronized": True})
    synchronise_batch_norm(layer)
    return layer


def synchronise_batch_norm(model: keras.Model) -> bool:
    """Honours `synchronized=True` in a model or layer, and says whether any layer has it."""
    layers = [layer for layer in _batch_norms(model) if layer.synchronized]
    if size() > 1:
        for layer in layers:
            replace_moments(layer, functools.partial(_moments, _sum))
    return any(layer.trainable for layer in layers)


def whole_batch_moments(
    count: tf.Tensor, mean: tf.Tensor, spread: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A collective. All ranks' mean, variance and count. `spread` is the squares about `mean`."""
    return _combined(_sum if size() > 1 else tf.identity, count[None], mean, spread)


def whole_batch_gradient(mine: tf.Tensor) -> tf.Tensor:
    """A collective. All ranks' gradient of something that they share, for this rank's loss.

    The loss is the weighted sum of the ranks' losses, and the optimizer will multiply whatever
    follows from this by the rank's weight.
    """
    weight = tf.cast(micro_batch_weight().for_backward_pass(), mine.dtype)
    total = sum_over_ranks("in a batch norm's backward pass", tf.math.multiply_no_nan(mine, weight))
    return tf.math.divide_no_nan(total, weight)


def normalising_together(model: keras.layers.Layer) -> ContextManager[None]:
    """Meanwhile every batch norm is synchronised, whether it asks for that or not."""
    return _using(functools.partial(_moments, _sum), _batch_norms(model) if size() > 1 else [])


def normalising_locally(model: keras.Model, present: tf.Tensor) -> ContextManager[None]:
    """For a step that XLA compiles: no collective, and no statistics from rows not `present`."""

    def moments(inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None) -> list[tf.Tensor]:
        rows = tf.reshape(present, [-1] + [1] * (inputs.shape.rank - 2))
        return _moments(tf.identity, inputs, axes, rows if mask is None else rows & mask)

    return _using(moments, _batch_norms(model))


@contextlib.contextmanager
def _using(moments: Moments, layers: Sequence[keras.layers.BatchNormalization]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.enter_context(restoring_moments(layer))
            replace_moments(layer, moments)
        yield


def average_moving_statistics(model: keras.Model, synchronised_too: bool = False) -> None:
    """Unsynchronised layers have each seen only this rank's examples."""
    statistics = moving_statistics(model, synchronised_too)
    everyones = world().allgather("averaging batch norm", [v.numpy() for v in statistics])
    for variable, *values in zip(statistics, *everyones):
        variable.assign(sum(values) / len(values))


@contextlib.contextmanager
def keeping_statistics_if(empty: tf.Tensor, model: keras.Model) -> Iterator[None]:
    """The NaN of an empty or a broken batch would stay in a moving average for ever."""
    variables = [tf_variable(variable) for variable in moving_statistics(model)]
    own = {id(tf_variable(variable)) for variable in moving_statistics(model, False)}
    before = [variable.read_value() for variable in variables]

    yield
    for variable, value in zip(variables, before):
        unsound = ~tf.math.is_finite(variable) | (empty & (id(variable) in own))
        variable.assign(tf.where(unsound, value, variable), read_value=False)


def moving_statistics(model: keras.Model, synchronised_too: bool = True) -> list[tf.Variable]:
    return [
        variable
        for layer in _batch_norms(model)
        if layer.built and layer.trainable and (synchronised_too or not layer.synchronized)
        for variable in (layer.moving_mean, layer.moving_variance)
    ]


def _batch_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    return [x for x in layers_of(model) if isinstance(x, keras.layers.BatchNormalization)]


@unconverted
def _moments(
    add_up: Callable[[tf.Tensor], tf.Tensor],
    inputs: tf.Tensor,
    axes: Sequence[int],
    mask: tf.Tensor | None,
) -> list[tf.Tensor]:
    shape = [1 if axis in axes else length for axis, length in enumerate(inputs.shape)]
    order = [*axes, *(axis for axis in range(len(shape)) if axis not in axes)]

    def as_rows(values: tf.Tensor) -> tf.Tensor:
        """TensorFlow's CPU kernels broadcast and reduce much faster in two dimensions."""
        return tf.reshape(tf.transpose(values, order), [-1, math.prod(shape)])

    if mask is not None:
        mask = as_rows(tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs)))
    return [tf.reshape(x, shape) for x in _combined(add_up, *_local_moments(as_rows(inputs), mask))]


def _combined(
    add_up: Callable[[tf.Tensor], tf.Tensor], count: tf.Tensor, mean: tf.Tensor, spread: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    # One collective carries the sums. In float64, squares about zero lose nothing that matters.
    dtype = mean.dtype
    count, mean, spread = (tf.cast(x, tf.float64) for x in (count, mean, spread))
    sums = tf.concat([count, count * mean, spread + count * tf.square(mean)], 0)
    count, first, second = tf.split(add_up(sums), [x.shape[0] for x in (count, mean, mean)])
    mean = tf.math.divide_no_nan(first, count)
    variance = tf.maximum(tf.math.divide_no_nan(second, count) - tf.square(mean), 0)
    return tf.cast(mean, dtype), tf.cast(variance, dtype), tf.cast(count, dtype)


def _local_moments(
    rows: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each column: the count, the mean, and the sum of squares about it."""

    def masked(values: tf.Tensor) -> tf.Tensor:
        return values if mask is None else tf.where(mask, values, tf.zeros_like(values))

    if mask is None:
        count = tf.fill(rows.shape[1:], tf.cast(tf.shape(rows, tf.int64)[0], rows.dtype))
    else:
        count = tf.reduce_sum(tf.cast(mask, rows.dtype), 0)

    @tf.custom_gradient  # Autodiff would make a whole tensor of each upstream vector.
    def moments(values: tf.Tensor) -> tuple[object, Callable[..., tf.Tensor]]:
        mean = tf.math.divide_no_nan(tf.reduce_sum(masked(values), 0), count)
        centred = masked(tf.nn.bias_add(values, -mean))

        def backward(of_mean: tf.Tensor, of_spread: tf.Tensor) -> tf.Tensor:
            each = tf.math.divide_no_nan(of_mean, count)
            return masked(tf.nn.bias_add(centred * (2 * of_spread), each))

        return (mean, tf.reduce_sum(tf.square(centred), 0)), backward

    return (count, *moments(rows))


def _sum(mine: tf.Tensor) -> tf.Tensor:
    if is_tracing_for_export():  # A SavedModel runs alone.
        return mine
    # A micro-batch of weight zero gets no gradient, so it must not move the statistics.
    counts = tf.cast(micro_batch_weight().variable > 0, mine.dtype)

    @tf.custom_gradient
    def summed(values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return whole_batch_gradient(tf.ensure_shape(upstream, values.shape))

        return world_backend().allreduce("in a batch norm's forward pass", values)[0], backward

    return summed(tf.math.multiply_no_nan(mine, counts))
