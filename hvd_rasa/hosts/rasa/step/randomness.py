"""Dropout, masks and negatives as functions of a key, so that a pass can be repeated exactly."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.layers import SparseDropout

from hvd_rasa.hosts.rasa.step.bridge import Bridge
from hvd_rasa.patching import Seam


def pass_keys(seed: int, step: int, training: bool, rank: int, part: int) -> np.ndarray:
    """The key of one micro-batch, and the key of what all micro-batches compute alike."""
    common = [seed, step, int(training)]
    states = [np.random.SeedSequence(words) for words in ([*common, 1, rank, part], [*common, 2])]
    return np.concatenate([state.generate_state(1, np.uint64) for state in states]).view(np.int64)


class Randomness:
    drops_out = True

    def __init__(self, bridge: Bridge, keys: tf.Tensor) -> None:
        self._bridge, self._keys = bridge, keys
        self._uses = itertools.count()

    def seed(self) -> tf.Tensor:
        return self._keys[int(self._bridge.in_common)] * [1, 0] + [0, next(self._uses)]

    def seams(self) -> list[Seam]:
        return [
            Seam(tf.random, "uniform", self._uniform),
            Seam(tf.random, "normal", self._normal),
            Seam(tf.random, "shuffle", self._shuffle),
            Seam(tf.keras.layers.Dropout, "call", self._dropout),
            Seam(SparseDropout, "call", self._sparse_dropout),
        ]

    def _uniform(
        self,
        stock: Any,
        shape: Any,
        minval: Any = 0,
        maxval: Any = None,
        dtype: tf.DType = tf.float32,
        **options: Any,
    ) -> tf.Tensor:
        if tf.executing_eagerly():  # A layer is being built.
            return stock(shape, minval, maxval, dtype, **options)
        if tf.as_dtype(dtype).is_integer:
            maxval = tf.maximum(maxval, minval + 1)  # A rehearsal may have nothing to draw from.
        return tf.random.stateless_uniform(shape, self.seed(), minval, maxval, dtype)

    def _normal(self, stock: Any, shape: Any, *args: Any, **options: Any) -> tf.Tensor:
        if tf.executing_eagerly():
            return stock(shape, *args, **options)
        options.pop("seed", None)
        return tf.random.stateless_normal(shape, self.seed(), *args, **options)

    def _shuffle(self, stock: Any, value: tf.Tensor, **options: Any) -> tf.Tensor:
        draws = tf.random.stateless_uniform(tf.shape(value)[:1], self.seed())
        return tf.gather(value, tf.argsort(draws))

    def _dropout(self, stock: Any, layer: Any, inputs: tf.Tensor, training: Any = None) -> Any:
        if not training or not layer.rate:
            return tf.identity(inputs)
        shape = layer._get_noise_shape(inputs)
        return tf.nn.experimental.stateless_dropout(
            inputs, layer.rate, self.seed(), noise_shape=shape
        )

    def _sparse_dropout(self, stock: Any, layer: Any, inputs: Any, training: Any = None) -> Any:
        """Zeroes entries where stock removes them, which copies every index."""
        if not training or not layer.rate:
            return inputs
        kept = tf.random.stateless_uniform(tf.shape(inputs.values), self.seed()) >= layer.rate
        values = tf.where(kept, inputs.values, 0.0)
        return tf.SparseTensor(inputs.indices, values, inputs.dense_shape)


class NoRandomness(Randomness):
    """No dropout, and draws that do not depend on how a batch is cut. For checking gradients."""

    drops_out = False

    def seams(self) -> list[Seam]:
        return fixed_draws()


def fixed_draws() -> list[Seam]:
    def uniform(
        stock: Any, shape: Any, minval: Any = 0, maxval: Any = None, dtype: Any = tf.float32
    ) -> tf.Tensor:
        if tf.executing_eagerly():
            return stock(shape, minval, maxval, dtype)
        if tf.as_dtype(dtype).is_integer:
            count = tf.cast(tf.reduce_prod(shape), dtype)
            return minval + tf.reshape(
                tf.range(count) * 7919 % tf.maximum(maxval - minval, 1), shape
            )
        return tf.fill(shape, tf.constant(0.999, dtype))

    return [
        Seam(tf.random, "uniform", uniform),
        Seam(tf.random, "normal", lambda stock, shape, *args, **kwargs: tf.zeros(shape)),
        Seam(tf.keras.layers.Dropout, "call", lambda stock, layer, inputs, *_, **__: inputs * 1),
    ]
