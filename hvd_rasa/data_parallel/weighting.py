"""The current micro-batch's weight: how many examples or tokens its loss is the mean of."""

from __future__ import annotations

import contextlib
import functools
from typing import Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.errors import HvdRasaError, non_negative


class MicroBatchWeight:
    def __init__(self) -> None:
        # A variable, so that a function traced under one weight also sees the next.
        with tf.init_scope():
            self.variable = tf.Variable(1.0, dtype=tf.float32, trainable=False)
        self.depth = 0  # Open `weighted` blocks.
        self._backward_depth: int | None = None

    @contextlib.contextmanager
    def of(self, weight: float | tf.Tensor) -> Iterator[None]:
        before = self.variable.read_value()
        self.variable.assign(tf.cast(weight, tf.float32))
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
            self.variable.assign(before)

    def for_backward_pass(self) -> tf.Tensor:
        """For a gradient that crosses ranks, and so must know the weight that it will be given."""
        self._backward_depth = self.depth
        return self.variable.read_value()

    def for_optimizer(self, is_whole_batch: bool = False) -> tf.Tensor:
        """The whole batch's gradient needs no weight."""
        backward_depth, self._backward_depth = self._backward_depth, None
        if is_whole_batch:
            return tf.ones([])
        if backward_depth not in (None, self.depth):
            raise HvdRasaError(
                "Synchronised batch norm needs the weight before the forward pass. In place of "
                "`weight=`, put the forward pass, the gradient and apply_gradients in one "
                "`with hvd_rasa.weighted(weight):` block."
            )
        return self.variable.read_value()


@functools.lru_cache(maxsize=None)
def micro_batch_weight() -> MicroBatchWeight:
    return MicroBatchWeight()


@unconverted
def weighted(weight: float | tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """Gives `weight` to the gradients that are computed and applied within a `with` block."""
    if not tf.is_tensor(weight):
        weight = non_negative("weight", weight[()] if isinstance(weight, np.ndarray) else weight)
        return micro_batch_weight().of(weight)
    weight = tf.cast(weight, tf.float32)
    if (shape := tf.convert_to_tensor(weight).shape).rank:
        raise HvdRasaError(f"`weight` must be one number, not a tensor of shape {shape}.")
    if tf.executing_eagerly():
        non_negative("weight", float(weight))
    else:
        tf.debugging.Assert(weight >= 0, ["`weight` must be 0 or more, but it is", weight])
    return micro_batch_weight().of(weight)
